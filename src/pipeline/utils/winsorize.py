"""Handling of extreme values, which would otherwise dominate a scale estimate or a least-squares fit."""

import numpy as np

_TAIL_FRACTION = 0.01
_FENCE_FACTOR = 10.0  # in multiples of the interquantile range; most heavy-tailed samples stay within the fences


def drop_extreme_values(values: np.ndarray) -> np.ndarray:
    # In a short column, interpolation would move a quantile toward the extreme value itself.
    low = np.quantile(values, _TAIL_FRACTION, method="higher")
    high = np.quantile(values, 1 - _TAIL_FRACTION, method="lower")
    margin = _FENCE_FACTOR * (high - low) if high > low else np.inf
    return values[(low - margin <= values) & (values <= high + margin)]


def winsorize(values: np.ndarray) -> np.ndarray:
    """Return `values` clipped to the range of those that are not extreme."""
    inliers = drop_extreme_values(values)
    return values.clip(inliers.min(), inliers.max())
