"""Inference of a training column's format: its decimal separator, unit, calendar and time zone."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pipeline.config.settings import ReadOptions
from pipeline.data.schema import Column, locate_ambiguity
from pipeline.errors import format_list
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.dates import infer_calendar, parse_dates
from pipeline.parsing.quantities import infer_notation

# Two-digit years in this range have a conventional century. Outside it, the inferred century gets a warning.
_CONVENTIONAL_YEARS = range(1969, 2041)


class InferredColumn(NamedTuple):
    column: Column
    values: np.ndarray
    invalid_values: list[Any]  # the distinct cells that are invalid for the role
    inconvertible_cells: pd.Series | None = None  # the cells whose unit does not convert to the column's
    warning: str = ""


def infer_format(column: Column, table: Table, name: Any) -> InferredColumn:
    """Infer the format of `column`, which has only a role, from the column `name` of `table`."""
    hints = table.format_hints or FormatHints(ReadOptions())
    with locate_ambiguity(column.name, table):
        if column.role == "number":
            return _infer_number_column(column, table, name, hints)
        if column.role == "date":
            return _infer_date_column(column, table, name, hints)
    return InferredColumn(column, *column.parse(table))


def format_units(column: Column) -> str:
    """Format the mutually inconvertible units of the number column `column` for a message."""
    assert column.notation is not None
    return format_list(
        repr(unit) if unit else "unitless numbers" for unit in (column.notation.unit, *column.notation.apart)
    )


def _infer_number_column(column: Column, table: Table, name: Any, hints: FormatHints) -> InferredColumn:
    cells = table.get_cells(name)
    decimal = hints.get_decimal_separator(name, table.frame) if cells.dtype.kind == "O" else "."
    values, invalid_values, notation, is_inconvertible = infer_notation(
        cells, decimal, column.missing, hints.reading.clock
    )
    notes = [notation.unit and f"in {notation.unit}", notation.clock == "m:s" and "1:30 is minutes and seconds"]
    update = {"decimal": decimal, "notation": notation, "reason": _extend_reason(column, notes)}
    inconvertible_cells = cells[is_inconvertible] if notation.apart else None
    return InferredColumn(column.model_copy(update=update), values, invalid_values, inconvertible_cells)


def _infer_date_column(column: Column, table: Table, name: Any, hints: FormatHints) -> InferredColumn:
    calendar, years = infer_calendar(table.get_cells(name), hints.reading, column.missing)
    century_note = years and f"two-digit years are read as {years[0]} to {years[-1]}"
    reason = _extend_reason(column, [calendar.numbers and f"written as {calendar.numbers}", century_note])
    column = column.model_copy(
        update={"day_first": hints.is_day_first(name, table.frame), "calendar": calendar, "reason": reason}
    )
    values, invalid_values = parse_dates(table.get_cells(name), column.day_first, column.missing, calendar)
    if len(present := values[~np.isnat(values)]):
        is_date_only = bool((present == present.astype("datetime64[D]")).all())
        observed = {"span": (str(present.min()), str(present.max())), "is_date_only": is_date_only}
        column = column.model_copy(update={"calendar": calendar.model_copy(update=observed)})
    is_century_known = hints.reading.first_year or all(year in _CONVENTIONAL_YEARS for year in years)
    warning = f"In column {column.name!r}, {century_note}. For another century, set `first_year`."
    return InferredColumn(column, values, invalid_values, warning="" if is_century_known else warning)


def _extend_reason(column: Column, notes: list[Any]) -> str:
    return "; ".join(filter(None, [column.reason, *notes]))
