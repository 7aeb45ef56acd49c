import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.model_settings import ModelSettings
from pipeline.errors import PipelineError
from pipeline.estimators import boosting, forest
from pipeline.estimators.cross_validation import FitRequest
from pipeline.metrics.definitions import SQUARED, get_metric
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import Encoded
from pipeline.preprocessing.out_of_fold import OutOfFold
from pipeline.preprocessing.prepared import Examples
from pipeline.utils.execution import Deadline

X = np.random.default_rng(0).normal(size=(900, 4))
ROWS = Encoded(X, np.empty((900, 0), int), ())
TRAIN = Examples(ROWS.take(slice(500)), X[:500, 0] * X[:500, 1], np.arange(500, dtype=np.uint64))


def fit_test_booster():
    request = FitRequest(TRAIN, None, SQUARED, ModelSettings(), Deadline())
    return boosting.fit_boosting(request, tree_count=30, has_linear_start=True)[0]


@pytest.mark.parametrize(("module", "class_name"), [(forest, "ExtraTreesRegressor"), (boosting, "Booster")])
def test_copied_trees_match_sklearn_predictions(monkeypatch, module, class_name):
    instances, original = [], getattr(module, class_name)
    monkeypatch.setattr(module, class_name, lambda **settings: instances.append(original(**settings)) or instances[0])
    copy = forest.fit_forest(TRAIN, 8, 0, Deadline()) if module is forest else fit_test_booster()
    table = (X - X[:500].mean(0)) / X[:500].std(0) if module is forest else X
    start = copy.linear_start.predict(ROWS) if module is boosting else 0
    np.testing.assert_allclose(copy.predict(ROWS)[0] - start, instances[0].predict(table), atol=1e-6)


def test_tree_copy_mismatch_raises_error(monkeypatch):
    monkeypatch.setattr(boosting, "predict_raw", lambda booster, table: booster.predict(table) + 1)
    with pytest.raises(PipelineError, match="tree layout of scikit-learn"):
        fit_test_booster()


@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from(["rmse", "mae"]))
def test_fold_ensemble_is_independent_of_its_validation_targets(seed, size, metric):
    random = np.random.default_rng(seed)
    y, fold_indices, candidates = random.normal(size=60), np.arange(60) % 3, random.normal(size=(10, 60))
    (weights, before), (_, after) = (
        OutOfFold(ScoringSet(targets, np.arange(60), None, get_metric(metric)), fold_indices).select_ensemble(
            candidates, size
        )
        for targets in (y, np.where(fold_indices == 0, candidates[3], y))
    )
    assert np.array_equal(before[fold_indices == 0], after[fold_indices == 0])
    assert weights.sum() == pytest.approx(1) and weights.min() >= 0


def select_blend_weights(rows, error_scales):
    """Return the weights of two candidates with independent errors, under a 3:1 prior."""
    candidates = np.random.default_rng(0).normal(size=(2, rows)) * np.array(error_scales)[:, None]
    out_of_fold = OutOfFold(ScoringSet(np.zeros(rows), np.arange(rows)), np.arange(rows) % 4)
    return out_of_fold.select_ensemble(candidates, 16, np.array([0.75, 0.25]))[0]


def test_blend_weights_depart_from_prior_with_strong_evidence():
    assert select_blend_weights(20_000, [1, 1])[0] == pytest.approx(0.5, abs=0.02)
    assert select_blend_weights(400, [1, 1])[0] > 0.53
    assert select_blend_weights(40, [10, 1])[0] < 0.07


def test_grouped_bootstrap_has_low_false_positive_rate():
    groups, significant_count = np.arange(800) // 8, 0
    for seed in range(100):
        old, new = np.random.default_rng(seed).normal(size=(2, 100))[:, groups]
        significant_count += ScoringSet(np.zeros(800), groups).compute_gain(old, new).low > 0
    assert 1 <= significant_count <= 10
