"""Detection of the header row, the columns and the empty rows of a text file or a sheet."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io.limits import MAX_COLUMNS, check_limit
from pipeline.parsing.numbers import parse_by_separator
from pipeline.parsing.strings import make_unique_names, normalize_name

HEAD_ROWS = 200  # non-empty rows from which the layout is detected
_FILLER_CHARACTERS = " \t\xa0\x1a-=`"  # whitespace, header rules and Markdown fences
Rows = list[list[str]]


@dataclass(frozen=True)
class Layout:
    skip_rows: int  # rows above the data
    header: list[str]  # as written; "" for a column with no name
    names: dict[int, str]  # of the columns that are kept, by position

    def clean_rows(self, cells: pd.DataFrame, label: str) -> pd.DataFrame:
        """Return `cells` with named columns, without empty rows and repeated headers."""
        if list(cells.columns) != list(self.names):
            for column_index in cells.columns.difference(list(self.names)):
                if (has_value := cells[column_index].dropna().astype(str).str.strip(_FILLER_CHARACTERS) != "").any():
                    raise InputError(
                        f"Row {has_value.idxmax()} of {label} has more cells than the header has names. "
                        "Quote cells that contain the separator, or set `separator` or `header_row`."
                    )
            cells = cells.reindex(columns=list(self.names))
        frame = candidates = cells.set_axis(_make_index(*self.names.values()), axis=1)
        header = [self.header[column_index].strip(_FILLER_CHARACTERS) for column_index in self.names]
        for name, header_cell in zip(self.names.values(), header, strict=True):
            if len(candidates) > HEAD_ROWS:  # Vectorized, until few candidates remain.
                texts = candidates[name].astype(str).str.strip(_FILLER_CHARACTERS)
                is_candidate = texts.isna() | texts.isin(["", header_cell])
                if not is_candidate.any():
                    return frame
                candidates = candidates[is_candidate]
        rows = (
            [str(cell).strip(_FILLER_CHARACTERS) if cell is not None else "" for cell in row]
            for row in get_rows(candidates)
        )
        dropped = [
            row_number for row_number, row in zip(candidates.index, rows, strict=True) if row == header or not any(row)
        ]
        return frame.drop(index=dropped) if dropped else frame


@lru_cache(maxsize=8)
def _make_index(*names: str) -> pd.Index:
    """Return one shared index for equal `names`, which pandas then compares by identity."""
    return pd.Index(names)


def get_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return the cells as Python objects of shape (rows, columns), with None where missing."""
    cells = frame.to_numpy(object)
    return np.where(pd.isna(cells), np.array(None), cells)


def normalize_names(names: Iterable[str]) -> set[str]:
    return {normalize_name(name).strip() for name in names}


def count_matching_names(row: Sequence[str], keys: set[str]) -> int:
    """Return how many of the normalized names `keys` occur in `row`, which is normalized as one string for speed."""
    return len(keys.intersection(map(str.strip, normalize_name("\0".join(row)).split("\0"))))


def find_layout(rows: Rows, label: str, read_options: ReadOptions, expected_names: Collection[str]) -> Layout:
    """Detect the layout from a file's first `rows`. `expected_names` identify the header row."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    if not any(cell_counts):
        raise InputError(f"{label} is empty: it contains no header and no data rows.")
    width = max(index + 1 for row in rows for index, cell in enumerate(row) if cell)
    check_limit(label, width, MAX_COLUMNS, "columns")
    if read_options.column_names:
        if len(read_options.column_names) != width:
            raise InputError(
                f"`column_names` has {len(read_options.column_names)} names, but {label} has {width} columns."
            )
        skip_rows = read_options.header_row or next(index for index, count in enumerate(cell_counts) if count)
        header = list(read_options.column_names)
    else:
        keys = normalize_names(expected_names)
        skip_rows = read_options.header_row or _find_header_index(rows, cell_counts, keys) + 1
        if skip_rows > len(rows):
            raise InputError(f"`header_row` is {skip_rows}, but must be within the first {len(rows)} rows of {label}.")
        header = rows[skip_rows - 1]
        if {len(row) for row in rows[skip_rows:] if any(row)} == {len(header) + 1} == {width}:
            header = ["", *header]  # R writes no name above its row names.
        if not read_options.header_row and (joined_header := _join_header_rows(rows, skip_rows, keys)):
            skip_rows, header = joined_header
        elif not read_options.header_row and _is_data_row(header, expected_names):
            raise InputError(
                f"{label} has no header row: row {skip_rows} contains data. Set `column_names` to {width} names, "
                "or `header_row` to the row number of the header."
            )
    used_indices = [
        index
        for index, name in enumerate(header)
        if name or any(index < len(row) and row[index] for row in rows[skip_rows:])
    ]
    if not used_indices:
        raise InputError(
            f"Row {skip_rows} of {label} has no column names. Set `header_row` to the row number of the header."
        )
    return Layout(
        skip_rows,
        header,
        dict(zip(used_indices, make_unique_names([header[index] for index in used_indices]), strict=True)),
    )


def _find_header_index(rows: Rows, cell_counts: list[int], keys: set[str]) -> int:
    """Return the index of the first of `rows` that is as wide as the data, preferring one that contains `keys`."""
    median_count = sorted(filter(None, cell_counts))[sum(map(bool, cell_counts)) // 2]
    wide_rows = [index for index, count in enumerate(cell_counts) if count > median_count / 2]
    name_counts = [count_matching_names(rows[index], keys) for index in wide_rows]
    if max(name_counts):
        # A line of metadata may name the target too, but is narrower.
        best_rows = [index for index, count in zip(wide_rows, name_counts, strict=True) if count == max(name_counts)]
        return next((index for index in best_rows if cell_counts[index] >= median_count), best_rows[0])
    return next(index for index in wide_rows if cell_counts[index] >= 0.8 * median_count)


def _join_header_rows(rows: Rows, skip_rows: int, keys: set[str]) -> tuple[int, list[str]] | None:
    """Return the last row number and the names of a two-row header near row `skip_rows`, such as "Inlet" above "Flow".

    The joined names must contain more of `keys` than that row does, or as many while they resolve its empty and
    duplicate names.
    """
    single_header = rows[skip_rows - 1]
    for end in range(max(skip_rows - 1, 2), min(skip_rows + 2, len(rows))):
        width = max(map(len, rows[end - 2 : end]))
        upper, lower = (row + [""] * (width - len(row)) for row in rows[end - 2 : end])
        groups = upper.copy()
        for index in range(1, width):  # Forward fill: an upper cell spans the empty cells to its right.
            groups[index] = groups[index] or groups[index - 1]
        spanned = [group for group, cell in zip(groups, lower, strict=True) if group and cell]
        if len(set(spanned)) == len(spanned):  # No upper cell spans two columns.
            continue
        is_grouped = [cell and not (lower.count(cell) == 1 and count_matching_names([cell], keys)) for cell in lower]
        prefixes = [
            group if grouped else prefix for group, prefix, grouped in zip(groups, upper, is_grouped, strict=True)
        ]
        names = [f"{prefix} {cell}".strip() for prefix, cell in zip(prefixes, lower, strict=True)]
        gain = count_matching_names(names, keys) - count_matching_names(single_header, keys)
        next_row = next(filter(any, rows[end:]), [])
        numeric_count = sum(
            bool(cell and parse_by_separator(value)) for cell, value in zip(lower, next_row, strict=False)
        )
        is_header = numeric_count > 1 and not any(map(parse_by_separator, lower)) and len(set(upper) - {""}) > 1
        if gain > 0 or (gain == 0 and is_header and len(set(names) - {""}) > len(set(single_header) - {""})):
            return end, names
    return None


def _is_data_row(header: list[str], expected_names: Collection[str]) -> bool:
    cells = [cell for cell in header if cell]
    numbers = [cell for cell in cells if parse_by_separator(cell)]
    if not numbers or any(
        normalize_name(name) in map(normalize_name, cells) and not parse_by_separator(name) for name in expected_names
    ):
        return False
    are_years = all(re.fullmatch(r"(1[89]|20)\d\d", cell) for cell in numbers)
    are_indices = cells == [str(index) for index in range(len(cells))]
    return not (are_years or are_indices) and len(numbers) * 2 >= len(cells)
