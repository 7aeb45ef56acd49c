"""Histogram gradient boosting from a linear start, with the number of trees chosen in cross-validation."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.config.types import Transform
from pipeline.data.training_set import subsample
from pipeline.estimators.base import CrossValidation
from pipeline.estimators.binning import Booster
from pipeline.estimators.boosting_losses import get_objective_params, is_log_link
from pipeline.estimators.cross_validation import (
    FitData,
    FitRequest,
    fit_each_fold,
    fit_kept_rows,
    make_component,
    predict_folds,
)
from pipeline.estimators.linear import fit_linear
from pipeline.estimators.trees import (
    VERIFICATION_ROW_COUNT,
    Nodes,
    build_training_table,
    concatenate_trees,
    make_tree_layout_error,
)
from pipeline.metrics.definitions import Loss
from pipeline.model.model import EnsembleComponent
from pipeline.model.predictors import LinearStart, Trees, build_tree_table
from pipeline.preprocessing.prepared import Examples, Prepared
from pipeline.utils.execution import Resources

# A total rate is the learning rate times the tree count, so that it applies to every preset's learning rate.
_MAX_TOTAL_RATE = 60.0
_MIN_TOTAL_RATE_ON_TIME_AXIS = 3.0  # enough to learn 95% of a step in the target's level
# With lags, a few unusual validation periods stop the folds too early. So the count is raised toward a total rate in
# this range, by at most a factor that keeps it low if the target is mostly noise.
_LAG_TOTAL_RATES, _MAX_LAG_EXTENSION = (10.0, 25.0), 4
_EARLY_STOPPING_TOTAL_RATE = 1.5
_MAX_EARLY_STOPPING_ROWS = 3_000  # Predicting more after every tree would cost more than the fit.
_TIMING_TREE_COUNT = 5
_MAX_LINEAR_START_FEATURES = 200  # With more, ridge regression is slow, and fits irrelevant features.


@dataclass(frozen=True, repr=False)
class BoostingTuning:
    linear_start: bool
    tree_count: int
    factor: float


@dataclass(frozen=True)
class Boosting:
    """The boosting family. Trees rely too much on target-derived features; `skips_target_features` omits them."""

    skips_target_features: bool = False
    cost: float = 20.0
    is_pinned = False

    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[BoostingTuning]:
        data, linear_start = self._get_fit_data(prepared), self._has_linear_start(prepared)
        results = fit_each_fold(partial(fit_boosting, has_linear_start=linear_start), data, prepared, resources)
        best_counts = [count for _, count in results]
        # A tree count selected on a fold's own validation rows would bias its score optimistically.
        other_fold_counts = [
            round(np.median(best_counts[:fold] + best_counts[fold + 1 :] or best_counts))
            for fold in range(len(best_counts))
        ]
        models = [[_truncate_trees(trees, count)] for (trees, _), count in zip(results, other_fold_counts, strict=True)]
        predictions, (factor,) = predict_folds(models, data, prepared)
        count = round(np.median(best_counts) * (1 + 0.5 / len(best_counts)))  # More rows support more trees.
        count = _extend_tree_count(count, prepared) if prepared.all_folds.forward else count
        params = {"trees": count, "bias_factor_0": factor}
        return CrossValidation(predictions, BoostingTuning(linear_start, count, factor), params)

    def fit(self, prepared: Prepared, tuning: BoostingTuning, resources: Resources) -> list[EnsembleComponent]:
        fit = partial(fit_boosting, tree_count=tuning.tree_count, has_linear_start=tuning.linear_start)
        data = self._get_fit_data(prepared)
        trees, _ = fit_kept_rows(fit, data, prepared, resources)
        return [make_component(trees, data.scale, 1.0, tuning.factor)]

    def _get_fit_data(self, prepared: Prepared) -> FitData:
        if self.skips_target_features:
            transform = _get_other_transform(prepared) or prepared.choices.transform
            return FitData.from_non_target_features(prepared.with_choices(transform=transform))
        return FitData.from_prepared(prepared)

    def _has_linear_start(self, prepared: Prepared) -> bool:
        """Return whether boosting starts from ridge regression, since trees need many steps to fit a slope.

        Under any loss but the squared one, a least-squares start is biased. On a small table, a few high-leverage rows
        can distort a linear model, so there the booster with `skips_target_features` has no linear start.
        """
        feature_count = prepared.data.encoded.numbers.shape[1]
        is_applicable = prepared.loss.kind == "squared" and feature_count <= _MAX_LINEAR_START_FEATURES
        is_applicable = is_applicable and not prepared.data.features.has_lags  # The level is their start.
        return is_applicable and (prepared.data.is_large or not self.skips_target_features)

    def is_redundant(self, prepared: Prepared) -> bool:
        """Return whether this booster would be identical to `BOOSTING` on `prepared`."""
        same_start = self._has_linear_start(prepared) == BOOSTING._has_linear_start(prepared)
        same_data = not (prepared.data.features.target_feature_count or _get_other_transform(prepared))
        return self.skips_target_features and same_start and same_data


def _extend_tree_count(count: int, prepared: Prepared) -> int:
    """Return the tree count of the final fit on a time axis, whose rows may contain a shift that no fold had."""
    rate = prepared.settings.budget.boosting_rate
    if prepared.data.features.has_lags:  # The level follows a shift.
        total_rate = np.clip(len(prepared.data.kept) ** 0.5 / 9, *_LAG_TOTAL_RATES)
        return max(count, min(round(total_rate / rate), _MAX_LAG_EXTENSION * count))
    return max(count, round(_MIN_TOTAL_RATE_ON_TIME_AXIS / rate))


def _get_other_transform(prepared: Prepared) -> Transform | None:
    """Return a logarithm if the target is a ratio to the level. The errors then differ, which helps the blend."""
    is_free = prepared.settings.target_transform == "auto" and prepared.metric.name == "rmse"
    is_ratio = prepared.level_scaling in {"ratio", "log_ratio"}
    return "log1p" if is_free and is_ratio and prepared.data.y.min() >= 0 else None


def predict_raw(booster: Booster, table: np.ndarray) -> np.ndarray:
    """Return the sum of the trees of `booster`, which under a log link is the log of the prediction."""
    predictions = booster.predict(table)
    return np.log(predictions) if is_log_link(booster.loss) else predictions


def fit_boosting(
    request: FitRequest, tree_count: int | None = None, has_linear_start: bool = False
) -> tuple[Trees, int]:
    """Fit `tree_count` trees, or use early stopping if it is None. Return the trees and their best count."""
    train, deadline, rate = request.train, request.deadline, request.settings.budget.boosting_rate
    linear_start = _fit_linear_start(train, request.loss) if has_linear_start else None
    train = _subtract_linear_start(train, linear_start)
    table, level_values = build_training_table(train.winsorize_target(request.loss), request.settings.seed)
    booster = Booster(
        **get_objective_params(request.loss, train),
        learning_rate=rate,
        max_iter=tree_count or round(_MAX_TOTAL_RATE / rate),
        max_leaf_nodes=int(np.clip(len(train) ** 0.5 / 3, 8, 48)),
        max_depth=8,
        min_samples_leaf=int(np.clip(len(train) / 200, 3, 20)),
        max_features=0.5,
        max_bins=255 if table.shape[1] <= 100 else 63,
        l2_regularization=1.0,
        early_stopping=request.validation is not None,
        n_iter_no_change=round(_EARLY_STOPPING_TOTAL_RATE / rate),
        tol=1e-5,
        random_state=request.settings.seed,
    )
    fit_arguments: dict[str, Any] = {"X": table, "y": train.y, "sample_weight": train.weights}
    if request.validation is not None:
        validation = request.validation.take(subsample(_MAX_EARLY_STOPPING_ROWS, np.arange(len(request.validation))))
        validation = _subtract_linear_start(validation, linear_start)
        validation_table = build_tree_table(validation.x.numbers, validation.x.codes.T, level_values)
        fit_arguments |= {"X_val": validation_table, "y_val": validation.y, "sample_weight_val": validation.weights}
    if math.isfinite(deadline.timestamp):  # The fit cannot be interrupted, so measure the speed of a short fit.
        max_iter, start = booster.max_iter, time.monotonic()
        booster.set_params(max_iter=_TIMING_TREE_COUNT).fit(**fit_arguments)
        iterations_in_time = int(_TIMING_TREE_COUNT * deadline.remaining_seconds / (time.monotonic() - start))
        booster.set_params(max_iter=min(max_iter, iterations_in_time))
    if booster.max_iter > _TIMING_TREE_COUNT or not hasattr(booster, "n_iter_"):
        booster.fit(**fit_arguments)
    trees = copy_trees(booster, level_values, table[:VERIFICATION_ROW_COUNT], linear_start)
    best_count = max(int(np.argmax(booster.validation_score_)), 1) if booster.early_stopping else len(trees.roots)
    return trees, best_count


def _truncate_trees(trees: Trees, count: int) -> Trees:
    """Return the first `count` of `trees`. `model_copy` would keep the cached properties of all of them."""
    end = trees.roots[count] if count < len(trees.roots) else None
    fields = {name: getattr(trees, name) for name in Trees.model_fields}
    fields |= {name: fields[name][:end] for name in ("feature", "threshold", "children", "value")}
    fields |= {name: fields[name][:count] for name in ("roots", "depths")}
    return Trees(**fields)


def _fit_linear_start(train: Examples, loss: Loss) -> LinearStart:
    linear = fit_linear(train, loss, penalized=True)
    if train.directions is not None:  # Monotone trees could not cancel a slope where the true function is flat.
        constrained, coefficients = np.flatnonzero(train.directions), linear.coefficients.copy()
        intercept = linear.intercept + train.x.numbers[:, constrained].mean(axis=0) @ coefficients[constrained]
        coefficients[constrained] = 0
        linear = linear.model_copy(update={"coefficients": coefficients, "intercept": float(intercept)})
    return LinearStart(linear=linear, lowest=train.y.min(), highest=train.y.max())


def _subtract_linear_start(examples: Examples, start: LinearStart | None) -> Examples:
    return replace(examples, y=examples.y - start.predict(examples.x)) if start else examples


def copy_trees(
    booster: Booster,
    level_values: list[np.ndarray],
    verification_table: np.ndarray,
    linear_start: LinearStart | None = None,
) -> Trees:
    """Return the trees of `booster`. They come from private attributes, so `verification_table` checks the copy."""
    try:
        trees = [predictors[0].nodes for predictors in booster._predictors]
        fields = ("feature_idx", "num_threshold", "left", "right", "value")
        nodes = [Nodes(tree["is_leaf"] > 0, *(tree[field] for field in fields)) for tree in trees]
        start = float(booster._baseline_prediction.item())
        depths = [int(tree["depth"].max()) for tree in trees]
        copied = concatenate_trees(nodes, depths, start, level_values, linear_start)
    except (AttributeError, LookupError, ValueError) as error:
        raise make_tree_layout_error() from error
    actual, expected = copied.predict_table(verification_table), predict_raw(booster, verification_table)
    if not np.allclose(actual, expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max() + 1e-12):
        raise make_tree_layout_error()
    return copied


BOOSTING, PLAIN_BOOSTING = Boosting(), Boosting(skips_target_features=True)
