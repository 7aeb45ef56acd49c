"""Extremely randomized trees, averaged with ridge regression, whose errors are complementary."""

import math

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from pipeline.estimators.cross_validation import CrossValidatedFamily, FitData, FitRequest
from pipeline.estimators.linear import fit_linear
from pipeline.estimators.trees import (
    Nodes,
    build_training_table,
    compute_standardization,
    concatenate_trees,
    get_table_directions,
)
from pipeline.model.predictors import Predictor, Trees
from pipeline.preprocessing.prepared import Examples, Prepared
from pipeline.utils.execution import Deadline

_ROWS_PER_TREE = 4_000  # On larger tables boosting wins, so the forest must stay cheap.
_TREES_PER_ROUND = 4  # between deadline checks


def fit_forest(train: Examples, tree_count: int, seed: int, deadline: Deadline) -> Trees:
    table, level_values = build_training_table(train, seed)
    # Forests work in float32, which would round timestamps and overflow on huge values.
    center, scale = compute_standardization(table)
    table = ((table - center) / scale).astype(np.float32)
    forest = ExtraTreesRegressor(
        max_features=min(0.5, 32 / table.shape[1]),
        min_samples_leaf=3,
        max_depth=16,
        bootstrap=len(train) > _ROWS_PER_TREE,
        max_samples=_ROWS_PER_TREE if len(train) > _ROWS_PER_TREE else None,
        random_state=seed,
        warm_start=True,
        monotonic_cst=get_table_directions(train),
    )
    round_size = _TREES_PER_ROUND if math.isfinite(deadline.timestamp) else tree_count
    for size in range(round_size, tree_count + 1, round_size):
        forest.set_params(n_estimators=size).fit(table, train.y, train.weights)
        if not deadline.remaining_seconds:
            break
    trees = [estimator.tree_ for estimator in forest.estimators_]
    nodes = [
        Nodes(
            is_leaf=tree.children_left < 0,
            feature=tree.feature,
            threshold=tree.threshold * scale[tree.feature.clip(0)] + center[tree.feature.clip(0)],
            left=tree.children_left,
            right=tree.children_right,
            value=tree.value.ravel() / len(trees),
        )
        for tree in trees
    ]
    return concatenate_trees(nodes, [tree.max_depth for tree in trees], 0.0, level_values)


def _fit_forest_and_ridge(request: FitRequest) -> list[Predictor]:
    settings, train = request.settings, request.train.winsorize_target(request.loss)
    forest = fit_forest(train, settings.budget.forest_trees, settings.seed, request.deadline)
    if settings.metric == "tweedie":  # One negative prediction of ridge regression would dominate this deviance.
        return [forest]
    return [fit_linear(request.train, request.loss, penalized=True), forest]


def _get_fit_data(prepared: Prepared) -> FitData:
    """Return the data of `prepared`. A forest averages targets, so it cannot use the Poisson loss's log link."""
    return FitData.from_original_units(prepared) if prepared.loss.kind == "poisson" else FitData.from_prepared(prepared)


FOREST_AND_RIDGE = CrossValidatedFamily(_fit_forest_and_ridge, cost=10.0, get_fit_data=_get_fit_data)
