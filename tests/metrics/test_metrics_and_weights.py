import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from factories import ALL_FAMILIES, PipelineRun, make_daily_frame, make_linear_frame
from pipeline.config.settings import Settings
from pipeline.errors import InputError
from pipeline.metrics.definitions import get_metric
from pipeline.tracking.provenance import compute_data_fingerprint

SKLEARN_METRICS = {
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "mape": metrics.mean_absolute_percentage_error,
    "rmsle": metrics.root_mean_squared_log_error,
    "poisson": metrics.mean_poisson_deviance,
    "quantile": lambda *pair, **weights: metrics.mean_pinball_loss(*pair, alpha=0.8, **weights),
}

pytestmark = pytest.mark.usefixtures("without_error_model")


@given(st.sampled_from(list(SKLEARN_METRICS)), st.integers(0, 999))
def test_metric_matches_sklearn_and_best_constant_minimizes_it(name, seed):
    y, predictions, weights = np.random.default_rng(seed).lognormal(size=(3, 40))
    metric = get_metric(name, 0.8)
    assert metric.score(y, predictions, weights) == pytest.approx(
        SKLEARN_METRICS[name](y, predictions, sample_weight=weights)
    )
    scores = [metric.score(y, np.array(metric.compute_best_constant(y, weights) * k), weights) for k in (1, 0.97, 1.03)]
    assert scores[0] <= min(scores[1:]) + 1e-12


def make_skewed_frame(row_count=1500):
    return make_linear_frame(row_count).assign(y=lambda f: f.y * np.random.default_rng(1).lognormal(0, 1, row_count))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "expected_ratio"),
    [("rmse", 1.65), ("poisson", 1.65), ("mae", 1), ("rmsle", 1), ("mape", 0.37), ("quantile", 3.6)],
)
def test_every_family_predicts_optimal_statistic_for_metric(tmp_path, metric, expected_ratio):
    run, rows = (
        PipelineRun(tmp_path, make_skewed_frame(), **ALL_FAMILIES, metric=metric),
        make_linear_frame(500, seed=2),
    )
    for family, refit in run.served.items():
        assert refit.model.predict(rows).prediction.mean() / rows.y.mean() == pytest.approx(expected_ratio, rel=0.2), (
            family
        )
    assert {"test_rmse", f"test_{metric}"} <= run.metrics["blend"].keys()


@pytest.mark.parametrize(("metric", "value"), [("mape", 0), ("rmsle", -1), ("poisson", -1)])
def test_target_outside_metric_domain_raises_error_with_row_numbers(tmp_path, metric, value):
    with pytest.raises(InputError, match="in rows 6, 11"):
        PipelineRun(
            tmp_path, make_linear_frame().assign(y=lambda f: f.y.mask(f.index.isin([4, 9]), value)), metric=metric
        )


@pytest.mark.slow
def test_integer_weights_approximate_repeated_rows(tmp_path):
    is_upweighted = np.random.default_rng(1).random(1200) < 0.3
    frame, rows = (
        make_linear_frame(1200).assign(y=lambda f: f.y + 6 * is_upweighted, w=1 + 4 * is_upweighted),
        make_linear_frame(300, seed=2),
    )
    weighted = PipelineRun(tmp_path, frame, **ALL_FAMILIES, weight="w")
    repeated = PipelineRun(tmp_path, frame.loc[frame.index.repeat(frame.w)].drop(columns="w"), **ALL_FAMILIES)
    for family in ("sklearn", "torch", "blend"):
        biases = [(run.served[family].model.predict(rows).prediction - rows.y).mean() for run in (weighted, repeated)]
        assert biases == pytest.approx([6 * 1.5 / 2.2] * 2, abs=0.5)
        assert weighted.metrics[family]["test_rmse"] == pytest.approx(repeated.metrics[family]["test_rmse"], rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("table", [make_linear_frame(), make_daily_frame(100, 5)])
def test_zero_weight_rows_do_not_change_model(tmp_path, table):
    frame = table.assign(w=1 + table.index % 3)
    extended = pd.concat([frame, frame.head(40).assign(y=1e6, w=0)])
    first, second = (PipelineRun(tmp_path, data, weight="w").saved.model for data in (frame, extended))
    assert first.to_bytes() == second.to_bytes() and len(first.predict(table)) == len(table)


@pytest.mark.parametrize("invalid_weight", [-1, None, np.inf])
def test_invalid_weight_raises_error_with_row_number(tmp_path, invalid_weight):
    with pytest.raises(InputError, match="'w' is missing, negative or infinite in rows 5 "):
        PipelineRun(tmp_path, make_linear_frame().assign(w=[1, 1, 1, invalid_weight, *[1] * 296]), weight="w")


def test_weights_and_category_case_change_data_fingerprint(tmp_path):
    frame = make_linear_frame().replace({"A": "AA", "B": "Aa"}).assign(w=1)
    variants = [frame, frame.assign(w=1 + frame.index % 2), frame.replace({"AA": "Aa", "Aa": "AA"})]
    settings = Settings(source="table.csv", weight="w")
    assert (
        len(
            {
                compute_data_fingerprint(PipelineRun(tmp_path, variant, weight="w").data, settings)
                for variant in variants
            }
        )
        == 3
    )
