"""The Arrow reader returns the cells and row numbers that were written, at any block boundary."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.settings import ReadOptions, Settings
from pipeline.errors import InputError
from pipeline.io import limits
from pipeline.io.readers import delimited, files, merging
from pipeline.io.readers import text as text_reader
from pipeline.io.sources import open_source, read_source

CELLS = st.text('ab,;"\n #é§', max_size=6).map(lambda text: f"x{text}x") | st.sampled_from(["", " x", "x\n\n# a\n"])
ROWS = st.lists(st.lists(CELLS, min_size=1, max_size=3) | st.just([]), min_size=1, max_size=12)


def read_table(path, content, target="y", **read_options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_source(Settings(source=str(path), target=target, **read_options)).table


@pytest.mark.slow
@settings(max_examples=100)
@given(ROWS, st.sampled_from([",", ";", "\t", "§"]), st.sampled_from(["\n", "\r\n"]), st.sampled_from([1, 3, 200]))
def test_ragged_and_quoted_rows_are_parsed_across_block_boundaries(
    tmp_path, monkeypatch, rows, separator, line_terminator, block_rows
):
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(delimited, "HEAD_ROWS", block_rows)
    monkeypatch.setattr(delimited, "_check_quotes", lambda *_: None)
    rows = [["x", "x", "x"]] * 13 + rows
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_terminator, quoting=csv.QUOTE_ALL)
    writer.writerows([["a", "b", "y"], *rows])
    monkeypatch.setattr(delimited, "_detect_dialect", lambda _head, _all, keys: delimited._Dialect(separator, 3, keys))
    frame = read_table(tmp_path / "t.csv", text.getvalue()).frame.fillna("")
    expected = {number: [*row, "", ""][:3] for number, row in enumerate(rows, start=2) if any(row)}
    assert dict(zip(frame.index, frame.to_numpy().tolist(), strict=True)) == expected


def test_padding_before_a_quoted_cell_is_skipped(tmp_path):
    table = read_table(tmp_path / "t.csv", 'a, b, y\n 1, "x,  z", 2\n3,  w, 4\n')
    assert table.frame.to_numpy().tolist() == [["1", "x,  z", "2"], ["3", "w", "4"]]


def test_quote_inside_unquoted_cell_does_not_affect_comment_detection(tmp_path):
    table = read_table(tmp_path / "t.csv", 'a,b,y\n1,5" nail,2\n# checked\n3,"x\n# kept",4\n')
    assert table.frame["b"].tolist() == ['5" nail', "x\n# kept"]


@pytest.mark.parametrize("word", ["Köln", "é", "€5", "−117.2", "m²", "東京"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encoding_is_detected(tmp_path, word, encoding):
    word = word.encode(encoding, "replace").decode(encoding)
    text = "a,b,y\n" + "1,abc,2\n" * 50 + f"1,{word},2\n"
    assert read_table(tmp_path / "t.csv", text.encode(encoding)).frame["b"].iloc[-1] == word


def test_utf8_after_an_ascii_sample_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "_SAMPLE_BYTES", 100)
    assert read_table(tmp_path / "t.csv", "a,y\n" + "x,2\n" * 50 + "Köln,3\n").frame["a"].iloc[-1] == "Köln"


def test_coincidental_sum_in_one_column_is_not_a_total(tmp_path):
    assert len(read_table(tmp_path / "t.csv", "shop,note,n,y\n" + "A,x,1,7\n" * 5 + "B,,5,8\n")) == 6


@pytest.mark.parametrize(
    ("header", "target", "expected"),
    [
        ("Site,In,,Out,,y\n,T,F,T,F,", "y", "Site,In T,In F,Out T,Out F,y"),
        ("Site,In,,Out,,y\n,T,F,T,F,", "Out F", "Site,In T,In F,Out T,Out F,y"),
        (",In,In,Out,Out,\nSite,T,F,T,F,y", "y", "Site,In T,In F,Out T,Out F,y"),
        ("Site,In,,Out,,y\n,2023,2024,2023,2024,", "Out 2024", "Site,In 2023,In 2024,Out 2023,Out 2024,y"),
        ("Report,,,,,\nSite,T,F,T,F,y", "y", "Site,T,F,T (2),F (2),y"),
        (",In,,Out,,\nSite,a,b,c,d,y", "y", "Site,a,b,c,d,y"),
        ("Site,a,b,c,d,y\n,m,m,kg,kg,", "y", "Site,a,b,c,d,y"),
    ],
)
def test_two_header_rows_are_joined_only_when_one_is_insufficient(tmp_path, header, target, expected):
    table = read_table(tmp_path / "t.csv", f"{header}\n" + "A,1,2,3,4,5\n" * 4, target)
    assert table.frame.columns.tolist() == expected.split(",")
    assert len(table) == 4


@pytest.mark.parametrize("file_count", [1, 3])
def test_cell_limit_is_checked_before_first_chunk(tmp_path, monkeypatch, file_count):
    monkeypatch.setattr(limits, "MAX_CELLS", 1000)
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(merging, "_BATCH_BYTES", 1)
    for index in range(file_count):
        (tmp_path / f"{index}.csv").write_text("a,y\n" + "1,2\n" * (600 // file_count))
    with pytest.raises(InputError, match="limit of 1,000 cells"):
        next(read_source(tmp_path, ReadOptions(), ["y"], for_training=True))


def test_empty_lines_do_not_count_toward_the_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 1000)
    assert len(read_table(tmp_path / "t.csv", "a,y\n" + "1,2\n\n" * 400)) == 400


def test_multiline_cells_are_parsed_across_arrow_thread_boundaries(tmp_path):
    cell = "first line\n" * 40 + "1,2\nlast"
    table = read_table(tmp_path / "t.csv", "a,y\n" + f'"{cell}",1\n' * 6000)
    assert table.frame["a"].value_counts().to_dict() == {cell: 6000}
