"""Equivalence of the optimized implementations with scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV

from pipeline.estimators.binning import Booster, compute_bin_edges
from pipeline.estimators.linear import select_ridge_penalty
from pipeline.preprocessing.derived.sparse_ridge import solve_ridge


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=200), st.integers(2, 40))
def test_bins_are_nonempty_bounded_and_exact_for_low_cardinality(values, bins):
    edges = compute_bin_edges(np.array(values, float), bins)
    occupied_bins = np.unique(np.searchsorted(edges, values))
    assert len(occupied_bins) == len(edges) + 1 <= bins and not np.isin(edges, values).any()
    assert len(set(values)) > bins or len(occupied_bins) == len(set(values))


def test_quantile_bins_have_equal_counts():
    column = np.random.default_rng(0).lognormal(size=1000)
    assert np.bincount(np.searchsorted(compute_bin_edges(column, 10), column)).tolist() == [100] * 10


@pytest.mark.parametrize("weighted", [False, True])
def test_booster_matches_sklearn_for_low_cardinality_features(weighted):
    random = np.random.default_rng(0)
    table = np.c_[random.integers(40, size=(500, 3)), np.ones(500)]
    y, weights = table[:, 0] * table[:, 1] + random.normal(size=500), random.uniform(1, 5, 500) if weighted else None
    actual, expected = (
        estimator_class(max_iter=10, early_stopping=True).fit(table, y, weights, X_val=table[:50] + 0.7, y_val=y[:50])
        for estimator_class in (Booster, HistGradientBoostingRegressor)
    )
    assert np.array_equal(actual.predict(table + 0.3), expected.predict(table + 0.3))
    assert np.array_equal(actual.validation_score_, expected.validation_score_)


def test_high_weight_rows_get_separate_bins():
    x = np.arange(2000.0)
    y, weights = np.where(x >= 1980, x % 2, 0), np.where(x >= 1980, 1e4, 1)
    booster = Booster(max_bins=63, min_samples_leaf=1).fit(x[:, None], y, weights)
    np.testing.assert_allclose(booster.predict(x[1980:, None]), y[1980:], atol=0.05)


@given(st.integers(0, 1000), st.sampled_from([8, 40, 200]), st.sampled_from([1, 5, 30]), st.booleans())
def test_ridge_penalty_matches_ridge_cv(seed, rows, columns, weighted):
    random = np.random.default_rng(seed)
    design, weights = random.normal(3, 1, (rows, columns)), random.uniform(0.2, 3, rows) if weighted else None
    y = design[:, 0] + random.normal(0, random.choice([0.1, 1, 5]), rows)
    assert select_ridge_penalty(design, y, weights) == RidgeCV(np.logspace(-1, 4, 6)).fit(design, y, weights).alpha_


@given(st.integers(0, 1000), st.sampled_from([1e-60, 1.0, 1e60]))
def test_batched_ridge_matches_individual_fits(seed, unit):
    random = np.random.default_rng(seed)
    matrix = sparse.random_array((80, 30), density=0.2, format="csr", dtype=np.float32, rng=random)
    y = 100 + matrix @ random.normal(size=30) + random.normal(0, 0.3, 80)
    weights, penalties = random.integers(3, size=(3, 80)).astype(float), np.array([0.5, 3.0, 30.0])
    solutions = solve_ridge(matrix, y * unit, weights, penalties) / unit
    for coefficients, row_weights, penalty in zip(solutions.T, weights, penalties, strict=True):
        exact = Ridge(penalty).fit(matrix.toarray().astype(float), y, row_weights).coef_
        assert np.linalg.norm(coefficients - exact) < 0.03 * np.linalg.norm(exact)


def test_constant_target_gives_zero_coefficients():
    matrix = sparse.eye_array(4, format="csr", dtype=np.float32)
    assert not solve_ridge(matrix, np.full(4, 2.0), np.ones((1, 4)), np.ones(1)).any()
