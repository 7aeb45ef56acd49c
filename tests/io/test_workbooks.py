"""Uncalculated formulas, dates with day and month swapped, and merged headers in workbooks."""

import datetime

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from factories import load_table
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io.sources import read_source


def write_formulas(path, get_value):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 1, ["width", "area", "y"])
        for row in range(1, 10):
            sheet.write_row(row, 1, [row, None, row + 0.5])
            sheet.write_formula(row, 2, f"=B{row + 1}*2", None, get_value(row))
    return path


@pytest.mark.parametrize("placeholder", [0, ""])
def test_uncalculated_formulas_raise_in_expected_columns_and_are_missing_elsewhere(tmp_path, placeholder):
    path = write_formulas(tmp_path / "t.xlsx", lambda _: placeholder)
    with pytest.raises(InputError, match=r"'area' of t\.xlsx has 9 formulas that were never calculated"):
        list(read_source(path, ReadOptions(), ["width", "area"]))
    (table,) = read_source(path, ReadOptions(), ["y"])
    assert table.frame["area"].isna().all()
    assert "never calculated" in table.read_warnings[0]


def test_calculated_formulas_keep_their_zeros(tmp_path):
    (table,) = read_source(write_formulas(tmp_path / "t.xlsx", lambda row: row % 2), ReadOptions(), ["area"])
    assert table.frame["area"].tolist() == [1, 0] * 4 + [1]
    assert table.read_warnings == ()


def write_dates(path, cells):
    workbook = openpyxl.Workbook()
    for row in [("day", "y"), *((cell, index % 7) for index, cell in enumerate(cells))]:
        workbook.active.append(row)
    workbook.save(path)


@pytest.mark.parametrize("style", ["%d/%m/%Y", "%m/%d/%Y"])
def test_dates_with_swapped_day_and_month_are_restored(tmp_path, style):
    days = pd.date_range("2023-01-01", periods=90)
    write_dates(
        tmp_path / "t.xlsx",
        [day.strftime(style) if day.day > 12 else datetime.date(day.year, day.day, day.month) for day in days],
    )
    data, _ = load_table(tmp_path, None, "t.xlsx")
    assert pd.DatetimeIndex(data.values["day"]).tolist() == days.tolist()
    assert "36 date cells were swapped back" in data.warnings[0]


def test_month_start_dates_are_not_swapped_for_one_text_date(tmp_path):
    months = pd.date_range("2018-01-01", periods=60, freq="MS")
    write_dates(tmp_path / "t.xlsx", [*months.date, "15/01/2023"])
    data, _ = load_table(tmp_path, None, "t.xlsx")
    assert pd.DatetimeIndex(data.values["day"][:60]).tolist() == months.tolist()


def test_merged_two_row_header_is_joined(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["In", None, "Out", None, "y"], ["T", "F", "T", "F"], *[[1, 2, 3, 4, 5]] * 4]:
        workbook.active.append(row)
    for cells in ("A1:B1", "C1:D1", "E1:E2"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "t.xlsx")
    (table,) = read_source(tmp_path / "t.xlsx", ReadOptions(), ["y"])
    assert table.frame.to_dict("records") == [{"In T": 1, "In F": 2, "Out T": 3, "Out F": 4, "y": 5}] * 4
