"""Result types and atomic writes for MySQL and MariaDB, where DDL commits implicitly."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
lazy from pymysql.constants import FIELD_TYPE, FLAG

from pipeline.errors import InputError

_BINARY_CHARSET = 63
_BYTES_PER_CHARACTER = 4  # in utf8mb4, the connection's character set
_MAX_INLINE_BYTES = 4_000  # half of an InnoDB row; further string columns become LONGTEXT, which is stored off-page
# The server executes the contents of /*! ... */ and /*M! ... */, so those are not skipped as comments.
_SELECT = re.compile(r"(?>[\s(]|(?:--\s|#)[^\n]*|/\*(?!M?!).*?\*/)*+(?:SELECT|WITH|VALUES|TABLE)\b", re.I | re.S)


def check_query(query: str) -> None:
    """Reject statements such as CALL, SET and FLUSH, which a read-only session can still run."""
    if not _SELECT.match(query):
        raise InputError("`query` must be a SELECT statement on MySQL and MariaDB, where DDL commits implicitly.")


def describe_cursor(cursor: Any) -> list[tuple[pa.DataType | None, str | None]]:
    """Return each column's Arrow type, and its SQL type where the Arrow type does not imply it."""
    descriptions, inline_bytes = [], 0
    for field in cursor._result.fields:  # PyMySQL's `description` omits the sign and the character set.
        sql_type = "TIME(6)" if field.type_code == FIELD_TYPE.TIME else None
        is_string = field.type_code in {FIELD_TYPE.STRING, FIELD_TYPE.VAR_STRING}
        if is_string and 0 < field.length <= _MAX_INLINE_BYTES - inline_bytes:
            inline_bytes += field.length
            is_binary = field.charsetnr == _BINARY_CHARSET
            sql_type = f"VARBINARY({field.length})" if is_binary else f"VARCHAR({field.length // _BYTES_PER_CHARACTER})"
        descriptions.append((_get_arrow_type(field), sql_type))
    return descriptions


def _get_arrow_type(field: Any) -> pa.DataType | None:
    is_unsigned = bool(field.flags & FLAG.UNSIGNED)
    match field.type_code:
        case FIELD_TYPE.TINY | FIELD_TYPE.SHORT | FIELD_TYPE.INT24 | FIELD_TYPE.LONG | FIELD_TYPE.YEAR:
            return pa.int64()
        case FIELD_TYPE.LONGLONG:
            return pa.uint64() if is_unsigned else pa.int64()
        case FIELD_TYPE.FLOAT | FIELD_TYPE.DOUBLE:
            return pa.float64()
        case FIELD_TYPE.NEWDECIMAL:  # `length` counts the sign and the decimal point.
            precision = min(max(field.length - bool(field.scale) - (not is_unsigned), field.scale, 1), 76)
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, field.scale)
        case FIELD_TYPE.DATE:
            return pa.date32()
        case FIELD_TYPE.DATETIME | FIELD_TYPE.TIMESTAMP:
            return pa.timestamp("us")
        case FIELD_TYPE.TIME:
            return pa.duration("us")
        case FIELD_TYPE.NULL:
            return None
    is_binary = field.charsetnr == _BINARY_CHARSET and field.type_code != FIELD_TYPE.JSON
    return pa.large_binary() if is_binary else pa.large_string()


def check_transactional(connection: sa.Connection, table: sa.Table) -> None:
    """Reject an existing `table` in which a failed write could not be rolled back."""
    statement = sa.text(
        "SELECT transactions FROM information_schema.tables JOIN information_schema.engines USING (engine) "
        "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name"
    )
    if connection.scalar(statement, {"schema": table.schema, "name": table.name}) != "YES":
        raise InputError(
            f"The output {table.name!r} is not a table with a transactional storage engine, so a failed write could "
            "not be rolled back. Convert it with ALTER TABLE ... ENGINE=InnoDB, or choose another table."
        )


@contextmanager
def stage_table(connection: sa.Connection, target: sa.Table, lock_name: str, exists: bool) -> Iterator[sa.Table]:
    """Yield an empty staging table to fill, and then rename it to `target` atomically.

    The caller holds the lock `lock_name`, so tables named after it are left over from a killed process.
    """
    staging, backup = (target.to_metadata(sa.MetaData(), name=f"{lock_name}_{suffix}") for suffix in ("new", "old"))
    staging.dialect_options[connection.dialect.name]["engine"] = "InnoDB"
    statement = sa.text(
        "SELECT default_character_set_name FROM information_schema.schemata "
        "WHERE schema_name = COALESCE(:schema, DATABASE())"
    )
    if connection.scalar(statement, {"schema": target.schema}) != "utf8mb4":  # Else it inherits the collation too.
        staging.dialect_options[connection.dialect.name]["charset"] = "utf8mb4"
    for table in (staging, backup):
        table.drop(connection, checkfirst=True)
    staging.create(connection)
    try:
        yield staging
        quote = connection.dialect.identifier_preparer.format_table
        renames = [(target, backup), (staging, target)] if exists else [(staging, target)]
        connection.exec_driver_sql("RENAME TABLE " + ", ".join(f"{quote(old)} TO {quote(new)}" for old, new in renames))
    finally:
        with suppress(sa.exc.SQLAlchemyError):
            connection.rollback()
            for table in (staging, backup):
                table.drop(connection, checkfirst=True)
