"""Metric definitions. To add a metric, add its name to `MetricName` and an entry to `_METRICS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import MetricName
from pipeline.errors import InputError, format_list

type Weights = np.ndarray | None  # None means uniform weights.
MIN_POISSON_MEAN = 1e-9  # Poisson deviance is infinite for a prediction of zero.


@dataclass(frozen=True)
class Loss:
    """The objective that a model minimizes in training."""

    kind: Literal["squared", "pinball", "poisson"] = "squared"
    quantile: float = 0.5  # of the pinball loss, which at 0.5 is half the absolute error
    power: float = 1.0  # The kind "poisson" is the Tweedie deviance with this variance power, on a log link.
    is_robust: bool = False  # whether large residuals of the squared loss are clipped, without changing their mean


SQUARED = Loss()


@dataclass(frozen=True)
class Metric:
    """A weighted mean of each row's loss, or the root of that mean. Lower is better."""

    name: MetricName
    label: str
    row_losses: Callable[[np.ndarray, np.ndarray, Loss], np.ndarray]  # of targets, predictions and `loss`
    loss: Loss = SQUARED
    root: bool = False
    accepts: Callable[[np.ndarray], np.ndarray] = np.isfinite
    requirement: str = ""  # the condition of `accepts`, for error messages

    @property
    def estimates_mean(self) -> bool:
        """Whether the conditional mean minimizes it, so that predictions should sum to the targets' total."""
        return self.name in {"rmse", "poisson", "tweedie"}

    def compute_losses(self, y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return self.row_losses(y, predictions, self.loss)

    def aggregate_loss(self, mean_loss: np.ndarray) -> np.ndarray:
        """Return the metric's value for `mean_loss`, a mean of the results of `compute_losses`."""
        return np.sqrt(mean_loss) if self.root else mean_loss

    def score(self, y: np.ndarray, predictions: np.ndarray, weights: Weights = None) -> float:
        return float(self.aggregate_loss(np.average(self.compute_losses(y, predictions), weights=weights)))

    def get_fit_weights(self, y: np.ndarray, weights: Weights) -> Weights:
        """Return row weights with a mean of 1, under which minimizing `loss` minimizes this metric."""
        if self.name == "mape":
            weights = (1.0 if weights is None else weights) / np.abs(y)
        return None if weights is None else weights / weights.mean()

    def compute_best_constant(self, y: np.ndarray, weights: Weights = None) -> float:
        """Return the constant prediction with the best score on `y`, which is the baseline for skill."""
        if self.loss.kind == "pinball":
            return compute_weighted_quantile(y, self.loss.quantile, self.get_fit_weights(y, weights))
        if self.name == "rmsle":
            return float(np.expm1(np.average(np.log1p(y), weights=weights)))
        return float(np.average(y, weights=weights))

    def check_target(self, name: str, y: np.ndarray, row_numbers: np.ndarray) -> None:
        """Raise `InputError` if `y`, the target column `name`, has values outside the metric's domain."""
        if (is_invalid := ~self.accepts(y)).any():
            raise InputError(
                f"The metric {self.name} requires {self.requirement} targets, but {name!r} is {y[is_invalid][0]:g} in "
                f"rows {format_list(row_numbers[is_invalid])}. Correct them, or set `metric` to another, such as mae."
            )


def _compute_squared_errors(y: np.ndarray, predictions: np.ndarray, _loss: Loss) -> np.ndarray:
    return np.square(predictions - y)


def _compute_absolute_errors(y: np.ndarray, predictions: np.ndarray, _loss: Loss) -> np.ndarray:
    return np.abs(predictions - y)


def _compute_relative_errors(y: np.ndarray, predictions: np.ndarray, _loss: Loss) -> np.ndarray:
    return np.abs(predictions - y) / np.abs(y)


def _compute_squared_log_errors(y: np.ndarray, predictions: np.ndarray, _loss: Loss) -> np.ndarray:
    return np.square(np.log1p(np.maximum(predictions, 0)) - np.log1p(y))


def _compute_poisson_deviances(y: np.ndarray, predictions: np.ndarray, _loss: Loss) -> np.ndarray:
    mean = np.maximum(predictions, MIN_POISSON_MEAN)
    return 2 * (y * np.log(np.where(y > 0, y, 1) / mean) - y + mean)


def _compute_tweedie_deviances(y: np.ndarray, predictions: np.ndarray, loss: Loss) -> np.ndarray:
    mean, power = np.maximum(predictions, MIN_POISSON_MEAN), loss.power
    saturated = np.maximum(y, 0) ** (2 - power) / ((1 - power) * (2 - power))
    return 2 * (saturated + mean ** (1 - power) * (mean / (2 - power) - y / (1 - power)))


def _compute_pinball_losses(y: np.ndarray, predictions: np.ndarray, loss: Loss) -> np.ndarray:
    return np.maximum(loss.quantile * (y - predictions), (loss.quantile - 1) * (y - predictions))


def _is_non_negative(y: np.ndarray) -> np.ndarray:
    return y >= 0


def _is_nonzero(y: np.ndarray) -> np.ndarray:
    return y != 0


RMSE = Metric("rmse", "RMSE", _compute_squared_errors, root=True)
MAE = Metric("mae", "MAE", _compute_absolute_errors, Loss("pinball"))
_METRICS = (
    RMSE,
    MAE,
    Metric("mape", "MAPE", _compute_relative_errors, Loss("pinball"), accepts=_is_nonzero, requirement="nonzero"),
    Metric(
        "rmsle", "RMSLE", _compute_squared_log_errors, root=True, accepts=_is_non_negative, requirement="non-negative"
    ),
    Metric(
        "poisson",
        "Poisson deviance",
        _compute_poisson_deviances,
        Loss("poisson"),
        accepts=_is_non_negative,
        requirement="non-negative",
    ),
    Metric(
        "tweedie", "Tweedie deviance", _compute_tweedie_deviances, accepts=_is_non_negative, requirement="non-negative"
    ),
    Metric("quantile", "pinball loss", _compute_pinball_losses, Loss("pinball")),
)


def get_metric(name: MetricName, quantile: float = 0.5, tweedie_power: float = 1.5) -> Metric:
    metric = next(metric for metric in _METRICS if metric.name == name)
    if name == "tweedie":
        return replace(metric, loss=Loss("poisson", power=tweedie_power))
    if name != "quantile":
        return metric
    return replace(metric, label=f"pinball loss at {quantile:g}", loss=Loss("pinball", quantile))


def get_configured_metric(settings: ModelSettings) -> Metric:
    return get_metric(settings.metric, settings.quantile, settings.tweedie_power)


def is_covered(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return (lower <= y) & (y <= upper)


def compute_coverage(y: np.ndarray, lower: np.ndarray, upper: np.ndarray, weights: Weights = None) -> float:
    """Return the weighted fraction of `y` that lies between `lower` and `upper`."""
    return float(np.average(is_covered(y, lower, upper), weights=weights))


def compute_interval_losses(y: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """Return each row's interval score (Gneiting and Raftery, 2007): the width plus a penalty for `y` outside it."""
    return upper - lower + 2 / (1 - level) * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))


def compute_weighted_quantile(values: np.ndarray, quantile: float, weights: Weights = None) -> float:
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def take_weights(weights: Weights, rows: np.ndarray | slice) -> Weights:
    return None if weights is None else weights[rows]


def compute_scores(
    metric: Metric, y: np.ndarray, predictions: np.ndarray, weights: Weights, feature_count: int
) -> dict[str, float]:
    """Return RMSE, MAE, R², adjusted R² and `metric`. Undefined scores are omitted, since MLflow mishandles NaN."""
    scores: dict[str, float] = {each.name: each.score(y, predictions, weights) for each in (RMSE, MAE, metric)}
    if np.ptp(y) > 0:
        baseline_rmse = RMSE.score(y, np.array(RMSE.compute_best_constant(y, weights)), weights)
        scores["r2"] = 1 - (scores["rmse"] / baseline_rmse) ** 2
        if len(y) > feature_count + 1:
            scores["adjusted_r2"] = 1 - (1 - scores["r2"]) * (len(y) - 1) / (len(y) - feature_count - 1)
    return scores
