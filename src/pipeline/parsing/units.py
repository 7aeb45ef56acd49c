"""Parsing of a cell as a number with a unit, and conversion factors between units."""

import re
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from pipeline.parsing.numbers import CURRENCY, WITH_UNIT, DecimalSeparator, normalize_digits, parse_by_separator

HOURS = "h"  # the unit of clock times and of durations in several parts

# For each dimension, the factor of each unit by its aliases. The first alias is the canonical name.
_DIMENSIONS: list[dict[str, float]] = [
    {"k K": 1e3, "M mn million": 1e6, "bn billion": 1e9, "lakh lac": 1e5, "crore cr": 1e7},
    {"B byte": 1, "KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40},
    {"mg": 1e-3, "g gram gm": 1, "kg kgs kilogram": 1e3, "t tonne": 1e6,
     "oz ounce": 28.349523125, "lb lbs pound": 453.59237},
    {"mm": 1e-3, "cm": 1e-2, "m metre meter": 1, "km kms": 1e3,
     'in inch inches " ″': 0.0254, "ft foot feet ' ′": 0.3048, "yd yard": 0.9144, "mi mile": 1609.344},
    {"m² m2 sqm sqmeter": 1, "km² km2": 1e6, "ha hectare": 1e4,
     "ft² ft2 sqft": 0.09290304, "yd² sqyd sqyard": 0.83612736, "acre": 4046.8564224},
    {"cc ml cm³ cm3": 1e-3, "cl": 1e-2, "l litre liter ltr": 1, "m³ m3": 1e3},
    {"mW": 1e-3, "W watt": 1, "kW": 1e3, "MW": 1e6, "hp bhp": 745.69987, "PS": 735.49875},
    {"Wh": 1, "kWh": 1e3, "MWh": 1e6, "GWh": 1e9},
    {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
    {"km/h kph kmph": 1, "mph": 1.609344, "m/s": 3.6},
    {"ms": 1e-3, "s sec second": 1, "min minute": 60, "h hr hrs hour": 3600, "d day": 86_400, "w wk wks week": 604_800},
    {"month mo": 1, "year yr yrs": 12},
]  # fmt: skip
_FACTORS = [{aliases.split()[0]: factor for aliases, factor in dimension.items()} for dimension in _DIMENSIONS]
_FACTORS[0][""] = 1  # 1.2k is a unitless number.
_TIME_FACTORS = next(dimension for dimension in _FACTORS if HOURS in dimension)
_TIME_FACTORS["m"] = _TIME_FACTORS["min"]  # In a duration, "m" means minutes.
_CANONICAL_NAMES = {
    alias: group.split()[0] for dimension in _DIMENSIONS for group in dimension for alias in group.split()
}
# Where letter case distinguishes two units ("m" and "M"), the exact alias takes precedence.
_CASEFOLDED_NAMES = {alias.casefold(): name for alias, name in _CANONICAL_NAMES.items()} | {"m": "m"}
_CURRENCY_ALIASES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "Rs": "₹"}
_MONEY_FACTORS = {**_FACTORS[0], "m": 1e6, "B": 1e9}  # as in $5m and $2B

_MAX_LENGTH = 60  # characters; no quantity is longer, and the patterns are slow on prose
_CURRENCY = re.compile(CURRENCY)
_CLOCK = re.compile(r"(-?)(\d{1,6}):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?\s*(?:([ap])\.?m\.?)?", re.IGNORECASE)
# Only formats that pandas parses correctly: it parses "P1M" as a minute, and ignores the point in "PT1.5H".
_TIMEDELTA = re.compile(
    r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?|P(?=\d|T\d)(\d+W)?(\d+D)?(T(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?"
)
_SUBSTITUTIONS = [
    (re.compile(r"(?<=\d) ?d (?=\d+:)"), " days "),
    (re.compile(r"^(\d+ ?h ?[0-5]\d)$"), r"\1m"),
    (re.compile(r",? and "), " "),
]
_COMPONENT = r"""(\d+(?:\.\d+)?) ?([A-Za-z]+|['"′″])"""
_COMPOUND_QUANTITY = re.compile(rf"-?{_COMPONENT}(?:,? ?{_COMPONENT})+")


class Quantity(NamedTuple):
    """A parsed cell, before its column's decimal separator and unit are applied."""

    values_by_decimal_separator: dict[DecimalSeparator, float]  # the value under each valid decimal separator
    unit: str  # "" for a unitless number
    clock_fields: int = 0  # 2 for 45:45, which is parsed here as hours and minutes; 3 if it is unambiguous


def make_exact_quantity(value: float, unit: str, clock_fields: int = 0) -> Quantity:
    """Return a quantity that has `value` under both decimal separators."""
    return Quantity({".": value, ",": value}, unit, clock_fields)


def parse_quantity(text: str) -> Quantity | None:
    """Parse `text` as a number, an amount of money, a measurement or a duration. Return None for other text."""
    text = text.strip()
    if values := parse_by_separator(text):
        return Quantity(values, "%" if text.rstrip(")-")[-1] in "%％" else _find_currency(text))
    if len(text) > _MAX_LENGTH:
        return None
    text = normalize_digits(text)
    return _parse_clock_time(text) or _parse_compound_quantity(text) or _parse_measurement(text)


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def is_known_unit(unit: str) -> bool:
    """Return whether `unit` is a percent sign, a currency or a unit with a conversion factor."""
    return unit == "%" or is_currency(unit) or unit in _CANONICAL_NAMES


@lru_cache(maxsize=1024)
def get_conversion_factor(unit: str, target_unit: str) -> float | None:
    """Return the factor that converts `unit` to `target_unit`, or None if they are inconvertible."""
    if unit == target_unit:
        return 1.0
    return next(
        (factors[unit] / factors[target_unit] for factors in _FACTORS if unit in factors and target_unit in factors),
        None,
    )


def _find_currency(text: str) -> str:
    symbol = match[0].rstrip(".") if (match := _CURRENCY.search(text)) else ""
    return _CURRENCY_ALIASES.get(symbol, symbol)


@lru_cache(maxsize=1024)
def _normalize_unit(alias: str) -> str:
    """Return the canonical name of `alias`: "kg" for "Kg" or "kilograms". Unknown units only lose case and plural."""
    if alias in _CANONICAL_NAMES:
        return _CANONICAL_NAMES[alias]
    normalized = re.sub(r"[.^]|(?<=sq) |(?<=sq\.) ", "", alias.casefold())
    singular = normalized.removesuffix("s") if len(normalized) > 3 and "/" not in normalized else normalized
    return _CASEFOLDED_NAMES.get(normalized) or _CASEFOLDED_NAMES.get(singular, singular)


def _parse_clock_time(text: str) -> Quantity | None:
    if not (match := _CLOCK.fullmatch(text)):
        return None
    sign, first, second, third, fraction, meridiem = match.groups("")
    hours, minutes, seconds = int(first), int(second), int(third or 0)
    if meridiem:
        hours = hours % 12 + 12 * (meridiem.lower() == "p")
    elif fraction and not third:  # Only seconds have decimals: 1:23.45 is a lap time.
        hours, minutes, seconds = 0, hours, minutes
    value = hours + minutes / 60 + (seconds + float("0" + fraction.replace(",", "."))) / 3600
    return make_exact_quantity(-value if sign else value, HOURS, 3 if third or fraction or meridiem else 2)


def _parse_compound_quantity(text: str) -> Quantity | None:
    """Parse `text` as a duration in hours, as in "2h 50m", or as a measurement in its first unit: "5 ft 11 in"."""
    for pattern, replacement in _SUBSTITUTIONS:
        text = pattern.sub(replacement, text)
    if _TIMEDELTA.fullmatch(text):
        try:
            return make_exact_quantity(pd.Timedelta(text) / pd.Timedelta(hours=1), HOURS)
        except ValueError, OverflowError:
            return None
    if not _COMPOUND_QUANTITY.fullmatch(text):
        return None
    components = [(float(number), _normalize_unit(unit.lower())) for number, unit in re.findall(_COMPONENT, text)]
    if len({unit for _, unit in components}) < len(components):
        return None
    target_unit, total = HOURS if all(unit in _TIME_FACTORS for _, unit in components) else components[0][1], 0.0
    for number, unit in components:
        if (factor := get_conversion_factor(unit, target_unit)) is None:
            return None
        total += number * factor
    return make_exact_quantity(-total if text[0] == "-" else total, target_unit)


def _parse_measurement(text: str) -> Quantity | None:
    match = WITH_UNIT.fullmatch(text)
    if not match or not (values := parse_by_separator(match["number"])):
        return None
    unit = _normalize_unit(match["unit"])
    if not (currency := _find_currency(match["number"])):
        return Quantity(values, unit)
    if unit in _MONEY_FACTORS:
        return Quantity({separator: value * _MONEY_FACTORS[unit] for separator, value in values.items()}, currency)
    return Quantity(values, f"{currency} {unit}")  # as in $20/hr
