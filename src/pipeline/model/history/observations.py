"""The stored targets of every series, and the part of them that each row may see."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.model.history.sequences import Prefixes, Sequences
from pipeline.model.history.series_index import UNKNOWN_SERIES, Positions
from pipeline.utils.serialization import Array, Stored

_EXPECTATION_PERIODS = 4


class Observations(Stored):
    """One entry for each series and step, then for each step of the pooled series that stand in for a new one.

    The pooled series average all series, and those that share a category of the key column `pooling_key`.
    """

    series_count: int  # The mean of all series has this index, and that of a category this index plus its code.
    pooling_key: int | None
    series: Array
    steps: Array
    targets: Array
    covariates: dict[str, Array]
    conditions: Array  # the combined code of each entry's indicator columns; see `encode_conditions`
    condition_values: dict[str, Array]  # the distinct values of each indicator column

    def select_visible(self, positions: Positions) -> VisibleHistory:
        """Return the history of each row's series up to its origin or, if that is empty, of a pooled series."""
        sequences, series = self.get_sequences(), positions.series
        is_pooled = (series == UNKNOWN_SERIES) | sequences.select_until(series.clip(0), positions.origins).is_empty
        if is_pooled.any():
            codes = 0 * series if self.pooling_key is None else positions.key_codes[:, self.pooling_key].clip(0)
            has_pool = ~sequences.select_until(self.series_count + codes, positions.origins).is_empty
            series = np.where(is_pooled, self.series_count + codes * has_pool, series)
        latest = sequences.select_until(series, positions.origins)
        origins = np.where(latest.is_empty, positions.origins, latest.last_steps)
        return VisibleHistory(self, series, positions.steps, origins, latest, is_pooled)

    def get_sequences(self, period: int = 1, by_condition: bool = False) -> Sequences:
        """Return the targets, grouped by series, by phase of `period` and optionally by condition."""
        if (period, by_condition) not in self._sequences:
            groups = self.combine_groups(self.series, self.steps, period, self.conditions if by_condition else None)
            is_plain = period == 1 and not by_condition
            columns = [self.targets, *(self.covariates.values() if is_plain else ())]
            values = np.array(columns, float).T
            self._sequences[period, by_condition] = Sequences.from_observations(groups, self.steps, values)
        return self._sequences[period, by_condition]

    def get_seasonal_expectations(self, period: int) -> Sequences:
        """Return, in the order of `get_sequences`, the mean of the earlier targets at each entry's phase."""
        if period not in self._expectations:
            groups = self.combine_groups(self.series, self.steps, period)
            means = self.get_sequences(period).select_until(groups, self.steps - 1).compute_mean(_EXPECTATION_PERIODS)
            values = np.where(np.isnan(means), self.targets, means)[:, None]
            self._expectations[period] = Sequences.from_observations(self.series, self.steps, values)
        return self._expectations[period]

    def combine_groups(
        self, series: np.ndarray, steps: np.ndarray, period: int, conditions: np.ndarray | None = None
    ) -> np.ndarray:
        groups = series.astype(np.int64) * period + steps % period
        if conditions is None:
            return groups
        return groups * np.prod([len(values) for values in self.condition_values.values()]) + conditions

    @cached_property
    def _sequences(self) -> dict[tuple[int, bool], Sequences]:
        return {}

    @cached_property
    def _expectations(self) -> dict[int, Sequences]:
        return {}


@dataclass(frozen=True, repr=False)
class VisibleHistory:
    observations: Observations
    series: np.ndarray  # a pooled series where `is_pooled`
    steps: np.ndarray
    origins: np.ndarray  # the latest visible step
    latest: Prefixes
    is_pooled: np.ndarray

    def select_earlier(self, step_counts: np.ndarray | int) -> Prefixes:
        """Return the history as it was `step_counts` before the origin."""
        return self.observations.get_sequences().select_until(self.series, self.origins - step_counts)

    def select_matching(self, period: int, columns: Mapping[str, np.ndarray] | None = None) -> Prefixes:
        """Return the history at each row's phase of `period` and, with the row's `columns`, in its condition."""
        stored = self.observations
        conditions = None if columns is None else encode_conditions(stored.condition_values, columns)
        groups = stored.combine_groups(self.series, self.steps, period, conditions)
        return stored.get_sequences(period, columns is not None).select_until(groups, self.origins)


def encode_conditions(condition_values: Mapping[str, np.ndarray], columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return one code for each row's combination of values in the `columns` that `condition_values` names."""
    codes = np.zeros(1, np.int64)
    for name, values in condition_values.items():
        codes = codes * len(values) + np.searchsorted(values, columns[name]).clip(max=len(values) - 1)
    return codes
