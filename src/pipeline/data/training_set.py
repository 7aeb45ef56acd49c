"""The rows that are available for fitting and model selection."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.schema import Column, Values, take_rows, to_epoch_days
from pipeline.data.series import SeriesSchema
from pipeline.metrics.definitions import Metric, Weights, take_weights
from pipeline.metrics.uncertainty import ScoringSet

MAX_SCORED_ROWS = 50_000  # More rows cost time without changing model selection.
_MAX_UTC_OFFSET_DAYS = 0.6  # Date columns hold local times, and `times` is in UTC.
_BLOCKS_PER_HORIZON = 4
_MIN_BLOCKS = 25  # in the table, so that its last fifth has enough to resample


@dataclass(frozen=True, repr=False)
class TrainingSet:
    features: list[Column]
    target: Column
    values: Values  # of the features and the target
    row_numbers: np.ndarray  # as numbered in the source, for messages
    groups: np.ndarray  # hashes; the rows of a group, or the copies of a row, share a fold
    weights: Weights = None
    times: np.ndarray | None = None  # If set, folds run forward in time.
    horizon: float = math.inf  # the length of a forward fold, in the unit of `times`
    separates_groups: bool = False  # Forward folds also hold out whole groups.
    series: SeriesSchema | None = None  # set if the rows form regular time series

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def y(self) -> np.ndarray:
        return self.values[self.target.name]

    def take(self, rows: np.ndarray) -> TrainingSet:
        return replace(
            self,
            values=take_rows(self.values, rows),
            row_numbers=self.row_numbers[rows],
            groups=self.groups[rows],
            weights=take_weights(self.weights, rows),
            times=None if self.times is None else self.times[rows],
        )

    def to_scoring_set(self, metric: Metric) -> ScoringSet:
        """Return a scoring set for `metric`. On a time axis, errors are autocorrelated, so groups are time blocks."""
        groups = self.groups
        if self.times is not None and math.isfinite(self.horizon):
            blocks = np.floor(self.times / (self.horizon / _BLOCKS_PER_HORIZON)).astype(np.int64)
            groups = blocks.view(np.uint64) if len(np.unique(blocks)) >= _MIN_BLOCKS else groups
        return ScoringSet(self.y, groups, self.weights, metric)

    def get_calibration_limits(self) -> dict[str, str]:
        """Return, for each date column, the latest time for which intervals calibrated on these rows are valid."""
        dates = {column.name: self.values[column.name] for column in self.features if column.role == "date"}
        if self.times is None:
            return {name: str(np.fmax.reduce(cells)) for name, cells in dates.items() if not np.isnat(cells).all()}
        # Errors were measured one horizon ahead, and grow only slowly beyond it.
        max_lead_time = 2 * self.horizon if math.isfinite(self.horizon) else np.ptp(self.times) / 4
        time_columns = [
            name
            for name, cells in dates.items()
            if np.mean(np.abs(to_epoch_days(cells) - self.times) < _MAX_UTC_OFFSET_DAYS) > 0.5
        ]
        return {
            name: str(np.datetime64(round((self.times.max() + max_lead_time) * 86_400), "s")) for name in time_columns
        }


def subsample(max_count: int, rows: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return at most `max_count` of `rows`, sampled with `seed`, in their original order."""
    if len(rows) <= max_count:
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(len(rows), max_count, replace=False))]
