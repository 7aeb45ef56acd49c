"""Conventional loops that train one network, as baselines."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def build_network(input_count: int, hidden: Iterable[int]) -> nn.Module:
    layers = [layer for sizes in pairwise([input_count, *hidden, 1]) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1], nn.Flatten(0))


def fit_network(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    x: Tensor,
    y: Tensor,
    batch_size: int,
    epochs: int,
    use_loader: bool,
) -> None:
    batches = DataLoader(TensorDataset(x, y), batch_size, shuffle=True)
    for _ in range(epochs):
        for inputs, target in (
            batches if use_loader else ((x[rows], y[rows]) for rows in torch.randperm(len(y)).split(batch_size))
        ):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), target).backward()
            optimizer.step()
