"""Fitting of the error model on out-of-fold rows, cross-fitted so that it can be calibrated."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.config.presets import Preset
from pipeline.data.schema import Column
from pipeline.data.training_set import subsample
from pipeline.estimators.binning import Booster
from pipeline.estimators.boosting import copy_trees
from pipeline.estimators.trees import VERIFICATION_ROW_COUNT
from pipeline.metrics.definitions import Weights, compute_interval_losses, compute_weighted_quantile, take_weights
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.error_model import ErrorInputs, ErrorModel, PointPredictions
from pipeline.model.features import Derivation
from pipeline.model.intervals import Intervals
from pipeline.model.levels import Levels
from pipeline.model.predictors import Trees, build_tree_table
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.target_encoding import compute_category_means
from pipeline.training.intervals import attach_error_model, fit_intervals
from pipeline.utils.parallel.jobs import map_jobs

_MIN_ROWS = 150  # in each half. Fewer errors show no pattern beyond that of the prediction.
_MAX_ROWS = 16_000  # More would cost time, and barely change the trees or the quantiles.
_MAX_NUMBERS, _MAX_CATEGORIES = 32, 16  # The trees are few, and would not use more.
_MAX_LEVELS, _MIN_LEVEL_ROWS = 40, 20  # A rarer category's own errors would leak through its mean.
_BIN_COUNT = 5  # quantile bins of a numeric column, between which absolute errors are compared
_MAX_ERROR = 10.0  # in expected errors, so that one extreme row cannot determine a leaf
_TAIL_PROBABILITY = (1 + DEFAULT_LEVEL) / 2
_TOTAL_SHRINKAGE, _MIN_LEARNING_RATE = 5.5, 0.1  # The first is the learning rate times the tree count.


@dataclass(frozen=True, repr=False)
class ErrorFit:
    """One error model for all families of a run: rows that are hard for the best one are hard for the others too."""

    rows: np.ndarray  # indices into the out-of-fold rows
    halves: tuple[np.ndarray, np.ndarray]  # masks over `rows`; no group is in both
    without_half: list[ErrorModel]
    final: ErrorModel

    @classmethod
    def from_predictions(cls, prepared: Prepared, points: PointPredictions) -> Self | None:
        """Fit on a family's out-of-fold `points`. Return None if too few have a nonzero error.

        Return None on a time axis too: errors cluster in a few periods, and one period does not predict the next.
        """
        rows = subsample(_MAX_ROWS, np.arange(len(prepared.out_of_fold.targets)))
        points, targets = points.take(rows), prepared.out_of_fold.targets.take(rows)
        is_odd = np.unique(targets.groups, return_inverse=True)[1] % 2 == 1
        base_intervals = fit_intervals(points.predictions, targets.y, targets.weights)
        expected_errors = base_intervals.get_expected_error(points.predictions)
        errors = (targets.y - points.predictions) / expected_errors
        if prepared.all_folds.forward or min(np.count_nonzero(errors[half]) for half in (is_odd, ~is_odd)) < _MIN_ROWS:
            return None
        inputs = _choose_inputs(prepared.data.training_set.features, points, expected_errors, np.abs(errors))
        numbers, codes = inputs.compute_numeric_inputs(points, expected_errors), inputs.encode_categories(points)
        budget = prepared.settings.budget

        def fit_subset(mask: np.ndarray) -> ErrorModel:
            weights = take_weights(targets.weights, mask)
            return _fit_error_model(
                inputs, numbers[mask], [column[mask] for column in codes], errors[mask], weights, budget
            )

        final, *without_half = map_jobs(fit_subset, [is_odd | ~is_odd, ~is_odd, is_odd])
        return cls(rows, (is_odd, ~is_odd), without_half, final)

    def fit_intervals(self, points: PointPredictions, targets: ScoringSet) -> Intervals:
        """Return intervals for out-of-fold `points`, with the parts of the error model that improve their score."""
        base_intervals = fit_intervals(points.predictions, targets.y, targets.weights)
        points, targets = points.take(self.rows), targets.take(self.rows)
        expected_errors = base_intervals.get_expected_error(points.predictions)
        errors = (targets.y - points.predictions) / expected_errors
        sizes, tails = np.empty((2, 2, len(errors)))
        for half, model in zip(self.halves, self.without_half, strict=True):
            table = model.build_table(points.take(half), expected_errors[half])
            sizes[:, half], tails[:, half] = model.predict_error_magnitudes(table), model.compute_tail_factors(table)
        size_only = self.final.model_copy(update={"tails": None})
        choices = [
            (base_intervals, np.ones_like(sizes)),
            (attach_error_model(base_intervals, size_only, errors, sizes, targets.weights), sizes),
            (attach_error_model(base_intervals, self.final, errors, sizes * tails, targets.weights), sizes * tails),
        ]

        def score_choice(choice: tuple[Intervals, np.ndarray]) -> float:
            lower, upper = choice[0].compute_endpoints(points, factors=choice[1])
            return float(
                np.average(compute_interval_losses(targets.y, lower, upper, DEFAULT_LEVEL), weights=targets.weights)
            )

        return min(choices, key=score_choice)[0]


def _choose_inputs(
    columns: list[Column], points: PointPredictions, expected_errors: np.ndarray, sizes: np.ndarray
) -> ErrorInputs:
    """Choose the `columns` that explain most of the variance of the absolute errors in `sizes`."""
    sizes, values = np.minimum(sizes, _MAX_ERROR), points.values

    def compute_input_relevance(column: Column) -> float:
        ranks = (
            pd.Series(numbers).rank(pct=True).fillna(0) for _, numbers in _build_derivation([column]).derive(values)
        )
        return max(_compute_explained_variation(np.ceil(_BIN_COUNT * rank).to_numpy(int), sizes) for rank in ranks)

    numeric_columns = sorted(
        (c for c in columns if c.role in {"number", "date"}), key=compute_input_relevance, reverse=True
    )
    levels = {
        column.name: _find_frequent_levels(values[column.name]) for column in columns if column.role == "category"
    }
    explained = {name: _compute_explained_variation(levels[name].encode(values[name]) + 1, sizes) for name in levels}
    category_names = sorted(levels, key=lambda name: explained[name], reverse=True)
    disagreement = 0.0 if points.disagreement is None else np.median(np.abs(points.disagreement) / expected_errors)
    return ErrorInputs(
        derivation=_build_derivation(numeric_columns[:_MAX_NUMBERS]),
        levels={name: levels[name] for name in category_names[:_MAX_CATEGORIES]},
        usual_disagreement=disagreement,
    )


def _build_derivation(columns: list[Column]) -> Derivation:
    return Derivation(columns=tuple(columns), squares=(), with_blanks=(), topics={})


def _compute_explained_variation(codes: np.ndarray, sizes: np.ndarray) -> float:
    """Return the between-group sum of squares of `sizes` by `codes`, minus its expectation under independence."""
    counts, sums = np.bincount(codes), np.bincount(codes, sizes - sizes.mean())
    return float((sums**2 / np.maximum(counts, 1)).sum() - np.count_nonzero(counts) * sizes.var())


def _find_frequent_levels(values: np.ndarray) -> Levels:
    counts = pd.Series(values).value_counts(dropna=False).head(_MAX_LEVELS)
    frequent = [value if isinstance(value, str) else None for value in counts.index[counts >= _MIN_LEVEL_ROWS]]
    return Levels(frequent=frequent, others={})


def _fit_error_model(
    inputs: ErrorInputs,
    numbers: np.ndarray,
    codes: list[np.ndarray],
    errors: np.ndarray,
    weights: Weights,
    budget: Preset,
) -> ErrorModel:
    """Fit the absolute size of `errors`, then each tail in units of that size, since the tails may be asymmetric."""
    weights = None if weights is None else weights / weights.mean()
    sizes = np.minimum(np.abs(errors), _MAX_ERROR)
    level_values = [
        compute_category_means(column, sizes, _MIN_LEVEL_ROWS, len(levels.frequent) + 1, weights)
        for column, levels in zip(codes, inputs.levels.values(), strict=True)
    ]
    table, rate = build_tree_table(numbers, codes, level_values), max(budget.boosting_rate, _MIN_LEARNING_RATE)
    size = _fit_boosted_trees(table, sizes, weights, level_values, rate, loss="poisson")
    if not budget.error_tails:
        return ErrorModel(inputs=inputs, size=size, tails=None)
    scaled = errors / np.exp(size.predict_table(table))
    tails = []
    for side in (-scaled, scaled):
        tail_quantile = max(compute_weighted_quantile(side, _TAIL_PROBABILITY, weights), 0.1)
        y = side / tail_quantile
        tails.append(_fit_boosted_trees(table, y, weights, [], rate, loss="quantile", quantile=_TAIL_PROBABILITY))
    return ErrorModel(inputs=inputs, size=size, tails=(tails[0], tails[1]))


def _fit_boosted_trees(
    table: np.ndarray, y: np.ndarray, weights: Weights, level_values: list[np.ndarray], rate: float, **loss: Any
) -> Trees:
    """Fit a few small trees with large leaves, since errors are mostly noise."""
    booster = Booster(
        **loss,
        learning_rate=rate,
        max_iter=round(_TOTAL_SHRINKAGE / rate),
        max_leaf_nodes=int(np.clip(len(y) ** 0.5 / 7, 4, 16)),
        max_depth=5,
        min_samples_leaf=int(np.clip(len(y) / 100, 25, 100)),
        max_features=0.5,
        max_bins=63,
        early_stopping=False,
        random_state=0,
    ).fit(table, y, weights)
    return copy_trees(booster, level_values, table[:VERIFICATION_ROW_COUNT])
