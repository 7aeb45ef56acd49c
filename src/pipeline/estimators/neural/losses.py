"""The losses of a pack. Each derivative is a clamped multiple of the residual, so one pack can mix losses."""

import math

import torch
from torch import Tensor

from pipeline.config.types import TrialLoss
from pipeline.metrics.definitions import Loss

_MAX_LOG_MEAN = 12.0  # prevents overflow in exp after a large early step
_ROBUST_HUBER_LIMIT = 0.25  # in standard deviations of the target


def get_derivative_bounds(trial_loss: TrialLoss, loss: Loss) -> tuple[float, float, float]:
    """Return the slope, minimum and maximum of the derivative of `trial_loss`. Asymmetric bounds fit a quantile."""
    huber_limit = _ROBUST_HUBER_LIMIT if loss.is_robust else 1.0
    slope, limit = {"mse": (2.0, math.inf), "huber": (1.0, huber_limit), "l1": (1e30, 1.0)}[trial_loss]
    return slope, -limit * 2 * loss.quantile, limit * 2 * (1 - loss.quantile)


def compute_residuals(outputs: Tensor, target: Tensor, loss: Loss) -> Tensor:
    """Return prediction minus `target`. Under the Poisson `loss`, `outputs` are logs and this is their gradient."""
    if loss.power != 1:
        outputs = outputs.clamp(-_MAX_LOG_MEAN, _MAX_LOG_MEAN)
        return (outputs.exp() - target) * ((1 - loss.power) * outputs).exp()
    return (outputs.clamp(max=_MAX_LOG_MEAN).exp() if loss.kind == "poisson" else outputs) - target


def restore_mean(clipped: Tensor, unclipped: Tensor, weights: Tensor | None) -> Tensor:
    """Return the (members, batch) `clipped`, shifted to each member's weighted mean of `unclipped`."""
    weights = torch.ones_like(clipped) if weights is None else weights
    return clipped + ((unclipped - clipped) * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def compute_row_losses(outputs: Tensor, target: Tensor, loss: Loss) -> Tensor:
    """Return the `loss` of each row on the fitted scale, by which successive halving ranks trials."""
    if (power := loss.power) != 1:
        mean, saturated = outputs.clamp(-_MAX_LOG_MEAN, _MAX_LOG_MEAN).exp(), target ** (2 - power)
        fitted = mean ** (1 - power) * (mean / (2 - power) - target / (1 - power))
        return 2 * (saturated / ((1 - power) * (2 - power)) + fitted)
    residuals = compute_residuals(outputs, target, loss)
    if loss.kind == "poisson":
        return 2 * (torch.xlogy(target, target) - target * outputs + residuals)
    if loss.kind == "pinball":
        return torch.maximum(-loss.quantile * residuals, (1 - loss.quantile) * residuals)
    return residuals.square()
