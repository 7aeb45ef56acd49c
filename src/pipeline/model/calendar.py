"""The calendar features of a date column."""

import numpy as np
import pandas as pd

from pipeline.data.schema import to_epoch_days

_HOLIDAY_PARTS = ("holiday", "days to a holiday", "days since a holiday")
_MOVABLE_PARTS = ("days from Easter", "days to month end")
CYCLIC_DATE_PARTS = ("day of year", "month", "day", "weekday", "hour", *_HOLIDAY_PARTS, *_MOVABLE_PARTS)  # not "trend"
_MAX_HOLIDAY_DAYS = 7  # A holiday further away has no effect.
_EASTER_SEASON_DAYS = (-28, 63)  # It ends after Corpus Christi, the last holiday that moves with Easter.
_EASTER_YEARS = (1583, 4099)  # the range of the Gregorian algorithm


def extract_calendar_parts(dates: np.ndarray) -> dict[str, np.ndarray]:
    day = np.timedelta64(1, "D")
    days = to_epoch_days(dates)
    return {
        "trend": days,
        "day of year": (dates - dates.astype("datetime64[Y]")) / day // 1 + 1,
        "month": (dates.astype("datetime64[M]") - dates.astype("datetime64[Y]")) / np.timedelta64(1, "M") + 1,
        "day": (dates - dates.astype("datetime64[M]")) / day // 1 + 1,
        "weekday": (days // 1 + 3) % 7,
        "hour": (dates - dates.astype("datetime64[D]")) / np.timedelta64(1, "h"),
    }


def extract_holiday_parts(dates: np.ndarray, holidays: np.ndarray) -> dict[str, np.ndarray]:
    days, bounded = to_epoch_days(dates) // 1, np.r_[-np.inf, holidays, np.inf]
    until = bounded[np.searchsorted(holidays, days) + 1] - days
    since = days - bounded[np.searchsorted(holidays, days, "right")]
    parts = 1 - np.sign(until), np.minimum(until, _MAX_HOLIDAY_DAYS), np.minimum(since, _MAX_HOLIDAY_DAYS)
    return dict(zip(_HOLIDAY_PARTS, parts, strict=True))


def extract_movable_parts(dates: np.ndarray) -> dict[str, np.ndarray]:
    """Return the days from Easter and to the month's end, which fall on no fixed day of the year or the month."""
    days, next_months = to_epoch_days(dates) // 1, dates.astype("datetime64[M]") + np.timedelta64(1, "M")
    indices, years = pd.factorize(dates.astype("datetime64[Y]").astype(np.int64).clip(-1970) + 1970)
    sundays = [pd.Timestamp(year, 1, 1) + pd.offsets.Easter() for year in years.clip(*_EASTER_YEARS).tolist()]
    from_easter = days - to_epoch_days(np.array(sundays, "datetime64[us]"))[indices]
    parts = from_easter.clip(*_EASTER_SEASON_DAYS), to_epoch_days(next_months.astype(dates.dtype)) - days - 1
    return dict(zip(_MOVABLE_PARTS, parts, strict=True))
