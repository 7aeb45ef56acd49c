"""Normalization of categories and column names, independent of their formatting and storage type."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, Literal

import numpy as np
import pandas as pd

# Strings that are never a valid category, unlike "NA" (Namibia), "None" and "Nan".
_NA_CATEGORIES = frozenset({"", "?", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "<NA>", "\\N"})
MIN_VECTORIZED_CELLS = 100  # For fewer cells, Python is faster than the fixed overhead of Arrow.
_BOOLEAN_KEYS = {"true": "1", "false": "0"}
_INTEGER = re.compile(r"0*(\d+)(?:[.,]0+)?")
# An integer with a zero fraction. "100,000" is not one: its separator may group thousands.
_ZERO_FRACTION = re.compile(r"(?![1-9]\d{0,2}[.,]000$)(\d+)[.,]0+")
# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces between words.
UNSPACED_CHARACTERS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uff66-\uff9f"
UNSPACED_SCRIPTS = re.compile(f"[{UNSPACED_CHARACTERS}]+")

Matching = Literal["format_2", "category", "unpadded_id", "exact_id"]


def to_category(value: Any) -> str:
    """Return `value` as a normalized string: 3, 3.0 and " 3" all give "3"."""
    if type(value) is str and value.isascii():  # Most cells.
        return " ".join(value.split())
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return " ".join(unicodedata.normalize("NFC", str(value)).replace("\ufeff", "").split())


def normalize_legacy_category(category: str) -> str:
    """Return the coarsest key of `category`, used by formats 1 and 2. It merges "100,000" with "100"."""
    number = _INTEGER.fullmatch(category)
    return number[1] if number else _BOOLEAN_KEYS.get(category.casefold(), category.casefold())


def strip_zero_fraction(category: str) -> str:
    """Return "2607" for "2607.0", which is how pandas writes integers in a column with missing values."""
    return match[1] if (match := _ZERO_FRACTION.fullmatch(category)) else category


def strip_padding(category: str) -> str:
    """Return an integer `category` without its leading zeros and zero fraction, and any other unchanged."""
    category = strip_zero_fraction(category)
    return category.lstrip("0") or "0" if category.isdecimal() else category


def normalize_category(category: str) -> str:
    """Return a key that ignores letter case and an integer's padding."""
    key = strip_padding(category).casefold()
    return _BOOLEAN_KEYS.get(key, key)


# Categories with equal keys match. Each key refines that of "format_2".
MATCHING_KEYS: dict[Matching, Callable[[str], str]] = {
    "format_2": normalize_legacy_category,
    "category": normalize_category,
    "unpadded_id": strip_padding,
    "exact_id": strip_zero_fraction,
}


def normalize_name(name: Any) -> str:
    return to_category(name).casefold().replace("_", " ")


def factorize_values(values: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return the code of each of `values`, which is -1 if it is missing, and the distinct values."""
    try:
        codes, distinct = pd.factorize(values.to_numpy(object) if len(values) < MIN_VECTORIZED_CELLS else values)
    except TypeError:
        # Lists and records are unhashable. Python's notation is used, since NumPy's is rounded and has no commas.
        texts = values.map(
            lambda cell: str(cell.tolist() if isinstance(cell, np.ndarray) else cell), na_action="ignore"
        )
        codes, distinct = pd.factorize(texts)
    return codes, distinct.tolist()


def to_strings(values: pd.Series) -> pd.Series:
    """Return `values` as strings, preserving missing values. `astype` alone would try to decode bytes."""
    return (values.map(str, na_action="ignore") if values.dtype == object else values).astype(str)


def to_categories(values: pd.Series, na_values: Collection[str] = ()) -> np.ndarray:
    """Return `values` as normalized strings, with None for default missing values and those in `na_values`."""
    codes, distinct = factorize_values(values)
    categories = (to_category(value) for value in distinct)
    masked = [None if category in _NA_CATEGORIES or category in na_values else category for category in categories]
    return np.array([*masked, None], dtype=object)[codes]


def make_unique_names(header: Sequence[Any]) -> list[str]:
    """Return a unique name for each cell of `header`: "column 3" if it is empty, "size (2)" for a second "size"."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, start=1):
        name = base = to_category(cell) or f"column {position}"
        if base in names:
            name = next(numbered for occurrence in count(2) if (numbered := f"{base} ({occurrence})") not in names)
        names[name] = None
    return list(names)
