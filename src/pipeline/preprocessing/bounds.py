"""Inference of the bounds of predictions from the training targets."""

import numpy as np

from pipeline.metrics.definitions import MIN_POISSON_MEAN, Metric

_MIN_ROWS_AT_BOUND = 3
_EDGE_WIDTH, _MIN_EDGE_FRACTION = 0.01, 0.05  # of the targets' range, and of the rows: five times a uniform density
_MIN_TAIL_RATIO = 1.5


def infer_bounds(y: np.ndarray, metric: Metric, has_exposure: bool = False) -> tuple[float | None, float | None]:
    """Return 0 and 1 as bounds where `y` shows a limit there. That no target exceeds a value is not evidence.

    A total over an exposure has no upper limit, since it grows with the exposure.
    """
    if y.min() < 0:
        return None, None
    upper = 1.0 if not has_exposure and y.max() <= 1 and _accumulates_at_zero(1 - y) else None
    if metric.loss.kind == "poisson":
        return MIN_POISSON_MEAN, upper
    has_lower = metric.name == "rmsle" or _accumulates_at_zero(y) or _is_right_skewed(y)
    return 0.0 if has_lower else None, upper


def _accumulates_at_zero(distances: np.ndarray) -> bool:
    """Return whether several of the non-negative `distances` are exactly 0, or many are almost 0."""
    edge_count = np.count_nonzero(distances <= _EDGE_WIDTH * distances.max())
    min_edge_count = max(_MIN_EDGE_FRACTION * len(distances), _MIN_ROWS_AT_BOUND)
    return bool(np.count_nonzero(distances == 0) >= _MIN_ROWS_AT_BOUND or edge_count >= min_edge_count)


def _is_right_skewed(y: np.ndarray) -> bool:
    """Return whether the lower tail of `y` is compressed against zero, as it is for prices and durations."""
    low, median, high = np.quantile(y, [0.05, 0.5, 0.95])
    return bool(high - median > _MIN_TAIL_RATIO * (median - low))
