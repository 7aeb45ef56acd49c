import datetime

import pandas as pd
import pytest

from databases import PASSWORD, execute_sql, read_frame, write_frame
from factories import make_linear_frame
from pipeline.config.settings import ReadOptions, Settings
from pipeline.data.dataset import load_dataset
from pipeline.errors import InputError, TransientError
from pipeline.io.dialects import postgresql
from pipeline.io.readers import database as database_reader
from pipeline.io.sources import open_source, read_source
from pipeline.io.writers.destinations import Destination
from pipeline.services.ports import find_free_port

SPECIAL_CHARACTERS = "a\"; DROP TABLE sales; -- 5% (:x) 'é"
SCORES = pd.DataFrame({"id": [1, 2], "prediction": [1.5, 2.5], "model_version": 1})


def read_source_frame(url, **read_options):
    return open_source(Settings(source=url, name="any", **read_options)).table.frame


def write_scores(url, frames, table_name="scores", if_exists="fail", source="new.csv", **read_options):
    destination = Destination(url, table_name, if_exists)
    destination.check(source, ReadOptions(**read_options))
    destination.write(iter(frames))


def test_table_is_ordered_by_primary_key_with_one_dtype_per_column(database, monkeypatch):
    monkeypatch.setattr(database_reader, "_CHUNK_CELLS", 4)
    monkeypatch.setattr(postgresql, "_CHUNK_BYTES", 1)
    execute_sql(
        database,
        "CREATE TABLE sales (id bigint PRIMARY KEY, price numeric(8, 2), code bigint, shop text)",
        "INSERT INTO sales VALUES (3, 7.25, 9007199254740993, 'NA'), (1, NULL, NULL, NULL), (2, 2, 5, '007')",
    )
    frame = read_source_frame(database, table="sales")
    assert frame.id.tolist() == frame.index.tolist() == [1, 2, 3]
    assert frame.price.dtype.kind == "f" and frame.price.tolist()[1:] == [2, 7.25]
    assert frame.code.tolist()[1:] == [5, 9007199254740993] and frame.shop.tolist()[1:] == ["007", "NA"]
    assert frame.iloc[0, 1:].isna().all()


def test_copy_and_cursor_return_equal_frames(postgres):
    query = """SELECT * FROM (VALUES (1, 0.1::float8, 0.1::float4, 1.50, 12345678901234567890123, true,
        E'a,"\\n', 'NA'::char(3),
        date '2024-01-31', timestamp '2024-01-31 09:05:00.25', timestamptz '2024-07-01 09:05+02', '{1}'::text),
        (NULL, 'NaN', '-Infinity', NULL, 1, NULL, '', NULL, NULL, NULL, NULL, NULL)) AS rows"""
    paris_url = f"{postgres}?options=-ctimezone%3DEurope/Paris"
    pd.testing.assert_frame_equal(
        read_source_frame(paris_url, query=query), read_source_frame(paris_url, query=f"{query}; -- by a cursor")
    )
    assert read_source_frame(postgres, query="SELECT array[1, 2] AS a").a[1] == "[1, 2]"


def test_column_roles_are_inferred_from_postgresql_types(postgres):
    query = """SELECT n * 1.5 AS y, date '2024-01-01' + n % 7 AS day, n % 2 = 0 AS even, n % 5 * interval '1 h' AS wait,
        timestamptz '2024-01-01 00:00Z' + n % 9 * interval '1 day' AS at, gen_random_uuid() AS key,
        json_build_object('a', n % 3) AS extra FROM generate_series(1, 60) n; -- :done"""
    data = load_dataset(Settings(source=postgres, query=query, target="y", name="any"))
    roles = [column.role for column in data.columns]
    assert roles == ["date", "category", "number", "date", "unused", "category"]
    assert data.values["wait"][:2].tolist() == [1, 2] and data.values["extra"][0] == '{"a": 1}'
    assert PASSWORD not in data.origin + data.table.read_summary


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM sales RETURNING *",
        "WITH gone AS (DELETE FROM sales RETURNING *) SELECT * FROM gone",
        "SELECT 1; COMMIT; DELETE FROM sales; COMMIT",
        "DROP TABLE sales",
    ],
)
def test_query_runs_in_read_only_transaction(database, query):
    write_frame(database, "sales", make_linear_frame(5))
    with pytest.raises(InputError):
        read_source_frame(database, query=query)
    assert len(read_frame(database, "sales")) == 5


@pytest.mark.parametrize(
    ("read_options", "message"),
    [
        ({"table": "sale"}, "Table 'sale' not found .* Did you mean 'sales'"),
        ({}, "`table` or `query` is required .* Known: 'sales'"),
        ({"table": "sales", "query": "SELECT 1"}, "not both"),
        ({"query": "SELECT unknown_column FROM sales"}, "Cannot read .*unknown_column"),
        ({"query": "SELECT * FROM sales WHERE y < -1e9"}, "the query has 0 rows"),
    ],
)
def test_invalid_table_or_query_raises_one_line_error_without_password(database, read_options, message):
    write_frame(database, "sales", make_linear_frame(5))
    with pytest.raises(InputError, match=message) as error_info:
        load_dataset(Settings(source=database, name="any", target="y", **read_options))
    assert PASSWORD not in str(error_info.value) and "\n" not in str(error_info.value)


def test_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(InputError, match="file not found"):
        read_source_frame(f"sqlite:///{tmp_path}/none.db", table="sales")
    assert not list(tmp_path.glob("*.db"))


def test_password_is_resolved_from_url_or_environment_and_redacted(postgres, monkeypatch):
    password = "p/ss@w:rd %#"
    execute_sql(postgres, f"CREATE ROLE reader LOGIN PASSWORD '{password}'")
    server_address = postgres.rpartition("@")[2]
    monkeypatch.setenv("SHOP_PASSWORD", password)
    monkeypatch.setenv("SHOP", f"postgres://reader:{password}@{server_address}")
    for url in (
        f"postgresql://reader:{password}@{server_address}",
        f"postgresql://reader:${{SHOP_PASSWORD}}@{server_address}",
        "${SHOP}",
    ):
        settings = Settings(source=url, query="SELECT current_user", name="any")
        source = open_source(settings)
        assert source.table.frame.iloc[0, 0] == "reader" and "w:rd" not in settings.model_dump_json() + source.origin
    with pytest.raises(InputError, match="authentication failed") as error_info:
        read_source_frame(f"postgresql://reader:wrong-one@{server_address}", query="SELECT 1")
    assert "wrong-one" not in str(error_info.value)
    with pytest.raises(InputError, match="needs the environment variable UNSET_HERE"):
        read_source_frame(f"postgresql://reader:${{UNSET_HERE}}@{server_address}", query="SELECT 1")


@pytest.mark.parametrize("sql_type", ["text", "bytea"])
def test_refused_or_terminated_connection_raises_transient_error(postgres, monkeypatch, sql_type):
    with pytest.raises(TransientError, match="Cannot read"):
        read_source_frame(f"postgresql://me@127.0.0.1:{find_free_port()}/shop", table="sales")
    monkeypatch.setattr(database_reader, "_CHUNK_CELLS", 30)
    monkeypatch.setattr(postgresql, "_CHUNK_BYTES", 100_000)
    query = f"SELECT repeat('1', 1000)::{sql_type} FROM generate_series(1, 100000)"
    chunks = read_source(postgres, ReadOptions(query=query), [])
    assert len(next(chunks)) <= 100
    other_sessions = "datname = current_database() AND pid <> pg_backend_pid()"
    execute_sql(postgres, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {other_sessions}")
    with pytest.raises(TransientError):
        list(chunks)


def test_special_characters_in_identifiers_and_values_round_trip(database):
    write_frame(database, "sales", make_linear_frame(5))
    texts = pd.array([SPECIAL_CHARACTERS, "", None, "\\.\n\\N,\t"], "str")
    write_scores(
        database,
        [pd.DataFrame({SPECIAL_CHARACTERS: texts, "prediction": 0.1, "model_version": 1})],
        table_name=SPECIAL_CHARACTERS,
    )
    frame = read_source_frame(database, table=SPECIAL_CHARACTERS)
    assert frame[SPECIAL_CHARACTERS].array.equals(texts) and frame.prediction.tolist() == [0.1] * 4
    assert len(read_frame(database, "sales")) == 5


def test_output_column_type_is_promoted_across_chunks(database):
    day = datetime.date(2024, 1, 31)
    first = SCORES.assign(late=None, amount=[1, 2], day=day, sold=[True, None])
    write_scores(database, [first, SCORES.assign(late=[7, 8], amount=[2.5, 3.5], day=day, sold=False)])
    frame = read_frame(database, "scores")
    assert frame.amount.tolist() == [1, 2, 2.5, 3.5] and frame.late.tolist()[2:] == [7, 8]
    assert frame.day[0] == pd.Timestamp(day) and frame.sold[0] and not frame.sold[3]


def test_if_exists_controls_replace_and_append(database):
    write_scores(database, [SCORES])
    with pytest.raises(InputError, match=r"exists.*`if_exists`"):
        write_scores(database, [SCORES])
    write_scores(database, [SCORES], if_exists="append")
    assert len(read_frame(database, "scores")) == 4
    with pytest.raises(InputError, match="has no column 'more'"):
        write_scores(database, [SCORES.assign(more=1)], if_exists="append")
    write_scores(database, [SCORES.assign(more=1)], if_exists="replace")
    execute_sql(database, "CREATE VIEW shown AS SELECT more FROM scores")
    write_scores(database, [SCORES.assign(more=2)], if_exists="replace")
    assert read_frame(database, "shown").more.tolist() == [2, 2]


def test_failed_write_is_rolled_back(database):
    write_scores(database, [SCORES])
    execute_sql(database, "CREATE UNIQUE INDEX once ON scores (id)")
    with pytest.raises(InputError, match="Cannot write to"):
        write_scores(database, [SCORES.assign(id=[5, 6]), SCORES.assign(id=[7, 5])], if_exists="replace")
    assert read_frame(database, "scores").id.tolist() == [1, 2]


def test_source_and_non_prediction_tables_are_rejected_as_output(database):
    write_frame(database, "sales", make_linear_frame(5))
    write_scores(database, [SCORES])
    for if_exists, read_options in (
        ("append", {"table": "Scores"}),
        ("append", {"query": 'SELECT id FROM "scores"'}),
        ("replace", {"query": "SELECT * FROM sales JOIN scores ON true"}),
    ):
        with pytest.raises(InputError, match="is the input"):
            write_scores(database, [SCORES], if_exists=if_exists, source=database, **read_options)
    with pytest.raises(InputError, match="not a prediction table"):
        write_scores(database, [SCORES], table_name="sales", if_exists="replace")
    unscored = "SELECT * FROM sales WHERE size NOT IN (SELECT id FROM scores)"
    write_scores(database, [SCORES], if_exists="append", source=database, query=unscored)
    assert (len(read_frame(database, "sales")), len(read_frame(database, "scores"))) == (5, 4)
