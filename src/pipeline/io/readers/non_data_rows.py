"""Detection of non-data rows: comments, a units row below the header, and footnotes."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pipeline.parsing.date_strings import is_date_string
from pipeline.parsing.numbers import is_missing, parse_by_separator
from pipeline.parsing.strings import to_category
from pipeline.parsing.units import parse_quantity

_SAMPLE_CELLS = 25
_MIN_VALUE_FRACTION = 0.9
_COMMENT_PREFIX = re.compile(r"#+(\s|$)")


def is_comment(cells: Sequence[str], width: int, separator: str) -> bool:
    """Return whether the `cells` of a line that starts with "#" are a comment. "#12" and "#fff" may be values."""
    has_prefix = bool(_COMMENT_PREFIX.match(cells[0]))
    if separator == " " or width == 1:
        return has_prefix or len(cells) != width
    if len(cells) == width:
        return has_prefix and not any(cells[1:])  # A spreadsheet pads a comment with empty cells.
    if len(cells) > width:
        return has_prefix or not any(map(parse_by_separator, cells[1:]))
    return not any(map(parse_by_separator, cells[1:])) and (
        has_prefix or (len(cells) == 1 and not cells[0][1:2].isdigit())
    )


def has_units_row(head: np.ndarray) -> bool:
    """Return whether the first row of `head` (rows, columns) has only text, above at least two typed columns."""
    if len(head) < 3 or any(cell is not None and _is_number_or_date(cell) for cell in head[0]):
        return False
    return (
        sum(cells[0] is not None and not is_missing(cells[0]) and _is_typed_column(cells[1:]) for cells in head.T) > 1
    )


def find_footnotes(head: np.ndarray, tail: np.ndarray) -> list[int]:
    """Return the indices of the last rows of `tail` that are nearly empty and have words in a typed column."""
    width, columns = tail.shape[1], {}
    for row in reversed(range(len(tail))):
        non_empty_indices = [index for index, cell in enumerate(tail[row]) if cell is not None]
        is_sparse = len(non_empty_indices) == 1 < width or len(non_empty_indices) == 2 <= width / 2
        if (
            not is_sparse
            or _is_number_or_date(tail[row, non_empty_indices[0]])
            or is_missing(tail[row, non_empty_indices[0]])
        ):
            break
        columns[row] = non_empty_indices[0]
    typed_columns = {index for index in set(columns.values()) if _is_typed_column(head[: -len(columns), index])}
    return sorted(row for row, index in columns.items() if index in typed_columns)


def is_numeric_column(cells: Iterable[Any]) -> bool:
    """Return whether more than half of the first non-missing `cells` are numbers."""
    sample = list(islice((cell for cell in cells if cell is not None and not is_missing(cell)), _SAMPLE_CELLS))
    return 2 * sum(parse_quantity(str(cell)) is not None for cell in sample) > len(sample)


def _is_typed_column(cells: Iterable[Any]) -> bool:
    sample = [cell for cell in cells if cell is not None and not is_missing(cell)]
    return bool(sample) and sum(map(_is_number_or_date, sample)) >= _MIN_VALUE_FRACTION * len(sample)


def _is_number_or_date(cell: Any) -> bool:
    text = to_category(cell)
    return parse_quantity(text) is not None or is_date_string(text)
