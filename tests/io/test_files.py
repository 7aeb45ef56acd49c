import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from factories import load_table, make_linear_frame
from pipeline.data.row_hashing import hash_rows
from pipeline.errors import InputError
from pipeline.io import limits
from pipeline.io.readers import files

FRAME = make_linear_frame(80).assign(
    town=["Köln", "Besançon", "NA", "None"] * 20, day=pd.date_range("2024-01-05", periods=80)
)
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
CSV_VARIANTS = {
    "semicolons": FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "tabs": FRAME.to_csv(index=False, sep="\t", date_format="%m/%d/%Y"),
    "quoted commas": FRAME.to_csv(index=False, decimal=","),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "title": f'Sales, all towns\n\n"Updated","2024-05-01"\n{CLEAN}',
    "sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "empty rows and columns": "".join(f",{line},,\n,,,\n \n" for line in CLEAN.splitlines()),
    "padded": CLEAN.replace(",", " , "),
    "upper header": f"{HEADER.upper()}\n{BODY}",
    "repeated header": CLEAN.replace("\n", f"\n{HEADER}\n", 3).removeprefix(f"{HEADER}\n"),
    "footer": f"{CLEAN}Total,,999,,\n\nSource: our own books\n",
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "header rule": f"{HEADER}\n-,,---,,\n{BODY}",
    "totals": CLEAN.replace("\n" + BODY.split()[9], f"\nSubtotal,,{FRAME.y[:9].sum()},,\n{BODY.split()[9]}")
    + f"TOTAL 2023,,{FRAME.y.sum()},,\nMean,,{FRAME.y.mean():.2f},,\nConfidential\n",
    "unlabelled sum": f"{CLEAN},,{FRAME.y.sum()},,\n",
    "metadata that names the target": f"Measure,y,in,euros\n\n{CLEAN}",
    "reordered": FRAME[FRAME.columns[::-1]].to_csv(index=False),
}


def assert_matches_clean_file(directory, data):
    clean, _ = load_table(directory, CLEAN, "clean.csv")
    assert np.array_equal(hash_rows(data.values), hash_rows(clean.values))
    assert sorted(column.role for column in data.columns) == ["category", "category", "date", "number"]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_same_values_as_clean_file(tmp_path, variant):
    assert_matches_clean_file(tmp_path, load_table(tmp_path, CSV_VARIANTS[variant])[0])


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip", "t.parquet", "t.xlsx"])
def test_other_formats_parse_to_same_values_as_clean_file(tmp_path, name):
    if name.endswith("xlsx"):
        with pd.ExcelWriter(tmp_path / name) as workbook:
            pd.DataFrame({"Read me": ["notes"]}).to_excel(workbook, sheet_name="about")
            FRAME.to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
    else:
        (FRAME.to_parquet if name.endswith("parquet") else FRAME.to_csv)(tmp_path / name, index=False)
    assert_matches_clean_file(tmp_path, load_table(tmp_path, None, name)[0])


def test_chunked_read_equals_single_chunk_read(tmp_path, monkeypatch):
    unchunked, _ = load_table(tmp_path, make_linear_frame(1000))
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    chunked, _ = load_table(tmp_path, None)
    pd.testing.assert_frame_equal(chunked.table.frame, unchunked.table.frame)
    assert chunked.table.frame.index[[0, -1]].tolist() == [2, 1001]


def test_vertically_merged_cell_is_copied_to_each_row(tmp_path):
    frame = make_linear_frame().sort_values("kind")
    frame.set_index(["kind", "size"]).to_excel(tmp_path / "t.xlsx")
    assert load_table(tmp_path, None, "t.xlsx")[0].values["kind"].tolist() == frame.kind.tolist()


def test_line_breaks_lists_and_row_names_are_read(tmp_path):
    assert len(load_table(tmp_path, make_linear_frame().assign(note="red, small, new\nsold, twice"))[0].y) == 300
    assert (
        load_table(tmp_path, make_linear_frame().to_csv(index_label=False))[0].y.tolist()
        == make_linear_frame().y.tolist()
    )
    make_linear_frame().assign(tags=[["a"], ["b"]] * 150).to_parquet(tmp_path / "t.parquet")
    assert load_table(tmp_path, None, "t.parquet")[0].columns[-1].role == "category"


def test_duplicate_column_names_are_numbered(tmp_path):
    data, _ = load_table(tmp_path, make_linear_frame().set_axis(["x", "x", "y"], axis=1))
    assert [column.name for column in data.columns] == ["x", "x (2)"]


def test_headerless_file_requires_column_names(tmp_path):
    text = make_linear_frame().to_csv(index=False, header=False)
    with pytest.raises(InputError, match=r"no header.*`column_names`"):
        load_table(tmp_path, text)
    assert len(load_table(tmp_path, text, column_names=["size", "kind", "y"])[0].y) == 300


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        (None, "gone.csv", "File not found"),
        (make_linear_frame(5), "t.csv", "5 rows with a target"),
        (make_linear_frame().assign(y="low"), "t.csv", "must hold numbers, but row 2"),
        (make_linear_frame().assign(y=1), "t.csv", "nothing to predict"),
        (make_linear_frame().rename(columns={"y": "yy"}), "t.csv", "Did you mean 'yy'"),
        (make_linear_frame().to_csv(index=False) + "1,A,2,3\n", "t.csv", "Row 302 .* more cells"),
        (make_linear_frame().to_csv(index=False) + "1,A,2,3,4,5\n", "t.csv", "302"),
        (make_linear_frame().to_csv(index=False) + '1,"A,2\n', "t.csv", "Unterminated quote"),
        (make_linear_frame().to_csv(index=False) + '1,",2\n1,A,2\n1,",2\n', "t.csv", "Unescaped quote in row 302"),
        (
            make_linear_frame().assign(y="1.250").to_csv(index=False, sep="\t", columns=["kind", "y"]),
            "t.tsv",
            "`decimal`",
        ),
        (make_linear_frame().to_csv(index=False) + "1\x002,A,2\n", "t.csv", "Line 302 .* NUL"),
        (gzip.compress(CLEAN.encode())[:-40], "t.csv.gz", "Cannot read"),
        (b"not a workbook", "t.xlsx", "Cannot read"),
        (b"not parquet", "t.parquet", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_invalid_file_raises_input_error_with_cause(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, content, name)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_CELLS", "MAX_FILE_BYTES"])
def test_limits_apply_to_compressed_files(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 60)
    with pytest.raises(InputError, match="exceeds the limit of 60"):
        load_table(tmp_path, gzip.compress(CLEAN.encode()), "t.csv.gz")


def test_workbook_limit_applies_to_decompressed_size(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("sheet.xml", "0" * 100_000)
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 50_000)
    with pytest.raises(InputError, match="when decompressed"):
        load_table(tmp_path, None, "t.xlsx")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("daily", r"No data file found in \S+daily"),
        ("sales.csv", r"File not found: \S+sales\.csv\.$"),
        ("sales.toml", "is a configuration file"),
        ("orders", "Did you mean 'orders.parquet'"),
        ("ordres.parquet", "Did you mean 'orders.parquet'"),
    ],
)
def test_invalid_path_error_suggests_only_data_files(tmp_path, name, message):
    (tmp_path / "daily").mkdir()
    for file_name in ("sales.toml", "orders.toml", "orders.parquet"):
        (tmp_path / file_name).touch()
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, None, name)


def test_utf8_minus_sign_is_not_decoded_as_cp1252(tmp_path):
    lines = [f"{row},−{117 + row / 100:.2f},{row % 7}.0,INLAND" for row in range(120)]
    data, _ = load_table(tmp_path, "\n".join(["id,longitude,y,place", *lines]))
    assert data.values["longitude"][1] == -117.01
