"""A custom estimator around a small torch.nn.Module."""

import torch
from sklearn.base import BaseEstimator, RegressorMixin


class Network(torch.nn.Module):
    def __init__(self, feature_count, width):
        super().__init__()
        self.hidden, self.output = torch.nn.Linear(feature_count, width), torch.nn.Linear(width, 1)

    def forward(self, x):
        return self.output(self.hidden(x).relu())[:, 0]


class NetworkRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, width=32, steps=300, random_state=None):
        self.width, self.steps, self.random_state = width, steps, random_state

    def fit(self, x, y):
        torch.manual_seed(self.random_state or 0)
        self.center_, self.scale_ = y.mean(), y.std()
        inputs, targets = torch.tensor(x), torch.tensor((y - self.center_) / self.scale_)
        network = Network(x.shape[1], self.width).double()
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        for _ in range(self.steps):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(inputs), targets).backward()
            optimizer.step()
        self.weights_ = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        return self

    def predict(self, x):
        network = Network(x.shape[1], self.width).double()
        network.load_state_dict({name: torch.tensor(array) for name, array in self.weights_.items()})
        return network(torch.tensor(x)).detach().numpy() * self.scale_ + self.center_
