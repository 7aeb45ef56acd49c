"""Dates whose components are separate columns or partition keys, such as `year`, `month` and `day`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pipeline.io.table import Table
from pipeline.parsing.date_numbers import compute_week_starts
from pipeline.parsing.date_strings import ENGLISH_MONTHS
from pipeline.parsing.strings import factorize_values, normalize_name, to_category

SEPARATOR = "+"  # between the column names in the name of a combined date

_PART_NAMES = {
    "year": "year yr yyyy jahr año ano anno année annee 年",
    "quarter": "quarter qtr quartal trimestre",
    "month": "month mo mon mnth mm monat mes mês mese mois 月",
    "week": "week wk weekofyear woche kw semana semaine",
    "day": "day dd dayofmonth tag dia día giorno jour 日",
    "day of year": "doy dayofyear",
    "hour": "hour hr hh stunde hora heure",
}
_PARTS = {name: part for part, names in _PART_NAMES.items() for name in names.split()}
_RANGES = {
    "year": (1900, 2100),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "day": (1, 31),
    "day of year": (1, 366),
    "hour": (0, 24),
}
# The finest first. A year alone is as often an attribute, such as a car's, as the time of its row.
_COMBINATIONS = [
    ("year", "month", "day", "hour"),
    ("year", "month", "day"),
    ("year", "day of year"),
    ("year", "week"),
    ("year", "month"),
    ("year", "quarter"),
]
_STOP_WORDS = {"number", "num", "no", "iso", "calendar"}
_PART_NUMBER = re.compile(r"[qw]?(\d{1,4})(?:[.,]0+)?")
_MIN_VALID_FRACTION = 0.95


def find_date_parts(table: Table, excluded: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Return the dates that columns of `table` form together, by a name such as "year+month+day".

    Columns belong together if their names differ only in the part, as `sale_year` and `sale_month` do, and their
    values are in that part's range. The columns in `excluded` are not considered.
    """
    column_groups: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
    for name in table.frame.columns:
        parts, other_words = _split_column_name(str(name))
        if len(parts) == 1 and to_category(name) not in excluded:
            column_groups[other_words].setdefault(parts[0], name)
    dates = {}
    for names in column_groups.values():
        if "year" not in names or len(names) == 1:
            continue
        numbers = {part: _read_part(table.get_cells(name), part) for part, name in names.items()}
        valid = {part for part, values in numbers.items() if np.isfinite(values).mean() >= _MIN_VALID_FRACTION}
        if "day" in valid and np.nanmax(numbers["day"]) <= 7:  # It is the day of the week.
            valid.remove("day")
        if combination := next((parts for parts in _COMBINATIONS if valid.issuperset(parts)), None):
            combined_name = SEPARATOR.join(to_category(names[part]) for part in combination)
            dates[combined_name] = _combine_parts({part: numbers[part] for part in combination})
    return dates


def combine_date_columns(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the dates that `columns` form, which `find_date_parts` found to belong together."""
    by_part = {_split_column_name(name)[0][0]: pd.Series(cells) for name, cells in columns.items()}
    return _combine_parts({part: _read_part(cells, part) for part, cells in by_part.items()})


def _split_column_name(name: str) -> tuple[list[str], tuple[str, ...]]:
    """Return the date parts that the words of `name` refer to, and its other words."""
    text = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    words = [word for word in re.findall(r"\w+", text.replace(" of ", "of")) if word not in _STOP_WORDS]
    return [_PARTS[word] for word in words if word in _PARTS], tuple(word for word in words if word not in _PARTS)


def _read_part(cells: pd.Series, part: str) -> np.ndarray:
    """Return `cells` as numbers, with NaN outside the range of `part`."""
    codes, distinct = factorize_values(cells)
    numbers = np.full(len(distinct) + 1, np.nan)
    for index, cell in enumerate(distinct):
        text = to_category(cell).casefold()
        if match := _PART_NUMBER.fullmatch(text):
            numbers[index] = int(match[1])
        elif part == "month" and text[:3] in ENGLISH_MONTHS:
            numbers[index] = ENGLISH_MONTHS.index(text[:3]) + 1
    minimum, maximum = _RANGES[part]
    return np.where((numbers >= minimum) & (numbers <= maximum), numbers, np.nan)[codes]


def _combine_parts(numbers: dict[str, np.ndarray]) -> np.ndarray:
    """Return the start of the period given by each row of `numbers`, or NaT if a component is missing."""
    if "week" in numbers:
        return compute_week_starts(numbers["year"], numbers["week"])
    month = numbers.get("month", 3 * numbers.get("quarter", 1) - 2)
    months = (12 * (numbers["year"] - 1970) + month - 1).astype("datetime64[M]")
    hours = 24 * (numbers.get("day", numbers.get("day of year", 1)) - 1) + numbers.get("hour", 0)
    return months.astype("datetime64[us]") + np.asarray(hours, float).astype("timedelta64[h]")
