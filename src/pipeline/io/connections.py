"""SQLAlchemy connections to source and output databases, with driver errors translated to one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from pipeline.errors import InputError, PipelineError, TransientError
from pipeline.utils.uris import format_uri, redact_error, resolve_credentials

_CONNECT_TIMEOUT_SECONDS = 20
LOCK_TIMEOUT_SECONDS = 30
_DRIVERS = {
    **dict.fromkeys(("postgres", "postgresql", "postgresql+psycopg2"), "postgresql+psycopg"),
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
_DRIVER_EXTRAS = {"psycopg": "postgres", "pymysql": "mysql"}
# PostgreSQL's SQLSTATE, MySQL's error number, and SQLite's primary result codes.
_LOCK_TIMEOUT_CODES = {"55P03", 1205, "SQLITE_BUSY", "SQLITE_LOCKED"}
# Too many connections, shutdown, deadlock, interrupted query, killed connection, and the client's network errors.
_TRANSIENT_MYSQL_CODES = {1040, 1053, 1203, 1213, 1317, 1927, 2002, 2003, 2006, 2013}
# SQLSTATE classes: connection exception, transaction rollback, insufficient resources, operator intervention.
_TRANSIENT_SQLSTATE_CLASSES = ("08", "40", "53", "57")
# libpq reports no SQLSTATE for a failed connection attempt, so permanent failures are matched by message.
_PERMANENT_ERROR_PHRASES = (
    "authentication failed",
    "no password supplied",
    "does not exist",
    "pg_hba.conf",
    "access denied",
)


class LockTimeoutError(TransientError):
    """A statement exceeded the lock timeout and had no effect."""

    def __str__(self) -> str:
        return f"{super().__str__()} Another session held a lock for longer than the lock timeout. End its transaction."


def build_url(uri: str) -> sa.URL:
    """Parse `uri` and resolve its credentials. The default drivers are psycopg 3 (also for psycopg2) and PyMySQL."""
    resolved_uri = resolve_credentials(uri)
    try:
        url = sa.make_url(resolved_uri)
    except sa.exc.ArgumentError, ValueError:
        raise InputError(
            f"{uri} is not a valid database URL. Expected a form such as postgresql://USER@HOST:5432/DATABASE."
        ) from None
    return url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))


def get_backend(url: sa.URL) -> str:
    """Return SQLAlchemy's backend name, with "mysql" for MariaDB too."""
    return "mysql" if url.get_backend_name() == "mariadb" else url.get_backend_name()


@contextmanager
def open_connection(uri: str, read_only: bool) -> Iterator[sa.Connection]:
    """Yield a connection to `uri` whose transaction is rolled back unless the caller commits it."""
    url = build_url(uri)
    if get_backend(url) == "sqlite" and read_only and not Path(url.database or "").is_file():
        raise InputError(f"SQLite database file not found: {format_uri(uri)}.")  # SQLite would create it.
    try:
        engine = sa.create_engine(_add_connection_options(url), poolclass=sa.NullPool, hide_parameters=True)
    except sa.exc.ArgumentError:
        raise InputError(
            f"Unsupported URL scheme in {format_uri(uri)}: no SQLAlchemy dialect or fsspec protocol matches it."
        ) from None
    except ImportError as error:
        extra = _DRIVER_EXTRAS.get(url.get_driver_name())
        hint = f'pip install ".[{extra}]"' if extra else "install it"
        raise InputError(f"{format_uri(uri)} requires the database driver {error.name!r}: {hint}.") from None
    try:
        with engine.connect() as connection:
            for statement in _get_session_statements(get_backend(url), read_only):
                connection.exec_driver_sql(statement)
            yield connection
    except (sa.exc.SQLAlchemyError, engine.dialect.loaded_dbapi.Error, UnicodeEncodeError) as error:
        action = "read" if read_only else "write to"
        raise _translate_error(error, f"Cannot {action} {format_uri(uri)}", uri) from None


def make_table_clause(name: str, *columns: sa.Column) -> sa.Table:
    """Return a table clause for `name`, which is TABLE or SCHEMA.TABLE. Both parts are always quoted."""
    schema, dot, table = name.partition(".")
    if not dot:
        return sa.Table(sa.quoted_name(name, True), sa.MetaData(), *columns)
    return sa.Table(sa.quoted_name(table, True), sa.MetaData(), *columns, schema=sa.quoted_name(schema, True))


def is_same_database(url: sa.URL, other_url: sa.URL) -> bool:
    """Return whether `url` and `other_url` may name one database. Hosts are ignored, since they have aliases."""
    if url.get_backend_name() == other_url.get_backend_name() == "sqlite":
        paths = Path(url.database or ""), Path(other_url.database or "")
        return all(map(Path.exists, paths)) and paths[0].samefile(paths[1])
    may_match = not url.database or not other_url.database or url.database == other_url.database
    return get_backend(url) == get_backend(other_url) and may_match


def _get_session_statements(backend: str, read_only: bool) -> list[str]:
    if backend == "postgresql":  # The settings are local to the transaction, so a connection pooler does not keep them.
        return [
            # A writer must see the rows that the previous holder of its lock committed.
            "SET TRANSACTION READ ONLY" if read_only else "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            # Output formats only: the time zone and the order of day and month determine what a query means.
            # With synchronized scans, a large table's rows would start wherever a concurrent scan is.
            "SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL extra_float_digits = 3; "
            "SET LOCAL synchronize_seqscans = off",
            f"SELECT set_config('lock_timeout', '{LOCK_TIMEOUT_SECONDS}s', true) "
            "WHERE current_setting('lock_timeout') = '0'",
        ]
    if backend == "mysql":
        timeouts = f"SET lock_wait_timeout = {LOCK_TIMEOUT_SECONDS}, innodb_lock_wait_timeout = {LOCK_TIMEOUT_SECONDS}"
        if not read_only:  # Outside strict mode, a value that does not fit is truncated with only a warning.
            return [timeouts, "SET sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')"]
        # DDL commits a read-only transaction and then runs; a read-only session rejects it. By default the server
        # disconnects a client that reads no rows for 60 s, which scoring one chunk can take.
        return [timeouts, "SET net_write_timeout = 86400", "SET SESSION TRANSACTION READ ONLY"]
    return ["PRAGMA query_only = ON"] if backend == "sqlite" and read_only else []


def _add_connection_options(url: sa.URL) -> sa.URL:
    if url.get_driver_name() == "psycopg":  # Without an encoding, a SQL_ASCII database returns bytes for text.
        return url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), "client_encoding": "utf8", **url.query})
    if url.get_driver_name() == "pymysql":
        return url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query, "charset": "utf8mb4"})
    return url.set(query={"timeout": str(LOCK_TIMEOUT_SECONDS), **url.query}) if get_backend(url) == "sqlite" else url


def _translate_error(error: Exception, prefix: str, uri: str) -> PipelineError:
    """Return the driver's `error` as a transient or input error, with the credentials of `uri` redacted."""
    cause = getattr(error, "orig", None) or error
    code, text = getattr(cause, "sqlstate", None), str(cause)
    if name := getattr(cause, "sqlite_errorname", None):
        code = "_".join(name.split("_")[:2])
    elif len(cause.args) == 2 and isinstance(cause.args[0], int):  # MySQL's drivers
        code, text = cause.args
    first_line = (text.strip().splitlines() or [repr(cause)])[0]  # Later lines quote the statement or a row.
    message = f"{prefix}: {redact_error(first_line, uri).rstrip('.')[:400]}."
    if code in _LOCK_TIMEOUT_CODES:
        return LockTimeoutError(message)
    if code:
        is_transient = (
            code in _TRANSIENT_MYSQL_CODES if isinstance(code, int) else code.startswith(_TRANSIENT_SQLSTATE_CLASSES)
        )
    else:
        is_permanent = any(phrase in first_line.lower() for phrase in _PERMANENT_ERROR_PHRASES)
        is_transient = (
            type(cause).__name__ in {"OperationalError", "InterfaceError", "ConnectionTimeout"} and not is_permanent
        )
    return (TransientError if is_transient else InputError)(message)
