"""The loss and the monotone constraints of scikit-learn's booster."""

from typing import Any

import numpy as np
from sklearn._loss.loss import HalfSquaredError, HalfTweedieLoss, PinballLoss

from pipeline.estimators.trees import get_table_directions
from pipeline.metrics.definitions import Loss, Weights
from pipeline.preprocessing.prepared import Examples

_SMOOTHING = 0.5  # of the median absolute residual; it bounds the curvature at a residual of zero
_CLIPPING_QUANTILE = 0.9  # of the absolute residuals
_QUANTILE_ROWS = 5_000


class _MajorizedPinballLoss(PinballLoss):
    """The pinball loss with the curvature of its quadratic majorizer (Hunter and Lange, 2000).

    For a loss that is not differentiable, scikit-learn replaces the leaf values of each grown tree with quantiles,
    which ignores `monotonic_cst`. With this curvature, the Newton step of the constrained tree is used instead.
    """

    def __init__(self, quantile: float) -> None:
        super().__init__(quantile=quantile)
        self.differentiable, self.constant_hessian = True, False

    def gradient_hessian(
        self,
        y_true: np.ndarray,
        raw_prediction: np.ndarray,
        sample_weight: Weights,
        gradient_out: np.ndarray,
        hessian_out: np.ndarray,
        n_threads: int = 1,
    ) -> None:
        residuals = y_true - raw_prediction.ravel()
        distances = np.abs(residuals)
        # Both outputs are multiplied by `scale`, so that the penalty on a leaf is independent of the target's units.
        scale = np.median(distances) or distances.mean() or 1.0
        weights = 2 * scale * (1.0 if sample_weight is None else sample_weight)
        gradients = np.where(residuals > 0, -self.closs.quantile, 1 - self.closs.quantile) * (residuals != 0)
        gradient_out.flat = weights * gradients
        hessian_out.flat = weights / (2 * (distances + _SMOOTHING * scale))


class _CenteredHuberLoss(HalfSquaredError):
    """The squared loss with its largest residuals clipped, and the clipped amount spread evenly over all rows.

    One unusual period affects many rows of time series, and trees would identify it by its lag features. The plain
    Huber loss would avoid that too, but would underestimate a skewed target.
    """

    def __init__(self) -> None:
        super().__init__()
        self.constant_hessian = False

    def gradient_hessian(
        self,
        y_true: np.ndarray,
        raw_prediction: np.ndarray,
        sample_weight: Weights,
        gradient_out: np.ndarray,
        hessian_out: np.ndarray,
        n_threads: int = 1,
    ) -> None:
        residuals = raw_prediction.ravel() - y_true
        distances = np.abs(residuals)
        sample = distances[:: len(distances) // _QUANTILE_ROWS + 1]
        limit = max(np.quantile(sample, _CLIPPING_QUANTILE), distances.mean()) or 1.0
        factors, weights = limit / np.maximum(distances, limit), 1.0 if sample_weight is None else sample_weight
        clipped = residuals * factors
        gradient_out.ravel()[:] = weights * (clipped + np.average(residuals - clipped, weights=sample_weight))
        hessian_out.ravel()[:] = weights * factors


def get_objective_params(loss: Loss, train: Examples) -> dict[str, Any]:
    """Return the booster's parameters for `loss` and `train.directions`. A log link needs a nonzero target."""
    params: dict[str, Any] = {"loss": "squared_error", "monotonic_cst": get_table_directions(train)}
    if loss.kind == "pinball":
        params["loss"] = "quantile" if train.directions is None else _MajorizedPinballLoss(loss.quantile)
        params["quantile"] = loss.quantile
    elif loss.kind == "poisson" and train.y.any():
        params["loss"] = "poisson" if loss.power == 1 else HalfTweedieLoss(power=loss.power)
    elif loss.is_robust:
        params["loss"] = _CenteredHuberLoss()
    return params


def is_log_link(booster_loss: Any) -> bool:
    """Return whether a booster with the parameter `loss=booster_loss` sums its trees on the log scale."""
    return booster_loss == "poisson" or isinstance(booster_loss, HalfTweedieLoss)
