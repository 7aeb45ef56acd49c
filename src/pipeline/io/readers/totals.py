"""Detection of total rows. A row is a total only if its values equal the sums of other rows, whatever its label."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pipeline.io.readers.non_data_rows import is_numeric_column
from pipeline.io.table import Table
from pipeline.parsing.numbers import AmbiguousError, infer_decimal_separator
from pipeline.parsing.quantities import infer_notation
from pipeline.parsing.strings import to_category, to_strings
from pipeline.parsing.units import parse_quantity

_SUM_WORDS = (
    "(?:(?:grand ?|sub-? ?|sous-)?total[esi]?|totaal|(?:zwischen|gesamt)?summe|sum|suma|summa|gesamt|insgesamt)"
)
_MEAN_WORDS = "(?:mean|average|avg|mittelwert|durchschnitt|moyenne)"
_MEAN_LABEL = re.compile(rf"(?i)\b{_MEAN_WORDS}\b")
_ANY_LABEL = re.compile(rf"(?i)\b(?:{_SUM_WORDS}|{_MEAN_WORDS})\b|合計|合计|小計|小计|総計|总计|Итого")
_BARE_LABEL = re.compile(rf"(?i)(?:{_SUM_WORDS}|{_MEAN_WORDS})\W*")
_NUMBER_CHARACTERS = "0123456789.,-"
_MAX_LABEL_REPEATS = 1_000  # per chunk; a more frequent label, such as "Total Wine", is a name and slow to check
_MAX_LABEL_LENGTH = 60  # characters; a longer cell is free text
_LABEL_COLUMNS = 3  # Above the tail, only the leftmost columns are searched for labels.
TAIL_ROWS = 6  # Only this many last rows may be an unlabeled total or a mean.
_MAX_SECTIONS = 100  # preceding totals at which a subtotal's section may start
_MIN_TERM_COUNT = 5  # A sum of this many terms far exceeds each of them, so no row equals it by chance.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 5e-3  # relative; the second for a sum rounded to three digits


class TotalRowDetector:
    """Detects total rows in the chunks of one file. Running sums are computed only once a candidate row occurs."""

    def __init__(self, reread_chunks: Callable[[], Iterator[Table]], head: np.ndarray) -> None:
        self._reread_chunks, self._head = reread_chunks, head
        self._columns: list[Any] = []
        # Each of these is (3, columns): the sum, the count, and the count of numbers that are not zero.
        self._running_sums: np.ndarray | None = None
        self._section_starts: list[np.ndarray] = []  # `_running_sums` at the top of the table, and at each total

    def find_totals(self, table: Table, tail: np.ndarray, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        """Return the indices of the total rows in `table`, and of rows labeled as totals that match no sum.

        `tail` holds the last rows of `table`. No column is parsed unless a row is a candidate.
        """
        labels = _find_labels(table.frame, tail)
        candidates = sorted({*labels, *(_find_large_rows(table, tail, labels) if is_last else ())})
        if self._running_sums is None:
            if not candidates:
                return [], []
            self._columns = [
                name for name, cells in zip(table.frame, self._head.T, strict=False) if is_numeric_column(cells)
            ]
            self._running_sums = np.zeros((3, len(self._columns)))
            self._section_starts = [self._running_sums]
            for chunk in () if is_first else self._reread_chunks():
                if not len(chunk := chunk.take(np.flatnonzero(chunk.frame.index < table.frame.index[0]))):
                    break
                self._running_sums = self._running_sums + _summarize_columns(self._parse_numbers(chunk))

        numbers, totals, summed_count = self._parse_numbers(table), [], 0
        has_missing = table.frame.isna().any(axis=1).to_numpy()
        for row in candidates:
            self._running_sums, summed_count = self._running_sums + _summarize_columns(numbers[summed_count:row]), row
            sections = self._running_sums - np.array(
                [self._section_starts[0], *self._section_starts[1:][-_MAX_SECTIONS:]]
            )
            if row == 0 and is_first and is_last:  # A total may be the first row.
                sections = _summarize_columns(numbers[1:])[None]
            if _is_total_row(numbers[row], sections, labels.get(row), bool(has_missing[row])):
                totals.append(row)
                self._section_starts.append(self._running_sums)
                summed_count += 1
        self._running_sums = self._running_sums + _summarize_columns(numbers[summed_count:])
        bare_label_rows = {
            row for row, label in labels.items() if _BARE_LABEL.fullmatch(label) and not _MEAN_LABEL.match(label)
        }
        # A frequent label that never matches a sum is a category.
        unverified = sorted(bare_label_rows.difference(totals)) if len(bare_label_rows) <= TAIL_ROWS or totals else []
        return totals, unverified if self._columns else []

    def _parse_numbers(self, table: Table) -> np.ndarray:
        """Return the numeric columns of `table` with shape (rows, columns), and NaN for non-numeric cells."""
        numbers = np.full((len(table), len(self._columns)), np.nan)
        for index, name in enumerate(self._columns):
            decimal = table.format_hints.get_decimal_separator(name, table.frame) if table.format_hints else None
            with suppress(AmbiguousError):  # An ambiguous column is no evidence; parsing it later raises the error.
                numbers[:, index] = infer_notation(table.get_cells(name), decimal or ".", (), None).values
        return numbers


def _find_large_rows(table: Table, tail: np.ndarray, labels: dict[int, str]) -> list[int]:
    """Return the indices of the last unlabelled rows that have a number as large as a sum of the rows above."""
    offset = len(table) - len(tail)
    rows = [row for row in range(len(tail)) if offset + row not in labels]
    if len(rows) <= _MIN_TERM_COUNT:
        return []
    has_commas = bool(
        table.format_hints and (table.format_hints.separator == ";" or table.format_hints.reading.decimal == ",")
    )
    numbers = np.column_stack([_estimate_numbers(cells, has_commas) for cells in tail[rows].T])
    numbers = np.nan_to_num(numbers, posinf=0, neginf=0)
    bounds = np.maximum(2 * np.maximum.accumulate(np.abs(numbers)), np.abs(numbers.cumsum(axis=0)) / 2)
    large_rows = np.flatnonzero((np.abs(numbers[1:]) > bounds[:-1]).any(axis=1)) + 1
    return [offset + rows[index] for index in large_rows if index >= max(len(rows) - TAIL_ROWS, _MIN_TERM_COUNT)]


def _estimate_numbers(cells: np.ndarray, has_commas: bool) -> np.ndarray:
    """Return `cells` as floats, ignoring units. Only `infer_notation` decides whether a row is a total."""
    if not has_commas:
        with suppress(ValueError, TypeError):
            return cells.astype(float)
    if not is_numeric_column(cells):
        return np.zeros(len(cells))
    decimal = infer_decimal_separator(cells.tolist()) or ("," if has_commas else ".")
    return np.array(
        [number and number.values_by_decimal_separator.get(decimal) for number in map(parse_quantity, map(str, cells))],
        float,
    )


def _find_labels(frame: pd.DataFrame, tail: np.ndarray) -> dict[int, str]:
    """Return the cells that have a word for a total or a mean, by row index."""
    offset, last_start = len(frame) - len(tail), len(frame) - TAIL_ROWS
    matches = [
        (row, column, cell)
        for row, cells in enumerate(tail.tolist(), start=offset)
        for column, cell in enumerate(cells if row >= last_start else cells[:_LABEL_COLUMNS])
        if isinstance(cell, str) and cell.strip(_NUMBER_CHARACTERS) and _ANY_LABEL.search(cell)
    ]
    for column in range(min(_LABEL_COLUMNS, frame.shape[1]) if offset else 0):
        if (cells := frame.iloc[:offset, column]).dtype.kind == "O":
            texts = to_strings(cells).reset_index(drop=True)
            texts = texts[texts.str.lstrip(_NUMBER_CHARACTERS) != ""]  # Skips numbers, for speed.
            texts = texts[texts.str.contains(_ANY_LABEL.pattern)] if len(texts) else texts
            matches += [(row, column, cell) for row, cell in texts.items()]
    repeats, labels = Counter(match[1:] for match in matches), {}
    for row, column, cell in matches:
        if _MEAN_LABEL.search(cell):  # "Average" in several rows is a category.
            is_label = row >= last_start and (frame.iloc[:, column] == cell).sum() == 1
        else:
            is_label = repeats[column, cell] <= _MAX_LABEL_REPEATS or bool(_BARE_LABEL.fullmatch(cell))
        if is_label and len(cell.strip()) <= _MAX_LABEL_LENGTH:
            labels[row] = to_category(cell)
    return labels


def _summarize_columns(numbers: np.ndarray) -> np.ndarray:
    """Return the sum, the count and the nonzero count of each column of `numbers`, with shape (3, columns)."""
    is_present = ~np.isnan(numbers)
    return np.array([np.nansum(numbers, axis=0), is_present.sum(axis=0), (is_present & (numbers != 0)).sum(axis=0)])


def _is_total_row(row: np.ndarray, sections: np.ndarray, label: str | None, has_missing: bool) -> bool:
    """Return whether `row` is the sum or mean of one of `sections` (sections, 3, columns), beyond coincidence.

    A less specific `label` requires stronger numeric evidence.
    """
    sums, counts, term_counts = sections.transpose(1, 0, 2)  # each (sections, columns)
    is_nonzero, is_bare_label = np.nan_to_num(row) != 0, bool(label and _BARE_LABEL.fullmatch(label))
    tolerance = np.where(is_bare_label & (term_counts >= _MIN_TERM_COUNT), _ROUNDED_TOLERANCE, _EXACT_TOLERANCE)
    is_sum = is_nonzero & (np.abs(row - sums) <= tolerance * np.abs(row))
    is_mean = (
        is_nonzero & (counts > 1) & (np.abs(row - sums / np.maximum(counts, 1)) <= _ROUNDED_TOLERANCE * np.abs(row))
    )
    is_precise = (row % 1 != 0) | (np.abs(row) >= 100)  # Small integers match a sum by chance.

    # Each of these is (sections,).
    match_fraction = (is_sum | is_mean).sum(axis=1) / max(is_nonzero.sum(), 1)
    long_sums, short_sums = (
        (is_sum & (term_counts >= _MIN_TERM_COUNT)).sum(axis=1),
        (is_sum & (term_counts > 1)).sum(axis=1),
    )
    has_precise_sum = (is_sum & (term_counts > 1) & is_precise).any(axis=1)
    # One long sum can match by chance in a column of small counts, so two more indicators are required.
    is_total = (long_sums > 0) & (
        np.sum([long_sums > 1, has_precise_sum, match_fraction == 1], axis=0) + has_missing > 1
    )
    if label is None:
        return bool(is_total.any())
    if _MEAN_LABEL.search(label):
        return bool((has_missing or is_nonzero.sum() > 1) and (match_fraction == 1).any())
    is_total |= (long_sums > 0) & (is_bare_label | (match_fraction >= 0.5))
    is_total |= (
        (short_sums > 0)
        & (match_fraction >= 0.5)
        & (has_precise_sum | (is_bare_label & (has_missing | (short_sums > 1))))
    )
    # The sum of one row equals that row, which is weak evidence unless the table has other totals.
    if len(sections) > 1 or (is_bare_label and label.lower().startswith("sub")):
        is_total |= is_sum.any(axis=1) & (match_fraction == 1)
    return bool(is_total.any())
