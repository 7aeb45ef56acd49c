"""Target encoding: the smoothed mean target of each category, and the inner folds that cross-fit it."""

import numpy as np

from pipeline.data.folds import assign_periods
from pipeline.data.row_hashing import splitmix64
from pipeline.metrics.definitions import Weights

_SALT = 0x5EED  # makes the inner folds independent of the outer ones
_BLOCKS_PER_FOLD = 8  # With one, a short-lived category would have no rows in the other folds.


def compute_category_means(
    codes: np.ndarray, y: np.ndarray, prior_rows: float, code_count: int = 0, weights: Weights = None
) -> np.ndarray:
    """Return the mean of `y` for each of at least `code_count` codes, minus the overall mean.

    Each is shrunk as if its category had `prior_rows` more rows at the overall mean, so an absent code gets 0.
    """
    deviations = (y - np.average(y, weights=weights)) * (1 if weights is None else weights)
    return np.bincount(codes, deviations, code_count) / (np.bincount(codes, weights, code_count) + prior_rows)


def assign_group_folds(groups: np.ndarray, fold_count: int, seed: int = 0) -> np.ndarray:
    """Return each row's inner fold, by a hash of its value in `groups`."""
    return np.unique(splitmix64(groups + np.uint64(_SALT + seed)), return_inverse=True)[1] % fold_count


def assign_encoding_folds(groups: np.ndarray, times: np.ndarray | None, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's inner fold: by `groups` or, if there are `times`, by contiguous blocks of time.

    Means of earlier rows alone would be noisier for the first rows than those that predictions use.
    """
    if times is None:
        return assign_group_folds(groups, fold_count, seed)
    block_count = _BLOCKS_PER_FOLD * fold_count
    return assign_periods(times, (np.arange(1, block_count) / block_count).tolist()) % fold_count
