import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import ALL_FAMILIES, PipelineRun, make_daily_frame, make_linear_frame
from pipeline import TabularRegressor
from pipeline.data.schema import take_rows
from pipeline.errors import InputError
from pipeline.metrics.definitions import compute_coverage
from pipeline.model.error_model import PointPredictions
from pipeline.model.serialization import SavedModel
from pipeline.training.intervals import fit_intervals

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.estimator.DataWarning")


def make_heteroscedastic_frame(rows, seed=0):
    """Return a frame in which `kind` and `age` affect the noise but not the mean."""
    random = np.random.default_rng(seed)
    size, age = random.uniform(1, 10, (2, rows)).round(3)
    kind = random.choice(["calm", "wild"], rows)
    noise = random.normal(size=rows) * np.where(kind == "wild", 3, 1) * age / 10
    return pd.DataFrame({"size": size, "age": age, "kind": kind, "y": 50 + 3 * size + np.sin(2 * size) + noise})


def measure_coverage(scored, rows, weights=None):
    return compute_coverage(rows.y.to_numpy(), scored.lower, scored.upper, weights)


def predict_endpoints(intervals, predictions, level=0.9):
    return intervals.compute_endpoints(PointPredictions({}, predictions), level)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return PipelineRun(tmp_path_factory.mktemp("heteroscedastic"), make_heteroscedastic_frame(3000), **ALL_FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sklearn", "torch", "blend"])
def test_refit_intervals_have_conditional_coverage_at_each_level(run, family):
    new, model = make_heteroscedastic_frame(4000, seed=1), run.served[family].model
    for level in (0.5, 0.8, 0.9, 0.95):
        assert measure_coverage(model.predict(new, level), new) == pytest.approx(level, abs=0.035)
    scored = model.predict(new)
    for mask in (new.kind == "calm", new.kind == "wild", new.age < 4, new.age > 7):
        assert measure_coverage(scored[mask], new[mask]) == pytest.approx(0.9, abs=0.06)
    width = (scored.upper - scored.lower).groupby(new.kind).mean()
    assert width["wild"] > 2 * width["calm"]


def test_intervals_are_invariant_to_serialization_and_batch_size(run, tmp_path):
    run.saved.save(tmp_path)
    new = make_heteroscedastic_frame(600, seed=1).assign(
        kind=lambda f: f.kind.mask(f.index == 0, "new"), age=lambda f: f.age.shift(1)
    )
    stored = SavedModel.load(tmp_path).model
    single_row_results = pd.concat([stored.predict(new.iloc[[row]], 0.8) for row in range(0, 600, 60)])
    pd.testing.assert_frame_equal(single_row_results, run.saved.model.predict(new, 0.8).iloc[::60], rtol=1e-9)


def test_test_intervals_match_evaluated_model(run):
    values = take_rows(run.data.values, run.split.test_rows)
    _, *expected = run.trained.build_model("blend").predict_interval(values)
    assert np.allclose(run.evaluation.calibrations["blend"].test_interval, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "table", [make_heteroscedastic_frame(1000), make_daily_frame()], ids=["no time column", "time column"]
)
def test_test_intervals_are_independent_of_test_targets(tmp_path, table):
    before = PipelineRun(tmp_path, table)
    last = before.split.test_periods[-1]
    after = PipelineRun(tmp_path, table.assign(y=table.y + 100 * table.index.isin(last)))
    last_period_intervals = [
        np.array(run.evaluation.calibrations["sklearn"].test_interval)[:, -len(last) :] for run in (before, after)
    ]
    assert np.array_equal(*last_period_intervals)


@pytest.mark.slow
def test_coverage_uses_sample_weights():
    rows, new = make_heteroscedastic_frame(3000), make_heteroscedastic_frame(4000, seed=1)
    weights, new_weights = (np.where(frame.kind == "wild", 20.0, 1.0) for frame in (rows, new))
    model = TabularRegressor("sklearn", "fast").fit(rows[["size", "age"]], rows.y, sample_weight=weights)
    assert measure_coverage(model.predict_frame(new, level=0.8), new, new_weights) == pytest.approx(0.8, abs=0.04)


@pytest.mark.slow
def test_quantile_interval_contains_prediction_at_nominal_coverage():
    rows, new = make_heteroscedastic_frame(2000), make_heteroscedastic_frame(4000, seed=1)
    model = TabularRegressor("sklearn", "fast", metric="quantile").fit(rows.drop(columns="y"), rows.y)
    scored = model.predict_frame(new, level=0.5)
    assert scored.prediction.between(scored.lower, scored.upper).all()
    assert measure_coverage(scored, new) == pytest.approx(0.5, abs=0.05)


def test_poisson_interval_covers_zero_count(tmp_path):
    frame = make_linear_frame(1500).assign(y=lambda f: np.random.default_rng(0).poisson(f["size"] / 5))
    run = PipelineRun(tmp_path, frame, metric="poisson")
    assert run.metrics["sklearn"]["test_coverage"] == pytest.approx(0.9, abs=0.06)
    assert measure_coverage(run.saved.model.predict(frame), frame) == pytest.approx(0.9, abs=0.06)


def test_interval_width_scales_with_prediction_dependent_error():
    random = np.random.default_rng(0)
    predictions = random.uniform(1, 10, 20_000)
    y = predictions * random.exponential(size=20_000)
    lower, upper = predict_endpoints(fit_intervals(predictions[:5000], y[:5000]), predictions)
    for mask in (predictions < 4, predictions > 7):
        assert compute_coverage(y[mask], lower[mask], upper[mask]) == pytest.approx(0.9, abs=0.025)


@given(st.integers(4, 400), st.floats(-3, 3), st.floats(0.01, 0.89), st.floats(0, 1))
def test_intervals_are_nested_by_level(rows, bias, level, exact):
    predictions, noise, draws = np.random.default_rng(rows).normal(size=(3, rows))
    intervals = fit_intervals(predictions, predictions + (noise + bias) * (np.abs(draws) > 2 * exact))
    (low, high), (lower, higher) = (
        predict_endpoints(intervals, predictions, level),
        predict_endpoints(intervals, predictions),
    )
    assert (np.diff([lower, low, predictions, high, higher], axis=0) >= -1e-12).all()


@pytest.mark.parametrize(
    ("level", "message"), [(0, "between 0 and 1"), (90, "between"), (np.nan, "between"), (0.999, "too few.*0.99")]
)
def test_unsupported_level_raises_input_error(tmp_path, level, message):
    with pytest.raises(InputError, match=message):
        PipelineRun(tmp_path, make_linear_frame()).saved.model.predict(make_linear_frame(), level)
