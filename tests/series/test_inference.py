import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factories import load_table, make_sales_frame
from pipeline.data.frequency import propose_frequencies
from pipeline.data.split import split_rows
from pipeline.errors import InputError


def split_frame(directory, frame, **values):
    return split_rows(*load_table(directory, frame, **values))


def make_panel(times, **keys):
    frame = pd.MultiIndex.from_product([times, *keys.values()], names=["time", *keys]).to_frame(index=False)
    rng = np.random.default_rng(0)
    return frame.assign(x=rng.normal(size=len(frame)).round(3), y=rng.normal(size=len(frame)).round(3))


def test_integer_key_becomes_category_without_changing_row_ids(tmp_path):
    frame = make_sales_frame()
    split = split_frame(tmp_path, frame)
    assert split.all_data.series.key_columns == ("store",)
    assert {column.name: column.role for column in split.data.columns}["store"] == "category"
    assert "6 series by 'store', with a step of 1 day" in split.reason
    assert np.array_equal(split.ids, split_frame(tmp_path, frame, split="hash").ids)


@pytest.mark.parametrize("seed", range(3))
def test_keys_are_found_among_attributes_gaps_and_shuffled_rows(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = make_panel(pd.date_range("2022-01-03", periods=60, freq="7D"), store=range(8), item=list("abc"))
    frame = frame.assign(
        region=frame.store // 4, deal=rng.integers(0, 2, len(frame)), visits=rng.poisson(9, len(frame))
    )
    has_started, has_ended = (
        (frame.store != 2) | (frame.time > "2022-06"),
        (frame.store == 5) & (frame.time > "2022-09"),
    )
    frame = frame[has_started & ~has_ended].sample(frac=0.85, random_state=seed)
    schema = split_frame(tmp_path, frame, horizon="4w").all_data.series
    assert (schema.key_columns, schema.frequency.text, schema.horizon_steps) == (("store", "item"), "1 week", 4)


@pytest.mark.parametrize(
    ("alias", "text"),
    [
        ("ME", "1 month"),
        ("MS", "1 month"),
        ("QE", "3 months"),
        ("YS", "12 months"),
        ("B", "1 day"),
        ("30min", "30 minutes"),
    ],
)
def test_frequency_continues_calendar(alias, text):
    times = pd.date_range("1990-01-01", periods=60, freq=alias).to_numpy("datetime64[us]")
    frequency = next(propose_frequencies(times[:40]))
    assert frequency.text == text
    assert np.array_equal(frequency.to_times(frequency.to_steps(times)), times)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([5, 15, 60, 1_440, 10_080]), st.integers(0, 10**7), st.integers(0, 100))
def test_steps_count_intervals_despite_gaps(minutes, offset, seed):
    steps = np.sort(np.random.default_rng(seed).choice(100, 80, replace=False))
    times = np.datetime64("2001-01-01", "us") + (offset + minutes * steps).astype("timedelta64[m]")
    assert np.array_equal(np.diff(next(propose_frequencies(times)).to_steps(times)), np.diff(steps))


@pytest.mark.parametrize("alias", ["SMS", "SME"])
def test_twice_monthly_times_get_no_fixed_step(alias):
    assert not list(propose_frequencies(pd.date_range("2020-01-01", periods=60, freq=alias).to_numpy()))


def test_clock_change_leaves_one_hourly_series(tmp_path):
    times = pd.date_range("2023-10-20", periods=400, freq="h", tz="Europe/Berlin")
    for cells in (times.astype(str), times.tz_localize(None)):
        schema = split_frame(tmp_path, make_panel(cells), horizon="1d").all_data.series
        assert (schema.key_columns, schema.frequency.text, schema.horizon_steps) == ((), "1 hour", 24)


def test_series_with_own_time_of_day_are_daily(tmp_path):
    frame = make_panel(pd.date_range("2023-01-01 06:00", periods=50), sensor=list("abcd"))
    frame["time"] += pd.to_timedelta(np.random.default_rng(0).integers(0, 180, len(frame)), "min")
    schema = split_frame(tmp_path, frame, time="time").all_data.series
    assert (schema.key_columns, schema.frequency.text) == (("sensor",), "1 day")


def test_monthly_test_periods_hold_exactly_one_horizon(tmp_path):
    frame = make_panel(pd.date_range("2015-01-01", "2022-03-01", freq="MS"), shop=range(30))
    assert {len(rows) for rows in split_frame(tmp_path, frame, horizon="1mo").test_periods} == {30}


def test_irregular_events_have_no_series(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 200, 2_000)), "D")
    frame = pd.DataFrame({"time": days, "shop": rng.integers(0, 8, 2_000), "rooms": rng.integers(1, 6, 2_000)})
    frame["y"] = rng.normal(size=2_000)
    assert split_frame(tmp_path, frame, time="time").all_data.series is None
    with pytest.raises(InputError, match="'shop' and the time 'time' do not identify each row"):
        split_frame(tmp_path, frame, time="time", series="SHOP")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"series": "shop"}, "No column 'shop'"),
        ({"series": "y"}, "is a target or is excluded"),
        ({"past_covariates": "day"}, "cannot be in `past_covariates`"),
        ({"series": "store", "split": "hash"}, "requires a split by a time column"),
    ],
)
def test_invalid_series_setting_names_cause(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        split_frame(tmp_path, make_sales_frame(), **values)
