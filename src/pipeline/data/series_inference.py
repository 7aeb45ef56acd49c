"""Inference of a table's regular time series, and the roles that its key columns and past covariates then get."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset
from pipeline.data.date_parts import SEPARATOR
from pipeline.data.frequency import Frequency, propose_frequencies
from pipeline.data.row_hashing import hash_rows
from pipeline.data.schema import Column, take_rows
from pipeline.data.series import MIN_SERIES_DENSITY, MIN_SERIES_LENGTH, SeriesSchema, mask_valid_times, read_times
from pipeline.data.spelling_variants import unify_spellings
from pipeline.data.time_axis import TimeAxis
from pipeline.data.type_inference import GIVEN_REASON, read_typed_column
from pipeline.errors import InputError, format_list

KEY_REASON = "identifies a series"
PAST_COVARIATE_REASON = "a past covariate"

_MIN_UNIQUE_FRACTION = 0.98  # A clock change or a correction duplicates a few times.
_MIN_TIMES = 16
_MAX_STEP_DEVIATION = 0.25
_MAX_KEY_COLUMNS = 6
_SAMPLE_ROWS = 100_000  # the latest ones


def apply_series_settings(
    data: Dataset, time_axis: TimeAxis | None, settings: Settings
) -> tuple[Dataset, SeriesSchema | None]:
    """Return `data` with its key columns as categories and without past covariates as features, and its series."""
    given_keys = settings.data.series and _resolve_columns(data, settings.data.series, "series")
    covariate_names = _resolve_columns(data, settings.data.past_covariates, "past_covariates")
    time_columns = _get_time_columns(data, time_axis) if time_axis else ()
    if (given_keys or covariate_names) and not time_columns:
        setting = "series" if given_keys else "past_covariates"
        raise InputError(f"`{setting}` requires a split by a time column that is also a feature. Set `time`.")
    if reused := [name for name in covariate_names if name in (*time_columns, *(given_keys or ()))]:
        raise InputError(f"{reused[0]!r} is the time or a `series` column, so it cannot be in `past_covariates`.")
    if not (time_axis and time_columns):
        return data, None
    past_covariates = tuple(c for c in data.features if c.name in covariate_names and c.role == "number")
    unused = {name: Column(name=name, role="unused", reason=PAST_COVARIATE_REASON) for name in covariate_names}
    data = replace(data, columns=[unused.get(column.name, column) for column in data.columns])
    data = _convert_to_keys(data, given_keys or (), settings)
    if settings.data.group and given_keys is None:  # The tested groups have no history.
        return data, None
    if not (structure := _find_structure(data, time_axis, time_columns, given_keys)):
        if given_keys:
            raise InputError(
                f"The `series` columns {format_list(map(repr, given_keys))} and the time {time_axis.column!r} do not "
                "identify each row at a regular step. Add the missing key columns, or aggregate to one row per step."
            )
        return data, None
    frequency, keys = structure
    data = _convert_to_keys(data, keys, settings)
    schema = SeriesSchema(
        key_columns=keys,
        time_columns=time_columns,
        frequency=frequency,
        horizon_steps=max(math.floor(time_axis.horizon / frequency.axis_length + 0.1), 1),
        series_count=len(pd.DataFrame({name: unify_spellings(data.values[name]) for name in keys}).drop_duplicates())
        or 1,
        past_covariates=past_covariates,
    )
    return data, schema


def _resolve_columns(data: Dataset, names: tuple[str, ...], setting: str) -> tuple[str, ...]:
    """Return the names of the columns of `data` that `names`, the value of `setting`, refer to."""
    by_source_name = {data.table.find_column(column.name): column for column in data.columns}
    columns = [by_source_name.get(data.table.require_column(name, f"in `{setting}`")) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column is None or (column.role == "unused" and column.reason == GIVEN_REASON):
            raise InputError(f"{name!r} is in `{setting}`, but it is a target or is excluded from the features.")
    return tuple(dict.fromkeys(column.name for column in columns if column))


def _get_time_columns(data: Dataset, time_axis: TimeAxis) -> tuple[str, ...]:
    """Return the feature columns from which a model can read the time of a row, or none if it cannot."""
    names = (time_axis.column,) if time_axis.column in data.values else tuple(time_axis.column.split(SEPARATOR))
    return names if all(name in data.values for name in names) else ()


def _convert_to_keys(data: Dataset, names: tuple[str, ...], settings: Settings) -> Dataset:
    columns, values = [], dict(data.values)
    for column in data.columns:
        if column.name in names and column.role != "category":
            name = data.table.find_column(column.name)
            column, values[column.name], _ = read_typed_column(data.table, name, "category", settings.reading.missing)
        columns.append(column.model_copy(update={"reason": KEY_REASON}) if column.name in names else column)
    return replace(data, columns=columns, values=values)


def _find_structure(
    data: Dataset, time_axis: TimeAxis, time_columns: tuple[str, ...], given_keys: tuple[str, ...] | None
) -> tuple[Frequency, tuple[str, ...]] | None:
    """Return the finest frequency at which key columns make the rows unique, and those columns."""
    times = read_times(time_columns, data.values)
    rows = np.flatnonzero(mask_valid_times(times, time_axis.times))
    distinct, counts = np.unique(times[rows], return_counts=True)
    if len(distinct) < _MIN_TIMES:
        return None
    sampled_count = max(np.searchsorted(counts[::-1].cumsum(), _SAMPLE_ROWS), _MIN_TIMES)
    rows = rows[times[rows] >= distinct[-sampled_count]]
    if counts.max() > 1:  # The exact copies of a repeated load count once.
        rows = rows[~pd.Index(hash_rows(take_rows(data.values, rows))).duplicated()]
    candidates = {
        column.name: _encode_key(column, data.values[column.name][rows])
        for column in sorted(data.features, key=lambda column: (column.role == "number", column.name))
        if (column.name in given_keys if given_keys is not None else _can_be_key(column, data.values[column.name]))
        and column.name not in time_columns
    }
    for frequency in propose_frequencies(times[rows]):
        time_codes = np.unique(frequency.to_steps(times[rows]), return_inverse=True)[1]
        keys = _select_keys(time_codes, candidates) if given_keys is None else list(candidates)
        series = _combine_codes([candidates[name] for name in keys], len(rows))
        unique_fraction, density = _measure_series(time_codes, series)
        is_plausible = density >= MIN_SERIES_DENSITY and len(rows) >= MIN_SERIES_LENGTH * (series.max() + 1)
        is_plausible = is_plausible and _has_whole_steps(time_axis.times[rows], series, frequency)
        if unique_fraction >= _MIN_UNIQUE_FRACTION and (is_plausible or given_keys):
            return frequency, tuple(column.name for column in data.features if column.name in keys)
    return None


def _has_whole_steps(times: np.ndarray, series: np.ndarray, frequency: Frequency) -> bool:
    """Return whether consecutive `times` of one of `series` typically lie a whole number of steps apart."""
    order = np.lexsort((times, series))
    step_counts = np.diff(times[order])[np.diff(series[order]) == 0] / frequency.axis_length
    return bool(np.median(np.abs(step_counts - step_counts.round())) <= _MAX_STEP_DEVIATION)


def _can_be_key(column: Column, values: np.ndarray) -> bool:
    if column.role == "number":
        return column.reason != GIVEN_REASON and not (values % 1 > 0).any()
    return column.role in {"category", "text"}


def _encode_key(column: Column, values: np.ndarray) -> np.ndarray:
    return pd.factorize(unify_spellings(values) if column.role == "category" else values, use_na_sentinel=False)[0]


def _select_keys(time_codes: np.ndarray, candidates: Mapping[str, np.ndarray]) -> list[str]:
    """Return the `candidates` that greedily separate the rows of each time into the densest series."""

    def measure_keys(names: list[str]) -> tuple[float, float]:
        return _measure_series(time_codes, _combine_codes([candidates[name] for name in names], len(time_codes)))

    keys: list[str] = []
    unique_fraction = measure_keys(keys)[0]
    remaining = [name for name, codes in candidates.items() if len(codes) >= MIN_SERIES_LENGTH * (codes.max() + 1)]
    while unique_fraction < 1 and len(keys) < _MAX_KEY_COLUMNS:
        measured = {name: measure_keys([*keys, name]) for name in remaining}
        # Once nearly all rows are unique, only a further series counts, not a column that splits a few duplicates.
        min_density = MIN_SERIES_DENSITY if unique_fraction < _MIN_UNIQUE_FRACTION else measure_keys(keys)[1]
        remaining = [name for name in remaining if measured[name][0] > unique_fraction]
        remaining = [name for name in remaining if measured[name][1] >= min_density]
        if not remaining:
            break
        keys.append(max(remaining, key=lambda name: measured[name][0] * measured[name][1] ** 2))
        unique_fraction = measured[keys[-1]][0]
    for name in keys[:-1]:  # A coarser column, such as a store's region, is redundant beside a later one.
        others = [key for key in keys if key != name]
        keys = others if measure_keys(others)[0] >= unique_fraction else keys
    return keys


def _combine_codes(columns: list[np.ndarray], row_count: int) -> np.ndarray:
    combined = np.zeros(row_count, np.int64)
    for codes in columns:
        combined = pd.factorize(combined * (codes.max() + 1) + codes)[0]
    return combined


def _measure_series(time_codes: np.ndarray, series: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the rows that are unique by time and `series`, and the density of the series."""
    unique_count = len(pd.unique(series * (time_codes.max() + 1) + time_codes))
    ranges = pd.Series(time_codes).groupby(series).agg(["min", "max"])
    return unique_count / len(series), unique_count / int((ranges["max"] - ranges["min"] + 1).sum())
