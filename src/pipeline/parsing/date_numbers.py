"""Numeric date formats: 20240131, a year and week, a spreadsheet serial number, or a Unix time."""

import numpy as np
import pandas as pd

from pipeline.parsing.numbers import AmbiguousError

SERIAL = "spreadsheet days"
YEAR_WEEK = "YYYYWW"
EPOCHS = {"Unix seconds": 1e6, "Unix milliseconds": 1e3, "Unix microseconds": 1.0, "Unix nanoseconds": 1e-3}  # in µs
_DIGIT_FORMATS = {
    "YYYY": "%Y",
    "YYYYMM": "%Y%m",
    "YYYYMMDD": "%Y%m%d",
    "YYYYMMDDhh": "%Y%m%d%H",
    "YYYYMMDDhhmm": "%Y%m%d%H%M",
    "YYYYMMDDhhmmss": "%Y%m%d%H%M%S",
    "DDMMYYYY": "%d%m%Y",
    "MMDDYYYY": "%m%d%Y",
}
FIRST_DATE, LAST_DATE = np.datetime64("1600", "us"), np.datetime64("2200", "us")
_NAT = np.datetime64("NaT", "us")
_MICROSECONDS_PER_DAY = 86_400e6
_SERIAL_OF_1970 = 25_569
_SPAN_TOLERANCE = np.timedelta64(25 * 365, "D")  # Dates that are this near to the training span are as plausible as it.
_MIN_DISTINCT_TIMES = 3  # Fewer may all be near 1970-01-01 by chance.
# Disjoint ranges in which the magnitude of a number determines its format.
_FORMAT_RANGES = {
    SERIAL: (2e4, 7e4),
    "YYYYMMDD": (16e6, 22e6),
    "Unix seconds": (1e8, 1e10),
    "Unix milliseconds": (1e10, 1e13),
    "Unix microseconds": (1e13, 1e16),
    "Unix nanoseconds": (1e16, 1e19),
}


def infer_number_format(numbers: np.ndarray, day_first: bool | None = None) -> str | None:
    """Return the format under which most `numbers` are valid dates, or None if there is none."""
    if not len(numbers):
        return None
    median = np.median(np.abs(numbers))
    epoch_formats = [name for name in EPOCHS if _FORMAT_RANGES[name][0] <= median < _FORMAT_RANGES[name][1]]
    formats = (*_DIGIT_FORMATS, SERIAL, YEAR_WEEK, *epoch_formats)
    valid_fractions = {name: np.mean(~np.isnat(_apply_date_format(name, numbers))) for name in formats}
    best_format = max(valid_fractions, key=lambda name: valid_fractions[name])
    if valid_fractions[best_format] <= 0.5:
        return None
    if best_format == "DDMMYYYY" and valid_fractions[best_format] == valid_fractions["MMDDYYYY"]:
        if day_first is None:
            raise AmbiguousError(
                "the date format is ambiguous: DDMMYYYY or MMDDYYYY. Set `day_first` to true or false."
            )
        return best_format if day_first else "MMDDYYYY"
    return best_format


def convert_numbers_to_dates(numbers: np.ndarray, date_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `numbers` as dates, and a mask of the Unix times. Where `date_format` fails, the magnitude decides."""
    dates = _apply_date_format(date_format, numbers) if date_format else np.full(len(numbers), _NAT)
    is_epoch = ~np.isnat(dates) & (date_format in EPOCHS)
    for fallback_format, (low, high) in _FORMAT_RANGES.items():
        if (rows := np.isnat(dates) & (low <= np.abs(numbers)) & (np.abs(numbers) < high)).any():
            dates[rows], is_epoch[rows] = _apply_date_format(fallback_format, numbers[rows]), fallback_format in EPOCHS
    return dates, is_epoch


def choose_number_format(
    numbers: np.ndarray, training_format: str | None, span: np.ndarray, is_date_only: bool
) -> str | None:
    """Return the format for `convert_numbers_to_dates` that agrees best with `span`, the training date range.

    Near 1970, the magnitude of a Unix time does not determine its unit: 631152000 is 1990 in seconds, and 1970-01-08
    in milliseconds. `is_date_only` means that the training column had no time of day.
    """
    if training_format not in (None, *list(EPOCHS)[1:]):
        return training_format
    formats: list[str | None] = [None, training_format] if training_format else [None]
    if span[0] < np.datetime64("1974"):
        low, high = _FORMAT_RANGES["Unix seconds"]
        if ((low <= np.abs(numbers)) & (np.abs(numbers) < high)).any():
            formats.insert(0, "Unix seconds")
        formats.append("Unix milliseconds")
    dates_by_format = {date_format: convert_numbers_to_dates(numbers, date_format)[0] for date_format in formats}

    def compute_cost(dates: np.ndarray) -> tuple[int, int, int]:
        valid = dates[~np.isnat(dates)]
        timed_count = np.count_nonzero(valid != valid.astype("datetime64[15m]"))  # Midnight may have a UTC offset.
        distance = np.abs(valid - np.clip(valid, *span)) // _SPAN_TOLERANCE
        return -len(valid), int(timed_count) if is_date_only else 0, int(distance.sum())

    costs = {date_format: compute_cost(dates) for date_format, dates in dates_by_format.items()}
    best_formats = [date_format for date_format in dates_by_format if costs[date_format] == min(costs.values())]
    first, last = dates_by_format[best_formats[0]], dates_by_format[best_formats[-1]]
    if not (differs := (first != last) & ~np.isnat(first)).any():
        return best_formats[0]
    if differs.sum() < _MIN_DISTINCT_TIMES and differs.sum() == np.count_nonzero(numbers):
        index = differs.argmax()
        raise AmbiguousError(
            f"{numbers[index]:.0f} could be {pd.Timestamp(first[index])} or {pd.Timestamp(last[index])}, "
            "depending on the unit of Unix time. Use ISO 8601, as in 2024-01-31."
        )
    is_midnight = last[differs] == last[differs].astype("datetime64[D]")
    return best_formats[-1] if is_midnight.all() or 2 * differs.sum() < len(numbers) else best_formats[0]


def compute_week_starts(years: np.ndarray, weeks: np.ndarray) -> np.ndarray:
    """Return the Monday of each ISO week, or NaT. Week 0, which `strftime` writes, precedes week 1."""
    is_valid = (years >= 1900) & (years < 2200) & (years % 1 == 0) & (weeks >= 0) & (weeks <= 53) & (weeks % 1 == 0)
    january_4 = np.where(is_valid, years - 1970, 0).astype(int).astype("datetime64[Y]").astype("datetime64[D]")
    january_4 += np.timedelta64(3, "D")
    days = 7 * (np.where(is_valid, weeks, 1).astype(int) - 1) - (january_4.astype(int) + 3) % 7
    return np.where(is_valid, (january_4 + days.astype("timedelta64[D]")).astype("datetime64[us]"), _NAT)


def _apply_date_format(date_format: str, numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` as dates in `date_format`, with NaT where they are invalid."""
    if date_format == YEAR_WEEK:
        dates = compute_week_starts(*np.divmod(numbers, 100))
    elif date_format in _DIGIT_FORMATS:
        width = len(date_format)
        is_valid = (numbers % 1 == 0) & (numbers >= 10 ** (width - 2)) & (numbers < 10**width)
        texts = [f"{number:0{width}.0f}" for number in numbers[is_valid]]
        dates = np.full(len(numbers), _NAT)
        dates[is_valid] = pd.to_datetime(texts, format=_DIGIT_FORMATS[date_format], errors="coerce").to_numpy(
            "datetime64[us]"
        )
    else:
        if date_format == SERIAL:
            microseconds = np.round((numbers - _SERIAL_OF_1970) * 86_400) * 1e6
            is_valid = numbers >= 367  # from 1901: smaller numbers are days of a year, or counts
        else:
            microseconds = np.round(numbers * EPOCHS[date_format])
            # Any small number would be a time on 1970-01-01.
            is_valid = (numbers == 0) | (np.abs(microseconds) >= _MICROSECONDS_PER_DAY)
        dates = np.where(is_valid & (np.abs(microseconds) < 1e17), microseconds, np.nan).astype("datetime64[us]")
    return np.where((dates >= FIRST_DATE) & (dates < LAST_DATE), dates, _NAT)
