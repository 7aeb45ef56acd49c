import datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from factories import make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io.readers import files
from pipeline.io.writers.destinations import Destination
from pipeline.serving.batch import score_source
from pipeline.serving.loaded_model import LoadedModel

ROWS = "order_no,kind,size,=note\n0071,B,5.0,=1+1\n0072,C,5.0,-5\n0073,A,,@cmd\n"


@pytest.fixture
def score_rows(tmp_path):
    model = train_saved_model(tmp_path, make_linear_frame()).model

    def write_and_score(rows, output):
        source = tmp_path / ("new.csv" if isinstance(rows, str) else "new.parquet")
        if isinstance(rows, str):
            source.write_text(rows)
        else:
            pq.write_table(pa.table({"size": [5.0, 6.0], "kind": ["A", "B"], **rows}), source)
        score_source(
            LoadedModel.from_model("table", 4, model), str(source), Destination(str(tmp_path / output)), ReadOptions()
        )
        return tmp_path / output

    return write_and_score


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_prediction_columns_are_appended_to_input_columns(score_rows, suffix):
    path = score_rows(ROWS, f"out.{suffix}")
    reader = {"csv": pd.read_csv, "xlsx": pd.read_excel}.get(suffix)
    scored = reader(path, dtype={"order_no": str}) if reader else pd.read_parquet(path)
    assert list(scored)[4:] == ["prediction", "lower", "upper", "warnings", "model_version"]
    assert scored.order_no.tolist() == ["0071", "0072", "0073"]
    assert scored.prediction[0] == pytest.approx(20, abs=0.3) and scored.model_version[0] == 4


def test_formula_prefixes_are_escaped(score_rows):
    assert pd.read_csv(score_rows(ROWS, "out.csv"))["'=note"].tolist() == ["'=1+1", "-5", "'@cmd"]
    cells = openpyxl.load_workbook(score_rows(ROWS, "out.xlsx")).active["D"]
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("=note", "s"), ("=1+1", "s")]


def test_output_equal_to_source_is_rejected(score_rows):
    with pytest.raises(InputError, match="is the input"):
        score_rows(ROWS, "new.csv")


def test_error_in_last_chunk_keeps_existing_output_and_removes_temporary_file(score_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    text = make_linear_frame(900).to_csv(index=False)
    previous_output = score_rows(text, "out.csv").read_bytes()
    assert previous_output.count(b"\n") == 901
    with pytest.raises(InputError, match="row 902"):
        score_rows(text + "oops,A,1\n", "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == previous_output and not list(tmp_path.glob(".*"))


def test_rescoring_output_renames_colliding_columns(score_rows):
    rescored = pd.read_csv(score_rows(score_rows(ROWS, "out.csv").read_text(), "again.csv"))
    assert rescored["prediction"].tolist() == rescored["prediction (2)"].tolist()


def test_empty_input_writes_header_only(score_rows):
    assert pd.read_csv(score_rows("size,kind\n", "out.csv")).shape == (0, 7)


def test_ambiguous_number_uses_training_decimal_separator(tmp_path):
    model = train_saved_model(tmp_path, make_linear_frame().to_csv(index=False, sep=";", decimal=",")).model
    (tmp_path / "new.csv").write_text("size;kind\n5,125;A\n")
    score_source(
        LoadedModel.from_model("table", 1, model),
        str(tmp_path / "new.csv"),
        Destination(str(tmp_path / "out.csv")),
        ReadOptions(),
    )
    assert pd.read_csv(tmp_path / "out.csv").prediction[0] == pytest.approx(15.4, abs=0.2)


def test_parquet_column_types_are_preserved(score_rows, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    columns = {
        "blob": [None, b"\xff\x00"],
        "price": [Decimal("1.10"), None],
        "built": [datetime.date(1850, 1, 2), datetime.date(2024, 1, 2)],
        "sold": [datetime.datetime(1899, 12, 31, 12), datetime.datetime(1900, 3, 1, 12)],
        "note": ["<r>a</r>", "b" * 32_767],
    }
    assert pq.read_table(score_rows(columns, "out.parquet"), columns=list(columns)).to_pydict() == columns
    assert pd.read_csv(score_rows(columns, "out.csv")).blob[1] == "0xff00"
    _, first, second = (row[2:] for row in openpyxl.load_workbook(score_rows(columns, "out.xlsx")).active.values)
    assert first[:5] == (None, "1.10", "1850-01-02", "1899-12-31T12:00:00", "<r>a</r>")
    assert second[:5] == ("0xff00", None, datetime.datetime(2024, 1, 2), columns["sold"][1], columns["note"][1])
    assert second[5] == pytest.approx(23, abs=0.3)


def test_text_exceeding_excel_cell_limit_is_rejected(score_rows, tmp_path):
    with pytest.raises(InputError, match=r"'note' has a text of more than 32,767"):
        score_rows({"note": ["a", "b" * 32_768]}, "out.xlsx")
    assert not (tmp_path / "out.xlsx").exists()


def test_overwrite_preserves_file_mode_and_symlink(score_rows, tmp_path):
    (tmp_path / "real.csv").touch(0o640)
    (tmp_path / "out.csv").symlink_to("real.csv")
    assert score_rows(ROWS, "out.csv").is_symlink() and len(pd.read_csv(tmp_path / "real.csv")) == 3
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_output_path_with_file_as_parent_is_rejected(score_rows):
    with pytest.raises(InputError, match=r"new\.csv is a file, not a directory"):
        score_rows(ROWS, "new.csv/deep/out.csv")
