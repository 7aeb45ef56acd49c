"""The frequency of a regular time series: the conversion between its times and integer steps."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from pipeline.data.schema import to_epoch_days
from pipeline.utils.serialization import Stored

DAYS_PER_MONTH = 365.25 / 12
_SECONDS_PER_DAY = 86_400
_MILLISECONDS_PER_DAY = 1_000 * _SECONDS_PER_DAY
_DAYS_PER_YEAR = 364  # 52 weeks, so that a step one year earlier has the same weekday
_STANDARD_DAYS = np.array([1, 5, 10, 15, 30, 60, 120, 180, 240, 360, 480, 720, 1_440, 10_080, 20_160]) / 1_440
_STANDARD_MONTHS = np.array([1, 3, 6, 12])
_TOLERANCE = 0.1  # the relative deviation up to which a median step is a standard one
_MIN_EXACT_FRACTION = 0.9  # of equal differences, from which the step is not rounded; years have 0.75
_MONTH_END = 31
_MAX_MONTH_PARTS = 4
_RECENT_PERIODS = 8


class Frequency(Stored):
    unit: Literal["days", "months", "number"]  # "number" is the unit of a numeric time column
    length: float  # of one step, in `unit`
    origin: float  # the time of step 0, in `unit` since 1970
    day_of_month: int = 1  # of monthly times; a shorter month uses its last day

    @property
    def axis_length(self) -> float:
        """The length of one step in the unit of the time axis."""
        return self.length * (DAYS_PER_MONTH if self.unit == "months" else 1)

    @property
    def year_steps(self) -> int:
        """The number of steps in a year, or 0 if there is no yearly cycle."""
        return self._count_steps({"days": _DAYS_PER_YEAR, "months": 12, "number": 0}[self.unit])

    @property
    def short_periods(self) -> list[int]:
        """The numbers of steps in a day and in a week, where these hold several steps."""
        return [steps for days in (1, 7) if self.unit == "days" and (steps := self._count_steps(days))]

    @property
    def seasonal_period(self) -> int:
        """The period of the seasonal naive forecast: a week, a year for monthly data, or else one step."""
        return max([*self.short_periods, self.year_steps if self.unit == "months" else 1, 1])

    @property
    def text(self) -> str:
        """The length of one step for a message, such as "1 week" or "30 minutes"."""
        if self.unit == "number":
            return f"{self.length:g}"
        per_day = {"week": 1 / 7, "day": 1, "hour": 24, "minute": 1_440, "second": _SECONDS_PER_DAY}
        counts = {name: round(self.length * factor, 3) for name, factor in per_day.items()}
        unit = next((name for name, count in counts.items() if count >= 1 and count % 1 == 0), "second")
        unit, count = ("month", self.length) if self.unit == "months" else (unit, counts[unit])
        return f"{count:g} {unit}{'s' * (count != 1)}"

    def to_steps(self, times: np.ndarray) -> np.ndarray:
        """Return the nearest step of each of `times` as a float, with NaN for a missing time."""
        return np.floor((_to_unit(times, self.unit) - self.origin) / self.length + 0.5)

    def to_times(self, steps: np.ndarray) -> np.ndarray:
        """Return the time of each of `steps`."""
        times = self.origin + steps * self.length
        if self.unit == "number":
            return times.round(10)
        if self.unit == "days":
            return np.round(times * _MILLISECONDS_PER_DAY).astype("datetime64[ms]").astype("datetime64[us]")
        months = np.round(times).astype("datetime64[M]")
        last_days = (months + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
        days = months.astype("datetime64[D]") + np.timedelta64(self.day_of_month - 1, "D")
        return np.minimum(days, last_days).astype("datetime64[us]")

    def find_usual_phases(self, steps: np.ndarray) -> np.ndarray:
        """Return the ascending phases of `seasonal_period` that recent `steps` have, such as all but weekends."""
        period = self.seasonal_period
        if not self.short_periods or np.ptp(steps) < 2 * period:
            return np.arange(period)
        return np.unique(steps[steps > steps.max() - _RECENT_PERIODS * period] % period)

    def _count_steps(self, span: float) -> int:
        """Return the number of steps in `span`, or 0 unless it is a whole number above 1."""
        count = span / self.length
        return round(count) if count > 1.5 and abs(count - round(count)) < 1e-6 else 0


def propose_frequencies(times: np.ndarray) -> Iterator[Frequency]:
    """Yield the frequency of the median step of `times`, then coarser ones for series that are not aligned."""
    distinct = np.unique(times)
    if times.dtype.kind != "M":
        yield Frequency(unit="number", length=float(f"{np.median(np.diff(distinct)):.10g}"), origin=float(distinct[-1]))
        return
    numbers = to_epoch_days(distinct)
    differences = np.diff(distinct) / np.timedelta64(1, "D")  # exact, unlike those of `numbers`
    step = float(np.median(differences))
    is_exact = np.mean(differences == step) >= _MIN_EXACT_FRACTION  # such as 28 days or 55 minutes
    if not is_exact and (months := _find_standard_length(step / DAYS_PER_MONTH, _STANDARD_MONTHS)):
        yield _build_monthly_frequency(distinct, months)
        return
    if 7 <= step < 28 and len(np.unique(_get_days_of_month(distinct))) <= _MAX_MONTH_PARTS:
        return  # Fixed days of the month, such as the 1st and the 15th, lie on no grid of equal steps.
    length = step if is_exact else _find_standard_length(step, _STANDARD_DAYS) or step
    for days in (length, *(coarser for coarser in (1 / 24, 1.0, 7.0) if coarser > length)):
        # The circular mean of the phases centers the steps on times that vary around them.
        phase = np.angle(np.exp(2j * np.pi * numbers / days).mean()) / (2 * np.pi)
        yield Frequency(unit="days", length=days, origin=_find_typical_time(numbers, phase * days, days))
    yield _build_monthly_frequency(distinct, 1)


def _find_typical_time(numbers: np.ndarray, center: float, length: float) -> float:
    """Return the one of `numbers` with the median offset from the grid of `length` through `center`."""
    offsets = (numbers - center + length / 2) % length
    return float(numbers[np.argsort(offsets, kind="stable")[len(numbers) // 2]])


def _find_standard_length(length: float, standard_lengths: np.ndarray) -> float | None:
    return next(map(float, standard_lengths[np.abs(length / standard_lengths - 1) <= _TOLERANCE]), None)


def _get_days_of_month(dates: np.ndarray) -> np.ndarray:
    """Return the day of the month of each of `dates`, with 31 for every month's last day."""
    days = dates.astype("datetime64[D]")
    is_month_end = (days + np.timedelta64(1, "D")).astype("datetime64[M]") > days.astype("datetime64[M]")
    return np.where(is_month_end, _MONTH_END, (days - days.astype("datetime64[M]")) / np.timedelta64(1, "D") + 1)


def _build_monthly_frequency(dates: np.ndarray, months: float) -> Frequency:
    day_of_month = round(np.median(_get_days_of_month(dates)))
    return Frequency(unit="months", length=months, origin=_to_unit(dates, "months")[-1], day_of_month=day_of_month)


def _to_unit(times: np.ndarray, unit: str) -> np.ndarray:
    if unit == "months":
        return (times.astype("datetime64[M]") - np.datetime64("1970-01")) / np.timedelta64(1, "M")
    return to_epoch_days(times) if unit == "days" else times
