import gzip
import os
from datetime import UTC, datetime

import pandas as pd
import pytest

from factories import load_table, make_linear_frame
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io.readers import files, merging
from pipeline.io.sources import read_source
from pipeline.io.writers.destinations import Destination

ROWS = make_linear_frame(120)


@pytest.fixture
def daily_directory(tmp_path):
    (directory := tmp_path / "daily").mkdir()
    ROWS[:40].to_csv(directory / "day-9.csv", index=False)
    ROWS[40:80].iloc[:, ::-1].rename(columns=str.upper).to_csv(directory / "day-10.csv.gz", index=False)
    ROWS[80:].to_parquet(directory / "day-11.parquet")
    return directory


def test_files_are_concatenated_in_natural_order_without_temporary_files(tmp_path, daily_directory):
    (daily_directory / ".cache").mkdir()
    for name in (".day.csv", "~$day.xlsx", "day.csv.part", "day.csv.tmp", "_SUCCESS", "README.txt", ".cache/a.csv"):
        (daily_directory / name).write_text("half a fi")
    data, _ = load_table(tmp_path, None, "daily")
    assert data.name == "daily" and len(data.warnings) == 1
    assert data.warnings[0].startswith("Skipped .cache/, .day.csv, day.csv.part, day.csv.tmp in ")
    assert data.y.tolist() == ROWS.y.tolist() and data.values["size"].tolist() == ROWS["size"].tolist()
    data, _ = load_table(tmp_path, None, "daily/day-*.csv*")
    assert data.name == "daily" and data.y.tolist() == ROWS.y[:80].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,y\n1,2\n", "Schema mismatch in day-12.csv: missing column 'kind', which day-9.csv has"),
        ("", "day-12.csv is empty"),
        ("size;kind;y\n1,5;A;2,5\n", "decimal separator .* of day-12.csv differs"),
        ("size,kind,y\n1,A,2\n2,B,lots\n3,A,4\n", "row 3 of day-12.csv has 'lots'"),
    ],
)
def test_incompatible_file_is_named_in_error(tmp_path, daily_directory, text, message):
    (daily_directory / "day-12.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, None, "daily")


def test_column_missing_from_first_file_is_dropped_with_warning(tmp_path, daily_directory):
    ROWS[:3].assign(new=1).to_csv(daily_directory / "day-12.csv", index=False)
    data, _ = load_table(tmp_path, None, "daily")
    assert len(data.y) == 123 and data.warnings == ["Dropped column 'new' of day-12.csv: missing from day-9.csv."]


def test_file_deleted_during_read_raises_input_error(daily_directory, monkeypatch):
    monkeypatch.setattr(merging, "_BATCH_BYTES", 1)
    chunks = read_source(daily_directory, ReadOptions(), ["y"])
    next(chunks)
    (daily_directory / "day-11.parquet").unlink()
    with pytest.raises(InputError, match=r"File not found: \S+day-11"):
        list(chunks)


def test_partitions_become_columns(tmp_path):
    ROWS.to_parquet(tmp_path / "parts", partition_cols=["kind"])
    data, _ = load_table(tmp_path, None, "parts")
    assert dict(zip(data.y, data.values["kind"], strict=True)) == dict(zip(ROWS.y, ROWS.kind, strict=True))


@pytest.mark.parametrize("name", ["t.feather", "t.jsonl", "t.ndjson.gz"])
def test_feather_and_json_lines_give_the_same_values(tmp_path, name, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_CELLS", 100)
    if name.endswith("feather"):
        ROWS.to_feather(tmp_path / name)
    else:
        ROWS.to_json(tmp_path / name, orient="records", lines=True)
    data, _ = load_table(tmp_path, None, name)
    assert data.name == "t" and pd.DataFrame(data.values).astype({"kind": "str"}).equals(ROWS)


def test_json_lines_accepts_omitted_keys_and_mixed_types_and_rejects_truncation(tmp_path):
    text = '{"a": 1, "b": [1]}\n\n{"a": "2 kg", "c": true}\n'
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    frame = next(read_source(tmp_path / "t.jsonl.gz", ReadOptions(), [])).frame
    assert frame.a.to_dict() == {1: "1", 3: "2 kg"} and frame.b[1] == "[1]" and frame.c.tolist() == [None, True]
    with pytest.raises(InputError, match=r"Line 4 of t\.jsonl is not a valid JSON object"):
        load_table(tmp_path, text + '{"a": 3', "t.jsonl")


@pytest.mark.parametrize(("source", "output"), [("daily", "daily/out/a.csv"), ("daily/*.csv", "daily/a.csv")])
def test_output_inside_source_is_rejected(tmp_path, daily_directory, source, output):
    with pytest.raises(InputError, match="part of the input"):
        Destination(str(tmp_path / output)).check(str(tmp_path / source), ReadOptions())
    Destination(str(daily_directory / "_out/a.csv")).check(str(tmp_path / source), ReadOptions())


def test_date_placeholder_in_output_is_expanded():
    before = f"{datetime.now(UTC):%Y-%m-%d}"
    destination = Destination("out/{date}-{other}.csv").expand_timestamps()
    assert destination.uri in {f"out/{day}-{{other}}.csv" for day in (before, f"{datetime.now(UTC):%Y-%m-%d}")}


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_rows(source, expected_names=("y",), for_training=False):
    return pd.concat(table.frame for table in read_source(source, ReadOptions(), expected_names, for_training))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["oslo.temp.csv", "cru.tmp.csv", "engine.part.csv", "sensor=room.temp/a.csv", "_day=1/a.csv"]
)
def test_data_files_that_resemble_temporary_ones_are_read(tmp_path, name):
    write_files(tmp_path, {name: "x,y\n1,2\n"})
    assert read_rows(tmp_path)["y"].tolist() == ["2"]


@pytest.mark.parametrize("name", ["_2024.csv", "a.bak.csv", "b.csv.zst", "b.json", "b.csv~", "_old/a.csv"])
def test_skipped_potential_data_file_is_reported(tmp_path, name):
    write_files(tmp_path, dict.fromkeys(["a.csv", name, "_SUCCESS", ".a.csv.crc", "README.md"], "x,y\n1,2\n"))
    (table,) = read_source(tmp_path, ReadOptions(), ["y"])
    assert len(table) == 1
    assert table.read_warnings[0].startswith(f"Skipped {name.replace('/a.csv', '/')} in ")


@pytest.mark.parametrize("source", [".", "*/*.csv", "**/*.csv"])
def test_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch, source):
    write_files(tmp_path, dict.fromkeys(["a/1.csv", "b/1.csv"], "x,y\n1,2\n"))
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scandir(path / "gone" if path.name == "b" else path))
    with pytest.raises(InputError, match="Cannot read"):
        read_rows(tmp_path / source)


@pytest.mark.parametrize("source", ["kind=B", "kind=B/day=1", "kind=B/*/*.csv", "kind=B/day=1/a.csv"])
def test_expected_partition_in_parent_directory_becomes_a_column(tmp_path, source):
    write_files(tmp_path, {"run=7/kind=B/day=1/a.csv": "x,y\n1,2\n"})
    rows = read_rows(tmp_path / "run=7" / source, ["x", "kind"])
    assert rows["kind"].tolist() == ["B"]
    assert "run" not in rows


@pytest.mark.parametrize("for_training", [True, False])
@pytest.mark.parametrize("omitting_file", [0, 1, 2])
def test_key_omitted_by_one_file_becomes_missing_value(tmp_path, for_training, omitting_file):
    lines = ['{"y": 1}' if index == omitting_file else '{"y": 1, "discount": 5}' for index in range(3)]
    write_files(tmp_path, {f"{index}.jsonl": line for index, line in enumerate(lines)})
    discounts = read_rows(tmp_path, for_training=for_training)["discount"]
    assert discounts.fillna(0).tolist() == [0 if index == omitting_file else 5 for index in range(3)]


def test_key_after_the_first_chunk_is_kept_for_training_and_reported_in_scoring(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_BATCH_BYTES", 1)
    write_files(tmp_path, {"1.jsonl": '{"y": 1}', "2.jsonl": '{"y": 1, "late": 5}'})
    assert read_rows(tmp_path, for_training=True)["late"].fillna(0).tolist() == [0, 5]
    *_, last = read_source(tmp_path, ReadOptions(), ["y"])
    assert last.read_warnings == ("Dropped column 'late' of 2.jsonl: missing from the first chunk.",)


def test_small_files_are_merged_into_one_chunk_without_total_rows(tmp_path):
    write_files(tmp_path, {f"{index}.csv": "shop,y\nA,1.5\nB,2.25\nTotal,3.75\n" for index in range(20)})
    (table,) = read_source(tmp_path, ReadOptions(), ["y"])
    assert table.frame["shop"].tolist() == ["A", "B"] * 20
    assert table.describe_row(table.frame.index[-1]) == "row 3 of 19.csv"


def test_files_with_conflicting_decimal_separators_are_rejected(tmp_path):
    write_files(tmp_path, {"1.csv": "x;y\n1;2,5\n", "2.csv": "x;y\n1;1.234\n1;2.5\n"})
    with pytest.raises(InputError, match=r"decimal separator .* of 2\.csv differs"):
        read_rows(tmp_path)
