"""Split conformal calibration of prediction intervals on held-out errors."""

import numpy as np

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.metrics.definitions import Weights, take_weights
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.error_model import ErrorModel
from pipeline.model.intervals import ErrorGrowth, Intervals
from pipeline.utils.winsorize import winsorize

_ROWS_PER_BIN = 100
_MAX_BINS = 20
_RANDOM_WALK_EXPONENT = 0.5
_GROWTH_EXPONENTS = np.arange(1, 31) / 50  # positive: a later step is never more certain, whatever a few periods show
_LEVELS = np.r_[np.arange(100) / 100, 0.995, 0.998, 0.999, 0.9995, 0.9999]  # Other levels are interpolated.


def fit_intervals(
    predictions: np.ndarray, y: np.ndarray, weights: Weights = None, group_count: int | None = None
) -> Intervals:
    """Return intervals that depend only on the prediction, from held-out `predictions` of `y`.

    `group_count` is the number of independent groups, if the errors within a group are correlated.
    """
    residuals = y - predictions
    bins = np.array_split(np.argsort(predictions), np.clip((group_count or len(y)) // _ROWS_PER_BIN, 1, _MAX_BINS))
    centers = np.array([np.median(predictions[rows]) for rows in bins])
    absolute_errors = winsorize(np.abs(residuals))  # One extreme error would widen every interval in its bin.
    errors = np.array([np.average(absolute_errors[rows], weights=take_weights(weights, rows)) for rows in bins])
    errors = np.maximum(errors, max(errors.mean() / 100, np.finfo(float).tiny))
    quantiles = _compute_conformal_quantiles(residuals / np.interp(predictions, centers, errors), weights)
    return Intervals(predictions=centers, errors=errors, error_model=None, unseen_entities=None, **quantiles)


def fit_forecast_intervals(
    predictions: np.ndarray, targets: ScoringSet, distances: np.ndarray, horizon_steps: int
) -> Intervals:
    """Return intervals that also widen with the `distances` at which `predictions` of `targets` were made."""
    residuals = targets.y - predictions
    expected = fit_intervals(predictions, targets.y, targets.weights).get_expected_error(predictions)
    relative_errors = winsorize(np.abs(residuals) / expected) + np.finfo(float).tiny

    def compute_laplace_loss(growth: ErrorGrowth) -> float:
        factors = growth.compute_factors(distances)
        return float(np.log(np.mean(relative_errors / factors)) + np.log(factors).mean())

    exponents = _GROWTH_EXPONENTS if horizon_steps > 1 else [_RANDOM_WALK_EXPONENT]
    growth = min(
        (ErrorGrowth(exponent=each, horizon_steps=horizon_steps) for each in exponents), key=compute_laplace_loss
    )
    intervals = fit_intervals(predictions, predictions + residuals / growth.compute_factors(distances), targets.weights)
    return intervals.model_copy(update={"growth": growth})


def attach_error_model(
    intervals: Intervals, error_model: ErrorModel, errors: np.ndarray, factors: np.ndarray, weights: Weights
) -> Intervals:
    """Return `intervals` recalibrated for `error_model`.

    `errors` are in units of the expected error, and `factors` are the model's cross-fitted (2, rows) outputs.
    """
    scores = errors / np.where(errors < 0, *factors)
    return intervals.model_copy(update={"error_model": error_model, **_compute_conformal_quantiles(scores, weights)})


def _compute_conformal_quantiles(scores: np.ndarray, weights: Weights) -> dict[str, np.ndarray]:
    """Return the equal-tailed quantiles of the signed `scores` at each level, with the finite-sample correction."""
    order = np.argsort(scores)
    scores, weights = scores[order], np.ones(len(scores)) if weights is None else weights[order] / weights.max()
    weights = weights / weights.sum()
    new_row_weight = np.square(weights).sum()
    # A new score falls below the i-th of n with probability i / (n + 1).
    positions = (weights.cumsum() - weights / 2 + new_row_weight / 2) / (1 + new_row_weight)
    levels = _LEVELS[max(1 - 2 * new_row_weight / (1 + new_row_weight), DEFAULT_LEVEL) >= _LEVELS]
    # An interval contains its prediction. If that is off-center, as a quantile is, the other tail takes the remainder.
    negative, not_positive = weights[scores < 0].sum(), weights[scores <= 0].sum()
    lower_tail = np.clip((1 - levels) / 2, negative - levels, not_positive)
    below, above = (np.interp(probability, positions, scores) for probability in (lower_tail, lower_tail + levels))
    return {"levels": levels, "below": np.maximum(-below, 0), "above": np.maximum(above, 0)}
