"""Parsing of formatted numbers: decimal commas, thousands separators, currencies and percentages."""

import re
from collections.abc import Collection, Iterable
from typing import Any, Literal

DecimalSeparator = Literal[".", ","]

# Only for number and date columns: in a category, "NA" or "None" may be a valid value.
_NA_STRINGS = r"""na n/a n.a. n.a <na> nan nat \n null none nil missing unknown
    inf -inf +inf infinity -infinity #n/a #div/0! #value! #num! #ref! #name? #null! 0000-00-00"""
NA_VALUES = frozenset(["", *_NA_STRINGS.split()])
_PLACEHOLDERS = "?-–—.…*#_"  # A cell of only these, such as "***", holds no number.
CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|SEK|NOK|DKK|PLN|Rs\.?|kr\.?|zł)"
_FORMATTED_NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?\s*{CURRENCY}?\s*(?P<inner>[-(])?"
    rf"(?P<digits>[0-9.,]*[0-9][0-9.,]*)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"\s*(?:{CURRENCY}|(?P<percent>%))?(?P<last>-)?(?P<close>\))?"
)
# A unit is up to three words, as in "sq ft", and has no digit but a power, as in "m2".
WITH_UNIT = re.compile(
    r"(?P<number>.{0,8}?\d[\d.,'’\s]{0,30}?)\s?"
    r"(?P<unit>(?:[^\W\d_]|[°/])(?:[^\W\d_]|[°/.·]){0,14}(?: (?:[^\W\d_]|\.){1,10}){0,2}(?:\^?[23])?|['\"′″])"
)
_UNFORMATTED_NUMBER = re.compile(r"-?[0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?")
_SPACED_GROUP = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
# Locales that put these currency symbols first use a comma as the thousands separator.
_GROUPED_MONEY = re.compile(r"\s*[-(]?(US)?[$£¥₹] ?-?[1-9]\d{0,2},\d{3}\)?\s*")
_DIGITS: dict[DecimalSeparator, re.Pattern[str]] = {
    ".": re.compile(r"([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?"),
    ",": re.compile(r"([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d+)?"),
}
_ASCII_TRANSLATION = str.maketrans("−–－＋．，：％０１２３４５６７８９", "---+.,:%0123456789")
OPPOSITE_SEPARATOR: dict[DecimalSeparator, DecimalSeparator] = {".": ",", ",": "."}


class AmbiguousError(ValueError):
    """A value has two interpretations. The message names the setting that selects one."""


def normalize_digits(text: str) -> str:
    """Return `text` with ASCII digits and signs, and without a spreadsheet's leading apostrophe."""
    return text.translate(_ASCII_TRANSLATION).strip().lstrip("'")


def parse_by_separator(text: str) -> dict[DecimalSeparator, float]:
    """Return the value of `text` under each valid decimal separator; empty if it is not a number."""
    if _UNFORMATTED_NUMBER.fullmatch(text):  # Most cells: skip the general parser.
        return {".": float(text)} if "." in text else {".": float(text), ",": float(text)}
    text = _SPACED_GROUP.sub("", normalize_digits(text))
    text = re.sub(r"(?<=\d)([.,])-+(?=\s*\D*$)", r"\g<1>00", text)  # 10.- is 10.00, not a negative number.
    match = _FORMATTED_NUMBER.fullmatch(text)
    if not match or ("(" in text) != (")" in text) or len(match["exponent"] or "") > 5:
        return {}
    sign = "-" if match["sign"] == "-" or any(match[name] for name in ("open", "inner", "last")) else ""
    digits, exponent = match["digits"], int((match["exponent"] or "e0")[1:]) - (2 if match["percent"] else 0)
    return {
        separator: float(f"{sign}{digits.replace(OPPOSITE_SEPARATOR[separator], '').replace(',', '.')}e{exponent}")
        for separator, pattern in _DIGITS.items()
        if pattern.fullmatch(digits)
    }


def infer_decimal_separator(values: Iterable[Any]) -> DecimalSeparator | None:
    """Return the decimal separator of the first of `values` that is valid under only one."""
    for value in values:
        if isinstance(value, str) and ("." in value or "," in value):
            if _GROUPED_MONEY.fullmatch(value):
                return "."
            match = WITH_UNIT.fullmatch(value.strip())
            if len(values_by_separator := parse_by_separator(match["number"] if match else value)) == 1:
                return next(iter(values_by_separator))
    return None


def is_missing(value: Any, na_values: Collection[str] = ()) -> bool:
    """Return whether `value`, a cell of a number or date column, is a default missing value or in `na_values`."""
    if not isinstance(value, str):
        return False
    text = value.strip()
    return text.casefold() in NA_VALUES or text in na_values or not text.strip(_PLACEHOLDERS)
