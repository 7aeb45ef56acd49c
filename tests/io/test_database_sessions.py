"""Session options, lock timeouts, concurrent writers and atomic writes."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy as sa

from databases import create_database, execute_sql, open_engine, read_frame, write_frame
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, TransientError
from pipeline.io import connections
from pipeline.io.sources import read_source
from pipeline.io.writers.database import write_table
from pipeline.services.ports import find_free_port
from processes import wait_until

SCORES = pa.table({"id": [1, 2], "prediction": [1.5, 2.5], "model_version": [1, 1]})
# A semicolon before a comment selects the cursor instead of COPY.
QUERY_SUFFIXES = ["", "; -- comment"]


def read_source_frame(url, **read_options):
    return pd.concat(table.frame for table in read_source(url, ReadOptions(**read_options), []))


def write_scores(url, if_exists, table=SCORES, chunks=None):
    write_table(url, "scores", if_exists, table.schema, chunks or [table])


@pytest.mark.parametrize("suffix", QUERY_SUFFIXES)
@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamptz"])
def test_infinite_and_out_of_range_dates_are_missing(postgres, sql_type, suffix):
    texts = "'2024-01-31', 'infinity', '-infinity', '0044-03-15 BC', '20000-01-01', NULL"
    query = f"SELECT unnest(array[{texts}])::{sql_type} AS day, '{{}}'::jsonb AS extra{suffix}"
    days = read_source_frame(postgres, query=query).day
    assert days.isna().tolist() == [False, True, True, True, True, True]
    assert str(days[1]).startswith("2024-01-31")


@pytest.mark.parametrize("suffix", QUERY_SUFFIXES)
@pytest.mark.parametrize("time_zone", ["Europe/Berlin", "America/New_York"])
def test_extreme_timestamps_are_read_in_any_time_zone(postgres, time_zone, suffix):
    texts = "'0001-01-01 00:00Z', '9999-12-31 23:59:59Z', '1850-01-01 00:00Z', '2024-07-01 12:00:00.25Z'"
    query = f"SELECT unnest(array[{texts}])::timestamptz AS sold{suffix}"
    sold = read_source_frame(f"{postgres}?options=-ctimezone%3D{time_zone}", query=query).sold
    assert str(sold.dt.tz) == time_zone
    assert sold.isna().tolist() == [True, True, False, False]
    assert sold.dt.tz_convert("UTC").tolist()[2:] == [
        pd.Timestamp("1850-01-01 00:00Z"),
        pd.Timestamp("2024-07-01 12:00:00.25Z"),
    ]


@pytest.mark.parametrize("suffix", QUERY_SUFFIXES)
def test_output_formats_of_the_database_are_overridden(postgres, suffix):
    options = ["DateStyle = German", "IntervalStyle = iso_8601", "extra_float_digits = -3", "bytea_output = escape"]
    execute_sql(postgres, *(f"ALTER DATABASE {sa.make_url(postgres).database} SET {option}" for option in options))
    query = f"""SELECT date '01.02.2024', timestamptz '2024-02-01 09:05Z', interval '90 minutes',
        0.1234567890123456::float8, '\\x00ff'::bytea{suffix}"""
    assert read_source_frame(postgres, query=query).iloc[0].tolist() == [
        datetime.date(2024, 2, 1),
        pd.Timestamp("2024-02-01 09:05Z"),
        pd.Timedelta(minutes=90),
        0.1234567890123456,
        b"\x00\xff",
    ]


@pytest.mark.parametrize(
    ("encoding", "parameters"), [("SQL_ASCII", ""), ("SQL_ASCII", "?client_encoding=latin1"), ("LATIN1", "")]
)
def test_text_round_trips_in_any_database_encoding(postgres_server, encoding, parameters):
    url = create_database(postgres_server, f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0") + parameters
    write_scores(url, "fail", SCORES.append_column("città", [["Köln", None]]))
    assert read_source_frame(url, table="scores")["città"][1] == "Köln"


@pytest.mark.parametrize(
    "query",
    [
        "TRUNCATE sales",
        "ALTER TABLE sales DROP COLUMN prediction",
        "SET STATEMENT tx_read_only = 0 FOR DROP TABLE sales",
        "/*! SET STATEMENT tx_read_only = 0 FOR CREATE OR REPLACE TABLE sales */ SELECT 1",
        "SELECT delete_sales()",
    ],
)
def test_mariadb_query_cannot_modify_data(mariadb, query):
    write_frame(mariadb, "sales", SCORES.to_pandas())
    execute_sql(mariadb, "CREATE FUNCTION delete_sales() RETURNS int BEGIN DELETE FROM sales; RETURN 1; END")
    with pytest.raises(InputError):
        read_source_frame(mariadb, query=query)
    assert read_source_frame(mariadb, query="-- all\n/* rows */ (select * from sales);").shape == (2, 3)


@pytest.mark.parametrize("scheme", ["mysql", "mariadb"])
def test_mariadb_errors_are_transient_only_if_a_retry_can_succeed(mariadb, scheme):
    url = mariadb.replace("mysql+pymysql", scheme)
    with pytest.raises(InputError, match="Unknown column 'absent'"):
        read_source_frame(url, query="SELECT absent")
    with pytest.raises(InputError, match="Unknown database"):
        read_source_frame(f"{url}_absent", query="SELECT 1")
    with pytest.raises(TransientError):
        read_source_frame(f"{scheme}://tester@127.0.0.1:{find_free_port()}/shop", query="SELECT 1")


@pytest.mark.parametrize("has_new_column", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_failed_replace_leaves_database_unchanged(database, exists, has_new_column):
    table = SCORES.append_column("more", [[3, 4]]) if has_new_column else SCORES

    def generate_chunks():
        yield table.slice(1)
        raise OSError("disk failure")

    if exists:
        write_scores(database, "fail")
    with pytest.raises(OSError, match="disk failure"):
        write_scores(database, "replace", table, generate_chunks())
    assert sa.inspect(open_engine(database)).get_table_names() == ["scores"] * exists
    assert not exists or read_frame(database, "scores").to_dict("list") == SCORES.to_pydict()


def test_table_without_transactions_is_rejected(mariadb):
    write_frame(mariadb, "scores", SCORES.to_pandas())
    with pytest.raises(InputError, match="ENGINE=InnoDB"):
        write_scores(mariadb, "replace")
    assert len(read_frame(mariadb, "scores")) == 2


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("backend", "blocked_count_query"),
    [
        ("postgres", "SELECT count(*) FROM pg_locks WHERE NOT granted"),
        ("mariadb", "SELECT count(*) FROM information_schema.processlist WHERE state = 'User lock'"),
    ],
)
def test_overlapping_replace_keeps_only_the_last_rows(request, backend, blocked_count_query, exists):
    url, has_written = request.getfixturevalue(backend), Event()
    if backend == "postgres":
        execute_sql(url, f"ALTER DATABASE {sa.make_url(url).database} SET default_transaction_isolation = serializable")
    if exists:
        write_scores(url, "fail")

    def generate_chunks():
        yield SCORES
        has_written.set()
        wait_until(lambda: read_source_frame(url, query=blocked_count_query).iloc[0, 0], 30)

    with ThreadPoolExecutor() as executor:
        first_write = executor.submit(write_scores, url, "replace", SCORES, generate_chunks())
        assert has_written.wait(30)
        write_scores(url, "replace", SCORES.set_column(0, "id", [[3, 4]]))
        first_write.result()
    assert sorted(read_frame(url, "scores").id) == [3, 4]


@pytest.mark.parametrize(
    ("backend", "statements", "blocks_readers"),
    [
        ("sqlite", ["BEGIN EXCLUSIVE"], True),
        ("sqlite", ["BEGIN", "SELECT count(*) FROM scores"], False),
        ("postgres", ["BEGIN", "LOCK TABLE scores"], True),
        ("postgres", ["BEGIN", "INSERT INTO scores VALUES (9, 0, 1)"], False),
        ("mariadb", ["LOCK TABLES scores WRITE"], True),
        ("mariadb", ["BEGIN", "SELECT * FROM scores FOR UPDATE"], False),
    ],
)
def test_locked_table_raises_transient_error(request, monkeypatch, backend, statements, blocks_readers):
    url = request.getfixturevalue(backend)
    write_scores(url, "fail")
    monkeypatch.setattr(connections, "LOCK_TIMEOUT_SECONDS", 0 if backend == "mariadb" else 0.05)
    with open_engine(url).connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement).close()
        with pytest.raises(TransientError, match=r"Cannot write to .* lock timeout"):
            write_scores(url, "replace", SCORES.slice(1))
        for read_options in [{"table": "scores"}, {"query": "SELECT * FROM scores"}] * blocks_readers:
            with pytest.raises(TransientError, match=r"Cannot read .* lock timeout"):
                read_source_frame(url, **read_options)
    assert read_source_frame(url, table="scores").id.tolist() == [1, 2]
