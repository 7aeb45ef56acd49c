"""Formatting of numbers and tables for HTML reports, terminals and Prefect artifacts."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

_MAX_CELL_LENGTH = 80
_MIN_YEAR, _MAX_YEAR = 1_600, 2_200


def format_number(value: float | None, digits: int = 4, separator: str = ",") -> str:
    """Format `value` with `digits` significant digits, and with `separator` between thousands."""
    if value is None or not math.isfinite(value):
        return "–"
    if 10 ** (digits - 1) <= abs(value) < max(1e10, 10**digits):
        return f"{value:z{separator}.0f}"
    rounded = float(f"{value:.{digits}g}")
    if 1_000 <= abs(rounded) < 1e10 and rounded.is_integer():
        return f"{rounded:{separator}.0f}"
    return f"{value:z{separator}.{digits}g}"


def get_thousands_separator(column_values: np.ndarray) -> str:
    """Return no separator for a column that may hold years, so that 1950 is not shown as 1,950."""
    if column_values.dtype.kind != "f":
        return ","
    # A year column may use 0 for a missing value, and comparisons with NaN are false.
    if np.any((column_values != 0) & ((column_values < _MIN_YEAR) | (column_values > _MAX_YEAR))):
        return ","
    return "," if np.any(column_values % 1 > 0) else ""


def format_distinct_numbers(values: Iterable[float]) -> list[str]:
    """Format `values` with the fewest significant digits, at least 4, that keep distinct values distinct."""
    numbers = np.fromiter(values, float)
    separator = get_thousands_separator(numbers)
    candidates = ([format_number(value, digits, separator) for value in numbers] for digits in range(4, 18))
    return next(strings for strings in candidates if len(set(strings)) == len(set(numbers)))


def format_estimate(value: float | None, standard_error: float | None) -> str:
    """Return text such as "4.21 ± 0.35": `standard_error` has two significant digits, and `value` as many decimals."""
    if value is None or not standard_error or not math.isfinite(value + standard_error):
        return format_number(value)
    decimals = 1 - math.floor(math.log10(standard_error))
    if not -9 < decimals < 7 or standard_error < abs(value) / 1e4:
        return f"{format_number(value)} ± {format_number(float(f'{standard_error:.2g}'))}"
    return f"{_format_fixed_point(value, max(decimals, 0))} ± {_format_fixed_point(standard_error, decimals)}"


def format_signed_number(value: float, total: float) -> str:
    """Format the summand `value` with its sign, to the fourth significant digit of the larger of it and `total`."""
    if not 1e-3 <= (magnitude := max(abs(value), abs(total))) < 1e10:
        return f"{value:+z.4g}"
    text = _format_fixed_point(value, max(3 - math.floor(math.log10(magnitude)), 0))
    return text if text.startswith("-") else f"+{text}"


def format_cell(value: object, separator: str = ",") -> str:
    """Format a `value` from the user's table for display, truncating long text."""
    if value is None or value != value:
        return "(blank)"
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[s]")).replace("T", " ").removesuffix(":00").removesuffix(" 00:00")
    if isinstance(value, float):
        return format_number(value, 6, separator)
    text = str(value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 1]}…"


def _format_fixed_point(value: float, decimals: int) -> str:
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 100_000 else f"{max(byte_count / 1e3, 1):.0f} kB"


def format_table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def escape_markdown(text: object) -> str:
    """Return `text` with each character that is special in Markdown or HTML replaced by a character reference."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&!:@\n]", lambda match: f"&#{ord(match[0])};", str(text))


def format_markdown_table(rows: Sequence[Sequence[object]]) -> str:
    lines = [" | ".join(map(escape_markdown, row)) for row in rows]
    lines.insert(1, " | ".join("---" for _ in rows[0]))
    return "\n".join(f"| {line} |" for line in lines)
