"""Parsing of a number column with one unit and one clock format."""

import datetime
import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.parsing.numbers import NA_VALUES, AmbiguousError, DecimalSeparator, is_missing, parse_by_separator
from pipeline.parsing.strings import MIN_VECTORIZED_CELLS, factorize_values
from pipeline.parsing.units import (
    HOURS,
    Quantity,
    get_conversion_factor,
    is_currency,
    make_exact_quantity,
    parse_quantity,
)
from pipeline.utils.serialization import Stored

Clock = Literal["h:m", "m:s"]

_MAX_MAGNITUDE = 1e60  # Fourth powers of anything larger overflow.
_MAX_CANDIDATE_UNITS = 20  # A column with more distinct units holds categories.
_SCALE_TOLERANCE = 2  # Medians within this factor are on one scale; the two clock formats differ by a factor of 60.
_SCALE_SAMPLE_SIZE = 10_000
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_MISSING_QUANTITY = make_exact_quantity(math.nan, "")


class Scale(Stored):
    """The magnitudes of a training column's nonzero values, which resolve ambiguities of a factor of 100 or 1,000."""

    median: float
    maximum: float
    has_thousands: bool | None  # whether 1,234 and 1.234 mean 1234 in this column; None if they could mean either

    @classmethod
    def from_values(cls, values: np.ndarray) -> Scale | None:
        """Return None if `values` holds only zeros and NaN."""
        magnitudes = np.abs(values)
        if not (maximum := float(np.fmax.reduce(magnitudes, initial=0))):
            return None
        sample = magnitudes[magnitudes > 0]
        sample = sample[:: max(len(sample) // _SCALE_SAMPLE_SIZE, 1)]
        is_large = sample.min() >= 1000 or not (sample % 1).any()
        has_thousands = False if maximum < 1000 else True if is_large else None
        return cls(median=float(np.median(sample)), maximum=maximum, has_thousands=has_thousands)


class Notation(Stored):
    """The number format of a column in training."""

    unit: str | None = None  # "" for unitless numbers; None if unknown
    apart: tuple[str, ...] = ()  # units that do not convert to `unit`, and count as missing
    clock: Clock | None = "h:m"  # None if 45:45 is ambiguous, which makes 1:00:28 invalid
    binary: bool = False  # The values are only 0 and 1, so False and True are accepted.
    scale: Scale | None = None

    def convert_quantity(self, quantity: Quantity, number: float) -> float | None:
        """Return `number`, the value of `quantity`, in the column's unit; None if it is invalid for the column."""
        if quantity.unit in self.apart and number != 0:
            return math.nan
        if quantity.clock_fields == 2 and self.clock == "m:s":
            number /= 60
        if quantity.clock_fields == 3 and self.clock is None:
            return None
        if not quantity.unit or (
            not self.unit and (quantity.clock_fields or quantity.unit == "%" or is_currency(quantity.unit))
        ):
            return number
        factor = get_conversion_factor(quantity.unit, self.unit or "")
        return None if factor is None else number * factor


class Numbers(NamedTuple):
    values: np.ndarray  # floats, NaN where missing
    invalid_values: list[Any]  # the distinct cells that are not numbers
    notation: Notation
    is_inconvertible: np.ndarray | None = None  # mask of the rows whose unit does not convert


def parse_numbers(
    cells: pd.Series,
    decimal: DecimalSeparator | None,
    na_values: Collection[str] = (),
    notation: Notation | None = None,
) -> tuple[np.ndarray, list[Any]]:
    """Return `cells` as floats, NaN where missing, and the distinct cells that are not numbers."""
    notation = notation or Notation()
    if cells.dtype.kind == "m" and (factor := get_conversion_factor(HOURS, notation.unit or HOURS)):
        return _mask_missing_values(_to_hours(cells) * factor, na_values), []
    if (
        not (cells.dtype.kind == "O" and "" in notation.apart)
        and (fast_result := _parse_numbers_vectorized(cells, decimal)) is not None
    ):
        return _match_percent_scale(_mask_missing_values(fast_result, na_values), np.False_, notation), []
    codes, raw_values = factorize_values(cells)
    quantities = [_parse_cell(cell, na_values, notation.binary) for cell in raw_values]
    numbers = _select_values(raw_values, quantities, decimal)
    values, invalid_values = _convert_to_column_unit(raw_values, quantities, numbers, notation, codes, na_values)
    is_percent = np.array([*(bool(cell and cell.unit == "%") for cell in quantities), False])
    return _match_percent_scale(values, is_percent[codes], notation), invalid_values


def _match_percent_scale(values: np.ndarray, is_percent: Any, notation: Notation) -> np.ndarray:
    """Rescale the `values` whose percent sign differs from training's, if the training scale shows that they need it.

    A unitless 7.5 in a column of percentages is then 0.075, and 7.5% in a column of percentage points is 7.5.
    """
    scale, is_percent_column = notation.scale, notation.unit == "%"
    if not scale or not (is_percent_column or (notation.unit == "" and scale.maximum > 1 and is_percent.any())):
        return values
    rows = (is_percent != is_percent_column) & (np.abs(values) > 0)
    magnitudes = np.abs(values[rows])
    is_off_scale = (
        magnitudes > _SCALE_TOLERANCE * scale.maximum if is_percent_column else magnitudes < scale.median / 10
    )
    if not is_off_scale.any():
        return values
    median = np.median(magnitudes)
    is_rescaled_closer = median > 10 * scale.median if is_percent_column else median < scale.median / 10
    if is_rescaled_closer != (is_off_scale.mean() >= 0.5):
        example = values[rows][is_off_scale][0] * (1 if is_percent_column else 100)
        raise AmbiguousError(
            f"{example:.10g}{'' if is_percent_column else '%'} could be a fraction or percentage points. "
            f"Format the column {'with' if is_percent_column else 'without'} percent signs, as in training."
        )
    return np.where(rows & is_rescaled_closer, values / 100 if is_percent_column else values * 100, values)


def infer_notation(
    cells: pd.Series, decimal: DecimalSeparator | None, na_values: Collection[str], clock: Clock | None
) -> Numbers:
    """Infer the notation of the training column `cells`, and parse it. `clock` overrides the inferred clock format."""
    if cells.dtype.kind == "m":
        return Numbers(_mask_missing_values(_to_hours(cells), na_values), [], Notation(unit=HOURS))
    if (fast_result := _parse_numbers_vectorized(cells, decimal)) is not None:
        values = _mask_missing_values(fast_result, na_values)
        notation = Notation(unit="", binary=_is_binary(values), clock=clock or "h:m", scale=Scale.from_values(values))
        return Numbers(values, [], notation)
    codes, raw_values = factorize_values(cells)
    quantities = [_parse_cell(cell, na_values, False) for cell in raw_values]
    numbers = _select_values(raw_values, quantities, decimal)
    counts = np.bincount(codes[codes >= 0], minlength=len(raw_values)).tolist()
    observations = [
        (cell, number, count)
        for cell, number, count in zip(quantities, numbers, counts, strict=True)
        if cell and not math.isnan(number) and (number or cell.unit)  # A unitless zero is zero in any unit.
    ]
    unit, inconvertible_units = _infer_unit(observations)
    notation = Notation(unit=unit, apart=inconvertible_units, clock=clock or _infer_clock_format(observations))
    values, invalid_values = _convert_to_column_unit(raw_values, quantities, numbers, notation, codes, na_values)
    is_inconvertible = np.array(
        [
            *(bool(cell and cell is not _MISSING_QUANTITY and cell.unit in inconvertible_units) for cell in quantities),
            False,
        ]
    )
    notation = notation.model_copy(
        update={"binary": not unit and _is_binary(values), "scale": Scale.from_values(values)}
    )
    return Numbers(values, invalid_values, notation, is_inconvertible[codes] & np.isnan(values))


def _infer_unit(cells: Sequence[tuple[Quantity, float, int]]) -> tuple[str, tuple[str, ...]]:
    """Return the unit that most `cells` (quantity, value, row count) convert to, and the inconvertible units."""
    counts: Counter[str] = Counter()
    for cell, _, count in cells:
        counts[cell.unit] += count
    if "" in counts and _has_implicit_unit(cells, [unit for unit in counts if unit]):
        del counts[""]

    def rank_unit(unit: str) -> tuple[int, bool, int, str]:
        convertible_count = sum(
            count for other, count in counts.items() if get_conversion_factor(other, unit) is not None
        )
        return convertible_count, unit in ("", HOURS), counts[unit], unit

    unit = max((unit for unit, _ in counts.most_common(_MAX_CANDIDATE_UNITS)), key=rank_unit, default="")
    return unit, tuple(sorted(other for other in counts if get_conversion_factor(other, unit) is None))


def _has_implicit_unit(cells: Sequence[tuple[Quantity, float, int]], units: list[str]) -> bool:
    """Return whether unitless `cells` omit the only one of `units`: it is a currency, or the magnitudes agree."""
    if len(units) != 1 or get_conversion_factor(units[0], "") is not None:
        return False
    unitless = [abs(number) for cell, number, _ in cells if not cell.unit]
    with_unit = [abs(number) for cell, number, _ in cells if cell.unit]
    minority, majority = sorted((unitless, with_unit), key=len)
    low, high = min(majority) / _SCALE_TOLERANCE, max(majority) * _SCALE_TOLERANCE
    return is_currency(units[0]) or low <= float(np.median(minority)) <= high


def _infer_clock_format(cells: Sequence[tuple[Quantity, float, int]]) -> Clock | None:
    """Return the format of the two-field times in `cells`, inferred from the three-field times."""
    two_field = [abs(number) for cell, number, _ in cells if cell.clock_fields == 2]
    three_field = [abs(number) for cell, number, _ in cells if cell.clock_fields == 3]
    is_within_day = max(two_field, default=0) <= 24
    if not two_field or not three_field:
        return "h:m" if is_within_day or max(two_field) >= 60 else None
    short_median, long_median = float(np.median(two_field)), float(np.median(three_field))
    if short_median > _SCALE_TOLERANCE * long_median and not is_within_day and short_median < 60:
        return "m:s"
    # Durations that omit the hour field are usually short, and times of day are usually after 04:00.
    is_same_scale = long_median / _SCALE_TOLERANCE <= short_median <= _SCALE_TOLERANCE * long_median
    if is_same_scale or (is_within_day and long_median >= 4):
        return "h:m"
    raise AmbiguousError(
        'times with one colon could be hours and minutes, or minutes and seconds. Set `clock` to "h:m" or "m:s".'
    )


def _parse_numbers_vectorized(cells: pd.Series, decimal: DecimalSeparator | None) -> np.ndarray | None:
    """Return `cells` as floats, or None if they require per-cell parsing."""
    if cells.dtype.kind in "fiub":
        return cells.to_numpy(float) if isinstance(cells.dtype, np.dtype) else cells.to_numpy(float, na_value=np.nan)
    if isinstance(cells.dtype, pd.StringDtype) and len(cells) >= MIN_VECTORIZED_CELLS:
        texts = pa.array(cells)
        if decimal != "." and pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        texts = pc.replace_substring(texts, ",", ".") if decimal == "," else texts
        with suppress(pa.ArrowInvalid):
            return pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
        with suppress(pa.ArrowInvalid):  # Retry without whitespace and missing values.
            texts = pc.utf8_trim_whitespace(texts)
            is_na = pc.is_in(pc.utf8_lower(texts), pa.array([*NA_VALUES, "?", "-"], texts.type))
            return pc.cast(pc.if_else(is_na, None, texts), pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _to_hours(cells: pd.Series) -> np.ndarray:
    return cells.dt.total_seconds().to_numpy(float) / 3600


def _is_binary(values: np.ndarray) -> bool:
    return not (values > 1).any() and bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _parse_cell(cell: Any, na_values: Collection[str], binary: bool) -> Quantity | None:
    if isinstance(cell, datetime.timedelta):
        return make_exact_quantity(cell.total_seconds() / 3600, HOURS, clock_fields=3)
    if not isinstance(cell, str):
        try:
            return make_exact_quantity(float(cell), "")
        except TypeError, ValueError, OverflowError:
            cell = str(cell)  # It may be a `datetime.time`.
    if is_missing(cell, na_values):
        return _MISSING_QUANTITY
    if binary and (boolean_value := _BOOLEAN_VALUES.get(cell.strip().casefold())) is not None:
        return make_exact_quantity(boolean_value, "")
    return parse_quantity(cell)


def _select_values(
    raw_values: list[Any], quantities: list[Quantity | None], decimal: DecimalSeparator | None
) -> list[float]:
    """Return the value of each of `quantities` under the separator `decimal`, or under its only valid one."""
    numbers = []
    for text, quantity in zip(raw_values, quantities, strict=True):
        values = quantity.values_by_decimal_separator if quantity else _MISSING_QUANTITY.values_by_decimal_separator
        if decimal is None and len(values) == 2 and abs(values["."] - values[","]) > 0:
            raise AmbiguousError(
                f'{text!r} could be {values["."]:.10g} or {values[","]:.10g}. Set `decimal` to "." or ",".'
            )
        numbers.append(values[decimal] if decimal in values else next(iter(values.values())))
    return numbers


def _convert_to_column_unit(
    raw_values: list[Any],
    quantities: list[Quantity | None],
    numbers: list[float],
    notation: Notation,
    codes: np.ndarray,
    na_values: Collection[str],
) -> tuple[np.ndarray, list[Any]]:
    values = [
        notation.convert_quantity(cell, number) if cell else None
        for cell, number in zip(quantities, numbers, strict=True)
    ]
    invalid_values = [cell for cell, value in zip(raw_values, values, strict=True) if value is None]
    return _mask_missing_values(np.array([*values, None], dtype=float), na_values)[codes], invalid_values


def _mask_missing_values(numbers: np.ndarray, na_values: Collection[str]) -> np.ndarray:
    """Return `numbers` with NaN for infinite or overflowing values, and for those equal to one of `na_values`."""
    is_valid = np.abs(numbers) < _MAX_MAGNITUDE
    for na_value in na_values:
        if parsed := parse_by_separator(na_value):
            is_valid &= numbers != next(iter(parsed.values()))
    return np.where(is_valid, numbers, np.nan)
