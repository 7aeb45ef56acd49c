"""Detection of a table's time column, and the choice of its forecast horizon."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.config.durations import get_days_per_unit
from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset, reject_missing_values
from pipeline.data.date_parts import SEPARATOR, find_date_parts
from pipeline.data.schema import Column, to_epoch_days
from pipeline.data.training_set import subsample
from pipeline.data.type_inference import GIVEN_REASON, read_typed_column
from pipeline.errors import InputError
from pipeline.parsing.strings import normalize_name

_MAX_MISSING_FRACTION = 0.05  # A column with more missing values is not the rows' event time.
_MIN_TIMES = 8  # Fewer distinct times cannot form folds and a test period.
_MIN_SORTED_FRACTION = 0.9
_ROWS_PER_OUTLIER = 1_000
# Irregular dates over a longer span are more likely an attribute that the rows are sorted by.
_MAX_EVENT_DAYS = 20 * 365
_SAMPLE_ROWS, _MAX_COLUMNS, _MAX_LEVELS = 10_000, 40, 20
_MIN_Z_SCORE, _MIN_EFFECT_SIZE = 4.0, 0.01  # standard errors, and a fraction of the residual variance
_HORIZONS_PER_SPAN = 40  # Five test periods of this length are an eighth of the table.
_STANDARD_HORIZONS = np.array([1 / 1440, 1 / 144, 1 / 24, 1 / 4, 1, 3, 7, 14, 28, 91, 182, 365])  # days
# Names of dates that are an attribute of a row's entity, not its event time.
_ATTRIBUTE_NAME = re.compile(
    r"birth|\b(dob|born|bday|hired?|hiring|join(ed|ing)?|since|built|founded|established|expir\w*|sign ?up)\b"
    r"|geburt|naissance|nacimiento"
)
_EVENT_NAME = re.compile(
    r"^(date|datum|datetime|timestamp|time|day|week|month|period)$|\b(sale|sold|order|transaction)"
)


@dataclass(frozen=True, repr=False)
class TimeAxis:
    column: str
    times: np.ndarray  # days since 1970 for dates, else the column's own numbers
    horizon: float  # in the same unit
    is_date: bool
    reason: str

    @property
    def horizon_text(self) -> str:
        if not self.is_date:
            return f"{self.horizon:g}"
        per_day, unit = (
            (1, "day") if self.horizon >= 1 else (24, "hour") if self.horizon >= 1 / 24 else (1440, "minute")
        )
        count = round(self.horizon * per_day, 2)
        return f"{count:g} {unit}{'s' * (count != 1)}"


def find_time_axis(data: Dataset, settings: Settings, earlier_column: str | None = None) -> TimeAxis | None:
    """Return the time axis from `settings`, else the champion's `earlier_column`, else one inferred from `data`."""
    if settings.data.split not in (None, "time") or (
        settings.data.group and not (settings.data.split or settings.data.time)
    ):
        return None
    if settings.data.time:
        return _read_time_axis(data, settings.data.time, settings)
    dates = {c.name: _to_utc_days(c, data.values[c.name], data) for c in data.features if c.role == "date"}
    excluded = [column.name for column in data.columns if column.role == "unused" and column.reason == GIVEN_REASON]
    combined = find_date_parts(data.table, [data.target.name, *excluded])
    combined_days = {name: to_epoch_days(values) for name, values in combined.items()}
    for name, days in (dates | combined_days).items():
        # One atypical run must not change the split method.
        if earlier_column and normalize_name(name) == normalize_name(earlier_column):
            return _build_time_axis(name, days, True, "an earlier run was split by it", settings)
    for candidates in (dates, combined_days):
        usable = {name: days for name, days in candidates.items() if np.isnan(days).mean() <= _MAX_MISSING_FRACTION}
        evidence = {name: list(_collect_time_evidence(name, days, data)) for name, days in usable.items()}
        if any(evidence.values()):
            name = max(evidence, key=lambda name: len(evidence[name]))
            return _build_time_axis(name, usable[name], True, "; ".join(evidence[name]), settings)
    options = settings.data
    if options.split != "time" and not (options.horizon or options.series or options.past_covariates):
        return None
    if len(dates or combined) != 1:
        raise InputError(f"A split by time requires one date column, but got {len(dates or combined)}. Set `time`.")
    return _read_time_axis(data, next(iter(dates or combined)), settings)


def get_trimmed_range(times: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the maximum of `times`, ignoring a few possibly misdated rows at each end."""
    trim_count = min(max(len(times) // _ROWS_PER_OUTLIER, 1), (len(times) - 1) // 2)
    partitioned = np.partition(times, [trim_count, -1 - trim_count])
    return float(partitioned[trim_count]), float(partitioned[-1 - trim_count])


def _read_time_axis(data: Dataset, name: str, settings: Settings) -> TimeAxis:
    if data.table.find_column(name) is None:
        for combined_name, values in find_date_parts(data.table, [data.target.name]).items():
            if normalize_name(combined_name) == normalize_name(name):
                reject_missing_values(values, "time", combined_name, data.table)
                return _build_time_axis(combined_name, to_epoch_days(values), True, "as set", settings)
    column_name = data.table.require_column(name, "the `time`")
    feature = next((column for column in data.features if column.name == column_name), None)
    if feature and feature.role in {"date", "number"}:
        column, values = feature, data.values[feature.name]
    else:
        column, values, _ = read_typed_column(data.table, column_name, None, settings.reading.missing)
    if column.role not in {"date", "number"}:
        raise InputError(f"The `time` column {column_name!r} must hold dates or numbers, not {column.role} values.")
    reject_missing_values(values, "time", column_name, data.table)
    is_date = column.role == "date"
    return _build_time_axis(
        column.name, _to_utc_days(column, values, data) if is_date else values, is_date, "as set", settings
    )


def _to_utc_days(column: Column, values: np.ndarray, data: Dataset) -> np.ndarray:
    """Return the `values` of a date column as days since 1970, in UTC if they are local times with offsets."""
    if column.calendar and column.calendar.local_offsets and column.calendar.zone != "+00:00":
        # Times without an offset among several offsets have no UTC time, so the clock times order the rows.
        with suppress(InputError):
            values = column.model_copy(update={"calendar": column.calendar.to_utc()}).parse(data.table)[0]
    return to_epoch_days(values)


def _build_time_axis(name: str, times: np.ndarray, is_date: bool, reason: str, settings: Settings) -> TimeAxis:
    first, last = get_trimmed_range(times[~np.isnan(times)])
    margin = (last - first) / 2 or np.inf
    is_plausible = (times >= first - margin) & (times <= last + margin)
    # A row with a missing or outlying time, such as a mistyped year, gets the earliest time and is never tested.
    times = np.where(is_plausible, times, times[is_plausible].min())
    if not settings.data.horizon:
        return TimeAxis(name, times, _compute_default_horizon(times, is_date), is_date, reason)
    unit = settings.data.horizon.lstrip("0123456789. ")
    if unit and not is_date:
        raise InputError(
            f"The `time` column {name!r} is numeric, so `horizon` must be a number in its units; "
            f"got {settings.data.horizon!r}."
        )
    count = float(settings.data.horizon[: len(settings.data.horizon) - len(unit)])
    return TimeAxis(name, times, count * get_days_per_unit(unit or "d"), is_date, reason)


def _compute_default_horizon(times: np.ndarray, is_date: bool) -> float:
    """Return a fortieth of the span of `times`, at least their median step; for dates, the nearest standard period."""
    first, last = get_trimmed_range(times)
    steps = np.diff(np.unique(times))
    horizon = max((last - first) / _HORIZONS_PER_SPAN, np.median(steps) if len(steps) else 1.0)
    if not is_date:
        return float(f"{horizon:.2g}")
    return float(_STANDARD_HORIZONS[np.abs(np.log(_STANDARD_HORIZONS / horizon)).argmin()])


def _collect_time_evidence(name: str, days: np.ndarray, data: Dataset) -> Iterator[str]:
    """Yield the evidence that `days`, the values of the column `name`, are the rows' event times."""
    words = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.split(SEPARATOR)[-1]))
    present = days[~np.isnan(days)]
    distinct, counts = np.unique(present, return_counts=True)
    if len(distinct) < _MIN_TIMES or _ATTRIBUTE_NAME.search(words):
        return
    is_regular = _has_regular_frequency(distinct, counts)
    if _is_mostly_sorted(present) and (is_regular or np.ptp(np.quantile(present, [0.01, 0.99])) < _MAX_EVENT_DAYS):
        yield "the rows are in its order"
    if is_regular:
        yield "its dates are regular"
    # A smooth trend alone is no evidence, since an age gives one too; under an event's name it is.
    if _has_autocorrelated_residuals(name, days, data, include_trend=bool(_EVENT_NAME.search(words))):
        yield "residuals are autocorrelated in time, which would bias a shuffled split"


def _is_mostly_sorted(days: np.ndarray) -> bool:
    """Return whether `days` mostly ascend or mostly descend, allowing a restart for each series."""
    changes = np.sign(np.diff(days))
    return abs(changes[changes != 0].mean()) >= 2 * _MIN_SORTED_FRACTION - 1


def _has_regular_frequency(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the `distinct` dates have uniform steps and `counts`. Random dates have Poisson counts."""
    steps = np.diff(distinct)
    # Months vary in length, and weekends may be skipped.
    has_even_steps = np.mean(np.abs(steps / np.median(steps) - 1) < 0.15) >= 0.75
    median_count = np.median(counts)
    return bool(has_even_steps and np.mean(np.abs(counts - median_count) <= 0.25 * median_count**0.5) >= 0.75)


def _has_autocorrelated_residuals(name: str, days: np.ndarray, data: Dataset, include_trend: bool) -> bool:
    """Return whether the residuals of a linear fit are correlated between consecutive blocks of `days`.

    A shuffled split would then let a model infer a row's residual from its neighbors, which a forecast cannot do.
    Unless `include_trend`, a polynomial trend is removed first.
    """
    rows = subsample(_SAMPLE_ROWS, np.flatnonzero(~np.isnan(days)))
    rows = rows[np.argsort(days[rows], kind="stable")]
    position = np.linspace(-1, 1, len(rows))
    columns = [np.ones(len(rows)), *([] if include_trend else [position**power for power in range(1, 6)])]
    features = [c for c in data.features if c.name not in name.split(SEPARATOR) and c.role in {"number", "category"}]
    for column in features[:_MAX_COLUMNS]:
        values = pd.Series(data.values[column.name][rows])
        if column.role == "number":
            columns.append(values.rank(pct=True).fillna(0.5).to_numpy())
        else:
            columns += [(values == level).to_numpy(float) for level in values.value_counts().index[1:_MAX_LEVELS]]
    design = np.array(columns[: max(len(rows) // 10, 6)]).T
    y = pd.Series(data.y[rows]).rank(pct=True).to_numpy()
    residuals = y - design @ np.linalg.lstsq(design.T @ design, design.T @ y)[0]
    if residuals.std() < 1e-9:
        return False
    # Rows of one date count once: they may be one person's, under a birth date.
    date_means = pd.Series(residuals).groupby(days[rows]).mean().to_numpy()
    for block_size in (1, 8, 64):
        means = date_means[: len(date_means) // block_size * block_size].reshape(-1, block_size).mean(axis=1)
        if len(means) >= 2 * _MIN_TIMES and means.std() > 0:
            autocovariance = np.mean(means[1:] * means[:-1])
            z_score = autocovariance / np.mean(means**2) * len(means) ** 0.5
            if z_score > _MIN_Z_SCORE and autocovariance > _MIN_EFFECT_SIZE * residuals.var():
                return True
    return False
