"""The split of a dataset into training rows and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset
from pipeline.data.date_parts import find_date_parts
from pipeline.data.entities import ENTITY_REFIT_COST, find_entity_column, format_group_option
from pipeline.data.folds import assign_periods, hold_out_groups, mask_last_horizon
from pipeline.data.near_copies import cluster_near_copies
from pipeline.data.row_hashing import RowKey, TrainingRowHashes, find_missing_columns, hash_rows
from pipeline.data.row_keys import build_id_key, build_training_set, choose_row_key, compute_row_ids
from pipeline.data.series_inference import apply_series_settings
from pipeline.data.split_record import SplitRecord
from pipeline.data.time_axis import TimeAxis, find_time_axis
from pipeline.data.training_set import TrainingSet
from pipeline.data.type_inference import read_typed_column
from pipeline.errors import InputError, format_list
from pipeline.metrics.definitions import get_configured_metric
from pipeline.metrics.uncertainty import MIN_GROUPS

MIN_TRAINING_ROWS = 20
_MAX_TEST_PERIODS = 5  # Each costs a fit; with fewer, one or two atypical periods would dominate the test metrics.
_MIN_PERIOD_ROWS = 20


@dataclass(frozen=True, repr=False)
class Split:
    method: str
    reason: str  # a sentence on how the rows were split, and why
    all_data: TrainingSet
    train_rows: np.ndarray
    test_periods: list[np.ndarray]  # Each is scored by models fitted on all earlier rows. One, unless by time.
    identities: dict[RowKey, np.ndarray]  # each row's hash, by the key of rows and then, if any, that of groups
    time_axis: TimeAxis | None
    warnings: list[str]
    unscored_rows: np.ndarray  # on neither side, so that a split by time separates groups; the refit includes them
    data: Dataset  # as modeled: the key columns of its series are categories, and past covariates are no features
    without_test_source: Split | None = None  # if the test rows are those of `test_source`, the split before that

    @property
    def key(self) -> RowKey:
        """The columns that identify rows. Later runs of the same registered model reuse them."""
        return next(iter(self.identities))

    @property
    def ids(self) -> np.ndarray:
        return self.identities[self.key]

    @cached_property
    def test_rows(self) -> np.ndarray:
        return np.concatenate(self.test_periods)

    @property
    def test_period_indices(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.test_periods)), [len(rows) for rows in self.test_periods])

    @cached_property
    def train(self) -> TrainingSet:
        return self.all_data.take(self.train_rows)

    @cached_property
    def entity_column(self) -> str | None:
        """The column of a repeated entity whose rows are on both sides of the split, if there is one."""
        return None if len(self.identities) > 1 else find_entity_column(self.train)

    @property
    def refit_count(self) -> int:
        """The cost of the fits that follow model selection, in fits on all rows."""
        return len(self.test_periods) + ENTITY_REFIT_COST * bool(self.entity_column)

    def get_group_warnings(self) -> list[str]:
        """Return a warning for `entity_column`, for a caller that trains no model to measure its effect."""
        if not (name := self.entity_column):
            return []
        return [
            f"Column {name!r} has repeated values whose rows have correlated targets. If the model will predict rows "
            f"with unseen values, use {format_group_option(name)}."
        ]

    def get_fit_rows(self, period: int) -> np.ndarray:
        """Return the training rows for test period `period`; for the index after the last, the rows of the refit."""
        if not period:
            return self.train_rows
        earlier_periods = [] if self.without_test_source else self.test_periods[:period]
        rows = np.sort(np.concatenate([self.train_rows, self.unscored_rows, *earlier_periods]))
        if self.all_data.separates_groups and period < len(self.test_periods):
            groups, times = self.all_data.groups, self.all_data.times
            assert times is not None
            is_tested = np.isin(groups[rows], groups[np.concatenate(self.test_periods[period:])])
            return rows[(times[rows] < times[self.test_periods[period]].min()) & ~is_tested]
        return rows

    def find_related_test_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return a mask of the test rows that are in `mask`, or are copies of such a row, or share its group."""
        return np.isin(self.all_data.groups[self.test_rows], self.all_data.groups[mask])

    def to_record(self) -> SplitRecord:
        time_column = self.time_axis.column if self.time_axis else None
        return SplitRecord.from_groups(self.identities, self.all_data.groups, time_column)

    def get_training_hashes(self, rows: np.ndarray) -> tuple[TrainingRowHashes, ...]:
        """Return the hashes of `rows` under each key, which a model stores to recognize its training rows."""
        return tuple(
            TrainingRowHashes(key=key, hashes=np.unique(hashes[rows])) for key, hashes in self.identities.items()
        )


def split_rows(
    data: Dataset,
    settings: Settings,
    earlier_keys: Sequence[RowKey] = (),
    earlier_time: str | None = None,
    earlier_ids: tuple[np.ndarray, np.ndarray] | None = None,
    record: SplitRecord | None = None,
) -> Split:
    """Split `data`, reusing `earlier_keys` and the time column `earlier_time` if the table still has their columns.

    `earlier_ids` are the IDs of an earlier run's rows and of its test rows. A new near-copy joins the side of those.
    With `record`, the key, the time column and the near-copies are those of the recorded split.
    """
    if record:
        settings, earlier_keys, earlier_time = record.disable_time_detection(settings), [record.key], record.time_column
    if data.test_table is not None:  # `append_test_source` adds the test rows.
        settings = settings.with_values(test_size=0)
    get_configured_metric(settings.modeling).check_target(data.target.name, data.y, data.table.frame.index.to_numpy())
    time_axis = find_time_axis(data, settings, earlier_time)
    method = "time" if time_axis else settings.data.split or "hash"
    method = "group" if method == "hash" and settings.data.group else method
    key, ids, warnings = _identify_rows(data, settings, earlier_keys)
    groups, identities = ids, {key: ids}
    if not time_axis:
        groups = cluster_near_copies(data, key, ids, _mask_stable_rows(ids, earlier_ids, settings))
        groups = record.restore_groups(ids, groups) if record else groups
    copy_count = np.count_nonzero(groups != ids)
    if settings.data.group or method == "group":
        if not settings.data.group:
            raise InputError("`split` is 'group', but `group` is not set. Set it to a column name.")
        name = data.table.require_column(settings.data.group, "the `group`")
        column, group_values, _ = read_typed_column(data.table, name, "category", settings.reading.missing)
        groups = np.where(pd.isna(group_values), groups, hash_rows({column.name: group_values}))
        identities[column,] = groups

    data, series = apply_series_settings(data, time_axis, settings)
    all_data = replace(build_training_set(data, groups), series=series)
    if time_axis:
        # Without a refit, the horizon is the whole test period.
        horizon = (series.axis_horizon if series else time_axis.horizon) if settings.modeling.refit else np.inf
        all_data = replace(all_data, times=time_axis.times, horizon=horizon, separates_groups=bool(settings.data.group))
        test_periods = _select_test_periods(time_axis.times, horizon, settings)
    elif method == "order":
        first_occurrences = pd.Series(np.arange(len(groups))).groupby(groups).transform("min").to_numpy()
        test_periods = _select_test_periods(first_occurrences, np.inf, settings)
    else:
        test_periods = [np.flatnonzero(groups / 2.0**64 < settings.data.test_size)]
    test_rows = np.concatenate(test_periods)
    train_rows = np.setdiff1d(np.arange(len(ids)), test_rows, assume_unique=True)
    unscored_rows = np.empty(0, int)
    if all_data.separates_groups and len(test_rows):
        train_rows, test_periods = _separate_groups(all_data, train_rows, settings)
        test_rows = np.concatenate(test_periods)
        unscored_rows = np.setdiff1d(np.arange(len(ids)), np.r_[train_rows, test_rows])
    if len(train_rows) < MIN_TRAINING_ROWS or np.ptp(data.y[train_rows]) == 0:
        raise InputError(
            f"The split by {method} leaves {len(train_rows)} training rows; at least {MIN_TRAINING_ROWS} with a "
            "non-constant target are required. Add rows, or lower `test_size`."
        )
    warnings += _check_test_set_size(method, groups[test_rows], settings)
    reason = _describe_split(method, time_axis, len(test_periods), data, settings)
    if series:
        reason += f" {series.describe()}"
    if settings.data.group and method != "group":
        reason += f" No value of {settings.data.group!r} is on both sides."
    elif copy_count and not settings.data.group:
        reason += f" {copy_count:,} rows are near-copies of another row, and stay on its side."
    return Split(
        method, reason, all_data, train_rows, test_periods, identities, time_axis, warnings, unscored_rows, data
    )


def _identify_rows(
    data: Dataset, settings: Settings, earlier_keys: Sequence[RowKey]
) -> tuple[RowKey, np.ndarray, list[str]]:
    """Return the row key, the rows' hashes and warnings. The key is from `id`, else `earlier_keys`, else inferred."""
    usable_keys = [key for key in earlier_keys if not find_missing_columns(key, data.table)]
    if settings.data.id or usable_keys:
        key = build_id_key(data, settings.data.id) if settings.data.id else tuple(usable_keys[0])
        return key, compute_row_ids(key, data), []
    names = format_list(map(repr, find_missing_columns(earlier_keys[0], data.table))) if earlier_keys else None
    return *choose_row_key(data), [f"Row key columns {names} are absent, so the rows are split anew."] if names else []


def _mask_stable_rows(
    ids: np.ndarray, earlier_ids: tuple[np.ndarray, np.ndarray] | None, settings: Settings
) -> np.ndarray | None:
    """Return a mask of the earlier run's rows whose own ID gives the side that they had in that run."""
    if earlier_ids is None:
        return None
    was_in_table, was_tested = (pd.Index(ids).isin(previous_ids) for previous_ids in earlier_ids)
    return was_in_table & (was_tested == (ids / 2.0**64 < settings.data.test_size))


def _separate_groups(
    all_data: TrainingSet, earlier_rows: np.ndarray, settings: Settings
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the training rows and test periods of a split by time in which no group is on both sides."""
    assert all_data.times is not None
    is_earlier = np.isin(np.arange(len(all_data)), earlier_rows)
    is_held_out = hold_out_groups(
        all_data.groups, is_earlier, ~is_earlier, all_data.groups / 2.0**64 < settings.data.test_size
    )
    test_periods = _divide_into_periods(np.flatnonzero(~is_earlier & is_held_out), all_data.times, all_data.horizon)
    return np.flatnonzero(is_earlier & ~is_held_out), test_periods


def _select_test_periods(times: np.ndarray, horizon: float, settings: Settings) -> list[np.ndarray]:
    """Return the rows of the last few horizons, oldest first, within the latest `test_size` of `times`."""
    fractions = [1 - settings.data.test_size] if settings.data.test_size else []
    return _divide_into_periods(np.flatnonzero(assign_periods(times, fractions) > 0), times, horizon)


def _divide_into_periods(rows: np.ndarray, times: np.ndarray, horizon: float) -> list[np.ndarray]:
    """Return the last few horizons of `rows`, oldest first."""
    periods: list[np.ndarray] = []
    while len(periods) < _MAX_TEST_PERIODS and (not periods or len(rows) >= _MIN_PERIOD_ROWS):
        is_latest = mask_last_horizon(times[rows], horizon, _MIN_PERIOD_ROWS)
        periods.insert(0, rows[is_latest])
        rows = rows[~is_latest]
    return periods


def _check_test_set_size(method: str, test_groups: np.ndarray, settings: Settings) -> list[str]:
    """Return a warning if `test_groups`, the group of each test row, are too few for the gate."""
    if settings.data.test_size and not len(test_groups):
        return [f"The split by {method} produced no test rows, so no model can be promoted. Raise `test_size`."]
    if settings.data.group and method != "time" and 0 < (group_count := len(pd.unique(test_groups))) < MIN_GROUPS:
        return [
            f"The test set has {group_count} groups, and the gate needs {MIN_GROUPS} to replace a champion. "
            "Raise `test_size`, or promote manually."
        ]
    return []


def _describe_split(
    method: str, time_axis: TimeAxis | None, period_count: int, data: Dataset, settings: Settings
) -> str:
    if time_axis:
        summary = f"Split by time, on {time_axis.column!r}: {time_axis.reason}."
        if not settings.modeling.refit:
            return summary
        periods_text = "the last period" if period_count == 1 else f"each of the last {period_count} periods"
        return (
            f"{summary} The horizon is {time_axis.horizon_text}; {periods_text} is predicted from all rows before it."
        )
    date_names = [repr(column.name) for column in data.features if column.role == "date"]
    date_names += map(repr, find_date_parts(data.table))
    if method == "hash" and date_names and not settings.data.split:
        return (
            f"Split by hash: no evidence that {format_list(date_names)} is the event time of the rows. "
            "If it is, set `time`."
        )
    return f"Split by {method}."
