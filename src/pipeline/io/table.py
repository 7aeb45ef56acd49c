"""The unparsed rows of a source, with hints for parsing its ambiguous numbers and dates."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, suggest_name
from pipeline.io.arrow import to_series
from pipeline.parsing.dates import infer_day_first
from pipeline.parsing.decimal_separator import (
    SeparatorEvidence,
    choose_separator,
    collect_evidence,
    infer_file_separator,
)
from pipeline.parsing.numbers import DecimalSeparator
from pipeline.parsing.strings import normalize_name, to_category


@dataclass
class FormatHints:
    """The number and date formats of one source. Later chunks inherit the evidence from earlier ones."""

    reading: ReadOptions
    separator: str | None = None
    _evidence: dict[Any, SeparatorEvidence] = field(default_factory=dict)  # of the columns that proved a separator
    _file_separators: set[DecimalSeparator] | None = None  # the decimal separators of the numeric columns
    _day_first: dict[Any, bool] = field(default_factory=dict)

    def get_decimal_separator(
        self,
        name: Any,
        frame: pd.DataFrame,
        trained_separator: DecimalSeparator | None = None,
        has_thousands: bool | None = None,
    ) -> DecimalSeparator | None:
        """Return the decimal separator of column `name`: the setting, or else the result of `choose_separator`."""
        if self.reading.decimal:
            return self.reading.decimal
        evidence = self._evidence.get(name) or collect_evidence(frame[name])
        if evidence.proven:
            self._evidence[name] = evidence
        return choose_separator(
            evidence, lambda: self._get_file_separators(frame), self.separator, trained_separator, has_thousands
        )

    def _get_file_separators(self, frame: pd.DataFrame) -> set[DecimalSeparator]:
        if self._file_separators is None:
            self._file_separators = {
                separator for _, cells in frame.items() if (separator := infer_file_separator(cells))
            }
        return self._file_separators

    def is_day_first(self, name: Any, frame: pd.DataFrame) -> bool | None:
        """Return whether dates in column `name` start with the day: the setting, the inferred order, or None."""
        if self.reading.day_first is not None:
            return self.reading.day_first
        if name not in self._day_first and (is_day_first := infer_day_first(frame[name])) is not None:
            self._day_first[name] = is_day_first
        return self._day_first.get(name)


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame  # A file's rows are indexed by their row number there.
    label: str = "the input"
    format_hints: FormatHints | None = None  # None for in-memory rows, which use the training data's formats.
    read_summary: str = ""
    read_warnings: tuple[str, ...] = ()  # warnings about dropped or suspicious rows, columns and files
    files: tuple[tuple[int, str], ...] = ()  # the row number offset and the name of each file
    declared_types: Mapping[str, pa.DataType] = field(default_factory=dict)  # by column name, if there is a schema

    def __len__(self) -> int:
        return len(self.frame)

    def describe_row(self, row: Any) -> str:
        """Return the location of `row` for a message, such as "row 7 of sales.csv"."""
        if not self.files:
            return f"row {row} of {self.label}"
        offset, name = self.files[bisect_left(self.files, row, key=lambda file: file[0]) - 1]
        return f"row {row - offset} of {name}"

    def take(self, rows: np.ndarray) -> Table:
        return replace(self, frame=self.frame.iloc[rows])

    def get_cells(self, name: Any) -> pd.Series:
        """Return column `name` with a dtype that the parsers support. A period becomes its start timestamp."""
        cells = self.frame[name]
        if type(cells.dtype) is pd.ArrowDtype:
            return to_series(pa.array(cells)).set_axis(cells.index).rename(name)
        return cells.dt.to_timestamp() if type(cells.dtype) is pd.PeriodDtype else cells

    @cached_property
    def _columns_by_name(self) -> dict[str, Any]:
        if not self.frame.columns.is_unique:
            duplicate = self.frame.columns[self.frame.columns.duplicated()][0]
            raise InputError(f"Duplicate column name {duplicate!r} in {self.label}. Rename one of the columns.")
        return {to_category(name): name for name in self.frame.columns.tolist()}

    def find_column(self, name: str) -> Any | None:
        """Return the column that matches `name`, ignoring case and padding, or None if there is no unique match."""
        if name in self._columns_by_name:
            return self._columns_by_name[name]
        key = normalize_name(name).lstrip("# ")  # A header may be written as a comment.
        matches = [
            column for label, column in self._columns_by_name.items() if normalize_name(label).lstrip("# ") == key
        ]
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: str, purpose: str) -> Any:
        """Return the column that matches `name`, or raise an `InputError` that states its `purpose`."""
        if (column := self.find_column(name)) is None:
            raise InputError(
                f"No column {name!r} ({purpose}) in {self.label}. {suggest_name(name, self._columns_by_name)}"
            )
        return column
