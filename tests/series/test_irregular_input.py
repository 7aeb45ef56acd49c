"""Series with the defects of real tables: duplicates, mistyped times, missing keys, spelling variants, time zones."""

import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, load_table, make_sales_frame
from pipeline.data.frequency import propose_frequencies
from pipeline.data.split import split_rows
from pipeline.evaluation.lookahead import Lookahead
from pipeline.io.writers.files import write_chunks
from pipeline.model.calendar import extract_movable_parts
from pipeline.preprocessing.prepared import encode_training_set
from pipeline.preprocessing.series_history import HistorySpec, attach_history
from pipeline.promotion.new_rows import NewRows
from pipeline.promotion.row_matching import match_rows
from pipeline.training.forecast_plan import plan_forecast

SETTINGS = {"baselines": ["mean"], "horizon": "7d", "preset": "fast", "extreme_rows": "keep"}
SALES = make_sales_frame(days=100, stores=4).drop(columns="promotion")
SHOPS = SALES.assign(store="Shop " + SALES.store.astype(str), region=np.where(SALES.store > 2, "North", "South"))


def prepare_history(directory, frame):
    data, settings = load_table(directory, frame, horizon="7d")
    rows = split_rows(data, settings).all_data
    return attach_history(encode_training_set(rows, settings.modeling), HistorySpec()).data


def build_horizon(directory, frame):
    """Return the rows of the next horizon, with their naive forecasts."""
    data = prepare_history(directory, frame)
    values = plan_forecast(data.training_set, data.features.series.index).build_values()
    return pd.DataFrame(values).assign(naive=data.features.encode(values).series.naive)


def replace_cells(frame, rows, column, value):
    frame = frame.copy()
    frame.loc[rows, column] = value
    return frame


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(pd.concat([SHOPS, SHOPS[-80:]]), id="repeated load"),
        pytest.param(replace_cells(SHOPS, 90, "day", pd.Timestamp("2024-05-23")), id="mistyped month"),
        pytest.param(replace_cells(SHOPS, [10, 77, 391], "store", None), id="missing keys"),
        pytest.param(replace_cells(SHOPS, [10, 399], "region", None), id="missing attributes"),
        pytest.param(replace_cells(SHOPS, 399, ["store", "region"], ["SHOP 4", "north"]), id="spelling variants"),
    ],
)
def test_defective_table_has_horizon_of_clean_table(tmp_path, frame):
    pd.testing.assert_frame_equal(build_horizon(tmp_path, frame), build_horizon(tmp_path, SHOPS))


def test_missing_key_value_may_identify_series(tmp_path):
    frame = SHOPS.drop(columns="region").replace({"store": {"Shop 2": None}})
    horizon = build_horizon(tmp_path, frame)
    assert horizon.naive[horizon.store.isna()].tolist() == [SALES.y[397]] * 7


def test_spelling_variants_count_as_one_series(tmp_path):
    frame = SHOPS.assign(store=SHOPS.store.where(SHOPS.index % 3 > 0, SHOPS.store.str.upper()))
    assert prepare_history(tmp_path, frame).training_set.series.series_count == 4


def test_rows_of_one_step_are_averaged_in_any_order(tmp_path):
    frame = pd.concat([SHOPS, SHOPS[-1:].assign(y=SHOPS.y[399] + 10)])
    for rows in (frame, frame[::-1]):
        assert build_horizon(tmp_path, rows).naive.iloc[-1] == pytest.approx(SHOPS.y[399] + 5)


def test_training_row_without_time_sees_no_history(tmp_path):
    assert prepare_history(tmp_path, replace_cells(SHOPS, 50, "day", pd.NaT)).encoded.series.is_new[50]


def test_series_that_start_in_test_periods_stay_separate(tmp_path):
    frame = make_sales_frame(days=100).drop(columns="promotion").query("store < 5 or day > '2024-03-30'")
    model = PipelineRun(tmp_path, frame, **SETTINGS, refit=False).saved.model
    naive = model.features.encode(model.forecast_plan.build_values()).series.naive
    assert naive[::7].tolist() == frame.y[-6:].tolist()
    assert "no earlier row" in model.predict(pd.DataFrame({"day": ["2024-04-10"], "store": [99]})).warnings[0]


@pytest.mark.parametrize("alias", ["28D", "30D", "13D", "55min", "100ms"])
def test_exact_step_is_not_rounded(alias):
    times = pd.date_range("2015-01-01", periods=300, freq=alias).to_numpy("datetime64[us]")
    frequency = next(propose_frequencies(times[:200]))
    assert np.array_equal(frequency.to_times(frequency.to_steps(times)), times)


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin"])
def test_forecast_has_time_zone_of_training(tmp_path, zone):
    times = pd.date_range("2024-03-20 12:00", "2024-03-31 12:00", freq="h", tz=zone)
    is_known = times <= pd.Timestamp("2024-03-30 12:00", tz=zone)
    frame = pd.DataFrame({"time": times, "y": np.random.default_rng(0).normal(size=len(times)).cumsum()})
    frame[is_known].to_parquet(tmp_path / "table.parquet")
    model = PipelineRun(tmp_path, None, **{**SETTINGS, "horizon": "1d"}, name="table.parquet").saved.model
    forecast = model.forecast()
    assert forecast.time.tolist() == times[~is_known].tolist()
    for extension in ("csv", "parquet", "xlsx"):
        write_chunks(tmp_path / f"forecast.{extension}", iter([forecast]))
    assert pd.to_datetime(pd.read_csv(tmp_path / "forecast.csv").time, utc=True).tolist() == forecast.time.tolist()


def test_backfilled_row_does_not_age_history_of_new_rows(tmp_path):
    champion = PipelineRun(tmp_path, SALES[:-20].drop(index=8), **SETTINGS).saved
    data, settings = load_table(tmp_path, SALES, horizon="7d")
    split = split_rows(data, settings, [champion.record.key])
    new_rows = NewRows.from_champion(champion, match_rows(champion.record, split.data), split.data, split)
    assert new_rows.predictions[-20:] == pytest.approx(champion.model.predict(SALES[-20:]).prediction.tolist())


def test_drift_since_training_rows_passes_lookahead_check(tmp_path):
    steps = np.random.default_rng(0).normal(size=300) + 2 * (np.arange(300) >= 240)
    frame = pd.DataFrame({"day": pd.bdate_range("2023-01-02", periods=300), "y": 100 + steps.cumsum()})
    run = PipelineRun(tmp_path, frame, **{**SETTINGS, "horizon": "1d"})
    assert not Lookahead.from_split(run.split, run.evaluation).check_challenger(run.saved.model, None, run.data)


SINGLE = SALES[SALES.store == 1].drop(columns="store").reset_index(drop=True)


@pytest.mark.parametrize(("row", "first_day"), [(90, "2024-04-10"), (99, "2024-05-02")])
def test_late_date_in_single_series_is_mistyped_only_if_out_of_order(tmp_path, row, first_day):
    frame = replace_cells(SINGLE, row, "day", pd.Timestamp("2024-05-01"))
    assert build_horizon(tmp_path, frame).day[0] == pd.Timestamp(first_day)


def test_monday_is_within_one_day_of_business_days(tmp_path):
    frame = SINGLE.assign(day=pd.bdate_range(end="2024-05-31", periods=len(SINGLE)))
    data, settings = load_table(tmp_path, frame, horizon="1d")
    prepared = encode_training_set(split_rows(data, settings).all_data, settings.modeling)
    features = attach_history(prepared, HistorySpec()).data.features
    _, warnings = features.encode_with_warnings({"day": np.array(["2024-06-03", "2024-06-04"], "datetime64[us]")})
    assert [(mask.tolist(), "horizon" in message) for mask, message in warnings] == [([False, True], True)]


def test_time_column_of_year_month_numbers_is_read_as_dates(tmp_path):
    months = pd.date_range(end="2023-12-01", periods=len(SINGLE), freq="MS")
    frame = pd.DataFrame({"ym": months.year * 100 + months.month, "y": SINGLE.y})
    data, settings = load_table(tmp_path, frame, time="ym", horizon="2mo")
    schema = split_rows(data, settings).all_data.series
    assert (schema.frequency.text, schema.horizon_steps) == ("1 month", 2)


def test_movable_calendar_parts():
    dates = np.array(["2024-03-31T12:00", "2025-04-18", "2024-02-01", "2024-12-31", "NaT"], "datetime64[us]")
    parts = extract_movable_parts(dates)
    np.testing.assert_array_equal(parts["days from Easter"], [0, -2, -28, 63, np.nan])
    np.testing.assert_array_equal(parts["days to month end"], [0, 12, 28, 0, np.nan])
