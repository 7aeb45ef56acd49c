"""The part of the feature pipeline that locates each row in its series and adds its lag features."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pipeline.model.encoded import Encoded, SeriesContext
from pipeline.model.history.lags import LagFeatures
from pipeline.model.history.observations import Observations
from pipeline.model.history.series_index import Positions, SeriesIndex
from pipeline.utils.serialization import Stored


class SeriesEncoder(Stored):
    index: SeriesIndex
    observations: Observations | None  # None in a model that reads no history
    lags: LagFeatures | None
    names: list[str]  # of the lag features
    default_target: float  # the naive forecast of a row with no earlier observation

    def extend_rows(self, rows: Encoded, columns: Mapping[str, np.ndarray], positions: Positions) -> Encoded:
        """Return `rows`, whose base features are `columns`, with their series context and lag features."""
        context, features = self.derive(columns, positions)
        rows = replace(rows, series=context)
        return rows.with_derived(np.array(list(features.values()), np.float32).T) if features else rows

    def derive(
        self, columns: Mapping[str, np.ndarray], positions: Positions
    ) -> tuple[SeriesContext, dict[str, np.ndarray]]:
        """Return the context of the rows at `positions`, and their lag features by name."""
        zeros = np.zeros(len(positions.steps))
        context = SeriesContext(self.index.compute_distances(positions), zeros > 0, zeros, zeros + 1, zeros, zeros)
        if self.observations is None:
            return context, {}
        history = self.observations.select_visible(positions)
        naive = np.nan_to_num(history.latest.compute_mean(1), nan=self.default_target)
        seasonal = history.select_matching(self.index.series_schema.frequency.seasonal_period).compute_mean(1)
        context = context._replace(
            distances=history.steps - history.origins,
            is_new=history.is_pooled,
            naive=naive,
            seasonal_naive=np.where(np.isnan(seasonal), naive, seasonal),
        )
        if self.lags is None:
            return context, {}
        level = self.lags.compute_level(history)
        features = {name: np.nan_to_num(values) for name, values in self.lags.derive(history, level, columns)}
        return context._replace(offsets=level.offset, units=level.unit), features

    def find_warnings(self, context: SeriesContext) -> Iterator[tuple[np.ndarray, str]]:
        """Yield a row mask and a message for each way in which the history falls short."""
        if self.observations is None:
            return
        if context.is_new.any():
            yield context.is_new, "no earlier row of this series"
        if (is_far := (context.distances > self.max_usual_distance) & ~context.is_new).any():
            yield is_far, "more than one horizon after the last known row of this series"

    @cached_property
    def max_usual_distance(self) -> int:
        """The horizon in steps or, if it is longer, a gap that every week has, such as from Friday to Monday."""
        assert self.observations is not None
        schema = self.index.series_schema
        phases = schema.frequency.find_usual_phases(self.observations.steps)
        gaps = np.diff(phases, append=phases[0] + schema.frequency.seasonal_period)
        return max(schema.horizon_steps, int(gaps.max()))
