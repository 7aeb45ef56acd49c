"""Test rows from `test_source`. They are appended after the training rows are typed and split."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset, read_weights
from pipeline.data.exposure import check_exposure
from pipeline.data.near_copies import cluster_near_copies
from pipeline.data.row_hashing import OCCURRENCE, find_missing_columns
from pipeline.data.row_keys import choose_row_key, compute_row_ids
from pipeline.data.schema import Values
from pipeline.data.split import MIN_TRAINING_ROWS, Split
from pipeline.data.time_axis import find_time_axis
from pipeline.data.type_inference import EXPOSURE_REASON
from pipeline.errors import InputError, format_list
from pipeline.io.table import Table
from pipeline.metrics.definitions import get_configured_metric


def append_test_source(split: Split, settings: Settings) -> Split:
    """Return `split`, which has no test rows, with the rows of its dataset's `test_table` as the test rows.

    A training row that the test source repeats is fitted only in the refit, so that no test metric is in-sample.
    """
    data = split.data
    if data.test_table is None:
        return split
    combined, label = _append_rows(data, data.test_table, settings), data.test_table.label
    row_count, row_numbers = len(data.y), combined.table.frame.index.to_numpy()
    test_rows = np.arange(row_count, len(combined.y))
    identities = {split.key: compute_row_ids(split.key, combined)}
    groups = _cluster_copies(combined, data, split, identities[split.key])
    is_repeated = np.isin(groups[split.train_rows], groups[test_rows])
    warnings = [*split.warnings]
    if is_repeated.any():
        repeats = row_numbers[test_rows[np.isin(groups[test_rows], groups[split.train_rows])]]
        overlap = f"{len(repeats):,} rows of {label} also occur in the training data: rows {format_list(repeats, 20)}."
        if np.count_nonzero(~is_repeated) < MIN_TRAINING_ROWS:
            raise InputError(f"{overlap} Too few other rows remain for training. Set `test_source` to separate rows.")
        warnings.append(
            f"{overlap} The evaluated models were fitted without their {is_repeated.sum():,} copies there: "
            f"rows {format_list(row_numbers[split.train_rows[is_repeated]], 20)} of {data.table.label}."
        )
    for key in list(split.identities)[1:]:  # the key of `group`
        identities[key] = compute_row_ids(key, combined)
        groups = np.where(pd.isna(key[0].read(combined.table)), groups, identities[key])
        if shared_count := int(np.isin(groups[test_rows], groups[:row_count]).sum()):
            warnings.append(f"{shared_count:,} rows of {label} share their {key[0].name!r} with training rows.")

    time_axis = split.time_axis
    if time_axis:
        combined_axis = find_time_axis(combined, settings, time_axis.column)
        assert combined_axis is not None
        time_axis = replace(time_axis, times=np.r_[time_axis.times, combined_axis.times[test_rows]])
        if early_count := int((time_axis.times[test_rows] < time_axis.times[:row_count].max()).sum()):
            warnings.append(
                f"{early_count:,} rows of {label} precede the latest {time_axis.column!r} of the training rows, so "
                "their errors are not those of a forecast."
            )
    all_data = replace(
        split.all_data,
        values=combined.values,
        row_numbers=row_numbers,
        groups=np.r_[split.all_data.groups, groups[test_rows]],
        weights=combined.weights,
        times=time_axis.times if time_axis else None,
    )
    return replace(
        split,
        data=combined,
        method="test_source",
        reason=f"The test rows are those of {label}."
        + (" Cross-validation runs forward in time." if time_axis else ""),
        all_data=all_data,
        train_rows=split.train_rows[~is_repeated],
        unscored_rows=split.train_rows[is_repeated],
        test_periods=[test_rows],
        identities=identities,
        time_axis=time_axis,
        warnings=warnings,
        without_test_source=split,
    )


def _cluster_copies(combined: Dataset, data: Dataset, split: Split, ids: np.ndarray) -> np.ndarray:
    """Return a hash for each row of `combined` that its copies share. `ids` are the hashes under `split.key`."""
    assert data.test_table is not None
    key = split.key
    if find_missing_columns(key, data.test_table):  # An earlier run's key may name a column that is now unused.
        key = choose_row_key(data)[0]
        ids = compute_row_ids(key, combined)
    return ids if split.time_axis or OCCURRENCE in key else cluster_near_copies(combined, key, ids)


def _append_rows(data: Dataset, table: Table, settings: Settings) -> Dataset:
    """Return `data` followed by the rows of `table` that have a target, read in the formats of the training columns."""
    for setting in ("id", "group"):
        if name := getattr(settings.data, setting):
            table.require_column(name, f"the `{setting}`")
    table.require_column(data.target.name, "the target")
    warnings, is_valid = [*table.read_warnings], ~np.isnan(data.target.read(table))
    if not is_valid.any():
        raise InputError(f"The `test_source` {table.label} has no row with a value in {data.target.name!r}.")
    weights = None
    if data.weights is not None:
        weights = np.zeros(len(table))
        weights[is_valid] = read_weights(table.take(np.flatnonzero(is_valid)), settings, data.target.name)
        is_valid &= weights > 0
        weights = np.r_[data.weights, weights[is_valid]]
    if excluded_count := int((~is_valid).sum()):
        warnings.append(f"Rows of {table.label} with no target or weight 0 are excluded: {excluded_count:,} in total.")
        table = table.take(np.flatnonzero(is_valid))
    values = {column.name: column.read(table) for column in (*data.features, data.target)}
    for column in (column for column in data.features if column.reason == EXPOSURE_REASON):
        check_exposure(values[column.name], column.name, table)
    row_numbers = table.frame.index.to_numpy()
    get_configured_metric(settings.modeling).check_target(data.target.name, values[data.target.name], row_numbers)
    return replace(
        data,
        table=_concatenate_tables(data.table, table, values),
        values={  # A past covariate has no test values: it is only history.
            name: np.concatenate([cells, values.get(name, np.full(len(table), np.nan))])
            for name, cells in data.values.items()
        },
        weights=weights,
        warnings=[*data.warnings, *warnings],
        without_test_source=data,
    )


def _concatenate_tables(training_table: Table, test_table: Table, test_values: Values) -> Table:
    """Return both tables as one. The test cells are `test_values` where parsed, since its formats may differ."""
    cells: dict[object, object] = {
        name: test_table.get_cells(match).array
        for name in training_table.frame.columns
        if (match := test_table.find_column(str(name))) is not None
    }
    cells |= {training_table.find_column(name): values for name, values in test_values.items()}
    training_frame = pd.DataFrame({name: training_table.get_cells(name) for name in training_table.frame.columns})
    frame = pd.concat([training_frame, pd.DataFrame(cells, test_table.frame.index)])
    return replace(training_table, frame=frame, declared_types={})
