"""Inference of the next horizon's rows: the active series with their attributes, and the steps with their calendar."""

import numpy as np
import pandas as pd

from pipeline.data.schema import take_rows
from pipeline.data.series import SeriesSchema, read_times
from pipeline.data.spelling_variants import unify_spellings
from pipeline.data.training_set import TrainingSet
from pipeline.model.explanations import Background
from pipeline.model.history.forecast_plan import ForecastPlan
from pipeline.model.history.series_index import SeriesIndex

_MIN_ACTIVE_STEPS = 3  # A series has ended once it has missed this many steps, a seasonal period and a horizon.
_MAX_MISSING_FRACTION = 0.05  # In a column with more missing values, they are a value of their own.


def plan_forecast(rows: TrainingSet, index: SeriesIndex) -> ForecastPlan:
    """Return the plan for the horizon that follows `rows`, whose series `index` holds."""
    schema, last_step = index.series_schema, int(index.last_steps.max())
    positions = index.locate_rows(rows.values)
    assert rows.times is not None
    is_valid = schema.mask_valid_times(rows.values, rows.times) & (positions.steps <= last_step)
    order = np.flatnonzero(is_valid & (positions.series >= 0))
    order = order[np.argsort(positions.steps[order], kind="stable")]
    series, steps = positions.series[order], positions.steps[order]
    times = read_times(schema.time_columns, rows.values)[order]

    max_gap = max(_MIN_ACTIVE_STEPS, schema.horizon_steps, schema.frequency.seasonal_period)
    latest_rows = np.flatnonzero(~pd.Index(series).duplicated("last") & (steps > last_step - max_gap))
    future_times = schema.frequency.to_times(_list_future_steps(schema, steps))
    series_values, step_values, required_columns = {}, {}, []
    for column in rows.features:
        name, cells = column.name, rows.values[column.name][order]
        cells = unify_spellings(cells) if column.role == "category" else cells
        known = _select_known_rows(cells)
        if (name,) == schema.time_columns:
            step_values[name] = future_times
        elif name in schema.key_columns:
            series_values[name] = cells[latest_rows]
        elif _is_determined_by(series[known], cells[known]):
            source_rows = pd.Series(known).groupby(series[known]).max().reindex(series[latest_rows], fill_value=-1)
            series_values[name] = cells[np.where(source_rows < 0, latest_rows, source_rows)]
        elif (extended := _extend_calendar_column(cells[known], times[known], schema, future_times)) is not None:
            step_values[name] = extended
        else:
            required_columns.append(name)
    keys = pd.DataFrame({name: _to_sort_key(series_values[name]) for name in schema.key_columns})
    by_key = keys.sort_values(list(keys)).index.to_numpy() if schema.key_columns else np.arange(1)
    return ForecastPlan(
        series_values=Background.from_values(take_rows(series_values, by_key)),
        step_values=Background.from_values(step_values),
        required_columns=required_columns,
    )


def _to_sort_key(categories: np.ndarray) -> np.ndarray:
    """Return `categories` as numbers if all are numeric, so that store 10 follows store 9."""
    numbers = pd.to_numeric(categories, errors="coerce")
    return categories if np.isnan(numbers).any() else numbers


def _list_future_steps(schema: SeriesSchema, steps: np.ndarray) -> np.ndarray:
    """Return the steps of the horizon after the ascending `steps`, without the phases that the table skips."""
    end, period = steps[-1] + schema.horizon_steps, schema.frequency.seasonal_period
    usual = np.arange(steps[-1] + 1, end + period + 1)
    usual = usual[np.isin(usual % period, schema.frequency.find_usual_phases(steps))]
    return usual[: max(np.count_nonzero(usual <= end), 1)]


def _select_known_rows(cells: np.ndarray) -> np.ndarray:
    """Return the indices of the `cells` that are not missing, or all indices if missing values are frequent."""
    is_missing = pd.isna(cells)
    return np.flatnonzero(~is_missing | (is_missing.mean() > _MAX_MISSING_FRACTION))


def _is_determined_by(codes: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether rows with equal `codes` have equal `cells`."""
    cell_codes = pd.factorize(cells, use_na_sentinel=False)[0]
    return len(pd.unique(codes.astype(np.int64) * (cell_codes.max() + 1) + cell_codes)) == len(pd.unique(codes))


def _extend_calendar_column(
    cells: np.ndarray, times: np.ndarray, schema: SeriesSchema, future_times: np.ndarray
) -> np.ndarray | None:
    """Return the `cells` of `future_times` if they are a counter of time or a function of a calendar part."""
    time_codes = pd.factorize(times)[0]
    if not _is_determined_by(time_codes, cells):
        return None
    is_first = ~pd.Index(time_codes).duplicated()
    cells, times = cells[is_first], np.concatenate([times[is_first], future_times])
    counters, cycles, count = [schema.frequency.to_steps(times)], [], len(cells)
    if times.dtype.kind == "M":
        dates = pd.DatetimeIndex(times)
        week_dates = dates.isocalendar()
        cycles = [dates.day_of_week, 60 * dates.hour + dates.minute, dates.quarter, dates.month, dates.day]
        cycles += [week_dates["week"], dates.day_of_year]
        counters += [dates.year, week_dates["year"], dates.hour, *cycles]
    for counter in (np.asarray(part, float) for part in counters if cells.dtype.kind == "f"):
        if np.ptp(cells - counter[:count]) == 0:
            return counter[count:] + cells[0] - counter[0]
    for cycle in (np.asarray(part, np.int64) for part in cycles):
        # Each value of the part must recur at another time, or any column would be a function of it.
        is_repeated = count >= 2 * len(pd.unique(cycle[:count]))
        if is_repeated and np.isin(cycle[count:], cycle[:count]).all() and _is_determined_by(cycle[:count], cells):
            known, first_rows = np.unique(cycle[:count], return_index=True)
            return cells[first_rows[np.searchsorted(known, cycle[count:])]]
    return None
