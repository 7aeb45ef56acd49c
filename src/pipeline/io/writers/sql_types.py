"""The SQL column type that stores each Arrow type exactly, and whether an existing column's type would round values."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from pipeline.io.declared_types import SQL_TYPE_KEY

_MYSQL_TYPES = (
    (pa.types.is_uint64, "BIGINT UNSIGNED"),
    (pa.types.is_timestamp, "DATETIME(6)"),
    (pa.types.is_time, "TIME(6)"),
    (pa.types.is_large_binary, "LONGBLOB"),
    (pa.types.is_large_string, "LONGTEXT"),
)
_GENERIC_TYPES: tuple[Any, ...] = (
    (pa.types.is_boolean, sa.Boolean()),
    (pa.types.is_uint64, sa.Numeric(20, 0)),
    (pa.types.is_integer, sa.BigInteger()),
    (pa.types.is_floating, sa.Double()),
    (pa.types.is_date, sa.Date()),
    (pa.types.is_time, sa.Time()),
    (pa.types.is_large_binary, sa.LargeBinary()),
)
_MAX_PRECISION_AND_SCALE = {"sqlite": (15, 15), "mysql": (65, 30)}  # SQLite stores a NUMERIC as a double.


class LiteralType(sa.types.UserDefinedType):
    """A type that is written into CREATE TABLE as `sql_type`, and whose values go to the driver unchanged."""

    cache_ok = True

    def __init__(self, sql_type: str) -> None:
        self.sql_type = sql_type

    def get_col_spec(self, **_: Any) -> str:
        return self.sql_type


def get_source_sql_type(field: pa.Field) -> str | None:
    """Return the type that the source database declares for `field`, if the output has the same backend."""
    return (field.metadata or {}).get(SQL_TYPE_KEY.encode(), b"").decode() or None


def get_sql_type(field: pa.Field, backend: str) -> sa.types.TypeEngine:
    """Return the column type for the values of `field` after `convert_column`."""
    if backend == "postgresql" and (field.type == pa.uuid() or pa.types.is_duration(field.type)):
        return LiteralType("uuid" if field.type == pa.uuid() else "interval")
    arrow_type = convert_column(pa.nulls(0, field.type), field, backend).type
    if backend == "mysql" and (name := next((name for matches, name in _MYSQL_TYPES if matches(arrow_type)), None)):
        return LiteralType(name)
    if pa.types.is_timestamp(arrow_type):
        return sa.DateTime(timezone=arrow_type.tz is not None)
    if pa.types.is_decimal(arrow_type):
        return sa.Numeric(arrow_type.precision, arrow_type.scale)
    return next((sql_type for matches, sql_type in _GENERIC_TYPES if matches(arrow_type)), sa.Text())


def convert_column(array: pa.ChunkedArray, field: pa.Field, backend: str) -> pa.ChunkedArray:
    """Return `array` under a type that `backend` stores exactly, which is text if it has no other."""
    arrow_type = array.type
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz:
        utc = array.cast(pa.timestamp(arrow_type.unit, "UTC"))
        return _format_with_offset(array, utc) if backend in {"sqlite", "mysql"} else utc
    if pa.types.is_decimal(arrow_type):
        max_precision, max_scale = _MAX_PRECISION_AND_SCALE.get(backend, (76, 76))
        if arrow_type.precision <= max_precision and 0 <= arrow_type.scale <= max_scale:
            return array
        return format_values(array, "{:f}".format)
    if arrow_type == pa.uuid() or (pa.types.is_uint64(arrow_type) and backend == "sqlite"):
        return format_values(array, str)
    if pa.types.is_duration(arrow_type) and not get_source_sql_type(field):
        return format_values(array, _format_duration)
    if pa.types.is_floating(arrow_type) and backend == "mysql":  # It has no infinity and no NaN.
        return pc.if_else(pc.is_finite(array.cast(pa.float64())), array, None)
    if pa.types.is_binary(arrow_type) or pa.types.is_fixed_size_binary(arrow_type):
        return array.cast(pa.large_binary())
    return array.cast(pa.large_string()) if pa.types.is_string(arrow_type) or pa.types.is_null(arrow_type) else array


def format_values(array: pa.ChunkedArray, format_value: Callable[[Any], str]) -> pa.Array:
    return pa.array([None if value is None else format_value(value) for value in array.to_pylist()], pa.large_string())


def _format_duration(duration: timedelta) -> str:
    """Return `duration` as "-100:00:01.5", which is also the syntax of PostgreSQL's interval and MySQL's TIME."""
    hours, remainder = divmod(abs(duration), timedelta(hours=1))
    sign, fraction = "-" if duration < timedelta() else "", f".{remainder.microseconds:06}".rstrip(".0")
    return f"{sign}{hours:02}:{remainder.seconds // 60:02}:{remainder.seconds % 60:02}{fraction}"


def _format_with_offset(local: pa.ChunkedArray, utc: pa.ChunkedArray) -> pa.ChunkedArray:
    """Use UTC before 1973, when offsets could have seconds, and in 9999, when the local year could have five digits."""
    year, pattern = pc.year(utc), "%Y-%m-%d %H:%M:%S%Ez"
    is_local = pc.and_(pc.greater(year, 1972), pc.less(year, 9999))
    return pc.if_else(is_local, pc.strftime(local, pattern), pc.strftime(utc, pattern)).cast(pa.large_string())


def find_rounded_value(array: pa.ChunkedArray, sql_type: Any, backend: str) -> str | None:
    """Return a value of `array` that an existing column of `sql_type` would round or truncate without an error."""
    if isinstance(sql_type, sa.Integer | sa.Numeric | sa.Float):
        is_float_column = isinstance(sql_type, sa.Float)
        if (pa.types.is_floating(array.type) and (is_float_column or backend == "sqlite")) or (
            pa.types.is_integer(array.type) and not is_float_column
        ):
            return None
        is_rounded = _is_rounded_number
    elif isinstance(sql_type, sa.Date | sa.DateTime) and backend != "sqlite":
        is_rounded = _is_rounded_timestamp
    else:
        return None
    for value in pc.unique(array).drop_null().to_pylist():
        with suppress(ValueError, ArithmeticError):  # The database rejects a value that does not parse.
            if is_rounded(str(value), sql_type, backend):
                return str(value)
    return None


def _is_rounded_number(text: str, sql_type: Any, backend: str) -> bool:
    if not (number := Decimal(text)).is_finite():
        return False
    if isinstance(sql_type, sa.Float):  # A fraction is approximate there by declaration, but an identifier is not.
        return number == number.to_integral_value() and float(number) != number != Decimal(repr(float(number)))
    if backend == "sqlite":
        is_int64 = number == number.to_integral_value() and -(2**63) <= number < 2**63
        return not is_int64 and Decimal(repr(float(number))) != number
    scale = 0 if isinstance(sql_type, sa.Integer) else sql_type.scale
    return scale is not None and len(f"{number:f}".partition(".")[2].rstrip("0")) > max(scale, 0)


def _is_rounded_timestamp(text: str, sql_type: Any, backend: str) -> bool:
    timestamp = datetime.fromisoformat(text)
    if isinstance(sql_type, sa.Date):
        return timestamp.time() != time()
    digits = (sql_type.fsp or 0) if backend == "mysql" else getattr(sql_type, "precision", None)
    loses_fraction = digits is not None and timestamp.microsecond % 10 ** max(6 - digits, 0) != 0
    return loses_fraction or (timestamp.tzinfo is not None and not sql_type.timezone)
