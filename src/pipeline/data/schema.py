"""Column types, which are fixed at training, and the parsing of cells into values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config.types import Role
from pipeline.errors import InputError
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.dates import Calendar, infer_day_first, parse_dates
from pipeline.parsing.decimal_separator import collect_evidence
from pipeline.parsing.numbers import AmbiguousError, DecimalSeparator
from pipeline.parsing.quantities import Notation, parse_numbers
from pipeline.parsing.strings import Matching, to_categories
from pipeline.utils.serialization import Stored

Values = dict[str, np.ndarray]  # float64, datetime64 or strings, by column
# These differ between runs on a growing table, without changing how its cells are read.
_DESCRIPTIVE_FIELDS: Any = {
    "reason": True,
    "matching": True,
    "notation": {"scale"},
    "calendar": {"span", "is_date_only"},
}


class Column(Stored):
    """A column's role, and the format that was inferred in training."""

    name: str
    role: Role
    reason: str = ""
    decimal: DecimalSeparator | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    notation: Notation | None = None  # of a number
    calendar: Calendar | None = None  # of a date
    matching: Matching = "format_2"  # which categories get the same row hash
    invalid_is_missing: bool = False  # Training had too many different invalid cells to list under `missing`.

    def parse(self, table: Table) -> tuple[np.ndarray, list[Any]]:
        """Return the column's values in `table`, and the distinct cells that are invalid for its role."""
        name, hints = table.require_column(self.name, "required by the model"), table.format_hints
        cells = table.get_cells(name)
        na_values = (*self.missing, *hints.reading.missing) if hints else self.missing
        if self.role not in ("number", "date"):
            return to_categories(cells, na_values), []
        with locate_ambiguity(self.name, table):
            if self.role == "date":
                calendar = (self.calendar or Calendar()).with_options(hints.reading) if hints else self.calendar
                values, invalid_values = parse_dates(
                    cells, self._resolve_day_first(table, name, cells), na_values, calendar
                )
            else:
                notation = self.notation
                if hints and hints.reading.clock:
                    notation = (notation or Notation()).model_copy(update={"clock": hints.reading.clock})
                values, invalid_values = parse_numbers(
                    cells, self._resolve_decimal_separator(table, name, cells), na_values, notation
                )
        return values, [] if self.invalid_is_missing else invalid_values

    def read(self, table: Table) -> np.ndarray:
        """Return the column's values in `table`. Raise `InputError` with the row number for an invalid cell."""
        values, invalid_values = self.parse(table)
        self.reject_invalid_cells(invalid_values, table)
        return values

    def has_same_format(self, other: Column) -> bool:
        """Return whether `other` parses cells to the same values, so that its parsed values can be reused."""
        return self.model_dump(exclude=_DESCRIPTIVE_FIELDS) == other.model_dump(exclude=_DESCRIPTIVE_FIELDS)

    def reject_invalid_cells(self, invalid_values: list[Any], table: Table) -> None:
        """Raise `InputError` for the first of `invalid_values`, if any, with its row in `table`."""
        if not invalid_values:
            return
        cells = table.get_cells(table.find_column(self.name))
        row = next(row for row, cell in cells.dropna().items() if str(cell) == str(invalid_values[0]))
        unit = f" in {self.notation.unit}" if self.notation and self.notation.unit else ""
        hint = "Correct it, or list it under `missing`."
        if str(invalid_values[0]).strip() == self.name:
            hint = f"If the table starts there, set `header_row` to {row}."
        elif self.notation and self.notation.clock is None and str(invalid_values[0]).count(":") == 2:
            hint = 'The training times had an ambiguous format: retrain with `clock` set to "h:m" or "m:s".'
        raise InputError(
            f"Column {self.name!r} must hold {self.role}s{unit}, but {table.describe_row(row)} has "
            f"{str(invalid_values[0])[:60]!r}. {hint}"
        )

    def _resolve_decimal_separator(self, table: Table, name: Any, cells: pd.Series) -> DecimalSeparator | None:
        if cells.dtype.kind != "O":
            return "."
        if table.format_hints:
            if self._has_format_2_thousands(table, table.format_hints):
                return ","
            scale = self.notation.scale if self.notation else None
            return table.format_hints.get_decimal_separator(
                name, table.frame, self.decimal, scale.has_thousands if scale else None
            )
        evidence = collect_evidence(cells)
        if self.decimal != ",":
            return None if evidence.proven == "," and evidence.ambiguous[","] else self.decimal
        # Programs write decimal points regardless of the training file, so any point makes a comma ambiguous.
        return None if (evidence.ambiguous["."] or evidence.proofs["."]) and evidence.proven != "," else ","

    def _has_format_2_thousands(self, table: Table, hints: FormatHints) -> bool:
        """Return whether a model of format 1 or 2 was trained on this column's points as thousands separators.

        Those formats took decimal commas from text columns too, and such a model must get the values that it learned.
        """
        if (self.matching, self.decimal, hints.separator, hints.reading.decimal) != ("format_2", ",", ",", None):
            return False
        return {collect_evidence(cells).proven for _, cells in table.frame.items()} - {None} == {","}

    def _resolve_day_first(self, table: Table, name: Any, cells: pd.Series) -> bool | None:
        """Return the date order of the settings or of training; None if `cells` contradict that of training."""
        if table.format_hints and table.format_hints.reading.day_first is not None:
            return table.format_hints.reading.day_first
        if self.day_first is None:
            return table.format_hints.is_day_first(name, table.frame) if table.format_hints else None
        return self.day_first if infer_day_first(cells) in (None, self.day_first) else None


@contextmanager
def locate_ambiguity(column: str, table: Table) -> Iterator[None]:
    """Translate `AmbiguousError` into an `InputError` that names `column` and `table`."""
    try:
        yield
    except AmbiguousError as error:
        raise InputError(f"In column {column!r} of {table.label}, {error}") from None


def take_rows(values: Values, rows: np.ndarray) -> Values:
    return {name: column[rows] for name, column in values.items()}


def to_epoch_days(dates: np.ndarray) -> np.ndarray:
    """Return `dates` as days since 1970-01-01, with NaN for missing values."""
    return (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
