"""Table formats whose transaction log determines which files contain live rows."""

import sys

import deltalake
import pytest

from factories import load_table, make_linear_frame
from pipeline.errors import InputError

ROWS = make_linear_frame(200)


@pytest.fixture
def delta_path(tmp_path):
    path = tmp_path / "lake" / "sales"
    deltalake.write_deltalake(path, ROWS.assign(y=0.0), partition_by=["kind"])
    deltalake.write_deltalake(path, ROWS, mode="overwrite", partition_by=["kind"])
    deltalake.DeltaTable(path).delete("size > 8")
    return path


def test_delta_table_returns_only_live_rows(delta_path):
    data, _ = load_table(delta_path.parent, None, "sales")
    live = ROWS[ROWS["size"] <= 8]
    assert sorted(zip(data.y, data.values["kind"], strict=True)) == sorted(zip(live.y, live.kind, strict=True))


@pytest.mark.parametrize("source", ["lake", "lake/sales/kind=A", "lake/sales/*/*.parquet", "lake/**/*.parquet"])
def test_files_of_a_delta_table_are_not_read_without_its_log(tmp_path, delta_path, source):
    with pytest.raises(InputError, match="files of a Delta table"):
        load_table(tmp_path, None, source)


def test_delta_table_with_a_missing_file_is_an_error(delta_path):
    for path in delta_path.glob("kind=A/*"):
        path.unlink()
    with pytest.raises(InputError, match="Cannot read"):
        load_table(delta_path.parent, None, "sales")


def test_missing_deltalake_package_error_names_the_extra(delta_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"is a Delta table.*\[delta\]"):
        load_table(delta_path.parent, None, "sales")


@pytest.mark.parametrize("source", ["t", "t/data", "t/data/day=1", "t/data/*/*.parquet"])
@pytest.mark.parametrize(("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a.commit", "Hudi")])
def test_iceberg_and_hudi_are_rejected_by_name(tmp_path, source, marker, name):
    for path in (tmp_path / "t" / marker, tmp_path / "t/data/day=1/a.parquet"):
        path.parent.mkdir(parents=True)
        ROWS.to_parquet(path)
    with pytest.raises(InputError, match=name):
        load_table(tmp_path, None, source)
