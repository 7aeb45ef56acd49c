"""Scoring copies input columns to a database with their declared types and exact values."""

import datetime
import uuid
from decimal import Decimal
from itertools import count

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from databases import create_database, execute_sql, open_engine
from factories import make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io.dialects import postgresql
from pipeline.io.readers import database as database_reader
from pipeline.io.writers.destinations import Destination
from pipeline.serving.batch import score_source
from pipeline.serving.loaded_model import LoadedModel

BACKENDS = ["sqlite", "postgres", "mariadb"]
TABLE_NUMBERS = count()


def make_decimals(precision, scale):
    limit = 10**precision - 1
    return st.integers(-limit, limit).map(lambda digits: Decimal(f"{digits}e-{scale}"))


def make_string_parser(parse):
    return lambda value: parse(value) if isinstance(value, str) else value


def parse_time(value):
    if isinstance(value, datetime.timedelta):
        return (datetime.datetime.min + value).time()
    return make_string_parser(datetime.time.fromisoformat)(value)


# Each Arrow type, a strategy for its values, and a function that converts what a driver returns without rounding it.
COLUMN_TYPES = [
    (pa.bool_(), st.booleans(), bool),
    (pa.int32(), st.integers(-(2**31), 2**31 - 1), lambda value: value),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1), lambda value: value),
    (pa.uint64(), st.integers(0, 2**64 - 1) | st.integers(2**63, 2**64 - 1), int),
    (pa.float64(), st.floats(allow_nan=False, allow_infinity=False), lambda value: value),
    (pa.decimal128(12, 2), make_decimals(12, 2), lambda value: Decimal(str(value))),
    (pa.decimal128(38, 10), make_decimals(38, 10), lambda value: Decimal(str(value))),
    (pa.string(), st.text(st.characters(codec="utf-8", exclude_characters="\0")), lambda value: value),
    (pa.binary(), st.binary(), lambda value: value),
    (pa.uuid(), st.uuids(), make_string_parser(uuid.UUID)),
    (pa.date32(), st.dates(), make_string_parser(datetime.date.fromisoformat)),
    (pa.time64("us"), st.times(), parse_time),
    (pa.timestamp("us"), st.datetimes(), make_string_parser(datetime.datetime.fromisoformat)),
    (
        pa.timestamp("us", "Europe/Berlin"),
        st.datetimes(datetime.datetime(1800, 1, 1), datetime.datetime(2200, 1, 1), timezones=st.just(datetime.UTC)),
        make_string_parser(datetime.datetime.fromisoformat),
    ),
]


@st.composite
def draw_batch(draw):
    """Return a list of values for each of `COLUMN_TYPES`; some columns are entirely null."""
    row_count = draw(st.integers(4, 8))
    null_columns = draw(st.sets(st.sampled_from(range(len(COLUMN_TYPES)))))
    return [
        [*(None if index in null_columns else draw(values) for _ in range(row_count)), None]
        for index, (_, values, _) in enumerate(COLUMN_TYPES)
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_saved_model(tmp_path_factory.mktemp("model"), make_linear_frame()).model


@pytest.fixture
def score_rows(model):
    def score_to_destination(source, output, output_table="scores", if_exists="append", **read_options):
        destination = Destination(str(output), output_table, if_exists if output_table else None)
        return score_source(
            LoadedModel.from_model("table", 1, model), str(source), destination, ReadOptions(**read_options)
        )

    return score_to_destination


def fetch_rows(url, query):
    with open_engine(url).connect() as connection:
        return [tuple(row) for row in connection.exec_driver_sql(query)]


def get_column_types(url, table_name):
    return {column["name"]: repr(column["type"]) for column in sa.inspect(open_engine(url)).get_columns(table_name)}


@pytest.mark.slow
@pytest.mark.parametrize("source_backend", BACKENDS)
def test_random_tables_round_trip_through_each_database(request, score_rows, tmp_path, monkeypatch, source_backend):
    """Each batch goes from Parquet to `source_backend`, and from there to every backend, appended to the one before."""
    monkeypatch.setattr(database_reader, "_CHUNK_CELLS", 70)
    monkeypatch.setattr(postgresql, "_CHUNK_BYTES", 300)
    urls = {backend: request.getfixturevalue(backend) for backend in BACKENDS}
    names = [f"value_{index}" for index in range(len(COLUMN_TYPES))]
    selection = ", ".join(["id", *names])

    @settings(max_examples=4, phases=[Phase.generate])  # Shrinking would take minutes.
    @given(draw_batch(), draw_batch())
    def check_round_trip(first_batch, second_batch):
        first_table, second_table, expected = f"first_{next(TABLE_NUMBERS)}", f"second_{next(TABLE_NUMBERS)}", []
        for batch in (first_batch, second_batch):
            ids = list(range(len(expected), len(expected) + len(batch[0])))
            arrays = [pa.array(values, types[0]) for values, types in zip(batch, COLUMN_TYPES, strict=True)]
            features = {"id": ids, "size": [5.0] * len(ids), "kind": ["A"] * len(ids)}
            pq.write_table(pa.table(features | dict(zip(names, arrays, strict=True))), tmp_path / "batch.parquet")
            score_rows(tmp_path / "batch.parquet", urls[source_backend], first_table)
            query = f"SELECT size, kind, {selection} FROM {first_table} WHERE id >= {ids[0]}"
            for url in urls.values():
                score_rows(urls[source_backend], url, second_table, query=query)
            expected += zip(*batch, strict=True)
        for url, table_name in [(urls[source_backend], first_table), *((url, second_table) for url in urls.values())]:
            actual = [
                tuple(
                    None if value is None else types[2](value) for value, types in zip(row, COLUMN_TYPES, strict=True)
                )
                for _, *row in fetch_rows(url, f"SELECT {selection} FROM {table_name} ORDER BY id")
            ]
            for actual_row, expected_row in zip(actual, expected, strict=True):
                assert tuple(map(convert_to_utc, actual_row)) == expected_row, (url, table_name)

    check_round_trip()


def convert_to_utc(value):
    return value.astimezone(datetime.UTC) if isinstance(value, datetime.datetime) and value.tzinfo else value


@pytest.mark.parametrize("first_value", ["NULL", "200"])
@pytest.mark.parametrize("sql_type", ["numeric(12, 2)", "double precision"])
def test_output_type_does_not_depend_on_first_values(database, score_rows, sql_type, first_value):
    execute_sql(
        database,
        f"CREATE TABLE sales (id integer, size integer, kind text, fee {sql_type})",
        f"INSERT INTO sales VALUES (1, 5, 'A', {first_value})",
    )
    score_rows(database, database, table="sales")
    execute_sql(database, "INSERT INTO sales VALUES (2, 5, 'B', 199.99)")
    score_rows(database, database, query="SELECT * FROM sales WHERE id NOT IN (SELECT id FROM scores)")
    assert [str(fee) for (fee,) in fetch_rows(database, "SELECT fee FROM scores WHERE id > 1")] == ["199.99"]
    assert get_column_types(database, "scores")["fee"] == get_column_types(database, "sales")["fee"]


@pytest.mark.parametrize("driver", ["postgresql", "postgresql+psycopg2"])
def test_postgresql_types_and_values_are_copied_exactly(postgres, score_rows, driver):
    execute_sql(
        postgres,
        "CREATE TYPE mood AS ENUM ('ok')",
        """CREATE TABLE sales AS SELECT 5::int2 AS size, 'A'::varchar(3) AS kind, gen_random_uuid() AS id,
        1 / 3.0 AS ratio, 'infinity'::date AS until, '0044-03-15 BC'::timestamp(0) AS ancient, '24:00'::time AS closes,
        '1 mon 2 days'::interval AS term, '{"a": 1.10}'::jsonb AS extra, '{1,NULL}'::int[] AS counts, 'ok'::mood,
        '\\x00ff'::bytea AS raw, 'NaN'::float4 AS reading, NULL::inet AS host, '(1,2)'::point AS location""",
    )
    url = postgres.replace("postgresql", driver, 1)
    score_rows(url, url, table="sales")
    assert score_rows(url, url, query="SELECT * FROM sales WHERE id NOT IN (SELECT id FROM scores)").rows == 0
    describe = "SELECT attname, atttypid, atttypmod FROM pg_attribute WHERE attrelid = '{}'::regclass AND attnum > 0"
    source_columns = fetch_rows(postgres, describe.format("sales"))
    assert set(source_columns) < set(fetch_rows(postgres, describe.format("scores")))
    select = "SELECT " + ", ".join(f"{name}::text" for name, *_ in source_columns)
    assert fetch_rows(postgres, f"{select} FROM scores") == fetch_rows(postgres, f"{select} FROM sales")


def test_postgresql_types_fall_back_when_output_does_not_support_them(postgres, sqlite, score_rows, tmp_path):
    execute_sql(postgres, "CREATE TYPE mood AS ENUM ('ok')")
    query = """SELECT 5 AS size, 'A' AS kind, 'ok'::mood, '{1,2}'::int[] AS counts, 1 / 3.0 AS ratio,
        '1 hour'::interval AS term, 'infinity'::date AS until, 1234567890123456.78::numeric(18, 2) AS total"""
    score_rows(postgres, other_database := create_database(postgres), query=query)
    assert fetch_rows(other_database, "SELECT mood, counts FROM scores") == [("ok", [1, 2])]
    score_rows(postgres, sqlite, query=query)
    assert fetch_rows(sqlite, "SELECT mood, counts, ratio, term, until, total FROM scores") == [
        ("ok", "[1, 2]", "0.33333333333333333333", "01:00:00", None, "1234567890123456.78")
    ]
    score_rows(postgres, tmp_path / "out.csv", None, query=query)
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).total[0] == "1234567890123456.78"
    score_rows(postgres, tmp_path / "out.parquet", None, query=query)
    assert pq.read_table(tmp_path / "out.parquet")["total"].to_pylist() == [Decimal("1234567890123456.78")]


def test_mariadb_types_and_values_are_copied_exactly(mariadb, score_rows):
    execute_sql(
        mariadb,
        """CREATE TABLE sales (size tinyint, kind enum('A'), id uuid, code varchar(9), term time, raw binary(2),
        sold date, built year, flags bit(3), extra json, fee decimal(5, 0) unsigned)""",
        "INSERT INTO sales VALUES (5, 'A', uuid(), 'é', '-100:00:01', 0x00ff, '0000-00-00', 1999, 5, '[1]', 99999)",
    )
    score_rows(mariadb, mariadb, table="sales")
    assert score_rows(mariadb, mariadb, query="SELECT * FROM sales WHERE id NOT IN (SELECT id FROM scores)").rows == 0
    select = "SELECT size, kind, id, code, term, raw, built, flags, extra, fee"
    assert fetch_rows(mariadb, f"{select}, sold FROM scores") == fetch_rows(mariadb, f"{select}, NULL FROM sales")


@pytest.mark.parametrize("backend", ["sqlite", "mariadb"])
def test_utc_offsets_are_kept(request, score_rows, tmp_path, backend):
    url, sold = request.getfixturevalue(backend), pd.Timestamp("2024-07-01 09:05", tz="Europe/Berlin")
    pd.DataFrame({"size": [5], "kind": "A", "sold": sold}).to_parquet(tmp_path / "new.parquet")
    score_rows(tmp_path / "new.parquet", url)
    assert fetch_rows(url, "SELECT sold FROM scores") == [("2024-07-01 09:05:00.000000+02:00",)]


def test_columns_without_declared_types_accept_later_values(database, score_rows, tmp_path):
    for size, note in ((5, "null"), (5.5, '"late"')):
        (tmp_path / "new.jsonl").write_text(f'{{"size": {size}, "kind": "A", "note": {note}}}\n')
        score_rows(tmp_path / "new.jsonl", database)
    assert fetch_rows(database, "SELECT size, note FROM scores ORDER BY size") == [(5, None), (5.5, "late")]


@pytest.mark.parametrize(
    ("backend", "sql_type", "value"),
    [
        ("postgres", "numeric(12, 1)", 19.99),
        ("postgres", "double precision", 2**53 + 1),
        ("postgres", "date", pd.Timestamp("2024-01-31 09:05")),
        ("postgres", "timestamp", pd.Timestamp("2024-01-31 09:05+02:00")),
        ("mariadb", "bigint", 199.99),
        ("mariadb", "decimal", Decimal("19.99")),
        ("mariadb", "datetime", pd.Timestamp("2024-01-31 09:05:00.25")),
        ("mariadb", "varchar(2)", "abc"),
        ("sqlite", "numeric(20, 0)", 2**64 - 1),
    ],
)
def test_value_that_existing_column_would_change_is_rejected(request, score_rows, tmp_path, backend, sql_type, value):
    url = request.getfixturevalue(backend)
    columns = "size float, kind text, prediction numeric(9, 2), lower float, upper float, warnings text"
    options = "ENGINE=InnoDB" if backend == "mariadb" else ""
    execute_sql(url, f"CREATE TABLE scores (fee {sql_type}, {columns}, model_version integer) {options}")
    frame = pd.DataFrame({"size": [5.0], "kind": "A", "fee": [value]})
    frame.assign(fee=None).to_parquet(tmp_path / "null.parquet")
    score_rows(tmp_path / "null.parquet", url)
    frame.to_parquet(tmp_path / "new.parquet")
    with pytest.raises(InputError, match="'fee'"):
        score_rows(tmp_path / "new.parquet", url, if_exists="replace")
    assert fetch_rows(url, "SELECT fee FROM scores") == [(None,)]


@pytest.mark.parametrize("backend", ["sqlite", "mariadb"])
def test_names_that_differ_only_in_case_are_numbered(request, score_rows, tmp_path, backend):
    url = request.getfixturevalue(backend)
    (tmp_path / "new.csv").write_text("size,kind,Warnings,warnings (2),note,NOTE\n5,A,a,b,c,d\n")
    score_rows(tmp_path / "new.csv", url)
    assert list(get_column_types(url, "scores"))[2:6] == ["Warnings (3)", "warnings (2)", "note", "NOTE (2)"]
    assert fetch_rows(url, "SELECT * FROM scores")[0][2:6] == ("a", "b", "c", "d")


def test_declared_types_of_a_directory_are_kept(postgres, score_rows, tmp_path):
    (tmp_path / "new").mkdir()
    columns = {"fee": pa.nulls(2, pa.decimal128(12, 2)), "count": pa.array([1, None], pa.int32())}
    columns["term"] = pa.array([datetime.timedelta(hours=-100, seconds=-10.5), datetime.timedelta(days=400)])
    for name in ("a", "b"):
        pq.write_table(pa.table({"size": [5, 6], "kind": ["A", "B"], **columns}), tmp_path / f"new/{name}.parquet")
    score_rows(tmp_path / "new", postgres)
    types = get_column_types(postgres, "scores")
    assert (types["fee"], types["count"]) == ("NUMERIC(precision=12, scale=2)", "BIGINT()")
    assert [term for (term,) in fetch_rows(postgres, "SELECT term FROM scores")] == columns["term"].to_pylist() * 2


@pytest.mark.parametrize("other_value", [0.5, -1])
def test_long_integers_are_not_rounded_to_the_type_of_another_chunk(tmp_path, other_value):
    chunks = (pd.DataFrame({"id": [value]}) for value in (2**64 - 1, other_value))
    Destination(str(tmp_path / "out.parquet")).write(chunks)
    assert pd.read_parquet(tmp_path / "out.parquet").id.tolist() == [str(2**64 - 1), str(other_value)]


@pytest.mark.parametrize("is_remote", [False, True])
def test_explicit_fail_never_overwrites_a_file(tmp_path, monkeypatch, is_remote):
    monkeypatch.delenv("PIPELINE_OFFLINE")
    uri = f"{'memory://' if is_remote else ''}{tmp_path}/out.csv"

    def generate_chunks():
        yield pd.DataFrame({"id": [1]})
        pd.DataFrame({"id": [2]}).to_csv(uri)

    Destination(uri, if_exists="fail").check("new.csv", ReadOptions())
    with pytest.raises(InputError, match="exists"):
        Destination(uri, if_exists="fail").write(generate_chunks())
    with pytest.raises(InputError, match="exists"):
        Destination(uri, if_exists="fail").check("new.csv", ReadOptions())
    Destination(uri).check("new.csv", ReadOptions())
    assert pd.read_csv(uri).id.tolist() == [2]
