"""Reader of a database table or query, in chunks within one read-only transaction."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, suggest_name
from pipeline.io import limits
from pipeline.io.arrow import build_typed_frame
from pipeline.io.connections import get_backend, make_table_clause, open_connection
from pipeline.io.declared_types import SQL_TYPE_KEY, apply_declared_types, wrap_array
from pipeline.io.dialects import mysql, postgresql, sqlite
from pipeline.io.table import FormatHints, Table
from pipeline.utils.uris import format_uri

_CHUNK_CELLS = 500_000  # Bounds memory: the driver returns each cell as a Python object.
OutputBuilder = Callable[[bool], pd.DataFrame]


def read_database(uri: str, read_options: ReadOptions) -> Iterator[Table]:
    """Yield at least one chunk from the database at `uri`. A table is ordered by its primary key, if any."""
    with closing(read_database_chunks(uri, read_options)) as chunks:
        yield from (table for table, _ in chunks)


def read_database_chunks(uri: str, read_options: ReadOptions) -> Generator[tuple[Table, OutputBuilder]]:
    """Yield each chunk as a model reads it, and a function that returns its exact values under their declared types.

    That function takes `is_same_backend`: whether the output is a database that knows the source's SQL types.
    """
    if read_options.table and read_options.query:
        raise InputError("Both `table` and `query` are set. Set `table` or `query`, not both.")
    label = f"table {read_options.table}" if read_options.table else "the query"
    format_hints, first_row = FormatHints(read_options), 1
    with open_connection(uri, read_only=True) as connection:
        query = read_options.query or _build_table_query(connection, uri, read_options.table)
        with closing(_read_frames(connection, query)) as frames:
            for frame, build_output in frames:
                limits.check_shape(label, 1, frame.shape[1])
                frame = frame.set_axis(pd.RangeIndex(first_row, first_row := first_row + len(frame)))
                yield Table(frame, label, format_hints, f"Read from {format_uri(uri)}."), build_output


def _read_frames(connection: sa.Connection, query: str) -> Generator[tuple[pd.DataFrame, OutputBuilder]]:
    driver_connection: Any = connection.connection.driver_connection
    backend, driver = get_backend(connection.engine.url), connection.dialect.driver
    if driver == "psycopg":
        yield from postgresql.read_chunks(driver_connection, query)
        return
    if backend == "mysql":
        mysql.check_query(query)
    types = sqlite.describe_query(driver_connection, query) if backend == "sqlite" else []
    # The query is passed verbatim: "%" and ":name" in it are not parameter placeholders.
    with connection.exec_driver_sql(query, execution_options={"stream_results": True, "no_parameters": True}) as result:
        if not result.returns_rows:
            raise InputError("`query` must be a statement that returns rows, such as SELECT.")
        names = list(result.keys())
        if driver == "pymysql":
            types = mysql.describe_cursor(result.context.cursor)
        types = types or [(None, None)] * len(names)
        batches = result.partitions(max(_CHUNK_CELLS // max(len(names), 1), 1))
        for rows in chain([next(batches, [])], batches):
            cells = list(chain.from_iterable(rows))
            columns = [cells[index :: len(names)] for index in range(len(names))]
            for index, (arrow_type, _) in enumerate(types):
                if arrow_type and pa.types.is_temporal(arrow_type):  # PyMySQL returns 0000-00-00 as a string.
                    columns[index] = [None if isinstance(value, str) else value for value in columns[index]]
            frame = build_typed_frame(names, columns)
            yield frame, partial(_build_output_frame, frame, columns, types, backend)


def _build_output_frame(
    frame: pd.DataFrame,
    columns: Sequence[Sequence[Any]],
    types: Sequence[tuple[pa.DataType | None, str | None]],
    backend: str,
    is_same_backend: bool,
) -> pd.DataFrame:
    arrow_types = {name: arrow_type for name, (arrow_type, _) in zip(frame, types, strict=True) if arrow_type}
    if backend == "sqlite":  # A column may hold values of any type, whatever it declares.
        output = apply_declared_types(frame, arrow_types)
    else:
        output = frame.copy(deep=False)
        for name, values in zip(frame, columns, strict=True):
            if name in arrow_types:
                output[name] = wrap_array(pa.array(values, arrow_types[name]))
    sql_types = {name: sql_type for name, (_, sql_type) in zip(frame, types, strict=True) if sql_type}
    output.attrs[SQL_TYPE_KEY] = sql_types if is_same_backend else {}
    return output


def _build_table_query(connection: sa.Connection, uri: str, name: str | None) -> str:
    inspector, table = sa.inspect(connection), make_table_clause(name or "")
    if not name or not inspector.has_table(table.name, table.schema):
        table_names = [*inspector.get_table_names(table.schema), *inspector.get_view_names(table.schema)]
        problem = f"Table {name!r} not found in" if name else "`table` or `query` is required for"
        raise InputError(f"{problem} {format_uri(uri)}. {suggest_name(table.name, table_names)}")
    primary_key = inspector.get_pk_constraint(table.name, table.schema)["constrained_columns"]
    preparer = connection.dialect.identifier_preparer
    order_by = f" ORDER BY {', '.join(map(preparer.quote_identifier, primary_key))}" if primary_key else ""
    statement = f"SELECT * FROM {preparer.format_table(table)}{order_by}"
    # SQLAlchemy doubles each "%" for drivers that mark their parameters with it.
    return statement.replace("%%", "%") if connection.dialect.paramstyle.endswith("format") else statement
