"""scikit-learn's histogram gradient boosting, with faster computation of the bin edges.

scikit-learn's binning takes a third of a small fit. With sample weights it makes one pass over a column per bin, which
takes many times longer than fitting the trees.
"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from pipeline.data.training_set import subsample
from pipeline.estimators.trees import make_tree_layout_error
from pipeline.metrics.definitions import Weights

_MAX_SAMPLE_ROWS = 200_000


class Booster(HistGradientBoostingRegressor):
    """A regressor for tables without missing values or categorical columns."""

    def _bin_data(self, X: np.ndarray, sample_weight: Weights, is_training_data: bool) -> np.ndarray:
        if not is_training_data:
            return super()._bin_data(X, sample_weight, is_training_data)
        rows = _sample_quantile_rows(len(X), sample_weight)
        edges = [compute_bin_edges(column[rows], self.max_bins) for column in X.T]
        try:
            mapper = self._bin_mapper
            mapper.bin_thresholds_, mapper.is_categorical_ = edges, np.zeros(len(edges), np.uint8)
            mapper.n_bins_non_missing_ = np.array([len(column_edges) + 1 for column_edges in edges], np.uint32)
            mapper.missing_values_bin_idx_ = self.max_bins
            return mapper.transform(X)
        except AttributeError as error:
            raise make_tree_layout_error() from error


def compute_bin_edges(column: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the midpoints between the distinct values of `column`, or at quantiles if they exceed `max_bins`."""
    values = np.sort(column)
    last_indices = np.flatnonzero(values[1:] > values[:-1])  # of each distinct value but the maximum
    if len(last_indices) >= max_bins:
        quantiles = np.arange(1, max_bins) * len(values) // max_bins - 1
        last_indices = last_indices[np.unique(np.searchsorted(last_indices[:-1], quantiles))]
    return values[last_indices] / 2 + values[last_indices + 1] / 2


def _sample_quantile_rows(row_count: int, weights: Weights) -> np.ndarray:
    """Return each sampled row index once, plus as many again drawn in proportion to `weights`."""
    rows = subsample(_MAX_SAMPLE_ROWS, np.arange(row_count))
    if weights is None:
        return rows
    cumulative_weights = weights[rows].cumsum()
    return np.r_[
        rows,
        rows[np.searchsorted(cumulative_weights, (np.arange(len(rows)) + 0.5) / len(rows) * cumulative_weights[-1])],
    ]
