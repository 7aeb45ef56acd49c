"""Inference of each column's role: number, category, date, text or unused."""

import datetime
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import Role
from pipeline.data.exposure import check_exposure
from pipeline.data.format_inference import format_units, infer_format
from pipeline.data.schema import Column, Values
from pipeline.errors import InputError, format_list
from pipeline.io.table import Table
from pipeline.parsing.date_numbers import EPOCHS, SERIAL, YEAR_WEEK, convert_numbers_to_dates, infer_number_format
from pipeline.parsing.date_strings import SENTINEL, infer_month_names, is_date_string, translate_month_name
from pipeline.parsing.dates import is_year_week_column
from pipeline.parsing.numbers import is_missing, parse_by_separator
from pipeline.parsing.strings import UNSPACED_SCRIPTS, strip_zero_fraction, to_category, to_strings
from pipeline.parsing.units import is_known_unit, parse_quantity

GIVEN_REASON, _CODE_REASON, _UNIQUE_REASON = "as set", "a code", "all different, like an ID"
EXPOSURE_REASON = "the exposure"
_SAMPLE_SIZE = 300  # cells from which a role is inferred
_MIN_VALID_FRACTION = 0.9  # of the cells must be valid for a role; the rest count as data entry errors
_MAX_LOW_CARDINALITY = 20  # Up to this many distinct values, a column loses little as a category.
_MAX_ORDINAL_LEVELS = 10  # Up to this many distinct numbers, strings are further levels, as in 1, 2, "4+".
_PADDED_OR_LONG = re.compile(r"0\d+|\d{16,}")
_QUANTITY_PREFIX = re.compile(r"[$€£]\s?\d|\d[\d.,:/-]*(\s|[a-z]{1,3}\d?$)")
# A short text with a year and another small number.
_DATE_LIKE = re.compile(r"(?=.*(?<!\d)(19|20)\d\d(?!\d))(?=.*(?<!\d)\d\d?(?!\d)).{6,30}")
_DATE_NAME = re.compile(
    r"(?<!candi)(?<!man)(?<!vali)(?<!to )date\b|^date|datum|fecha|\b(dob|dt)\b|^(day|when)$|日付|日期"
)
_TIMESTAMP_NAME = re.compile(
    r"time|stamp|epoch|unix|created|updated|modified|\b(ts|at|on|day|(year)?month|yyyymm(dd)?|period)\b"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD_BOUNDARY = re.compile(r" |(?<=[^\W\d])[,;|](?=[^\W\d])")
_CODE_NAMES = {"id", "code", "zip", "zipcode", "postcode", "postalcode", "plz", "sku", "phone", "fips", "isbn"}
_MAX_CONSECUTIVE_DIGIT_DATES: dict[str | None, int] = {"YYYYMM": 12, "YYYYMMDD": 31}
_TIME_NAMES = {"x", "t", "time", "day", "week", "month", "year", "period", "step", "hour"}


def infer_columns(
    table: Table,
    settings: ModelSettings,
    na_values: tuple[str, ...] = (),
    excluded: Collection[Any] = (),
    time_column: Any = None,
) -> tuple[list[Column], Values, list[str]]:
    """Return the columns of `table` that are not in `excluded`, the values of those in use, and warnings."""
    configured_roles: dict[Any, Role] = {
        table.require_column(name, "in `roles`"): role for name, role in settings.roles.items()
    }
    configured_roles |= {table.require_column(name, "in `drop`"): "unused" for name in settings.drop}
    exposure = settings.exposure and table.require_column(settings.exposure, "the `exposure`")
    if settings.exposure:
        if exposure in excluded:
            raise InputError(f"`exposure` is set to the target column {exposure!r}. Set it to another column.")
        configured_roles[exposure] = "number"
    if time_column in table.frame.columns and _has_digit_dates(table.get_cells(time_column)):
        configured_roles.setdefault(time_column, "date")
    names = [name for name in table.frame.columns if name not in excluded]
    columns, values, warnings = [], {}, []
    for name in names:
        if configured_roles.get(name) == "unused":
            columns.append(Column(name=to_category(name), role="unused", reason=GIVEN_REASON))
            continue
        column, column_values, column_warnings = read_typed_column(table, name, configured_roles.get(name), na_values)
        if settings.exposure and name == exposure:
            check_exposure(column_values, column.name, table)
            column = column.model_copy(update={"reason": EXPOSURE_REASON})
        if name not in configured_roles:
            reason = _get_unused_reason(column, column_values, allow_row_number=len(names) == 1 or name == time_column)
            column_warnings = column_warnings or _check_unparsed_values(
                column, column_values, is_dropped=reason == _UNIQUE_REASON
            )
            if reason:
                column = Column(name=column.name, role="unused", reason=reason)
        if column.role != "unused":
            values[column.name] = column_values
        columns.append(column)
        warnings += column_warnings
    if not values:
        reasons = format_list(f"{column.name!r} ({column.reason})" for column in columns)
        raise InputError(f"{table.label} has no usable feature column: {reasons or 'it has no other columns'}.")
    return columns, values, warnings


def read_typed_column(
    table: Table, name: Any, configured_role: Role | None, na_values: tuple[str, ...]
) -> tuple[Column, np.ndarray, list[str]]:
    """Return the column `name` of `table`, its values and warnings. With `configured_role`, invalid cells raise."""
    cells = table.get_cells(name)
    role, reason = (configured_role, GIVEN_REASON) if configured_role else _infer_role(cells, na_values)
    untyped = Column(name=to_category(name), role=role, reason=reason, missing=na_values, matching="category")
    column, values, invalid_values, inconvertible, warning = infer_format(untyped, table, name)
    if configured_role:
        if inconvertible is not None and len(inconvertible):
            raise InputError(
                f"Column {column.name!r} mixes {format_units(column)}, which cannot be converted: "
                f"{table.describe_row(inconvertible.index[0])} has {str(inconvertible.iloc[0])[:60]!r}. "
                "Use a single unit."
            )
        column.reject_invalid_cells(invalid_values, table)
    warnings = [warning] if warning else []
    inconvertible_values = () if inconvertible is None else inconvertible.unique()
    rejected = [str(cell).strip() for cell in (*invalid_values, *inconvertible_values)]
    if not rejected:
        return column, values, warnings

    has_mixed_units = inconvertible is not None and len(inconvertible) > (1 - _MIN_VALID_FRACTION) * cells.count()
    max_levels = _MAX_ORDINAL_LEVELS if inconvertible is None else _MAX_LOW_CARDINALITY
    if has_mixed_units or len(pd.unique(values[pd.notna(values)])) <= max_levels:
        role = _infer_string_role(cells)[0] if has_mixed_units else "category"
        string_column = untyped.model_copy(update={"role": role, "reason": f"holds labels like {rejected[0]!r}"})
        if inconvertible is not None:
            return string_column, string_column.read(table), _check_mixed_units(column, values)
        warning = (
            f"Column {column.name!r} is parsed as a category, since it has {format_list(map(repr, rejected))} "
            f"among a few {column.role}s. To parse it as {column.role}s, list those values under `missing`."
        )
        return string_column, string_column.read(table), [warning]
    warnings.append(
        f"Column {column.name!r} holds {column.role}s{f' ({column.reason})' if column.reason else ''}, so "
        f"{format_list(map(repr, rejected))} count as missing. To keep them, set its role to category."
    )
    if len(invalid_values) > _MAX_LOW_CARDINALITY:
        return column.model_copy(update={"invalid_is_missing": True}), values, warnings
    return column.model_copy(update={"missing": (*na_values, *rejected[: len(invalid_values)])}), values, warnings


def _check_mixed_units(column: Column, values: np.ndarray) -> list[str]:
    """Return a warning if `column` holds quantities in inconvertible units, unlike codes such as 12A and 12C."""
    if not column.notation or not column.notation.apart:
        return []
    units = [column.notation.unit or "", *column.notation.apart]
    is_quantity = (values % 1 > 0).any() or sum(
        is_known_unit(unit) and not (len(unit) == 1 and unit.isalpha()) for unit in units
    )
    warning = (
        f"Column {column.name!r} mixes {format_units(column)}, which cannot be converted, so it is not parsed as "
        "numbers. Use a single unit, or a separate column for each unit."
    )
    return [warning] if is_quantity else []


def _check_unparsed_values(column: Column, values: np.ndarray, is_dropped: bool) -> list[str]:
    """Return a warning if the string `values` of `column` resemble dates, numbers or quantities."""
    if column.role not in ("category", "text") or column.reason == _CODE_REASON:
        return []
    sample = [text for text in values[:: max(len(values) // _SAMPLE_SIZE, 1)] if text is not None]
    if len(set(sample)) > _MAX_LOW_CARDINALITY and _is_mostly_true([_DATE_LIKE.fullmatch(text) for text in sample]):
        return [
            f"Column {column.name!r} resembles dates, but values such as {sample[0]!r} cannot be parsed. "
            "If they are dates, use ISO 8601, as in 2024-01-31."
        ]
    numbers = [text for text in sample if parse_by_separator(text)]
    if len(set(numbers)) > _MAX_ORDINAL_LEVELS and len(sample) / 2 < len(numbers) < _MIN_VALID_FRACTION * len(sample):
        non_numeric = dict.fromkeys(text for text in sample if not (parse_by_separator(text) or is_missing(text)))
        if non_numeric:
            return [
                f"Column {column.name!r} is not parsed as numbers, since too many cells are non-numeric: "
                f"{format_list(map(repr, non_numeric))}. If these are missing values, list them under `missing`."
            ]
    if is_dropped and sample and _QUANTITY_PREFIX.match(sample[0]):
        return [
            f"Column {column.name!r} is unused, since values such as {sample[0][:40]!r} cannot be parsed as "
            "numbers or dates. To use it, format them as in 1234.5 or 2024-01-31."
        ]
    return []


def _infer_role(cells: pd.Series, na_values: tuple[str, ...]) -> tuple[Role, str]:
    """Return the role that a sample of `cells` indicates, and the reason for it, which may be empty."""
    if cells.dtype.kind == "b" or isinstance(cells.dtype, pd.CategoricalDtype):
        return "category", ""
    if cells.dtype.kind in "Mm":
        return ("date" if cells.dtype.kind == "M" else "number"), ""
    sample = [cell for cell in _sample_cells(cells) if not is_missing(cell, na_values)]
    texts, words = [to_category(cell) for cell in sample], split_words(cells.name)
    if not sample:
        return "category", ""
    months = infer_month_names(texts)
    # A sentinel such as 9999-12-31 is a missing date, and no evidence for or against dates.
    dates = [(cell, text) for cell, text in zip(sample, texts, strict=True) if not SENTINEL.fullmatch(text)]
    is_date = [
        isinstance(cell, datetime.date) or is_date_string(translate_month_name(text, months)) for cell, text in dates
    ]
    date_texts, is_code_name = [text for _, text in dates], bool(words) and words[-1] in _CODE_NAMES
    if (
        _is_mostly_true(is_date)
        or _is_numeric_date_column(date_texts, " ".join(words) or str(cells.name))
        or (not is_code_name and is_year_week_column(date_texts, cells.name))
    ):
        return "date", ""
    texts = [strip_zero_fraction(text) for text in texts]
    if cells.dtype.kind in "fiu" or _is_mostly_true([parse_quantity(text) for text in texts]):
        # Two padded digits are a month or an hour, which are numbers.
        has_code_digits = any(_PADDED_OR_LONG.fullmatch(text) and len(text) > 2 for text in texts)
        is_digit_code = _is_mostly_true([text.isdigit() for text in texts]) and (is_code_name or has_code_digits)
        # A code may also end in a letter, as in 1042X.
        is_code = is_digit_code or (is_code_name and _is_mostly_true([text[-1].isalpha() for text in texts]))
        return ("category", _CODE_REASON) if is_code else ("number", "")
    return _infer_string_role(cells)


def _infer_string_role(cells: pd.Series) -> tuple[Role, str]:
    is_multiword = np.mean([_count_words(to_category(cell)) for cell in _sample_cells(cells)]) >= 2.5
    if is_multiword and (count := to_strings(cells).nunique()) > max(_MAX_LOW_CARDINALITY, 0.2 * cells.count()):
        return "text", f"{count:,} different texts"
    return "category", ""


def _count_words(text: str) -> float:
    """Count words by their separators. In a script without spaces, a word has about two characters."""
    return max(len(_WORD_BOUNDARY.findall(text)) + 1, sum(map(len, UNSPACED_SCRIPTS.findall(text))) / 2)


def _is_numeric_date_column(texts: Sequence[str], name: str) -> bool:
    """Return whether both the column's `name` and the range of the numbers in `texts` indicate dates."""
    is_date_name = _DATE_NAME.search(name)
    if not (is_date_name or _TIMESTAMP_NAME.search(name)) or name.rpartition(" ")[2] in _CODE_NAMES:
        return False
    numbers = pd.to_numeric(pd.Series(texts), errors="coerce").to_numpy(float)
    if not _is_mostly_true(np.isfinite(numbers)):
        return False
    numbers = numbers[np.isfinite(numbers)]
    date_format = infer_number_format(numbers, day_first=True)
    if date_format in (None, "YYYY", YEAR_WEEK) or (date_format == SERIAL and not is_date_name):
        return False  # A year alone stays a number.
    dates = convert_numbers_to_dates(numbers, date_format)[0]
    # Counts of any kind fall within the centuries that these formats span, but seldom all within recent decades.
    min_year = "1990" if date_format in EPOCHS and not is_date_name else "1955" if date_format == SERIAL else "1900"
    is_recent = (dates >= np.datetime64(min_year)) & (dates < np.datetime64("2070"))
    return bool(is_recent.all()) if date_format in EPOCHS or date_format == SERIAL else _is_mostly_true(is_recent)


def _has_digit_dates(cells: pd.Series) -> bool:
    """Return whether the sampled `cells` are numbers such as 202401 or 20240131, too many to be from a counter."""
    texts = sorted({to_category(cell) for cell in _sample_cells(cells)})
    numbers = pd.to_numeric(pd.Series(texts), errors="coerce").to_numpy(float)
    date_format = infer_number_format(numbers, day_first=True) if np.isfinite(numbers).all() else None
    if date_format not in _MAX_CONSECUTIVE_DIGIT_DATES or len(numbers) <= _MAX_CONSECUTIVE_DIGIT_DATES[date_format]:
        return False
    return not np.isnat(convert_numbers_to_dates(numbers, date_format)[0]).any()


def _sample_cells(cells: pd.Series) -> list[Any]:
    present = cells.dropna() if cells.hasnans else cells
    return present.iloc[:: max(len(present) // _SAMPLE_SIZE, 1)].tolist()


def _is_mostly_true(flags: Collection[Any]) -> bool:
    return sum(map(bool, flags)) >= _MIN_VALID_FRACTION * len(flags)


def _get_unused_reason(column: Column, values: np.ndarray, allow_row_number: bool) -> str | None:
    present = values[~is_absent] if (is_absent := pd.isna(values)).any() else values
    if not len(present):
        return "empty"
    if len(present) >= 0.99 * len(values) and (present == present[0]).all():
        return "constant"
    if (
        column.role == "category"
        and len(present) > _MAX_LOW_CARDINALITY
        and len(pd.unique(present)) > 0.95 * len(present)
    ):
        return _UNIQUE_REASON
    is_row_number = column.role == "number" and present.min() in (0, 1) and np.ptp(present) == len(values) - 1
    if is_row_number and not allow_row_number and not _TIME_NAMES.intersection(split_words(column.name)):
        return "a row number" if len(pd.unique(present)) == len(values) else None
    return None


def split_words(name: Any) -> list[str]:
    return [word.lower() for word in _WORD.findall(str(name))]
