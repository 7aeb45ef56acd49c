"""Conversion of Arrow columns and Python records to pandas columns, with every value preserved."""

import datetime
import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pandas as pd
import pyarrow as pa

from pipeline.parsing.strings import make_unique_names

_ARROW_SCALAR_TYPES = (bool, int, float, str, bytes, datetime.date, datetime.time, datetime.timedelta)

# Nullable dtypes keep every digit of long identifiers in a column with missing values.
_NULLABLE_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def from_arrow(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Convert `table` to a data frame. A stored pandas index becomes an ordinary column."""
    columns = {index: to_series(column) for index, column in enumerate(table.columns)}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table)), copy=False).set_axis(table.column_names, axis=1)


def to_series(column: pa.ChunkedArray | pa.Array) -> pd.Series:
    """Convert `column` to a series whose dtype preserves its values."""
    if pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):  # Polars categoricals
        column = column.cast(pa.dictionary(pa.int32(), pa.large_string()))
    if pa.types.is_nested(column.type):  # NumPy would round and truncate the string form of a list.
        return pd.Series([None if cell is None else str(cell) for cell in column.to_pylist()], dtype="str")
    # With a types_mapper, Arrow does not restore pandas extension types such as periods.
    return column.to_pandas(types_mapper=_NULLABLE_DTYPES.get if pa.types.is_integer(column.type) else None)


def build_typed_frame(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> pd.DataFrame:
    """Return a data frame of `columns` with inferred dtypes. Duplicate `names` are numbered."""
    return pd.DataFrame(dict(zip(make_unique_names(names), map(_build_series, columns), strict=True)), copy=False)


def _build_series(values: Sequence[Any]) -> pd.Series:
    """Return `values` as a series. Mixed or unsupported types become strings, which type inference parses later."""
    first_value = next((value for value in values if value is not None), None)
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        if isinstance(first_value, Decimal):
            return _convert_decimals(values)
        if first_value is None or isinstance(first_value, _ARROW_SCALAR_TYPES):
            return to_series(pa.array(values))
    return pd.Series([None if value is None else _format_value(value) for value in values], dtype="str")


def _convert_decimals(values: Sequence[Decimal | None]) -> pd.Series:
    """Convert `values` to floats, or to integers if none has decimals, so that identifiers keep their digits."""
    number_type = int if all(value is None or value.as_tuple().exponent == 0 for value in values) else float
    return to_series(pa.array([None if value is None else number_type(value) for value in values]))


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
