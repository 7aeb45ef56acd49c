"""The declared types of a SQLite query's columns, which Python's driver does not report."""

import re
import sqlite3
from contextlib import suppress

import pyarrow as pa

# The first match applies, as in SQLite's rules for column affinity. Dates are stored as text or as numbers.
_ARROW_TYPES = {
    "INT": pa.int64(),
    "CHAR|CLOB|TEXT": pa.large_string(),
    "BLOB": pa.large_binary(),
    "REAL|FLOA|DOUB|NUM|DEC": pa.float64(),
    "BOOL": pa.bool_(),
}
_TYPE_NAME = re.compile(r"(?!ANY$)[A-Z][A-Z\d ]*(\([\d, ]+\))?")  # ANY has numeric affinity outside a STRICT table.


def describe_query(connection: sqlite3.Connection, query: str) -> list[tuple[pa.DataType | None, str | None]]:
    """Return each column's Arrow type and SQL type, or an empty list if `query` is not a SELECT statement."""
    sql_types: list[str] = []
    connection.execute("PRAGMA query_only = OFF")
    with suppress(sqlite3.OperationalError):  # Running `query` reports its errors.
        connection.execute(f"CREATE TEMP VIEW pipeline_source AS {query}")
        sql_types = [row[2].upper() for row in connection.execute("PRAGMA temp.table_info(pipeline_source)")]
        connection.execute("DROP VIEW temp.pipeline_source")
    connection.execute("PRAGMA query_only = ON")
    return [(_get_arrow_type(name), name if _TYPE_NAME.fullmatch(name) else None) for name in sql_types]


def _get_arrow_type(sql_type: str) -> pa.DataType | None:
    return next((arrow_type for pattern, arrow_type in _ARROW_TYPES.items() if re.search(pattern, sql_type)), None)
