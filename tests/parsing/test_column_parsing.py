"""Each column has one format, which is inferred in training and reused in scoring."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from factories import load_table, make_linear_frame
from pipeline.config.model_settings import ModelSettings
from pipeline.config.settings import ReadOptions
from pipeline.data.schema import Column
from pipeline.data.type_inference import infer_columns
from pipeline.errors import InputError
from pipeline.io.table import FormatHints, Table

DATES = pd.date_range("2023-01-05", periods=60, freq="11D")


def infer_column(cells, name="x", role=None, **options):
    """Return the column inferred from `cells` after a JSON round trip, its values, and the warnings."""
    frame = pd.DataFrame({name: cells, "other": np.arange(len(cells)) / 2})
    settings = ModelSettings(roles={name: role} if role else {})
    columns, values, warnings = infer_columns(Table(frame, format_hints=FormatHints(ReadOptions(**options))), settings)
    return Column.model_validate_json(columns[0].model_dump_json()), values.get(name), warnings


def read_cells(column, cells):
    """Return the values of `cells` under `column`, asserting that each row parses equally alone and in the batch."""
    frame = pd.DataFrame({column.name: cells})
    batch_values = column.read(Table(frame))
    np.testing.assert_array_equal(
        batch_values, [column.read(Table(frame[row : row + 1]))[0] for row in range(len(frame))]
    )
    return batch_values


def make_dates(texts):
    return np.array(texts, "datetime64[us]")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1248 CC", "998 cc", "1.5 L"], [1248, 998, 1500]),
        (["1.37kg", "2 Kg", "500 g"], [1.37, 2, 0.5]),
        (["30 m²", "42,5 m2", "7 sq m"], [30, 42.5, 7]),
        (["512GB", "1TB", "256 GB"], [512, 1000, 256]),
        (["75 bhp", "300 bhp", "88.5"], [75, 300, 88.5]),
        (["1 room", "3 Rooms", "0"], [1, 3, 0]),
        (["950", "1.2K", "3M"], [950, 1200, 3e6]),
        (["$13,509", "$1.2M", "7 USD", "12"], [13509, 1.2e6, 7, 12]),
        (["5'11\"", "6 ft"], [5 + 11 / 12, 6]),
        (["2h 50m", "45m", "1 hr 6 mins", "19h"], [2 + 5 / 6, 0.75, 1.1, 19]),
        (["5 days 02:30:00", "1 day, 0:00:00", "-1 days +23:00:00", "PT2H30M"], [122.5, 24, -1, 2.5]),
        (["1h30", "2 hours and 6 minutes", "1d 02:00:00"], [1.5, 2.1, 26]),
        (["102:36:00", "5:15:00"], [102.6, 5.25]),
        (["45:45", "1:00:36", "59:24"], [0.7625, 1.01, 0.99]),
        (["18:30", "17:15:36", "6:30 am"], [18.5, 17.26, 6.5]),
        (["1:12.0", "0:36.0"], [0.02, 0.01]),
        (["1.5", "***", "…", "2"], [1.5, np.nan, np.nan, 2]),
    ],
)
def test_quantities_are_converted_to_one_unit(cells, expected):
    column, values, warnings = infer_column(cells * 2)
    assert column.role == "number" and not warnings
    np.testing.assert_allclose(values, expected * 2)
    np.testing.assert_allclose(read_cells(column, cells), expected)


@pytest.mark.parametrize("templates", [("${}", "¥{}"), ("{} kg", "{} km"), ("{}%", "{}"), ("{} °C", "{}.5 °F")])
def test_inconvertible_units_are_not_merged(templates):
    cells = [template.format(number) for number in range(100, 130) for template in templates] * 2
    column, _, warnings = infer_column(cells)
    assert column.role == "category" and "cannot be converted" in warnings[0]
    with pytest.raises(InputError, match="cannot be converted"):
        infer_column(cells, role="number")

    column, values, warnings = infer_column([*cells[::2], cells[1]])
    assert np.isnan(values).tolist() == [False] * 60 + [True] and "count as missing" in warnings[0]
    np.testing.assert_array_equal(read_cells(column, cells[:2]), [values[0], np.nan])


@pytest.mark.parametrize("cells", [["12A", "14C", "3F"], ["1st", "2nd", "3rd"], ["128GB SSD", "1TB HDD"]])
def test_categories_with_numeric_prefix_remain_categories(cells):
    column, _, warnings = infer_column(cells * 9)
    assert column.role == "category" and not warnings


def test_scoring_converts_to_training_unit_or_raises_input_error():
    minutes, dollars = infer_column(["30 min", "45 min"])[0], infer_column(["$5", "$7"])[0]
    assert read_cells(minutes, ["2h", "1:30:00", 20]).tolist() == [120, 90, 20]
    assert read_cells(minutes, pd.to_timedelta(["2h"])).tolist() == [120]
    for column, cell in ((minutes, "3 kg"), (dollars, "€5"), (infer_column([1.5, 2.5])[0], "3 kg")):
        with pytest.raises(InputError, match=f"must hold numbers.*{cell}"):
            read_cells(column, [cell])


def test_ambiguous_clock_format_error_names_clock_setting():
    with pytest.raises(InputError, match="`clock`"):
        infer_column(["3:45", "4:12", "1:02:10"])
    assert infer_column(["3:36", "4:12", "1:02:10"], clock="m:s")[1][0] == pytest.approx(0.06)
    with pytest.raises(InputError, match="`clock`"):
        read_cells(infer_column(["45:45", "52:10"])[0], ["1:00:28"])


def test_booleans_are_valid_only_in_binary_number_column():
    assert read_cells(infer_column([0, 1, 1])[0], ["True", "FALSE", True]).tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="'True'"):
        read_cells(infer_column([0, 1, 3])[0], ["True"])


@pytest.mark.parametrize("date_format", ["%d-%b-%y", "%d/%m/%y", "%b %d, %y", "%d%b%y", "%d %B %y 00:00", "%b-%y"])
@pytest.mark.parametrize(("first", "last"), [(1918, 1987), (1945, 2005), (1995, 2030)])
def test_two_digit_years_never_wrap_within_a_column(date_format, first, last):
    births = pd.to_datetime([f"{year}-03-{16 if 'd' in date_format else 1}" for year in range(first, last + 1)])
    column, values, warnings = infer_column(births.strftime(date_format))
    np.testing.assert_array_equal(values, births)
    np.testing.assert_array_equal(read_cells(column, births[[0, -1]].strftime(date_format)), births[[0, -1]])
    assert bool(warnings) == (first < 1969)


def test_four_digit_years_determine_century_of_two_digit_years():
    np.testing.assert_array_equal(
        infer_column(["16-Mar-39", "21-Jan-1956"])[1], make_dates(["1939-03-16", "1956-01-21"])
    )


@pytest.mark.parametrize("cells", [["Jan 5 10:00:00", "Jan 15 11:00:00"], ["3023-05-17", "0223-05-18"]])
def test_date_with_missing_or_out_of_range_year_is_invalid(cells):
    assert infer_column(cells * 60)[0].role == "category"
    with pytest.raises(InputError, match="must hold dates"):
        read_cells(infer_column(DATES)[0], cells)


def test_first_year_setting_overrides_inferred_century():
    assert "`first_year`" in infer_column(["16-Mar-39", "21-Jan-56"])[2][0]
    assert (
        infer_column(["16-Mar-39", "21-Jan-56"], first_year=1900)[1] == make_dates(["1939-03-16", "1956-01-21"])
    ).all()


@pytest.mark.parametrize(
    "cells",
    [
        ["14. März 2023", "2. Oktober 2024"],
        ["14 mars 2023", "2 oct. 2024"],
        ["martes, 14 de marzo de 2023", "2 de octubre de 2024"],
        ["14 марта 2023 г.", "2 октября 2024 г."],
        ["14-Mrz-23", "02-Okt-24"],
        ["2023年3月14日", "2024년 10월 2일"],
        ["2023-03-13 24:00", "01.10.2024 24:00:00", "14.03.2023"],
        ["Tue, 14 Mar 23 00:00:00 +0000", "2nd of October 2024", "Mar 14,2023"],
        ["Tue Mar 14 00:00:00 2023", "October 2nd, 2024"],
    ],
)
def test_localized_and_verbose_date_formats_are_parsed(cells):
    column, values, _ = infer_column(cells)
    np.testing.assert_array_equal(values[:2], make_dates(["2023-03-14", "2024-10-02"]))
    np.testing.assert_array_equal(read_cells(column, cells), values)


def test_unparseable_dates_produce_warning():
    assert "resembles dates" in infer_column([f"2023 vk {week}" for week in range(1, 50)] * 2)[2][0]


UNIX_SECONDS = DATES.as_unit("s").asi8
NUMERIC_DATES = {
    "ORDERDATE": DATES.strftime("%Y%m%d").astype(int),
    "Datum": DATES.strftime("%d%m%Y").astype(int),
    "timestamp": UNIX_SECONDS,
    "created_ms": UNIX_SECONDS * 1000,
    "updated_at": UNIX_SECONDS * 10**9,
    "ship_date": UNIX_SECONDS / 86_400 + 25_569,
}


@pytest.mark.parametrize("name", NUMERIC_DATES)
def test_numeric_dates_are_inferred_from_name_and_range_or_role(name):
    for column, values, _ in (
        infer_column(NUMERIC_DATES[name], name),
        infer_column(NUMERIC_DATES[name], "amount", "date"),
    ):
        np.testing.assert_array_equal(values, DATES)
        np.testing.assert_array_equal(read_cells(column, NUMERIC_DATES[name][:3]), DATES[:3])
    assert infer_column(NUMERIC_DATES[name], "amount")[0].role != "date"


@pytest.mark.parametrize("name", ["candidate_votes", "sales_to_date", "time", "updates"])
def test_counts_in_spreadsheet_serial_range_remain_numbers(name):
    assert infer_column(NUMERIC_DATES["ship_date"], name)[0].role == "number"


@pytest.mark.parametrize("timestamps", [["2024-06-19T08:00", "2025-01-01"], ["1955-05-05", "1970-01-20", "1970-01-01"]])
def test_unix_milliseconds_are_parsed_in_date_column(timestamps):
    column = infer_column(make_dates(timestamps))[0]
    np.testing.assert_array_equal(
        read_cells(column, make_dates(timestamps).astype("M8[ms]").astype(int)), make_dates(timestamps)
    )


def test_utc_offsets_are_converted_to_training_time_zone():
    cells = ["2024-06-19 08:00:00-05:00", "2024-06-19T08:00Z", "2024-06-19 08:00"]
    aware_times = pd.to_datetime(cells[:1])

    def read_hours(training, cells, **options):
        return pd.DatetimeIndex(read_cells(infer_column(training, **options)[0], cells)).hour.tolist()

    assert read_hours(DATES, cells) == [8, 8, 8] and read_hours(DATES, aware_times) == [8]
    assert read_hours(DATES, cells, assume_timezone="Europe/Paris") == [15, 10, 8]
    assert read_hours(DATES.strftime("%Y-%m-%d %H:%M+02:00"), cells) == [15, 10, 8]
    assert read_hours(DATES.tz_localize("Europe/Paris"), cells) == [15, 10, 8]
    with pytest.raises(InputError, match="`assume_timezone`"):
        read_hours(DATES.tz_localize("Europe/Paris").astype(str), cells)
    with pytest.raises(InputError, match="'Paris' is not a time zone"):
        read_hours(DATES, cells, assume_timezone="Paris")


def test_scoring_batch_cannot_override_training_day_month_order():
    column = infer_column(["13/02/2024", "01/03/2024"])[0]
    np.testing.assert_array_equal(read_cells(column, ["01/02/2024"]), make_dates(["2024-02-01"]))
    with pytest.raises(InputError, match="`day_first`"):
        read_cells(column, ["01/02/2024", "02/13/2024"])


def test_format_1_column_parses_to_released_values():
    number, date = Column(name="x", role="number"), Column(name="x", role="date")
    assert read_cells(number, ["$5", "€6", "7.5%", "18:30"]).tolist() == [5, 6, 0.075, 18.5]
    expected = make_dates(["2024-06-19T13:00", "2068-12-31", "2024-01-05"])
    np.testing.assert_array_equal(read_cells(date, ["2024-06-19 08:00-05:00", "31/12/68", "45296"]), expected)


def test_pandas_periods_are_parsed_as_dates(tmp_path):
    months = pd.period_range("2010-01", periods=300, freq="M")
    make_linear_frame().assign(month=months).to_parquet(tmp_path / "t.parquet")
    for values in (load_table(tmp_path, None, "t.parquet")[0].values["month"], infer_column(months)[1]):
        np.testing.assert_array_equal(values, months.to_timestamp())


@pytest.mark.parametrize(
    ("cells", "role"), [([[1, 2], [3]], "category"), ([1, 5], "number"), (["1 kg", "2 kg"], "number"), (DATES, "date")]
)
def test_arrow_columns_in_a_pandas_frame_keep_their_types(cells, role):
    assert infer_column(pd.arrays.ArrowExtensionArray(pa.array(cells)))[0].role == role
