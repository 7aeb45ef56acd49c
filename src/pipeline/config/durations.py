"""Durations in settings: the forecast horizon and timeouts."""

import re
from typing import Annotated

from pydantic import AfterValidator


def get_days_per_unit(unit: str) -> float:
    """Return the length of `unit` in days, or 0 if it is unknown. "m" is unknown: it could be minutes or months."""
    unit_names = {
        1 / 1440: ("min", "minute"),
        1 / 24: ("h", "hour"),
        1.0: ("d", "day"),
        7.0: ("w", "week"),
        365.25 / 12: ("mo", "month"),
        365.25: ("y", "year"),
    }
    return next((days for days, names in unit_names.items() if unit.lower().removesuffix("s") in names), 0.0)


def validate_horizon(text: str) -> str:
    match = re.fullmatch(r"(\d+\.?\d*) *([A-Za-z]*)", text.strip())
    if not (match and float(match[1]) > 0 and get_days_per_unit(match[2] or "d")):
        raise ValueError("expected a positive number and one of the units min, h, d, w, mo and y, such as 14d")
    return text.strip()


def parse_timeout_seconds(text: str) -> float:
    """Convert a duration such as "90s", "30min" or "6h" to seconds. In a timeout, "m" means minutes."""
    if match := re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", text.strip().lower()):
        unit = "min" if match[2] == "m" else match[2]
        unit_seconds = 1 if unit.removesuffix("s") in {"", "sec", "second"} else round(get_days_per_unit(unit) * 86_400)
        if seconds := float(match[1]) * unit_seconds:
            return seconds
    raise ValueError("expected a positive number and one of the units s, min, h and d, such as 6h")


def _validate_timeout(text: str) -> str:
    parse_timeout_seconds(text)
    return text.strip()


Timeout = Annotated[str, AfterValidator(_validate_timeout)]
