from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_sales_frame
from pipeline import TabularRegressor
from pipeline.errors import InputError
from pipeline.model.model import Model
from pipeline.model.serialization import load_stored_object, save_stored_object
from pipeline.preprocessing.prepared import encode_training_set
from pipeline.preprocessing.series_history import attach_history

RIDGE = {"baselines": ["ridge"], "horizon": "7d", "preset": "fast"}
SALES = make_sales_frame(days=480)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return PipelineRun(tmp_path_factory.mktemp("sales"), SALES[:-42], **RIDGE)


@pytest.fixture(scope="module")
def model(run):
    return run.saved.model


def compute_rmse(predictions, y):
    return np.sqrt(np.mean((np.asarray(predictions) - np.asarray(y)) ** 2))


def test_lags_beat_naive_baselines_and_model_without_history(run, tmp_path):
    scores = {name: run.metrics[name]["test_rmse"] for name in run.evaluation.leaderboard}
    assert list(scores) == ["mean", "naive", "seasonal_naive", "linear", "sklearn"]
    assert scores["sklearn"] < 0.8 * min(scores["naive"], scores["seasonal_naive"])
    assert run.decision.promoted
    assert "naive forecast by" in run.decision.reason
    without = PipelineRun(tmp_path, SALES[:-42], **RIDGE, derived_features={"lags": False})
    assert scores["sklearn"] < 0.8 * without.metrics["sklearn"]["test_rmse"]
    assert not without.saved.model.reads_history
    assert "does not beat the" in without.decision.reason


def test_naive_baselines_repeat_last_day_and_last_week(run):
    last = run.split.test_periods[-1]
    y = SALES.y.to_numpy()
    assert np.array_equal(run.evaluation.test_predictions["seasonal_naive"][-len(last) :], y[last - 42])
    assert np.array_equal(run.evaluation.test_predictions["naive"][-len(last) :], np.tile(y[last[:6] - 6], 7))


@pytest.mark.parametrize("scaling", ["difference", "ratio", "log_ratio"])
def test_targets_after_cutoff_change_no_earlier_feature(run, scaling):
    rows, spec = run.split.train, run.prepared.choices.history
    spec = replace(spec, lags=spec.lags.model_copy(update={"scaling": scaling}))
    cutoff = np.quantile(rows.times, 0.9, method="lower")
    # The targets at the cutoff change too, so no row may see its own.
    changed = replace(rows, values={**rows.values, "y": np.where(rows.times >= cutoff, 1e3 * rows.y + 7, rows.y)})
    before, after = (
        attach_history(encode_training_set(each, run.settings.modeling), spec).data.encoded for each in (rows, changed)
    )
    is_earlier = rows.times <= cutoff
    assert np.array_equal(before.numbers[is_earlier], after.numbers[is_earlier])
    assert all(map(np.array_equal, before.series.take(is_earlier), after.series.take(is_earlier), strict=True))
    assert not np.array_equal(before.numbers, after.numbers)


def test_targets_after_cutoff_change_no_earlier_test_prediction(run, tmp_path):
    frame, cutoff = SALES[:-42].copy(), run.split.test_periods[3][0]
    frame.loc[cutoff:, "y"] *= 1.3
    changed = PipelineRun(tmp_path, frame, **RIDGE)
    is_earlier = run.split.test_period_indices <= 3
    for name, predictions in run.evaluation.test_predictions.items():
        assert np.array_equal(changed.evaluation.test_predictions[name][is_earlier], predictions[is_earlier])


def test_scored_row_sees_neither_its_own_nor_later_stored_target(model):
    encoder, rows = model.features.series, SALES[:-42].drop(columns="y")
    stored = encoder.observations
    targets = np.where(stored.steps >= stored.steps.max() - 20, 0.0, stored.targets)
    observations = type(stored)(
        **{**{name: getattr(stored, name) for name in type(stored).model_fields}, "targets": targets}
    )
    features = model.features.model_copy(update={"series": encoder.model_copy(update={"observations": observations})})
    is_equal = (
        model.model_copy(update={"features": features}).predict(rows).prediction == model.predict(rows).prediction
    )
    assert is_equal[: -20 * 6].all()
    assert not is_equal[-20 * 6 :].any()


def test_rows_are_scored_independently_and_after_storage(model, tmp_path):
    save_stored_object(model, tmp_path / "model")
    rows = SALES[-84:]
    expected = model.predict(rows, explain=True)
    shuffled = load_stored_object(Model, tmp_path / "model").predict(rows.sample(9, random_state=0), explain=True)
    pd.testing.assert_frame_equal(shuffled, expected.loc[shuffled.index])
    assert list(expected.loc[:, "base":]) == [
        "base",
        "effect_day",
        "effect_store",
        "effect_promotion",
        "effect_history",
    ]
    np.testing.assert_allclose(expected.loc[:, "base":].sum(axis=1), expected.prediction)
    assert expected.effect_history.abs().mean() > 5 * expected.effect_store.abs().mean()
    assert (expected.warnings == "").all()


def test_distant_rows_and_new_series_get_warnings_and_wider_intervals(model):
    last_day = SALES.day.iloc[-43]
    rows = pd.DataFrame({"day": last_day + pd.to_timedelta([1, 8, 71, 3_501, 1], "D"), "store": [3, 3, 3, 3, 99]})
    output = model.predict(rows.assign(promotion=0))
    assert output.prediction[1:4].between(0.7 * output.prediction[0], 1.4 * output.prediction[0]).all()
    widths = (output.upper - output.lower) / output.prediction
    assert widths[:4].is_monotonic_increasing
    assert widths[4] > 3 * widths[0]
    assert output.warnings.str.contains("more than one horizon").tolist() == [False, True, True, True, False]
    assert "no earlier row of this series" in output.warnings[4]


def test_forecast_names_column_that_must_be_supplied(model):
    with pytest.raises(InputError, match=r"future values of 'promotion'.*past_covariates"):
        model.forecast()


def test_forecast_fills_attributes_and_calendar_of_active_series(tmp_path):
    frame = make_sales_frame(days=145).query("day.dt.day_of_week < 5 and (store != 2 or day < '2024-04-01')")
    frame = frame.assign(region=frame.store.map("aabbcc ".__getitem__).str.strip().replace("", "d"))
    frame = frame.assign(weekday=frame.day.dt.day_name(), month=frame.day.dt.month)
    model = PipelineRun(tmp_path, frame, **{**RIDGE, "horizon": "14d"}, past_covariates="promotion").saved.model
    forecast = model.forecast()
    assert list(forecast) == ["store", "day", "prediction", "lower", "upper", "warnings"]
    expected = pd.MultiIndex.from_product([[1, 3, 4, 5, 6], pd.bdate_range("2024-05-27", periods=10)])
    assert forecast.set_index(["store", "day"]).index.tolist() == expected.tolist()
    rows = forecast[["store", "day"]].merge(frame[["store", "region"]].drop_duplicates())
    rows = rows.assign(weekday=rows.day.dt.day_name(), month=rows.day.dt.month)
    np.testing.assert_array_equal(model.predict(rows).prediction, forecast.prediction)


def test_forecast_continues_date_parts(tmp_path):
    months = pd.date_range("2010-01-01", "2019-11-01", freq="MS")
    y = 100 + np.arange(len(months)) + 10 * np.sin(months.month) + np.random.default_rng(0).normal(size=len(months))
    frame = pd.DataFrame({"year": months.year, "month": months.month_name(), "y": y})
    forecast = PipelineRun(tmp_path, frame, **{**RIDGE, "horizon": "3mo"}).saved.model.forecast()
    assert forecast[["year", "month"]].to_numpy().tolist() == [
        [2019, "December"],
        [2020, "January"],
        [2020, "February"],
    ]
    np.testing.assert_allclose(forecast.prediction, 219 + np.arange(3) + 10 * np.sin([12, 1, 2]), atol=4)


def test_model_without_refit_forecasts_from_latest_rows(tmp_path):
    frame = make_sales_frame().drop(columns="promotion")
    forecast = PipelineRun(tmp_path, frame, **RIDGE, refit=False).saved.model.forecast()
    assert forecast.day.min() == frame.day.max() + pd.Timedelta(days=1)
    assert (forecast.warnings == "").all()


def test_past_covariate_is_used_only_as_history(tmp_path):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=601)
    frame = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=600), "signal": signal[1:]})
    frame["y"] = 3 * signal[:-1] + signal[1:]
    run = PipelineRun(tmp_path, frame, **{**RIDGE, "horizon": "1d"}, past_covariates="signal")
    assert 0.8 < run.metrics["sklearn"]["test_rmse"] < 1.4
    assert [column.name for column in run.saved.model.features.columns] == ["day"]


@pytest.mark.parametrize(("start", "series_count"), [(0, 40), (1_000, 40), (1_000, 1)])
def test_random_walk_error_is_near_theoretical_best(tmp_path, start, series_count):
    steps = np.random.default_rng(1).normal(size=(300, series_count))
    index = pd.MultiIndex.from_product([pd.date_range("2023-01-01", periods=300), range(series_count)])
    frame = pd.DataFrame({"y": start + steps.cumsum(axis=0).ravel()}, index).reset_index(names=["day", "walk"])
    run = PipelineRun(tmp_path, frame, **{**RIDGE, "horizon": "5d", "baselines": ["ridge", "boosting"]})
    optimum = run.metrics["naive"]["test_rmse"]
    assert run.metrics["sklearn"]["test_rmse"] == pytest.approx(optimum, rel=0.1)
    assert optimum == pytest.approx(3**0.5, rel=0.1 if series_count > 1 else 0.4)
    assert 0.3 < run.saved.model.intervals.growth.exponent <= 0.6
    assert run.decision.promoted


@pytest.mark.parametrize("family", ["sklearn", "torch"])
@pytest.mark.parametrize("demand_probability", [0.07, 0.8])
def test_forecast_keeps_total_of_skewed_demand(family, demand_probability):
    frame, random = make_sales_frame(days=200, stores=15)[["day", "store"]], np.random.default_rng(0)
    y = frame.store * (random.random(len(frame)) < demand_probability) * random.exponential(20, len(frame))
    settings = {"baselines": ["boosting"], "derived_features": {"lags": True}}
    regressor = TabularRegressor(family, "fast", settings=settings, time="day", horizon="7d").fit(frame, y)
    assert regressor.model_.forecast().prediction.mean() == pytest.approx(y.mean(), rel=0.15)


def test_extreme_row_and_rule_violation_stay_out_of_history(tmp_path):
    frame = SALES[:-42].copy()
    frame.loc[len(frame) - 2, "y"] *= 1_000
    frame.loc[len(frame) - 3, "y"] = -1
    targets = PipelineRun(tmp_path, frame, **RIDGE, rules="y > 0").saved.model.features.series.observations.targets
    assert 0 < targets.min() < targets.max() <= SALES.y.max()


@pytest.mark.parametrize(
    "values",
    [
        {"metric": "mae"},
        {"metric": "rmsle"},
        {"metric": "tweedie"},
        {"metric": "mape"},
        {"target_transform": "log"},
        {"monotone": {"promotion": "increasing"}},
        {"exposure": "hours"},
        {"weight": "hours"},
    ],
    ids=str,
)
def test_lags_combine_with_other_settings(tmp_path, values):
    frame = make_sales_frame()
    frame["hours"] = np.random.default_rng(0).uniform(1, 2, len(frame))
    frame["y"] *= frame.hours if "exposure" in values else 1
    settings = {**RIDGE, "baselines": ["ridge", "boosting"], "derived_features": {"lags": True}}
    run = PipelineRun(tmp_path, frame, **settings, **values)
    assert run.metrics["sklearn"]["test_rmse"] < 0.9 * run.metrics["seasonal_naive"]["test_rmse"]
    assert run.saved.model.features.has_lags


def test_holidays_explain_closures_in_later_years(tmp_path):
    days = pd.date_range("2018-01-01", "2023-12-31")
    easter_mondays = pd.DatetimeIndex([pd.Timestamp(year, 1, 1) + pd.offsets.Easter() for year in range(2018, 2025)])
    is_closed = days.isin(easter_mondays + pd.Timedelta(days=1)) | days.strftime("%m-%d").isin(
        ["01-01", "05-01", "10-03", "12-25", "12-26"]
    )
    frame = pd.DataFrame({"day": days, "y": np.random.default_rng(0).normal(100, 3, len(days)) * ~is_closed})
    model = PipelineRun(tmp_path, frame, **RIDGE, holidays="de", extreme_rows="keep").saved.model
    holiday, ordinary = model.predict(pd.DataFrame({"day": ["2024-04-01", "2024-02-19"]})).prediction
    assert holiday < 0.6 * ordinary
    with pytest.raises(InputError, match="`holidays` must be a country code"):
        PipelineRun(tmp_path, frame, **RIDGE, holidays="US-XX")


def test_estimator_validates_forward_and_forecasts():
    frame = make_sales_frame()
    train, future = frame[:-42], frame[-42:].sort_values(["store", "day"])
    regressor = TabularRegressor(
        "sklearn", "fast", time="day", series="store", horizon="7d", past_covariates="promotion"
    )
    forecast = regressor.fit(train.drop(columns="y"), train.y).forecast()
    assert regressor.cv_rmse_["sklearn"] < regressor.cv_rmse_["seasonal_naive"] < regressor.cv_rmse_["mean"]
    np.testing.assert_array_equal(regressor.predict(future[["day", "store"]]), forecast.prediction)
    assert compute_rmse(forecast.prediction, future.y) < 0.4 * future.y.std()
    with pytest.raises(InputError, match="require `time`"):
        TabularRegressor(series="store").fit(train.drop(columns="y"), train.y)


def test_recent_means_follow_drifting_entities_of_irregular_events(tmp_path):
    rng = np.random.default_rng(0)
    days, shops = np.sort(rng.uniform(0, 400, 2_500)), rng.integers(0, 10, 2_500)
    levels = rng.normal(size=(400, 10)).cumsum(axis=0)
    frame = pd.DataFrame({"time": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D").round("s")})
    frame = frame.assign(
        shop=[f"s{shop}" for shop in shops], y=levels[days.astype(int), shops] + rng.normal(size=2_500)
    )
    run = PipelineRun(tmp_path, frame, **RIDGE, derived_features={"neighbours": False})
    assert run.split.all_data.series is None
    assert run.metrics["sklearn"]["test_rmse"] < 0.7 * run.metrics["linear"]["test_rmse"]

    features, values = run.saved.model.features, run.split.all_data.values
    (means,) = [block for block in features.blocks if block.kind == "recent_means"]
    fields = {name: getattr(means, name) for name in type(means).model_fields}
    is_later = means.steps >= np.median(means.steps)
    changed = type(means)(**{**fields, "targets": means.targets + 100 * is_later})
    before, after = (each.derive(values, features.encode_base(values)) for each in (means, changed))
    is_equal = (before == after).all(axis=1)
    assert np.array_equal(is_equal, means.steps <= means.steps[is_later].min())
