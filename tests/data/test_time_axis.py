from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import PipelineRun, load_table, make_daily_frame, make_linear_frame
from pipeline.config.loading import load_settings
from pipeline.data.folds import make_folds
from pipeline.data.split import split_rows
from pipeline.errors import InputError

RNG = np.random.default_rng(0)
DAY_OFFSETS = RNG.integers(700, size=2000)
AGES_IN_DAYS = RNG.integers(20 * 365, 70 * 365, size=2000)


def split_frame(directory, frame, **settings):
    return split_rows(*load_table(directory, frame, **settings))


def make_dated_frame(name, days, effect=0):
    return make_linear_frame(2000).assign(
        **{name: pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")}, y=lambda f: f.y + effect
    )


@pytest.mark.parametrize(
    ("frame", "evidence"),
    [
        (make_dated_frame("when", np.sort(DAY_OFFSETS)), "in its order"),
        (make_dated_frame("when", np.sort(DAY_OFFSETS)[::-1]), "in its order"),
        (make_daily_frame().sort_values(["shop", "day"]), "in its order"),
        (make_daily_frame().sample(frac=1, random_state=0), "regular"),
        (make_dated_frame("when", DAY_OFFSETS, RNG.normal(0, 0.3, 700).cumsum()[DAY_OFFSETS]), "autocorrelated"),
        (make_dated_frame("sale_date", DAY_OFFSETS, DAY_OFFSETS / 100), "autocorrelated"),
        (make_dated_frame("when", DAY_OFFSETS), None),
        (make_dated_frame("d", -AGES_IN_DAYS, (AGES_IN_DAYS / 365 - 45) ** 2 / 50), None),
        (make_dated_frame("HireDate", np.sort(DAY_OFFSETS), -np.sort(DAY_OFFSETS) / 50), None),
        (make_dated_frame("date_of_birth", -np.sort(AGES_IN_DAYS)), None),
    ],
)
def test_time_axis_is_inferred_from_evidence(tmp_path, frame, evidence):
    split = split_frame(tmp_path, frame)
    assert split.method == ("time" if evidence else "hash") and (evidence or "no evidence") in split.reason


def test_time_column_is_selected_among_dates_unless_split_is_hash(tmp_path):
    frame = make_daily_frame().assign(
        opened=lambda f: pd.Timestamp("2010-01-01") + pd.to_timedelta(f.index * 37 % 20 * 91, "D")
    )
    assert split_frame(tmp_path, frame[["opened", "day", "price", "y"]]).time_axis.column == "day"
    assert split_frame(tmp_path, frame, split="hash").time_axis is None


@pytest.mark.slow
@given(st.integers(60, 300), st.integers(1, 9), st.sampled_from([None, "1d", "2w", "3mo", "36 hours"]))
def test_training_rows_precede_test_and_validation_rows(tmp_path, days, shops, horizon):
    split = split_frame(tmp_path, make_daily_frame(days, shops).sample(frac=1, random_state=days), horizon=horizon)
    times, folds = split.time_axis.times, make_folds(split.train, 4, 0)
    for period, rows in enumerate(split.test_periods):
        assert set(split.get_fit_rows(period)) == set(np.flatnonzero(times < times[rows].min()))
    assert all(split.train.times[fit].max() < split.train.times[scored].min() for fit, scored in folds.get_splits())
    assert 0 < len(split.test_rows) <= 0.22 * len(times)


@pytest.mark.slow
def test_holdout_periods_and_folds_span_one_horizon(tmp_path):
    split = split_frame(tmp_path, make_daily_frame(400), horizon="2w")
    assert [len(rows) for rows in split.test_periods] == [14 * 20] * 5 and "14 days" in split.reason
    for shops, days in ((40, 14), (20, 25), (5, 42)):  # Small folds are extended, up to three horizons.
        rows = split_frame(tmp_path, make_daily_frame(600, shops), horizon="2w").train
        folds = make_folds(replace(rows, series=None), 4, 0)
        assert [len(scored) for _, scored in folds.get_splits()] == [days * shops] * 4
    assert split_frame(tmp_path, make_daily_frame(600, 3)).time_axis.horizon == 14


def test_duplicate_rows_with_different_times_are_split_by_time(tmp_path):
    split = split_frame(tmp_path, make_daily_frame().round({"price": 0, "y": -1}), time="day", roles={"day": "unused"})
    assert split.train.times.max() < split.time_axis.times[split.test_rows].min()


def test_invalid_horizon_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="such as 14d"):
        load_settings(None, ["horizon=3m"], source="uci:1")
    with pytest.raises(InputError, match="a number in its units"):
        split_frame(tmp_path, make_linear_frame().assign(step=range(300)), time="step", horizon="3d")


@pytest.mark.slow
def test_rolling_refit_lowers_test_rmse_after_level_shift(tmp_path):
    frame = make_daily_frame(400, 5).assign(y=lambda f: f.y + 25 * (f.index >= 1700))
    boosting = {"baselines": ["boosting"], "preset": "fast"}
    rolling, fixed = (
        PipelineRun(tmp_path, frame, refit=refit, **boosting).metrics["sklearn"]["test_rmse"] for refit in (True, False)
    )
    assert rolling < 0.6 * fixed


@pytest.mark.slow
@pytest.mark.parametrize(("split", "expected"), [("hash", [False, True, True]), ("time", [False, False, True])])
def test_prediction_beyond_calibration_limit_has_interval_warning(tmp_path, split, expected):
    rows = pd.concat([make_daily_frame(1, 1, start=day) for day in (199, 201, 260)])
    warnings = PipelineRun(tmp_path, make_daily_frame(), split=split).saved.model.predict(rows).warnings
    assert warnings.str.contains("interval may be too narrow").tolist() == expected


@pytest.mark.parametrize(
    ("ids", "message"), [(np.arange(300) % 20, "only 20 distinct"), ([None, *range(299)], "missing values")]
)
def test_duplicate_or_missing_ids_raise_input_error(tmp_path, ids, message):
    with pytest.raises(InputError, match=message):
        split_frame(tmp_path, make_linear_frame().assign(ref=ids), id="ref")
