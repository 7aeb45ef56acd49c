"""Size limits reject small files that would exhaust memory; hidden sheets are skipped."""

import gzip
import zipfile

import openpyxl
import pytest

from factories import load_table, make_linear_frame
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io import limits
from pipeline.io.readers import delimited
from pipeline.io.sources import read_source

TEXT = make_linear_frame().to_csv(index=False)


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, frame in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in [list(frame), *frame.to_numpy().tolist()]:
            sheet.append(row)
    return workbook


@pytest.mark.parametrize("for_training", [True, False])
@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ("x" * 2**21, "characters in a line"),
        ('1,"' + "x\n" * 2**22, "Unterminated quote"),
        ("\n" * 2**18, "empty rows"),
    ],
    ids=["line", "cell", "empty rows"],
)
def test_limits_apply_beyond_file_head(tmp_path, monkeypatch, for_training, tail, message):
    monkeypatch.setattr(delimited, "_MAX_HEAD_LINES", 200)
    for name, value in {"MAX_CHUNK_BYTES": 2**22, "MAX_EMPTY_ROWS": 2**16, "MAX_COMPRESSION_RATIO": 10**6}.items():
        monkeypatch.setattr(limits, name, value)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress((TEXT + tail).encode(), 1))
    with pytest.raises(InputError, match=message):
        list(read_source(tmp_path / "t.csv.gz", ReadOptions(), ["y"], for_training))


def test_excessive_compression_ratio_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHUNK_BYTES", 2**22)
    with pytest.raises(InputError, match="maximum compression ratio"):
        load_table(tmp_path, gzip.compress((TEXT + "1,A,1\n" * 10**6).encode()), "t.csv.gz")


@pytest.mark.parametrize("cell", ["AZ1048576", "XFD1048576", "XFD9000"])
def test_oversized_sheet_extent_is_rejected_before_loading(tmp_path, cell):
    workbook = make_workbook(data=make_linear_frame(60), other=make_linear_frame(60))
    workbook["other"][cell] = "x"
    workbook["data"][cell].number_format = "0.00"  # An empty cell does not count toward the extent.
    workbook.save(tmp_path / "t.xlsx")
    assert len(load_table(tmp_path, None, "t.xlsx")[0].y) == 60
    with pytest.raises(InputError, match=r"'other' of t\.xlsx extends to row .* cells outside the table"):
        load_table(tmp_path, None, "t.xlsx", sheet="other")


def test_repeated_ods_rows_count_toward_sheet_extent(tmp_path):
    cell = '<t:table-cell t:number-columns-repeated="52"><p>x</p></t:table-cell>'
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as workbook:
        workbook.writestr(
            "content.xml",
            '<t:table xmlns:t="urn:oasis:names:tc:opendocument:xmlns:table:1.0" t:name="data">'
            f'<t:table-row t:number-rows-repeated="1048575"/><t:table-row>{cell}</t:table-row></t:table>',
        )
    with pytest.raises(InputError, match="extends to row 1,048,576 and column 52"):
        load_table(tmp_path, None, "t.ods")


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_if_selected(tmp_path, state):
    workbook = make_workbook(old=make_linear_frame(70), new=make_linear_frame(60))
    workbook["old"].sheet_state = state
    workbook.save(tmp_path / "t.xlsx")
    assert len(load_table(tmp_path, None, "t.xlsx")[0].y) == 60
    assert len(load_table(tmp_path, None, "t.xlsx", sheet="old")[0].y) == 70
