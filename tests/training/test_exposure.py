"""Totals over an exposure, and the Tweedie metric."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_tweedie_deviance

from factories import ALL_FAMILIES, PipelineRun, load_table
from pipeline import TabularRegressor
from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.metrics.definitions import get_metric
from pipeline.model.serialization import SavedModel
from pipeline.monitoring.drift import measure_drift
from policies import compute_policy_rates, make_policy_frame

NEW_POLICIES = make_policy_frame(2000, seed=1)
FAST = {"preset": "fast", "folds": 2, "target_transform": "none", "extreme_rows": "keep"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    search = {"trials": 1, "epochs": 8, "hidden": [[16]]}
    settings = {"exposure": "years", "metric": "tweedie", "tweedie_power": 1.3, "derived_features": "none"}
    return PipelineRun(tmp_path_factory.mktemp("run"), make_policy_frame(), search=search, **ALL_FAMILIES, **settings)


@given(st.floats(1.01, 1.99), st.integers(0, 1000))
def test_tweedie_deviance_equals_that_of_scikit_learn(power, seed):
    rng = np.random.default_rng(seed)
    y, (predictions, weights) = rng.gamma(rng.poisson(0.5, 50), 100), rng.uniform(1, 200, (2, 50))
    expected = mean_tweedie_deviance(y, predictions, sample_weight=weights, power=power)
    assert get_metric("tweedie", tweedie_power=power).score(y, predictions, weights) == pytest.approx(expected)


def test_doubling_the_exposure_doubles_the_prediction(run):
    for refit in run.served.values():
        single, double = (refit.model.predict(NEW_POLICIES.assign(years=years)) for years in (3, 6))
        np.testing.assert_allclose(double["prediction"], 2 * single["prediction"], rtol=1e-12)


def test_every_family_ranks_the_true_totals(run):
    expected = compute_policy_rates(NEW_POLICIES) * NEW_POLICIES["years"]
    for refit in run.served.values():
        predictions = refit.model.predict(NEW_POLICIES)["prediction"]
        assert predictions.corr(expected) > 0.9


def test_predicted_totals_match_the_actual_total(run):
    """The bias correction comes from the folds, so on so few rows a refit balances only within sampling error."""
    for refit in run.served.values():
        assert refit.model.predict_values(run.data.values).sum() == pytest.approx(run.data.y.sum(), rel=0.04)


@pytest.mark.usefixtures("without_error_model")
def test_totals_balance_under_a_robust_loss():
    frame, search = make_policy_frame(), {"trials": 1, "epochs": 12, "hidden": [[16]], "loss": "huber"}
    settings = {"exposure": "years", "search": search, "derived_features": "none", "outliers": "none", **FAST}
    model = TabularRegressor("torch", settings=settings).fit(frame.drop(columns="y"), frame["y"])
    assert model.predict(frame).sum() == pytest.approx(frame["y"].sum(), rel=0.02)


def test_metrics_are_of_totals_against_a_constant_rate(run):
    train, test = (run.split.all_data.take(rows).values for rows in (run.split.train_rows, run.split.test_rows))
    predictions = test["years"] * train["y"].sum() / train["years"].sum()
    expected = mean_tweedie_deviance(test["y"], predictions, power=1.3)
    assert run.metrics["mean"]["test_tweedie"] == pytest.approx(expected, rel=1e-3)


def test_intervals_cover_the_totals(run):
    scored = run.saved.model.predict(NEW_POLICIES)
    assert 0.87 < NEW_POLICIES["y"].between(scored["lower"], scored["upper"]).mean() < 0.97


def test_effects_include_the_exposure_and_sum_to_the_total(run):
    scored = run.saved.model.predict(NEW_POLICIES.head(2).assign(years=[0.1, 2]), explain=True)
    assert np.sign(scored["effect_years"]).tolist() == [-1, 1]
    np.testing.assert_allclose(scored.loc[:, "base":].sum(axis=1), scored["prediction"])


def test_monitoring_scores_totals_with_the_stored_power(run, tmp_path):
    run.saved.save(tmp_path)
    NEW_POLICIES.to_csv(tmp_path / "new.csv", index=False)
    saved = SavedModel.load(tmp_path)
    (performance,) = measure_drift(saved, tmp_path / "new.csv", ReadOptions()).performances
    expected = mean_tweedie_deviance(NEW_POLICIES["y"], saved.model.predict(NEW_POLICIES)["prediction"], power=1.3)
    assert performance.score == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("value", [0, -1, np.nan])
def test_invalid_exposure_is_rejected_with_its_row(run, tmp_path, value):
    frame = NEW_POLICIES.head(100).copy()
    frame.loc[7, "years"] = value
    with pytest.raises(InputError, match=r"exposure 'years' .* in rows 9 of"):
        load_table(tmp_path, frame, exposure="years")
    with pytest.raises(InputError, match=r"exposure 'years' .* in rows 7 of"):
        run.saved.model.predict(frame)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exposure": "y"}, "target column"),
        ({"exposure": "months"}, "months"),
        ({"exposure": "area"}, "must hold numbers"),
        ({"exposure": "years", "weight": "years"}, "both the `weight` and the `exposure`"),
        ({"exposure": "years", "monotone": {"years": "decreasing"}}, "both `monotone` and `exposure`"),
    ],
)
def test_invalid_exposure_setting_is_rejected(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        PipelineRun(tmp_path, NEW_POLICIES.head(100), **settings)


@pytest.mark.usefixtures("without_error_model")
def test_exposure_that_is_constant_in_training_scales_new_rows(tmp_path):
    model = PipelineRun(
        tmp_path, NEW_POLICIES.head(200).assign(years=1), exposure="years", metric="tweedie", **FAST
    ).saved.model
    whole, half = (model.predict(NEW_POLICIES.head().assign(years=years))["prediction"] for years in (1, 0.5))
    np.testing.assert_allclose(half, whole / 2)


@pytest.mark.usefixtures("without_error_model")
def test_champion_without_the_exposure_is_replaced(tmp_path):
    frame = NEW_POLICIES.head(200).assign(y=lambda rows: rows["years"] * compute_policy_rates(rows))
    champion = PipelineRun(tmp_path, frame, **FAST).saved
    decision = PipelineRun(tmp_path, frame, champion, exposure="years", **FAST).decision
    assert decision.promoted
    assert "not constrained to be proportional to 'years'" in decision.reason
