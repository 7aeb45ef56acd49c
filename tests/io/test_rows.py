"""Data rows are kept; totals, unit rows, footnotes and comments are dropped."""

import numpy as np
import pandas as pd
import pytest

from factories import make_linear_frame
from pipeline.config.settings import Settings
from pipeline.errors import InputError
from pipeline.io.readers import files
from pipeline.io.sources import open_source

SHOPS = make_linear_frame(60).assign(shop=[f"Shop {row}" for row in range(60)])[["shop", "size", "kind", "y"]]
TEXT = SHOPS.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


def read_csv_text(directory, text, **read_options):
    (directory / "t.csv").write_text(text)
    return open_source(Settings(source=str(directory / "t.csv"), target="y", **read_options)).table


def format_total_row(label, rows=SHOPS):
    return f"{label},{rows['size'].sum():.4f},,{rows.y.sum():.4f}"


def insert_line(line, index):
    return "\n".join([HEADER, *LINES[:index], line, *LINES[index:], ""])


@pytest.mark.parametrize("index", [0, 2, 30, 57, 60])
@pytest.mark.parametrize(
    "line",
    [
        "Total Wine,4.2,A,12.5",
        "Total,4.2,A,12.5",
        "Subtotal Ltd,4.2,,",
        "Sum 41,,,",
        "Mean Bean,5.5,A,",
        "The shop by the old bridge,4.2",
        "Note: opens in May",
        "#12,4.2,A,12.5",
        "# 12,4.2",
        "Big one,9999,A,9999",
    ],
)
def test_row_that_is_not_a_sum_is_kept(tmp_path, line, index):
    shops = read_csv_text(tmp_path, insert_line(line, index)).frame["shop"].tolist()
    assert len(shops) == 61 and shops[index] == line.split(",")[0]


def test_coincidental_sum_of_small_numbers_is_not_a_total(tmp_path):
    assert len(read_csv_text(tmp_path, "shop,y\nA,1\nB,2\nTotal Wine,3\n")) == 3
    assert len(read_csv_text(tmp_path, "shop,price,y\nShell,1.59,8\nTotal,1.59,12\nEsso,1.6,9\nAverage,1.59,2\n")) == 4
    assert len(read_csv_text(tmp_path, "shop,y\n" + "A,1\n" * 5 + "B,5\n")) == 6


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL:", "Total 2024", "All shops", "Итого", "Summe", ""])
def test_total_row_is_dropped_and_later_rows_are_kept(tmp_path, label):
    table = read_csv_text(tmp_path, f"{TEXT}{format_total_row(label)}\nLate shop,1,A,3\n")
    assert table.frame["shop"].tolist() == [*SHOPS.shop, "Late shop"]
    assert table.read_warnings == ("Dropped row 62 of t.csv: total of other rows.",)


def test_total_in_first_row_is_dropped(tmp_path):
    assert (
        read_csv_text(tmp_path, insert_line(format_total_row("Total"), 0)).frame["shop"].tolist() == SHOPS.shop.tolist()
    )


def test_labeled_total_with_incorrect_sum_is_kept_with_warning(tmp_path):
    assert "Kept row 62" in read_csv_text(tmp_path, f"{TEXT}Total,,,999\n").read_warnings[0]


@pytest.mark.parametrize("rows", [400, 401, 599, 700])
@pytest.mark.parametrize("subtotals", [False, True])
def test_totals_are_detected_across_chunks(tmp_path, monkeypatch, rows, subtotals):
    monkeypatch.setattr(files, "_CHUNK_CELLS", 1)
    frame = make_linear_frame(rows).assign(shop="North")[SHOPS.columns]
    parts = [frame[:250], frame[250:251], frame[251:]]
    body = "".join(
        part.to_csv(index=False, header=False) + f"{format_total_row('Subtotal', part)}\n" * subtotals for part in parts
    )
    table = read_csv_text(tmp_path, f"{HEADER}\n{body}{format_total_row('', frame)}\n")
    assert np.array_equal(table.frame["y"].astype(float), frame.y)


def test_trailing_text_in_numeric_column_is_dropped_as_footnote(tmp_path):
    table = read_csv_text(tmp_path, make_linear_frame(9).to_csv(index=False) + "\nSource: our books\nConfidential\n")
    assert len(table) == 9 and table.read_warnings == ("Dropped row 12, 13 of t.csv: footnote.",)


def test_units_row_is_dropped(tmp_path):
    table = read_csv_text(tmp_path, insert_line(",m²,,EUR", 0))
    assert len(table) == 60 and "row 2 of t.csv: units" in table.read_warnings[0]


@pytest.mark.parametrize("index", [0, 30, 60])
@pytest.mark.parametrize("comment", ["# checked", "#checked", "# a, b, c, d, e, f", '# he said, "no', "# padded,,,"])
def test_comments_are_dropped_and_row_numbers_are_preserved(tmp_path, comment, index):
    table = read_csv_text(tmp_path, f"{comment}\n" * 250 + insert_line(comment, index))
    assert table.frame["shop"].tolist() == SHOPS.shop.tolist()
    assert table.frame.index[-1] == 311 + (index < 60) and f"line {252 + index}" in table.read_warnings[0]


def test_space_delimited_column_names_come_from_setting_or_comment(tmp_path):
    body = "".join(f" {row:4} {row / 8:8.2f}\n" for row in range(9))
    named = read_csv_text(tmp_path, f"# Made in 1958\n#\n#  x  mean\n{body}", column_names=["x", "y"])
    pd.testing.assert_frame_equal(named.frame, read_csv_text(tmp_path, f"# Made in 1958\n#\n# x y\n{body}").frame)
    assert named.frame["x"].tolist() == list(map(str, range(9)))


def test_commented_header_is_parsed(tmp_path):
    table = read_csv_text(tmp_path, f"# {TEXT}")
    assert table.frame[table.find_column("shop")].tolist() == SHOPS.shop.tolist()


@pytest.mark.parametrize("column", ["shop", "kind"])
@pytest.mark.parametrize(
    "cell",
    ["1 Mill Road\nFlat 2,North,West", "a,b,c,d\ne,f,g,h\ni", "Title\n# Heading\ntext", "word " * 40_000],
    ids=["address", "lists", "markdown", "200 KB"],
)
def test_quoted_cell_preserves_delimiters_newlines_and_long_text(tmp_path, column, cell):
    frame = SHOPS.assign(**{column: SHOPS[column].mask(SHOPS.index % 20 == 0, cell)})
    assert read_csv_text(tmp_path, frame.to_csv(index=False)).frame[column].tolist() == frame[column].tolist()


def test_unescaped_quotes_that_merge_rows_are_rejected(tmp_path):
    with pytest.raises(InputError, match="Unescaped quote in row 5"):
        read_csv_text(tmp_path, TEXT.replace("Shop 3,", '"Shop 3,').replace("Shop 4,", 'Shop 4",'))
