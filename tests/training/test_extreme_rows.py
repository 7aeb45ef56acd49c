import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factories import PipelineRun, load_table, make_daily_frame, make_linear_frame
from pipeline import TabularRegressor
from pipeline.config.settings import GateSettings
from pipeline.data.row_keys import build_training_set
from pipeline.estimator import DataWarning
from pipeline.evaluation.lookahead import Lookahead
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.promotion.comparison import compare_predictions
from pipeline.training.extreme_rows import find_extreme_rows

pytestmark = pytest.mark.usefixtures("without_error_model")


def find_indices(directory, frame, **settings):
    data, settings = load_table(directory, frame, **settings)
    return np.flatnonzero(find_extreme_rows(build_training_set(data), settings.modeling)[0]).tolist()


def scale_cell(frame, index, factor, column="y"):
    return frame.assign(**{column: frame[column].mask(frame.index == index, frame[column] * factor)})


def measure_rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame).prediction - frame.y) ** 2))


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 299), st.sampled_from([100, 1e6, -100]))
def test_single_extreme_target_is_found_at_any_index(tmp_path, index, factor):
    assert find_indices(tmp_path, scale_cell(make_linear_frame(), index, factor)) == [index]


def test_extreme_feature_value_is_found_unless_setting_keeps_it(tmp_path):
    frame = scale_cell(make_linear_frame(), 7, 1e5, "size")
    assert find_indices(tmp_path, frame) == [7]
    assert find_indices(tmp_path, frame, extreme_rows="keep") == []


def test_extreme_target_of_small_series_is_found_within_overall_range(tmp_path):
    frame = make_daily_frame().assign(y=lambda f: f.y * 1.5 ** f.shop.str[1:].astype(int))
    corrupt = scale_cell(frame, 3986, 100)
    assert corrupt.y[3986] < frame.y.max()
    assert find_indices(tmp_path, corrupt) == [3986]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("distribution", ["lognormal", "claims", "step"])
def test_heavy_tailed_targets_are_kept(tmp_path, distribution, seed):
    random, frame = np.random.default_rng(seed), make_linear_frame(3000, seed)
    targets = {
        "lognormal": frame.y * random.lognormal(0, 1.5, 3000),
        "claims": (random.random(3000) < 0.1) * random.pareto(2, 3000) * 1000,
        "step": 1 + 100 * (frame["size"] > 5.3) + random.random(3000),
    }
    assert find_indices(tmp_path, frame.assign(y=targets[distribution])) == []


def test_several_extreme_targets_in_small_table_are_all_found(tmp_path):
    frame = make_linear_frame()
    corrupt = frame.assign(y=frame.y.mask(frame.index.isin([5, 70, 140, 290]), frame.y + 2000))
    assert find_indices(tmp_path, corrupt) == [5, 70, 140, 290]


def test_rare_event_that_a_feature_explains_is_kept(tmp_path):
    frame = make_daily_frame().assign(
        sale=lambda f: f.index.isin([500, 1900, 3100]).astype(int), y=lambda f: f.y + 900 * f.sale
    )
    assert find_indices(tmp_path, frame) == []


@pytest.mark.slow
@pytest.mark.parametrize("has_champion", [False, True])
def test_extreme_target_on_newest_day_is_named_and_does_not_reach_served_model(tmp_path, has_champion):
    table, options = make_daily_frame(101), {"baselines": ["boosting"], "preset": "fast"}
    champion = PipelineRun(tmp_path, table.head(2000), **options).saved if has_champion else None
    run = PipelineRun(tmp_path, scale_cell(table, 2015, 100), champion, **options)
    assert "row 2017 " in run.split.warnings[0]
    assert run.decision.promoted
    assert measure_rmse(run.saved.model, make_daily_frame(3, start=101)) < 2.6


@pytest.mark.slow
def test_refit_excludes_row_that_dominates_predictions_after_newest_date(tmp_path):
    options = {"baselines": ["boosting"], "preset": "fast", "extreme_rows": "exclude"}
    table = make_daily_frame(400, shops=1).assign(y=lambda f: f.y.mask(f.index == 100, 400))
    run = PipelineRun(tmp_path, table.assign(y=table.y.mask(table.index == 399, 130)), **options)
    assert measure_rmse(run.saved.model, make_daily_frame(14, shops=1, start=400)) < 5


def test_challenger_that_departs_from_every_reference_is_held(tmp_path):
    run = PipelineRun(tmp_path, make_daily_frame(100))
    lookahead, model = Lookahead.from_split(run.split, run.evaluation), run.saved.model
    broken = model.model_copy(update={"parts": [part.with_weight(2.0) for part in model.parts]})
    assert lookahead.check_challenger(model, model, run.data) == []
    assert "Just after the newest date" in lookahead.check_challenger(broken, model, run.data)[0]


@pytest.mark.slow
def test_dominant_row_does_not_mask_significantly_worse_score(tmp_path):
    table = scale_cell(make_daily_frame(101), 2015, 100)
    champion = PipelineRun(tmp_path, table.head(2000)).saved
    decision = PipelineRun(tmp_path, table, champion, baselines=["mean"], extreme_rows="keep").decision
    assert not decision.promoted
    assert "rows 2017," in decision.warnings[0]


def test_estimator_excludes_and_names_extreme_target():
    frame, estimator = (
        scale_cell(make_linear_frame(), 10, 1000),
        TabularRegressor("sklearn", settings={"baselines": "linear"}),
    )
    with pytest.warns(DataWarning, match="row 11 "):
        estimator.fit(frame.drop(columns="y"), frame.y)
    assert measure_rmse(estimator.model_, make_linear_frame(seed=1)) < 0.6


@pytest.mark.parametrize(
    ("error_ratios", "row_count", "is_promoted"),
    [
        ([0.99, 5, 5, 5, 5], 500, False),
        ([0.99, 0.99, 0.99, 0.99, 5], 500, False),
        ([0.99, 0.99, 1.3, 1.3, 1.3], 500, False),
        ([0.99, 0.99, 0.99, 1.9, 1.9], 500, False),
        ([5, 5, 5, 5, 5], 20, False),
        ([0.97, 1.02, 1.01, 0.99, 1.04], 500, True),
    ],
)
def test_newer_challenger_that_is_worse_overall_is_rejected(error_ratios, row_count, is_promoted):
    errors, periods = np.random.default_rng(0).normal(size=row_count), np.repeat(range(5), row_count // 5)
    test = ScoringSet(np.zeros(row_count), np.arange(row_count))
    decision = compare_predictions(
        test, errors, errors * pd.Series(error_ratios)[periods].values, periods, "is", GateSettings()
    )
    assert decision.promoted == is_promoted
