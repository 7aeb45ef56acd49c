"""Writing scored rows to a database table, in one transaction."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.csv
import sqlalchemy as sa
lazy from psycopg import sql

from pipeline.config.settings import ReadOptions
from pipeline.config.types import IfExists
from pipeline.errors import InputError, PipelineError, TransientError, format_list
from pipeline.io.connections import (
    LockTimeoutError,
    build_url,
    get_backend,
    is_same_database,
    make_table_clause,
    open_connection,
)
from pipeline.io.dialects import mysql
from pipeline.io.writers.sql_types import (
    LiteralType,
    convert_column,
    find_rounded_value,
    format_values,
    get_source_sql_type,
    get_sql_type,
)
from pipeline.utils.uris import is_database

_REQUIRED_COLUMNS = {"prediction", "model_version"}
_ESTIMATE_COLUMN = re.compile(r"prediction|lower|upper|base|effect_.*")  # A table may declare fewer decimals for these.
_INSERT_CELLS = 100_000
_MAX_POSTGRESQL_NAME_BYTES = 63  # PostgreSQL silently truncates longer identifiers.


def check_table(uri: str, name: str, if_exists: IfExists, source: str, read_options: ReadOptions) -> None:
    """Raise if the output table `name` is the `source` or is not writable under `if_exists`."""
    shares_database = is_database(source) and is_same_database(build_url(uri), build_url(source))
    if shares_database and _is_source_table(name, read_options, if_exists):
        raise InputError(f"The output table {name!r} is the input table. Set a different `output_table`.")
    with open_connection(uri, read_only=False) as connection:
        _get_existing_types(connection, name, if_exists)


def write_table(uri: str, name: str, if_exists: IfExists, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write `tables` to the table `name` atomically. Unless it is recreated, its indexes, grants and views remain."""
    is_committing = False
    try:
        with open_connection(uri, read_only=False) as connection:
            backend, target = get_backend(connection.engine.url), _define_table(connection, name, schema)
            lock_name = _lock_table_name(connection, target)
            existing_types = _get_existing_types(connection, name, if_exists)
            retained_types = _match_columns(target, name, existing_types, if_exists, backend)
            converted = _convert_tables(tables, schema, target, retained_types, connection.dialect, backend)
            if backend == "mysql" and not retained_types:
                with mysql.stage_table(connection, target, lock_name, existing_types is not None) as staging:
                    _insert_rows(connection, staging, converted)
                    is_committing = True
                return
            if not retained_types:
                target.drop(connection, checkfirst=True)
                target.create(connection)
            elif if_exists == "replace":
                _delete_rows(connection, target)
            (_copy_rows if connection.dialect.driver == "psycopg" else _insert_rows)(connection, target, converted)
            is_committing = True
            connection.commit()
    except TransientError as error:
        if is_committing and not isinstance(error, LockTimeoutError):  # A retry could append the rows twice.
            raise PipelineError(
                f"{error} The commit status is unknown; check table {name!r} before retrying."
            ) from None
        raise


def _is_source_table(name: str, read_options: ReadOptions, if_exists: IfExists) -> bool:
    """Return whether the source in `read_options` reads the table `name`.

    When appending, a subquery may read it to skip rows that are already scored: `id NOT IN (SELECT …)`.
    """
    schema, _, table = name.casefold().rpartition(".")
    if not read_options.query:
        source_schema, _, source_table = (read_options.table or "").casefold().rpartition(".")
        return table == source_table and (schema == source_schema or not schema or not source_schema)
    name_pattern = rf"(?<!\w){re.escape(table)}(?!\w)"
    pattern = rf"^(?:(?!\bfrom\b).)*\bfrom\s+\S*?{name_pattern}" if if_exists == "append" else name_pattern
    return bool(re.search(pattern, read_options.query.casefold(), re.DOTALL))


def _define_table(connection: sa.Connection, name: str, schema: pa.Schema) -> sa.Table:
    backend, columns = get_backend(connection.engine.url), []
    for field in schema:
        sql_type = get_source_sql_type(field)
        if sql_type and backend == "postgresql" and not connection.scalar(sa.select(sa.func.to_regtype(sql_type))):
            sql_type = None  # An enum or an extension's type that only the source database has.
        column_type = LiteralType(sql_type) if sql_type else get_sql_type(field, backend)
        columns.append(sa.Column(sa.quoted_name(field.name, True), column_type))
    target = make_table_clause(name, *columns)
    long_names = [
        identifier
        for identifier in (target.name, *schema.names)
        if len(identifier.encode()) > _MAX_POSTGRESQL_NAME_BYTES
    ]
    if long_names and backend == "postgresql":
        raise InputError(
            f"Name {long_names[0]!r} exceeds PostgreSQL's limit of {_MAX_POSTGRESQL_NAME_BYTES} bytes. Shorten it."
        )
    return target


def _lock_table_name(connection: sa.Connection, target: sa.Table) -> str:
    """Serialize the writers of `target`, which need not exist yet, until the write ends. Return the lock's name."""
    backend = get_backend(connection.engine.url)
    # MySQL's lock names are global to the server; PostgreSQL's are local to a database.
    database = (target.schema or connection.dialect.default_schema_name) if backend == "mysql" else ""
    digest = hashlib.sha256(f"{database}.{target.name}".lower().encode()).hexdigest()[:15]
    lock_name = f"pipeline_{digest}"
    if backend == "sqlite":  # The sqlite3 driver would begin the transaction only at the first INSERT.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    elif backend == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({int(digest, 16)})")
    elif backend == "mysql" and not connection.scalar(sa.text(f"SELECT GET_LOCK('{lock_name}', @@lock_wait_timeout)")):
        raise LockTimeoutError(f"Cannot write to table {target.name!r}: another run is writing to it.")
    return lock_name


def _get_existing_types(connection: sa.Connection, name: str, if_exists: IfExists) -> dict[str, Any] | None:
    """Return the SQL type of each column of the table `name`, or None if there is no such table yet."""
    inspector, table = sa.inspect(connection), make_table_clause(name)
    if not inspector.has_table(table.name, table.schema):
        return None
    if if_exists == "fail":
        raise InputError(f'The table {name!r} exists. To write to it, set `if_exists` to "replace" or "append".')
    with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # for types that SQLAlchemy lacks
        types = {column["name"]: column["type"] for column in inspector.get_columns(table.name, table.schema)}
    if not types.keys() >= _REQUIRED_COLUMNS:  # It may be the base table of a view that is the source.
        raise InputError(
            f"The table {name!r} has no `prediction` or no `model_version` column, so it is not a prediction table "
            "and was not modified. Set a different `output_table`."
        )
    if get_backend(connection.engine.url) == "mysql":
        mysql.check_transactional(connection, table)
    return types


def _match_columns(
    target: sa.Table, name: str, existing_types: dict[str, Any] | None, if_exists: IfExists, backend: str
) -> list[Any]:
    """Return the existing type of each column of `target`, or an empty list if the table must be created."""
    normalize = str if backend == "postgresql" else str.lower
    types = {normalize(column): sql_type for column, sql_type in (existing_types or {}).items()}
    missing = [repr(str(column.name)) for column in target.columns if normalize(str(column.name)) not in types]
    if missing and existing_types and if_exists == "append":
        raise InputError(
            f"The table {name!r} has no column {format_list(missing)}. Add it, or set a different `output_table`."
        )
    return [] if missing else [types[normalize(str(column.name))] for column in target.columns]


def _convert_tables(
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    target: sa.Table,
    retained_types: list[Any],
    dialect: sa.Dialect,
    backend: str,
) -> Iterator[pa.Table]:
    """Convert `tables` for `backend`, and reject a value that an existing column, of `retained_types`, would change."""

    def format_type(sql_type: Any) -> str:
        return "" if isinstance(sql_type, sa.types.NullType) else sql_type.compile(dialect).upper().replace(", ", ",")

    checked_types = {
        column.name: sql_type
        for column, sql_type in zip(target.columns, retained_types, strict=False)
        if format_type(sql_type) != format_type(column.type)
        and not (_ESTIMATE_COLUMN.fullmatch(column.name) and isinstance(sql_type, sa.Numeric) and sql_type.scale)
    }
    for table in tables:
        table = pa.table([convert_column(table[field.name], field, backend) for field in schema], schema.names)
        for name, sql_type in checked_types.items():
            if value := find_rounded_value(table[name], sql_type, backend):
                raise InputError(
                    f"Column {name!r} of table {target.name!r} has the type {format_type(sql_type)}, which cannot "
                    f"store {value[:80]} exactly. Change its type, or drop the table so that it is created again."
                )
        yield table


def _delete_rows(connection: sa.Connection, target: sa.Table) -> None:
    if connection.dialect.name == "postgresql":  # DELETE would miss the uncommitted rows of another client.
        quoted_name = connection.dialect.identifier_preparer.format_table(target)
        connection.exec_driver_sql(f"LOCK TABLE {quoted_name} IN SHARE ROW EXCLUSIVE MODE", {})
    connection.execute(target.delete())


def _insert_rows(connection: sa.Connection, target: sa.Table, tables: Iterable[pa.Table]) -> None:
    """Insert `tables` into `target`. Parameter names are generated, since drivers reject some column names."""
    keys = [f"value_{index}" for index in range(len(target.columns))]
    columns = (sa.Column(column.name, column.type, key=key) for column, key in zip(target.columns, keys, strict=True))
    statement = sa.Table(target.name, sa.MetaData(), *columns, schema=target.schema).insert()
    for table in tables:
        for batch in table.rename_columns(keys).to_batches(max(_INSERT_CELLS // len(keys), 1)):
            if len(batch):
                connection.execute(statement, batch.to_pylist())


def _copy_rows(connection: sa.Connection, target: sa.Table, tables: Iterable[pa.Table]) -> None:
    """Load `tables` into `target` with COPY. Arrow quotes strings and leaves nulls unquoted, as COPY requires."""
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(
        sql.Identifier(*filter(None, (target.schema, target.name))),
        sql.SQL(", ").join(sql.Identifier(column.name) for column in target.columns),
    )
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(statement) as copy:
        for table in tables:
            for index, column in enumerate(table.columns):
                if pa.types.is_large_binary(column.type):
                    hex_texts = format_values(column, lambda value: rf"\x{value.hex()}")
                    table = table.set_column(index, table.column_names[index], hex_texts)
            csv_buffer = pa.BufferOutputStream()
            pyarrow.csv.write_csv(table, csv_buffer, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(csv_buffer.getvalue().to_pybytes().decode())  # psycopg encodes it for the session.
