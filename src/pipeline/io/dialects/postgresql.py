"""Reader of PostgreSQL rows as text, which Arrow parses without creating a Python object for each cell."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy import psycopg
lazy from psycopg.types.string import TextLoader

from pipeline.io.arrow import build_typed_frame, to_series
from pipeline.io.declared_types import FLOAT_DIGITS, SQL_TYPE_KEY, wrap_array
from pipeline.parsing.strings import make_unique_names

_CHUNK_BYTES = 2**23
_FETCH_CELLS = 500_000
_ARROW_TYPES = {
    **dict.fromkeys(("int2", "int4", "int8"), pa.int64()),
    **dict.fromkeys(("float4", "float8"), pa.float64()),
    **dict.fromkeys(("text", "varchar", "bpchar", "uuid"), pa.large_string()),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_DRIVER_TYPES = {"bytea": pa.large_binary(), "interval": pa.duration("us"), "time": pa.time64("us"), "oid": pa.int64()}
_DESCRIBE_TYPES = """
    SELECT typname::text, CASE typtype WHEN 'p' THEN 'text' ELSE format_type(type_oid, type_modifier) END
    FROM unnest(%s::oid[], %s::int[]) WITH ORDINALITY AS columns (type_oid, type_modifier, position)
    JOIN pg_catalog.pg_type ON pg_type.oid = type_oid ORDER BY position"""
_TIMESTAMP = re.compile(r"(\d{4}|10000)(-\d\d-\d\d(?: [\d:.]+)?)(?:([+-])([\d:]+))?( BC)?")
_MIN_TIMESTAMP, _MAX_TIMESTAMP = np.datetime64("0001-01-01", "us"), np.datetime64("9999-12-31T23:59:59.999999")


class _Column(NamedTuple):
    name: str
    oid: int
    type_name: str  # as in pg_type: "numeric", "_int4"
    sql_type: str  # as in CREATE TABLE: "numeric(12,2)", "integer[]"


def read_chunks(connection: Any, query: str) -> Iterator[tuple[pd.DataFrame, Callable[[bool], pd.DataFrame]]]:
    """Yield at least one chunk of `query` from a psycopg `connection`; see `read_database_chunks`."""
    time_zone = str(connection.info.timezone)
    with connection.cursor("source_rows") as cursor:  # DECLARE runs nothing, and accepts only one SELECT statement.
        columns = _describe_columns(connection, cursor.execute(query))
        query = query.rstrip("; \t\r\n")
        # A semicolon before a trailing comment would be a syntax error inside COPY (...).
        chunks = _fetch_texts(connection, columns) if ";" in query else _copy_texts(connection, query, columns)
        try:
            for texts in chunks:
                cells = {
                    column.name: _parse_column(connection, column, column_texts, time_zone)
                    for column, column_texts in zip(columns, texts, strict=True)
                }
                frame = pd.DataFrame(cells, copy=False)
                yield frame, partial(_build_output_frame, columns, texts, frame, time_zone)
        finally:
            chunks.close()  # The connection accepts no CLOSE command while a COPY is in progress.


def _describe_columns(connection: Any, cursor: Any) -> list[_Column]:
    description = cursor.description or []
    oids = [column.type_code for column in description]
    modifiers = [cursor.pgresult.fmod(index) for index in range(len(oids))]
    types = connection.execute(_DESCRIBE_TYPES, (oids, modifiers)).fetchall()
    names = make_unique_names([column.name for column in description])
    return [_Column(name, oid, *row) for name, oid, row in zip(names, oids, types, strict=True)]


def _copy_texts(connection: Any, query: str, columns: list[_Column]) -> Generator[list[pa.ChunkedArray]]:
    buffer, parse_buffer = bytearray(), partial(_parse_csv, columns=columns, encoding=connection.info.encoding)
    with connection.cursor().copy(f"COPY ({query}\n) TO STDOUT (FORMAT csv)") as copy:
        for row in copy:
            if len(buffer) >= _CHUNK_BYTES:
                yield parse_buffer(buffer)
                buffer = bytearray()
            buffer += row
    yield parse_buffer(buffer)


def _parse_csv(buffer: bytearray, columns: list[_Column], encoding: str) -> list[pa.ChunkedArray]:
    """Parse `buffer` into string `columns`. COPY writes NULL as an unquoted empty field, and quotes an empty string."""
    schema = pa.schema((column.name, pa.large_string()) for column in columns)
    if not buffer or not columns:
        return schema.empty_table().columns
    return pyarrow.csv.read_csv(
        pa.py_buffer(buffer),
        pyarrow.csv.ReadOptions(column_names=schema.names, block_size=len(buffer) + 1, encoding=encoding),
        pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
        ),
    ).columns


def _fetch_texts(connection: Any, columns: list[_Column]) -> Generator[list[pa.ChunkedArray]]:
    row_count = max(_FETCH_CELLS // max(len(columns), 1), 1)
    cursor = connection.cursor()
    for column in columns:
        cursor.adapters.register_loader(column.oid, TextLoader)
    while True:
        rows = cursor.execute(f"FETCH {row_count} FROM source_rows", prepare=False).fetchall()
        yield [pa.array([row[index] for row in rows], pa.large_string()) for index in range(len(columns))]
        if len(rows) < row_count:
            return


def _parse_column(connection: Any, column: _Column, texts: pa.ChunkedArray, time_zone: str) -> pd.Series:
    if column.type_name == "numeric":
        return to_series(_parse_numbers(texts))
    if column.type_name == "bool":
        return to_series(pc.equal(texts, "t"))
    if column.type_name not in _ARROW_TYPES:
        return _parse_with_driver(connection, column, texts)
    array = _cast_texts(texts, column, time_zone)
    if column.type_name == "timestamptz":  # These placeholders would overflow in pandas' conversion to `time_zone`.
        utc, margin = array.cast(pa.timestamp("us")), np.timedelta64(2, "D")
        in_range = pc.and_(pc.greater(utc, _MIN_TIMESTAMP + margin), pc.less(utc, _MAX_TIMESTAMP - margin))
        array = pc.if_else(in_range, array, None)
    return to_series(array)


def _parse_numbers(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Parse `texts` as floats or int64. Longer integers stay strings, since they may be identifiers."""
    if pc.any(pc.match_substring_regex(texts, "[.NI]")).as_py():  # a fraction, NaN or Infinity
        return texts.cast(pa.float64())
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.int64())
    return texts


def _parse_with_driver(connection: Any, column: _Column, texts: pa.ChunkedArray) -> pd.Series:
    loader = psycopg.adapt.Transformer(connection).get_loader(column.oid, psycopg.pq.Format.TEXT)
    encoding = connection.info.encoding
    try:
        values = [None if text is None else loader.load(text.encode(encoding)) for text in texts.to_pylist()]
    except psycopg.DataError:  # Python has no such value: the time 24:00, or `infinity` in an array or a range.
        return to_series(texts)
    return build_typed_frame([column.name], [values])[column.name]


def _cast_texts(texts: pa.ChunkedArray, column: _Column, time_zone: str) -> pa.ChunkedArray:
    arrow_type = _ARROW_TYPES[column.type_name]
    if not pa.types.is_temporal(arrow_type):
        return texts.cast(arrow_type)
    try:
        array = texts.cast(arrow_type)
    except pa.ArrowInvalid:
        timestamps = np.array([_parse_timestamp(text) for text in texts.to_pylist()], "datetime64[us]")
        array = pa.array(timestamps, from_pandas=True).cast(arrow_type)
    return array.cast(pa.timestamp("us", time_zone)) if column.type_name == "timestamptz" else array


def _parse_timestamp(text: str | None) -> np.datetime64 | None:
    """Return `text` in UTC, or None for `infinity` and outside the years 1 to 9999.

    Arrow rejects what a session's time zone makes of values near those limits: BC, year 10000, offsets with seconds.
    """
    if not (match := _TIMESTAMP.fullmatch(text or "")) or (match[5] and match[1] != "0001"):
        return None
    year, rest, sign, offset, is_bc = match.groups("")
    seconds = sum(int(sign + part) * 60 ** (2 - index) for index, part in enumerate(offset.split(":")) if part)
    timestamp = np.datetime64(f"{'0000' if is_bc else year}{rest}", "us") - np.timedelta64(seconds, "s")
    return timestamp if _MIN_TIMESTAMP <= timestamp <= _MAX_TIMESTAMP else None


def _build_output_frame(
    columns: list[_Column], texts: list[pa.ChunkedArray], frame: pd.DataFrame, time_zone: str, is_same_backend: bool
) -> pd.DataFrame:
    """Return the columns to copy to an output. If `is_same_backend`, these are `texts` with their SQL types.

    PostgreSQL parses its own text format exactly.
    """
    output = pd.DataFrame(
        {
            column.name: wrap_array(
                column_texts
                if is_same_backend
                else _convert_to_portable_type(column, column_texts, frame[column.name], time_zone)
            )
            for column, column_texts in zip(columns, texts, strict=True)
        }
    )
    output.attrs[SQL_TYPE_KEY] = {column.name: column.sql_type for column in columns if is_same_backend}
    return output


def _convert_to_portable_type(
    column: _Column, texts: pa.ChunkedArray, cells: pd.Series, time_zone: str
) -> pa.ChunkedArray:
    if column.type_name in _ARROW_TYPES:
        return _cast_texts(texts, column, time_zone)
    if column.type_name == "bool":
        return pc.equal(texts, "t")
    if column.type_name == "numeric":
        return _convert_to_decimals(texts, column.sql_type)
    if column.type_name in _DRIVER_TYPES and not isinstance(cells.dtype, pd.StringDtype):
        return pa.array(cells, _DRIVER_TYPES[column.type_name], from_pandas=True)
    return pa.array(cells, pa.large_string()) if isinstance(cells.dtype, pd.StringDtype) else texts


def _convert_to_decimals(texts: pa.ChunkedArray, sql_type: str) -> pa.ChunkedArray:
    """Cast `texts` to the decimal `sql_type`; without a precision, to floats if that is exact, else to strings."""
    if (match := re.fullmatch(r"numeric\((\d+),(\d+)\)", sql_type)) and int(match[2]) <= int(match[1]) <= 76:
        decimal_type = pa.decimal128 if int(match[1]) <= 38 else pa.decimal256
        return pc.if_else(pc.equal(texts, "NaN"), None, texts).cast(decimal_type(int(match[1]), int(match[2])))
    digits = pc.ascii_trim(pc.replace_substring(texts, ".", ""), "-0")
    return texts if pc.any(pc.greater(pc.binary_length(digits), FLOAT_DIGITS)).as_py() else texts.cast(pa.float64())
