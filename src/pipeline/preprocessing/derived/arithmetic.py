"""Choosing and fitting combinations of numeric features, and principal components."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from sklearn.decomposition import PCA

from pipeline.data.training_set import subsample
from pipeline.model.derived.arithmetic import (
    Combination,
    Combinations,
    Components,
    Operation,
    apply_operation,
    project_points,
)
from pipeline.preprocessing.derived.base import FeatureRanking, FittedTransformer, fit_standardizer, get_feature_indices
from pipeline.preprocessing.derived.coordinates import find_coordinate_pairs
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.winsorize import drop_extreme_values

_MAX_OPERANDS = 8  # The number of pairs is quadratic in this.
_ROWS_PER_OPERAND = 400  # Among many pairs, a small table would select some that fit it by chance.
_MAX_DATE_OPERANDS = 4
_MAX_COMBINATIONS = 10  # Each slows every tree.
_MAX_PCA_INPUTS = 10
_MIN_CORRELATION = 0.7  # Without a pair as collinear as this, components are only a random rotation.
_MIN_VARIANCE = 1e-9  # of a component; less is rounding error
_SAMPLED_ROWS = 50_000
_CLIP_QUANTILES = (0.001, 0.999)
_MAX_MAGNITUDE = 1e30  # float32 must hold the result
_NAME_TEMPLATES = {
    "ratio": "{} / {}",
    "product": "{} * {}",
    "difference": "{} - {}",
    "distance": "distance from ({}, {}) to ({}, {})",
}

Formula = tuple[Operation, tuple[str, ...]]


@dataclass(frozen=True)
class CombinationsSpec:
    formulas: tuple[Formula, ...]

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        transformer = self.build_transformer(prepared, subsample(_SAMPLED_ROWS, prepared.data.kept))
        if not transformer.names:
            return None
        return FittedTransformer(transformer, transformer.derive({}, prepared.data.encoded))

    def build_transformer(self, prepared: Prepared, rows: np.ndarray) -> Combinations:
        """Return the transformer of `formulas`, which clips each result to its range on `rows`."""
        names, fitted = [], []
        for operation, operands in self.formulas:
            if len(indices := get_feature_indices(operands, prepared.data.features)) == len(operands):
                results = apply_operation(operation, prepared.data.encoded.numbers[np.ix_(rows, indices)].T)
                finite = results[np.abs(results) < _MAX_MAGNITUDE]
                low, high = np.quantile(drop_extreme_values(finite), _CLIP_QUANTILES) if len(finite) else (0.0, 0.0)
                names.append(_NAME_TEMPLATES[operation].format(*operands))
                fitted.append(Combination(operation=operation, operands=indices.tolist(), lowest=low, highest=high))
        return Combinations(names=names, combinations=fitted)


def choose_combinations(ranking: FeatureRanking) -> CombinationsSpec | None:
    """Choose the combinations of the most important features from which boosted trees gain most."""
    formulas = tuple(dict.fromkeys(_generate_formulas(ranking)))
    if len(formulas) > _MAX_COMBINATIONS:
        examples = ranking.examples
        columns = CombinationsSpec(formulas).build_transformer(ranking.prepared, ranking.rows).derive({}, examples.x)
        importances = ranking.compute_importances(replace(examples, x=examples.x.with_derived(columns)), 0)
        importances = importances[examples.x.numbers.shape[1] :][: len(formulas)]
        best = np.argsort(-importances, kind="stable")[:_MAX_COMBINATIONS]
        formulas = tuple(formulas[index] for index in best if importances[index] > 0)
    return CombinationsSpec(formulas) if formulas else None


def _generate_formulas(ranking: FeatureRanking) -> Iterator[Formula]:
    features = ranking.prepared.data.features
    for origin, destination in combinations(find_coordinate_pairs(features), 2):
        yield "distance", (*origin, *destination)
    trends = [name for name in features.trends if name not in ranking.constrained_names]
    for pair in combinations(trends[:_MAX_DATE_OPERANDS], 2):
        yield "difference", pair
    count = min(_MAX_OPERANDS, 3 + len(ranking.rows) // _ROWS_PER_OPERAND)
    names = [name for name in ranking.get_top_continuous_features(count) if name not in features.trends]
    for pair in combinations(names, 2):
        first, second = (ranking.get_column(name) for name in pair)
        if first.min() >= 0 and second.min() >= 0:
            yield "ratio", pair if np.mean(second == 0) <= np.mean(first == 0) else pair[::-1]
        yield "product", pair
        if first.min() < second.max() and second.min() < first.max():  # Ranges that overlap suggest one unit.
            yield "difference", pair


@dataclass(frozen=True)
class ComponentsSpec:
    numbers: tuple[str, ...]

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        numbers = prepared.data.encoded.numbers[subsample(_SAMPLED_ROWS, prepared.data.kept)]
        standardizer = fit_standardizer(numbers, get_feature_indices(self.numbers, prepared.data.features))
        scaled = standardizer.transform_linear(numbers)
        if not np.ptp(scaled, axis=0).any():
            return None
        pca = PCA(svd_solver="full").fit(scaled)
        varying = pca.explained_variance_ > _MIN_VARIANCE
        axes = pca.components_[varying].T / np.sqrt(pca.explained_variance_[varying])
        low, high = np.quantile(project_points(scaled, axes), _CLIP_QUANTILES, axis=0)
        names = [f"principal component {index + 1}" for index in range(axes.shape[1])]
        transformer = Components(names=names, standardiser=standardizer, axes=axes, lowest=low, highest=high)
        return FittedTransformer(transformer, transformer.derive({}, prepared.data.encoded))


def choose_components(ranking: FeatureRanking) -> ComponentsSpec | None:
    """Choose the most important base features that are collinear with another, as the inputs of a PCA."""
    base_names = ranking.prepared.data.features.names
    names = [name for name in ranking.get_top_continuous_features(3 * _MAX_PCA_INPUTS) if name in base_names][
        :_MAX_PCA_INPUTS
    ]
    if len(names) < 2:
        return None
    numbers, indices = ranking.examples.x.numbers, get_feature_indices(names, ranking.prepared.data.features)
    scaled = fit_standardizer(numbers, indices).transform_clipped(numbers)
    max_correlations = np.abs(np.corrcoef(scaled.T) - np.eye(len(names))).max(axis=0)
    collinear = tuple(name for name, value in zip(names, max_correlations, strict=True) if value > _MIN_CORRELATION)
    return ComponentsSpec(collinear) if collinear else None
