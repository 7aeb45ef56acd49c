"""SGD, Adam, AdamW and Muon on a pack's flat weights, with per-member hyperparameters."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from pipeline.estimators.neural.trials import Trial
from pipeline.model.network_shape import Shape

ADAM_BETA2 = 0.99
ADAM_EPSILON = 1e-8
MUON_ADAM_RATE_RATIO = 0.12  # of the learning rate, for the weights that Muon leaves to AdamW
MUON_ITERATIONS = 3
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class PackOptimizer:
    """An optimizer with the update rules of torch.optim. No statistic is shared between members."""

    def __init__(self, shape: Shape, trials: Sequence[Trial], weights: Tensor, dtype: torch.dtype) -> None:
        self.kind, self.dtype, self.steps = trials[0].optimizer, dtype, 0
        muon_matrix_count = max(len(shape.hidden) - 1, 0) if self.kind == "muon" else 0
        self.matrices = list(shape.layout.values())[:muon_matrix_count]
        self.adam_offset = sum(shape.sizes[: len(self.matrices)])
        self.hyperparameters = weights.new_tensor(
            [(trial.learning_rate, trial.momentum, trial.weight_decay) for trial in trials]
        )
        self.first_moment = torch.zeros_like(weights)
        self.second_moment = torch.zeros_like(weights[:, self.adam_offset :])
        self._bind_weights(weights)

    def retain_members(self, members: Tensor, weights: Tensor) -> None:
        self.hyperparameters = self.hyperparameters[members]
        self.first_moment, self.second_moment = self.first_moment[members], self.second_moment[members]
        self._bind_weights(weights)

    def _bind_weights(self, weights: Tensor) -> None:
        """Create views of `weights`, (members, weights), and of `gradient`, which the caller fills for each step."""
        self.weights, self.gradient = weights, torch.empty_like(weights)
        self.rate, self.momentum, self.decay = self.hyperparameters.split(1, dim=1)
        flat = (self.weights, self.gradient, self.first_moment)
        self.adam_views = [tensor[:, self.adam_offset :] for tensor in flat]
        self.stacks, start = [], 0  # Adjacent matrices of one shape are orthogonalized together.
        for (rows, columns), group in groupby(self.matrices):
            end = start + rows * columns * len(list(group))
            self.stacks.append([tensor[:, start:end].unflatten(1, (-1, rows, columns)) for tensor in flat])
            start = end

    def step(self, rate_factor: float) -> None:
        self.steps += 1
        rate = self.rate * rate_factor
        if self.kind in {"sgd", "adam"}:
            self.gradient.addcmul_(self.weights, self.decay)
        if self.kind == "sgd":
            torch.addcmul(self.gradient, self.first_moment, self.momentum, out=self.first_moment)
            self.weights.addcmul_(self.first_moment, rate, value=-1)
            return
        self.first_moment.lerp_(self.gradient, 1 - self.momentum)
        if self.kind == "muon":
            for stack in self.stacks:
                self._apply_muon(stack, rate[..., None, None])
            rate = rate * MUON_ADAM_RATE_RATIO
        self._apply_adam(self.adam_views, rate)

    def _apply_adam(self, tensors: list[Tensor], rate: Tensor) -> None:
        weights, gradient, first_moment = tensors
        if self.kind != "adam":
            weights.mul_(1 - rate * self.decay)
        self.second_moment.mul_(ADAM_BETA2).addcmul_(gradient, gradient, value=1 - ADAM_BETA2)
        correction = (1 - ADAM_BETA2**self.steps) ** 0.5
        denominator = torch.sqrt(self.second_moment, out=gradient).add_(ADAM_EPSILON * correction)
        direction = torch.div(first_moment, denominator, out=gradient)
        weights.addcmul_(direction, rate / (1 - self.momentum**self.steps), value=-correction)

    def _apply_muon(self, stack: list[Tensor], rate: Tensor) -> None:
        weights, gradient, first_moment = stack  # each (members, matrices, fan in, fan out)
        direction = gradient.lerp(first_moment, self.momentum[..., None, None])  # Nesterov
        update = direction.copy_(_orthogonalize_matrices(direction.flatten(0, 1), self.dtype).view_as(direction))
        weights.mul_(1 - rate * self.decay[..., None, None])
        weights.addcmul_(update, rate, value=-(max(1, weights.shape[3] / weights.shape[2]) ** 0.5))


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrices` with their singular values moved toward 1 by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=1e-7)).to(dtype)
    for _ in range(MUON_ITERATIONS):
        gram = torch.bmm(x.mT, x)
        x = torch.baddbmm(x, x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
    return x
