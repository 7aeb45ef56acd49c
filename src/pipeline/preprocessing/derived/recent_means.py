"""The choice and fitting of time-decayed target means, for dated rows that form no regular series."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.data.row_hashing import splitmix64
from pipeline.data.schema import to_epoch_days
from pipeline.data.series import mask_valid_times
from pipeline.model.derived.recent_means import RecentMeans
from pipeline.preprocessing.derived.base import FeatureRanking, FittedTransformer
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.winsorize import winsorize

_STEPS_PER_HORIZON = 16
_HALF_LIVES = np.array([1, 4])  # in horizons
_MAX_HALF_LIVES = 500  # in the table's span; the oldest weight must not underflow
_MAX_CATEGORIES, _MIN_LEVELS = 3, 5


@dataclass(frozen=True)
class RecentMeansSpec:
    time_column: str
    categories: tuple[str, ...]

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        data, training_set = prepared.data, prepared.data.training_set
        assert training_set.times is not None
        days = to_epoch_days(training_set.values[self.time_column])
        rows = data.kept[mask_valid_times(training_set.values[self.time_column], training_set.times)[data.kept]]
        horizon = max(training_set.horizon, np.ptp(days[rows]) / _MAX_HALF_LIVES)
        categories = [list(data.features.levels).index(name) for name in self.categories]
        groups = ["all rows", *self.categories]
        transformer = RecentMeans(
            names=[f"recent mean ({group}, {count} horizons)" for group in groups for count in _HALF_LIVES],
            time_column=self.time_column,
            step_days=horizon / _STEPS_PER_HORIZON,
            half_lives=_HALF_LIVES * _STEPS_PER_HORIZON,
            categories=np.array(categories, int),
            steps=(days[rows] // (horizon / _STEPS_PER_HORIZON)).astype(np.int64),
            codes=data.encoded.codes[np.ix_(rows, categories)],
            targets=winsorize(prepared.examples.y[rows]).astype(np.float32),
        )
        # A scored row lies up to one horizon after the last stored one, so a training row gets such a gap too.
        distances = (splitmix64(training_set.groups) % np.uint64(_STEPS_PER_HORIZON)).astype(np.int64) + 1
        return FittedTransformer(transformer, transformer.derive(training_set.values, data.encoded, distances))


def choose_recent_means(ranking: FeatureRanking) -> RecentMeansSpec | None:
    """Return a spec for the most important categories, if the rows are irregular events on an axis of dates."""
    data, training_set = ranking.prepared.data, ranking.prepared.data.training_set
    if training_set.times is None or training_set.series or not math.isfinite(training_set.horizon):
        return None
    time_column = next(iter(training_set.get_calibration_limits()), None)
    if time_column is None or time_column in data.features.monotone:
        return None
    levels = data.features.levels
    names = [name for name in ranking.importances if name in levels and len(levels[name].frequent) >= _MIN_LEVELS]
    return RecentMeansSpec(time_column, tuple(names[:_MAX_CATEGORIES]))
