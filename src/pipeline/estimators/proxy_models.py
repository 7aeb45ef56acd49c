"""The fast proxy models that evaluate preprocessing steps: ridge regression and a small booster."""

from dataclasses import replace

import numpy as np

from pipeline.estimators.binning import Booster
from pipeline.estimators.boosting import predict_raw
from pipeline.estimators.boosting_losses import get_objective_params
from pipeline.estimators.linear import fit_linear
from pipeline.estimators.trees import build_training_table, make_tree_layout_error
from pipeline.metrics.definitions import Loss
from pipeline.model.encoded import Encoded
from pipeline.model.predictors import build_tree_table
from pipeline.preprocessing.prepared import Examples

_ONE_HOT_COLUMNS = 120  # over all categories; more would make ridge regression the slow part


def predict_with_proxy_models(train: Examples, validation: Encoded, loss: Loss, seed: int) -> np.ndarray:
    """Fit both models on `train`, and return their (2, rows) outputs for `validation` on the fitted scale."""
    table, level_values = build_training_table(train.winsorize_target(loss), seed)
    booster = Booster(
        **get_objective_params(loss, train),
        learning_rate=0.3,
        max_iter=20,
        max_leaf_nodes=12,
        min_samples_leaf=10,
        max_bins=63,
        early_stopping=False,
    ).fit(table, train.y, train.weights)
    levels = min(train.x.one_hot_levels, max(_ONE_HOT_COLUMNS // max(len(train.x.levels), 1), 2))
    narrow = replace(train, x=replace(train.x, one_hot_levels=levels))
    linear = fit_linear(narrow, loss, penalized=True).predict(replace(validation, one_hot_levels=levels))[0]
    if loss.kind != "poisson":  # Otherwise one outlier, amplified by exp, could reject a transform.
        linear = linear.clip(train.y.min(), train.y.max())
    validation_table = build_tree_table(validation.numbers, validation.codes.T, level_values)
    return np.array([linear, predict_raw(booster, validation_table)])


def compute_importances(train: Examples, seed: int) -> np.ndarray:
    """Return the fraction of the split gain of each numeric feature, then of each category, in `train`."""
    table, _ = build_training_table(train, seed)
    booster = Booster(
        learning_rate=0.2,
        max_iter=40,
        max_leaf_nodes=16,
        min_samples_leaf=10,
        max_features=0.5,  # so that both of two correlated columns get gain
        max_bins=63,
        early_stopping=False,
        random_state=seed,
    ).fit(table, train.y, train.weights)
    try:  # scikit-learn keeps the gains private.
        nodes = np.concatenate([predictors[0].nodes for predictors in booster._predictors])
        splits = nodes[nodes["is_leaf"] == 0]
        gains = np.bincount(splits["feature_idx"], splits["gain"], table.shape[1])
    except (AttributeError, LookupError, ValueError) as error:
        raise make_tree_layout_error() from error
    return gains / (gains.sum() or 1.0)
