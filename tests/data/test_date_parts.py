"""Local clock times, sentinel dates, and time axes that are stored as date components or as weeks."""

import datetime

import numpy as np
import pandas as pd
import pytest

from factories import load_table, make_daily_frame, make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.data.schema import to_epoch_days
from pipeline.data.split import split_rows
from pipeline.data.type_inference import read_typed_column
from pipeline.errors import InputError
from pipeline.io.table import FormatHints, Table

WINTER_TIMES = pd.date_range("2024-01-08", "2024-03-01", freq="5h", tz="Europe/Berlin")
APRIL_TIMES = pd.date_range("2024-04-08", periods=48, freq="h", tz="Europe/Berlin")
LEASE_DATES = pd.date_range("2020-01-13", periods=120, freq="9D")
DAILY_FRAME = make_daily_frame(420, 2)
DATES = DAILY_FRAME.day.dt


def make_table(cells, name="x", **options):
    return Table(pd.DataFrame({name: cells}), format_hints=FormatHints(ReadOptions(**options)))


def infer_column(cells, name="x"):
    return read_typed_column(make_table(cells, name), name, None, ())


@pytest.mark.parametrize(
    "training", [WINTER_TIMES, WINTER_TIMES.astype(str), WINTER_TIMES.append(APRIL_TIMES).astype(str)]
)
@pytest.mark.parametrize("scoring", [APRIL_TIMES, APRIL_TIMES.astype(str), APRIL_TIMES.tz_localize(None)])
def test_dates_keep_local_time_across_daylight_saving(training, scoring):
    np.testing.assert_array_equal(infer_column(training)[0].read(make_table(scoring)), APRIL_TIMES.tz_localize(None))


@pytest.mark.parametrize(
    "table",
    [
        make_table(APRIL_TIMES.tz_convert("UTC")),
        make_table(APRIL_TIMES.as_unit("ms").asi8),
        make_table(APRIL_TIMES.tz_convert("Asia/Tokyo").tz_localize(None), assume_timezone="Asia/Tokyo"),
    ],
)
def test_other_zones_are_converted_to_training_zone(table):
    np.testing.assert_array_equal(infer_column(WINTER_TIMES)[0].read(table), APRIL_TIMES.tz_localize(None))


def test_time_axis_orders_local_times_by_utc(tmp_path):
    times = pd.date_range("2024-10-20", periods=300, freq="h", tz="Europe/Berlin")
    time_axis = split_rows(*load_table(tmp_path, make_linear_frame().assign(at=times))).time_axis
    np.testing.assert_array_equal(time_axis.times, to_epoch_days(times.tz_convert(None).to_numpy()))


@pytest.mark.parametrize(
    ("dates", "sentinel"),
    [
        (LEASE_DATES.strftime("%Y-%m-%d"), "9999-12-31"),
        (LEASE_DATES.strftime("%Y-%m-%d"), "0001-01-01 00:00:00"),
        (LEASE_DATES.strftime("%d/%m/%Y"), "31/12/2999"),
        (LEASE_DATES.strftime("%m/%d/%Y"), "12/31/9999"),
        (LEASE_DATES.strftime("%d-%b-%Y"), "31-DEC-4712"),
        (LEASE_DATES.strftime("%Y%m%d").astype(int), 99991231),
        (LEASE_DATES.date, datetime.date.max),
        (LEASE_DATES, pd.Timestamp("9999-12-31")),
        (LEASE_DATES.tz_localize("UTC"), pd.Timestamp("9999-12-31 23:59:59", tz="UTC")),
    ],
)
def test_sentinel_dates_are_missing(dates, sentinel):
    cells = [*dates, *[sentinel] * 60]
    column, values, _ = infer_column(cells, "end_date")
    np.testing.assert_array_equal(values, pd.DatetimeIndex([*LEASE_DATES, *[None] * 60]))
    np.testing.assert_array_equal(column.read(make_table(cells, "end_date")), values)


def test_typed_date_outside_supported_years_is_reported():
    _, values, warnings = infer_column([*LEASE_DATES, pd.Timestamp("3023-05-17")])
    assert np.isnat(values[-1])
    assert "3023-05-17" in warnings[0]


def test_model_learns_effect_of_sentinel_date(tmp_path):
    is_open = np.arange(300) % 3 == 0
    ends = np.where(is_open, np.datetime64("9999-12-31", "us"), np.resize(LEASE_DATES, 300))
    frame = make_linear_frame().assign(end=ends, y=lambda f: f.y + 20 * is_open)
    frame.to_parquet(tmp_path / "leases.parquet")
    saved = train_saved_model(tmp_path, None, name="leases.parquet")
    assert saved.record.snapshot.time_column is None
    assert np.std(saved.model.predict(frame).prediction - frame.y) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "period"),
    [
        ({"year": DATES.year, "month": DATES.month, "day": DATES.day}, "D"),
        ({"Jahr": DATES.year, "Monat": DATES.strftime("%m"), "Tag": DATES.strftime("%d")}, "D"),
        ({"stay_year": DATES.year, "stay_month": DATES.month_name(), "stay_day_of_month": DATES.day}, "D"),
        ({"year": DATES.year, "day_of_year": DATES.day_of_year}, "D"),
        ({"YrSold": DATES.year, "MoSold": DATES.month}, "M"),
        ({"year": DATES.isocalendar().year, "week": DATES.isocalendar().week}, "W"),
        ({"yearweek": DATES.strftime("%G%V").astype(int)}, "W"),
        ({"t": DATES.strftime("%G%V").astype(int)}, "W"),
        ({"t": DATES.strftime("%G-W%V")}, "W"),
        ({"week": DATES.strftime("%G-%V")}, "W"),
        ({"yearmonth": DATES.strftime("%Y%m").astype(int)}, "M"),
    ],
)
def test_date_part_columns_select_time_split(tmp_path, parts, period):
    split = split_rows(*load_table(tmp_path, DAILY_FRAME.drop(columns="day").assign(**parts)))
    assert split.time_axis.column == "+".join(parts)
    np.testing.assert_array_equal(
        split.time_axis.times, to_epoch_days(DATES.to_period(period).dt.start_time.to_numpy())
    )


def test_date_partitions_of_one_year_select_time_split(tmp_path):
    for date, rows in make_daily_frame(30, 4).groupby("day"):
        directory = tmp_path / f"sales/year={date.year}/month={date.month}/day={date.day}"
        directory.mkdir(parents=True)
        rows.drop(columns="day").to_csv(directory / "part.csv", index=False)
    assert split_rows(*load_table(tmp_path, None, "sales")).time_axis.column == "year+month+day"


def test_unsorted_date_parts_are_time_axis_only_if_configured(tmp_path):
    rng = np.random.default_rng(0)
    frame = make_linear_frame().assign(year=rng.integers(1990, 2020, 300), month=rng.integers(1, 13, 300))
    assert split_rows(*load_table(tmp_path, frame)).method == "hash"
    assert split_rows(*load_table(tmp_path, frame, time="year+month")).method == "time"
    with pytest.raises(InputError, match="No column 'year\\+week'"):
        split_rows(*load_table(tmp_path, frame, time="year+week"))


def test_six_digit_amounts_are_not_weeks():
    assert infer_column(np.arange(195_000, 205_000, 100), "price")[0].role == "number"


def test_named_index_is_scored_as_column(tmp_path):
    frame = make_daily_frame(60, 3)
    model = train_saved_model(tmp_path, frame).model
    for indexed in (frame.set_index("day"), frame.set_index(["shop", "day"])):
        pd.testing.assert_frame_equal(model.predict(indexed), model.predict(frame).set_axis(indexed.index))
        assert "day" not in indexed.columns
