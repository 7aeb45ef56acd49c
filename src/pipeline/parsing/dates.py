"""Parsing of a date column with one century, one language and one time zone."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.settings import ReadOptions
from pipeline.parsing import date_strings
from pipeline.parsing.date_numbers import (
    EPOCHS,
    FIRST_DATE,
    LAST_DATE,
    YEAR_WEEK,
    choose_number_format,
    convert_numbers_to_dates,
    infer_number_format,
)
from pipeline.parsing.numbers import AmbiguousError, is_missing
from pipeline.parsing.strings import MIN_VECTORIZED_CELLS, factorize_values, to_category
from pipeline.utils.serialization import Stored

_DEFAULT_FIRST_YEAR = 1969  # as strptime reads two-digit years
_MIN_YEAR_GAP = 5  # years; a shorter gap in a column that spans the century may be chance
_SAMPLE_SIZE = 5_000
_BASIC_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?)?")
_MIN_VALID_FRACTION = 0.9
_MIN_DISTINCT_WEEKS = 40
_DAYLIGHT_SAVING = np.timedelta64(1, "h")
_WEEK_NAME = re.compile(r"week(?!ly)|woche(?!n)|semaine|semana(?!l)|(?<![a-z])(?:wk|kw|yw)|yrwk|yyyyww", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?")


class Calendar(Stored):
    """The date format of a column in training."""

    first_year: int = _DEFAULT_FIRST_YEAR  # start of the 100-year window for two-digit years
    months: tuple[tuple[str, int], ...] = ()  # month names and numbers, if not in English
    numbers: str | None = None  # the format of numeric dates
    offsets: bool | None = None  # True: values are in UTC. False: they are clock times. None: it is not known.
    zone: str | None = None  # of times that have no offset
    input_zone: str | None = None  # of those times in the rows being scored, if it is not `zone`
    local_offsets: tuple[int, ...] = ()  # in minutes: the UTC offsets that training's clock times were written with
    has_sentinels: bool = False  # Dates such as 9999-12-31 count as missing.
    span: tuple[str, str] | None = None  # the first and the last date of training
    is_date_only: bool = False  # No date in training had a time of day.

    def to_utc(self) -> Calendar:
        """Return the calendar that reads the same cells as UTC instants, which order rows across offsets."""
        return self.model_copy(update={"offsets": True}) if self.local_offsets else self

    def with_options(self, options: ReadOptions) -> Calendar:
        """Return a copy in which the settings in `options` override the inferred values."""
        overrides = {"first_year": options.first_year, "zone": options.assume_timezone}
        if self.span and self.local_offsets and self.zone:  # The model's calendar features are fixed to `zone`.
            overrides["input_zone"] = overrides.pop("zone")
        return self.model_copy(update={name: value for name, value in overrides.items() if value})


def parse_dates(
    cells: pd.Series, day_first: bool | None, na_values: Collection[str] = (), calendar: Calendar | None = None
) -> tuple[np.ndarray, list[Any]]:
    """Return `cells` as datetime64, NaT where missing, and the distinct invalid cells. Cells parse independently."""
    calendar = calendar or Calendar()
    if calendar.has_sentinels and cells.dtype.kind == "M":
        cells, invalid_values = _mask_out_of_range(cells)
        return _normalize_time_zone(*_split_datetime_column(cells), calendar), invalid_values
    if (fast_result := _parse_dates_vectorized(cells, na_values)) is not None:
        return _normalize_time_zone(*fast_result, calendar), []
    codes, raw_values = factorize_values(cells)
    texts = ["" if is_missing(text := to_category(cell), na_values) else text for cell in raw_values]
    if calendar.has_sentinels:
        texts = ["" if date_strings.SENTINEL.fullmatch(text) else text for text in texts]
    clock_times, offsets = _parse_date_strings([*texts, ""], day_first, calendar)
    invalid_values = [raw_values[index] for index in np.flatnonzero(np.isnat(clock_times[:-1])) if texts[index]]
    return _normalize_time_zone(clock_times, offsets, calendar)[codes], invalid_values


def infer_calendar(cells: pd.Series, options: ReadOptions, na_values: Collection[str]) -> tuple[Calendar, list[int]]:
    """Return the calendar of the training column `cells`, and the full years of its two-digit years."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        typed_offsets = _split_datetime_column(_mask_out_of_range(cells)[0])[1]
        minutes = np.unique(typed_offsets[~np.isnat(typed_offsets)] // np.timedelta64(1, "m")).tolist()
        calendar = Calendar(offsets=False, zone=_get_zone_name(cells), local_offsets=tuple(minutes), has_sentinels=True)
        return calendar.with_options(options), []
    if _parse_dates_vectorized(cells, na_values) is not None:
        return Calendar(offsets=False, has_sentinels=True).with_options(options), []
    texts = [
        text
        for text in get_distinct_date_strings(cells)
        if not (is_missing(text, na_values) or date_strings.SENTINEL.fullmatch(text))
    ]
    sample = texts[:: max(len(texts) // _SAMPLE_SIZE, 1)]
    months = date_strings.infer_month_names(sample)
    texts = [date_strings.translate_month_name(text, months) for text in texts] if months else texts
    date_format = infer_number_format(
        np.array([_parse_float(text) for text in sample if _NUMBER.fullmatch(text)]), options.day_first
    )
    date_format = YEAR_WEEK if is_year_week_column(sample, cells.name) else date_format
    pairs = [date_strings.split_offset(text) for text in texts]
    offsets = {offset for _, offset in pairs if offset is not None} | ({0} if date_format in EPOCHS else set())
    years = sorted({year for text, _ in pairs if (year := date_strings.find_two_digit_year(text)) is not None})
    calendar = Calendar(
        first_year=_infer_first_year(years, [text for text, _ in pairs]),
        months=tuple(months.items()),
        numbers=date_format,
        offsets=False,
        local_offsets=tuple(sorted(offsets)),
        has_sentinels=True,
        zone=_format_offset(*offsets) if len(offsets) == 1 else None,
    ).with_options(options)
    return calendar, sorted(calendar.first_year + (year - calendar.first_year) % 100 for year in years)


def is_year_week_column(texts: Collection[str], name: Any) -> bool:
    """Return whether `texts` are year-week values, as indicated by a letter W, the column's `name` or their range."""
    numbers = [
        date_strings.parse_year_week(text, True) or (_parse_float(text) if _NUMBER.fullmatch(text) else 0)
        for text in texts
    ]
    years, weeks = np.divmod(np.clip(np.array(numbers, float), 0, 1e9), 100)
    is_valid = (years >= 1950) & (years < 2100) & (weeks <= 53) & (weeks % 1 == 0)
    if not len(texts) or is_valid.mean() < _MIN_VALID_FRACTION:
        return False
    if any(map(date_strings.parse_year_week, texts)):
        return True
    # Other numbers of six digits would also end in 54 to 99.
    spans_years = is_valid.all() and np.ptp(years) > 0 and len(np.unique(weeks)) >= _MIN_DISTINCT_WEEKS
    return bool(spans_years or (_WEEK_NAME.search(str(name)) and (weeks > 0).mean() >= _MIN_VALID_FRACTION))


def get_distinct_date_strings(cells: pd.Series) -> list[str]:
    """Return the distinct values of `cells` as normalized strings."""
    return [to_category(cell) for cell in factorize_values(cells)[1]]


def infer_day_first(cells: pd.Series) -> bool | None:
    """Return whether the dates in `cells` have the day first, or None if they do not determine the order."""
    if cells.dtype.kind != "O" or _parse_dates_vectorized(cells, ()) is not None:
        return None
    return date_strings.infer_day_first_from_strings(get_distinct_date_strings(cells))


def _infer_first_year(years: list[int], texts: list[str]) -> int:
    """Return the start of the 100-year window for the two-digit `years`.

    The window is centered on the four-digit years in `texts`. Without any, it wraps in the largest gap of `years`.
    """
    if not years:
        return _DEFAULT_FIRST_YEAR
    if full_years := [int(year[0]) for text in texts if (year := date_strings.FULL_YEAR.search(text))]:
        return int(np.median(full_years)) - 50
    gaps = np.diff([*years, years[0] + 100])
    if gaps.max() < _MIN_YEAR_GAP:
        return _DEFAULT_FIRST_YEAR
    # The latest year gets the century that strptime would give it.
    latest_year = _DEFAULT_FIRST_YEAR + (years[gaps.argmax()] - _DEFAULT_FIRST_YEAR) % 100
    return latest_year + int(gaps.max()) // 2 - 99


def _parse_dates_vectorized(cells: pd.Series, na_values: Collection[str]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the clock times and UTC offsets of `cells`, or None if they require per-cell parsing."""
    if cells.dtype.kind == "M":
        return _split_datetime_column(cells)
    if isinstance(cells.dtype, pd.StringDtype) and len(cells) >= MIN_VECTORIZED_CELLS and not na_values:
        with suppress(pa.ArrowInvalid):  # Arrow accepts only ISO 8601 without an offset.
            clock_times = pc.cast(pa.array(cells), pa.timestamp("us")).to_numpy(zero_copy_only=False)
            if not ((clock_times < FIRST_DATE) | (clock_times >= LAST_DATE)).any():  # 9999-12-31 is a sentinel.
                return clock_times, _make_missing_offsets(len(cells))
    return None


def _split_datetime_column(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the clock times and the UTC offsets of the datetime column `cells`."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        clock_times = cells.dt.tz_localize(None).to_numpy("datetime64[us]")
        return clock_times, clock_times - cells.to_numpy("datetime64[us]")
    return cells.to_numpy("datetime64[us]"), _make_missing_offsets(len(cells))


def _mask_out_of_range(cells: pd.Series) -> tuple[pd.Series, list[Any]]:
    """Return the datetime column `cells` with NaT outside the supported years, and those that are no sentinels."""
    instants = cells.to_numpy(f"datetime64[{cells.dt.unit}]").astype("datetime64[s]")  # Microseconds can overflow.
    first, last = np.array([FIRST_DATE, LAST_DATE], instants.dtype)
    if not (is_outside := (instants < first) | (instants >= last)).any():
        return cells, []
    distinct, first_rows = np.unique(instants[is_outside], return_index=True)
    is_invalid = [not date_strings.SENTINEL.fullmatch(text) for text in np.datetime_as_string(distinct)]
    return cells.mask(is_outside), cells[is_outside].iloc[first_rows[is_invalid]].tolist()


def _parse_date_strings(texts: list[str], day_first: bool | None, calendar: Calendar) -> tuple[np.ndarray, np.ndarray]:
    """Return the clock time and the UTC offset of each of `texts`, with NaT where either is absent."""
    months, offsets = dict(calendar.months), _make_missing_offsets(len(texts))
    normalized, numbers, next_day_indices = [""] * len(texts), {}, []
    for index, text in enumerate(texts):
        if _NUMBER.fullmatch(text):
            numbers[index] = _parse_float(text)
        elif calendar.numbers == YEAR_WEEK and (year_week := date_strings.parse_year_week(text, True)):
            numbers[index] = year_week
        elif date_strings.is_date_string(text := date_strings.translate_month_name(text, months) if months else text):
            text, offset = date_strings.split_offset(text)
            if offset is not None:
                offsets[index] = np.timedelta64(offset, "m")
            text, is_end_of_day = date_strings.END_OF_DAY.subn("00", text)
            if is_end_of_day:
                next_day_indices.append(index)
            normalized[index] = date_strings.move_year_first(text, day_first, calendar.first_year)
    clock_times = _to_datetimes(normalized, "ISO8601")
    if retry_indices := [index for index in np.flatnonzero(np.isnat(clock_times)) if normalized[index]]:
        clock_times[retry_indices] = _to_datetimes(
            [date_strings.normalize_date_string(normalized[index]) for index in retry_indices], "mixed"
        )
    clock_times[next_day_indices] += np.timedelta64(1, "D")
    if numbers:
        rows, values, date_format = np.array(list(numbers)), np.array(list(numbers.values()), float), calendar.numbers
        if calendar.span:
            date_format = choose_number_format(
                values, date_format, np.array(calendar.span, "datetime64[us]"), calendar.is_date_only
            )
        clock_times[rows], is_epoch = convert_numbers_to_dates(values, date_format)
        offsets[rows[is_epoch]] = np.timedelta64(0, "m")
    return clock_times, offsets


def _normalize_time_zone(clock_times: np.ndarray, offsets: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Return UTC times if `calendar.offsets` is set or unknown, and otherwise times on the clock of training."""
    has_offset = ~np.isnat(offsets)
    if calendar.zone and calendar.input_zone not in (None, calendar.zone):
        clock_times = np.where(
            has_offset, clock_times, _convert_time_zone(clock_times, str(calendar.input_zone), calendar.zone)
        )
    if not calendar.offsets and not has_offset.any():
        return clock_times
    if calendar.offsets is False:
        return _to_local_time(clock_times, offsets, calendar)
    values = np.where(has_offset, clock_times - offsets, clock_times)
    if calendar.offsets and (is_naive := ~has_offset & ~np.isnat(clock_times)).any():
        if calendar.zone:
            values[is_naive] = _convert_time_zone(clock_times[is_naive], calendar.zone, "UTC")
        elif len(naive_times := clock_times[is_naive & (clock_times != clock_times.astype("datetime64[D]"))]):
            raise AmbiguousError(
                f"{pd.Timestamp(naive_times[0])} has no UTC offset, and the training times have several. "
                "Add its offset, or set `assume_timezone`."
            )
    return values


def _to_local_time(clock_times: np.ndarray, offsets: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Convert the `clock_times` that have `offsets` to `calendar.zone`, except those that are already local."""
    needs_conversion, is_utc = ~np.isnat(offsets), offsets == np.timedelta64(0, "m")
    if not calendar.zone:
        if calendar.local_offsets and 0 not in calendar.local_offsets and is_utc.any():
            raise AmbiguousError(
                f"{pd.Timestamp(clock_times[is_utc][0])} is in UTC, but the training times are local, with several "
                "offsets. Use its local offset, or set `assume_timezone`."
            )
        return clock_times
    if len(calendar.local_offsets) == 1 and calendar.zone == _format_offset(minutes := calendar.local_offsets[0]):
        # The training data had one offset. An offset one hour from it is the same zone across daylight saving time.
        is_local = np.abs(offsets - np.timedelta64(minutes, "m")) == _DAYLIGHT_SAVING
        needs_conversion &= ~(is_local & ~is_utc & (minutes != 0))
    return np.where(needs_conversion, _convert_time_zone(clock_times - offsets, "UTC", calendar.zone), clock_times)


def _convert_time_zone(clock_times: np.ndarray, source_zone: str, target_zone: str) -> np.ndarray:
    try:
        # An ambiguous hour at the end of daylight saving time resolves to its first occurrence.
        times = pd.DatetimeIndex(clock_times).tz_localize(source_zone, np.ones(len(clock_times), bool), "shift_forward")
        return times.tz_convert(target_zone).tz_localize(None).to_numpy("datetime64[us]")
    except KeyError, ValueError, OSError:
        invalid_zone = target_zone if source_zone == "UTC" else source_zone
        raise AmbiguousError(
            f'{invalid_zone!r} is not a time zone. Set `assume_timezone` to an IANA name such as "Asia/Tokyo".'
        ) from None


def _get_zone_name(cells: pd.Series) -> str | None:
    zone = cells.dt.tz
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return _format_offset(int(fixed_offset.total_seconds()) // 60)
    return getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's, or pytz's


def _format_offset(minutes: int) -> str:
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def _make_missing_offsets(count: int) -> np.ndarray:
    return np.full(count, np.timedelta64("NaT", "us"))


def _parse_float(text: str) -> float:
    return float(text.replace(",", "."))


def _to_datetimes(texts: list[str], date_format: str) -> np.ndarray:
    if len(texts) < MIN_VECTORIZED_CELLS and all(map(_BASIC_ISO_DATE.fullmatch, texts)):
        with suppress(ValueError):  # The fixed overhead of pandas exceeds the time of a whole prediction.
            return np.array(texts, "datetime64[us]")
    return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True).to_numpy("datetime64[us]", copy=True)
