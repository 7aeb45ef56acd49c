"""Choosing the metric space of the nearest-neighbor features, and fitting their transformer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.training_set import subsample
from pipeline.metrics.definitions import Weights, take_weights
from pipeline.model.derived.arithmetic import project_points
from pipeline.model.derived.neighbors import MAX_INT16, MetricSpace, Neighbors, QuantizedArray, get_summary_names
from pipeline.preprocessing.derived.base import FeatureRanking, FittedTransformer, fit_standardizer, get_feature_indices
from pipeline.preprocessing.derived.coordinates import find_coordinate_pairs
from pipeline.preprocessing.derived.cross_fitting import RowSplit, cross_fit, get_encoding_target, make_inner_splits
from pipeline.preprocessing.derived.metric_learning import learn_weights
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.target_encoding import compute_category_means
from pipeline.utils.parallel.jobs import map_jobs

_MAX_INPUTS = 20  # Ratios of the most important columns account for many of these.
_LARGE_ROW_COUNT, _MAX_LARGE_DIMENSIONS = 20_000, 12  # On that many rows, a k-d tree is slow in more dimensions.
_LINEAR_NUMBERS = 32  # inputs of the linear model whose residuals are averaged
_ROWS_PER_LEVEL = 30  # With fewer, a row's own target would leak through its level's position.
_INITIAL_WEIGHT = 3.0  # of the most important input; the others scale with the 4th root of their importance
_MIN_WEIGHT = 0.03  # relative to the largest; an input below it changes no neighbor
_MIN_CONDITION_NUMBER = 50  # of the covariance matrix, from which whitening is tried
_VARIANCE_FLOOR = 1e-5  # keeps whitening from amplifying a direction that holds only rounding error
_GRID_STEPS = 30_000  # from the center to the farthest training row, leaving part of the int16 range for new rows
_INNER_FOLDS = 10  # Training rows should have neighbors almost as close as new rows will.
_VALIDATION_FOLDS, _VALIDATION_ROWS = 4, 1_500  # One inner fold is enough to choose between two spaces.
_RADIUS_QUANTILE = 0.02  # A neighbor within half this quantile of the nearest distances is taken for the row itself.
_LEARNING_ROWS = 20_000  # more than the gradient steps can use
_MIN_LOCAL_LINEAR_GAIN = 0.04  # The local linear fit doubles the prediction time.


@dataclass(frozen=True, repr=False)
class NeighborsSpec:
    name_prefix: str
    numbers: tuple[str, ...]
    level_positions: dict[str, dict[str | None, float]]  # by column and category
    projection: np.ndarray  # (numbers and categories, dimensions)
    linear_numbers: tuple[str, ...]
    local_linear: bool = False

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        if not any(name in prepared.data.features.all_names for name in self.numbers) and not self.level_positions:
            return None
        problem = _NeighborProblem(self, prepared)
        train_rows, query_rows = _make_validation_split(prepared, prepared.data.kept)
        distances = problem.build_transformer(train_rows).compute_nearest_distances(problem.points[query_rows])
        own_radius = float(np.quantile(distances, _RADIUS_QUANTILE)) / 2
        transformer = problem.build_transformer(prepared.data.kept, own_radius)
        return FittedTransformer(
            transformer, *cross_fit(problem.compute_features, len(transformer.names), prepared, _INNER_FOLDS)
        )

    def build_space(self, prepared: Prepared) -> MetricSpace:
        features, encoded = prepared.data.features, prepared.data.encoded
        is_present = [name in features.all_names for name in self.numbers] + [True] * len(self.level_positions)
        space = MetricSpace(
            standardiser=fit_standardizer(encoded.numbers, get_feature_indices(self.numbers, features)),
            categories=[list(features.levels).index(name) for name in self.level_positions],
            level_positions=[
                np.array([0.0, *(positions.get(category, 0.0) for category in features.levels[name].frequent)])
                for name, positions in self.level_positions.items()
            ],
            projection=self.projection[is_present],
        )
        max_coordinate = np.abs(project_points(space.build_inputs(encoded), space.projection)).max() or 1.0
        return space.model_copy(update={"projection": space.projection * _GRID_STEPS / max_coordinate})


class _NeighborProblem:
    """The rows of a training set as points of the metric space, from which a transformer is built for any subset."""

    def __init__(self, spec: NeighborsSpec, prepared: Prepared) -> None:
        self.spec, self.y, self.weights = spec, get_encoding_target(prepared), prepared.examples.weights
        self.quantile = prepared.loss.quantile if prepared.loss.kind == "pinball" else None
        self.space, rows = spec.build_space(prepared), prepared.data.encoded
        self.points = self.space.project_rows(rows)
        linear = fit_standardizer(rows.numbers, get_feature_indices(spec.linear_numbers, prepared.data.features))
        levels = self.space.build_inputs(rows)[:, len(self.space.standardiser.columns) :]
        self.design = np.hstack([np.ones((len(rows), 1)), linear.transform_clipped(rows.numbers), levels])

    def build_transformer(self, rows: np.ndarray, own_radius: float = 0.0) -> Neighbors:
        spec, y, weights = self.spec, self.y[rows], take_weights(self.weights, rows)
        return Neighbors(
            names=[f"{spec.name_prefix} ({name})" for name in get_summary_names(spec.local_linear, self.quantile)],
            space=self.space,
            points=self.points[rows].astype(np.int16),
            targets=_quantize_values(y),
            residuals=_quantize_values(_compute_ridge_residuals(self.design[rows], y, weights)),
            weights=None if weights is None else np.maximum(weights, 1e-12).astype(np.float32),
            local_linear=spec.local_linear,
            quantile=self.quantile,
            own_radius=own_radius,
        )

    def compute_features(self, splits: Sequence[RowSplit]) -> list[np.ndarray]:
        return map_jobs(
            lambda split: self.build_transformer(split[0]).summarize_neighbors(self.points[split[1]]), splits
        )


def choose_neighbors(ranking: FeatureRanking) -> NeighborsSpec | None:
    """Choose the learned space whose neighbors predict best, with a local linear fit if that lowers the error."""
    prepared = ranking.prepared
    rows = prepared.folds.fit[0] if prepared.folds.forward else prepared.data.kept
    (train_rows, query_rows), scored = _make_validation_split(prepared, rows), []
    for spec in _learn_metric_spaces(ranking, subsample(_LEARNING_ROWS, rows)):
        problem = _NeighborProblem(replace(spec, local_linear=True), prepared)
        (summaries,) = problem.compute_features([(train_rows, query_rows)])
        y, weights = problem.y[query_rows], take_weights(problem.weights, query_rows)
        for local_linear, columns in ((False, [0, 1]), (True, [0, 1, 4])):  # the two means; also the linear fit
            residuals = _compute_ridge_residuals(np.c_[np.ones(len(y)), summaries[:, columns]], y, weights)
            error = np.average(residuals**2, weights=weights) ** 0.5 * (1 + _MIN_LOCAL_LINEAR_GAIN * local_linear)
            scored.append((error, replace(spec, local_linear=local_linear)))
    return min(scored, key=lambda pair: pair[0])[1] if scored else None


def choose_coordinates(ranking: FeatureRanking) -> NeighborsSpec | None:
    """Choose geographic neighbors by the most important pair of coordinates."""
    data = ranking.prepared.data
    if not (pairs := find_coordinate_pairs(data.features)):
        return None
    pair = max(pairs, key=lambda names: sum(ranking.importances[name] for name in names))
    scale = fit_standardizer(data.encoded.numbers, get_feature_indices(pair, data.features))
    degrees = scale.spread * [1, np.cos(np.radians(scale.centre[0]))]
    name_prefix = f"neighbours by {pair[0]} and {pair[1]}"
    return NeighborsSpec(name_prefix, pair, {}, np.diag(degrees), _get_linear_numbers(ranking))


def _get_linear_numbers(ranking: FeatureRanking) -> tuple[str, ...]:
    """Return the inputs of the linear model. It reads only training rows, so constrained features are allowed."""
    return tuple(ranking.get_top_numeric_features(_LINEAR_NUMBERS, include_constrained=True))


def _make_validation_split(prepared: Prepared, rows: np.ndarray) -> RowSplit:
    """Return the last inner split of `rows`, or the first outer fold if one side of that is empty."""
    train_rows, query_rows = list(make_inner_splits(prepared.data.training_set, rows, _VALIDATION_FOLDS))[-1]
    if not len(train_rows) or not len(query_rows):
        train_rows, query_rows = prepared.folds.get_splits()[0]
    return train_rows, subsample(_VALIDATION_ROWS, query_rows)


def _learn_metric_spaces(ranking: FeatureRanking, rows: np.ndarray) -> list[NeighborsSpec]:
    """Return specs of the most important inputs with learned weights: unrotated, and partly decorrelated."""
    prepared, settings, importances = ranking.prepared, ranking.prepared.settings, ranking.importances
    features, y = prepared.data.features, get_encoding_target(prepared)[rows]
    small_categories = {
        name for name, levels in features.levels.items() if len(levels.frequent) * _ROWS_PER_LEVEL <= len(rows)
    }
    usable = small_categories.union(features.all_names) - ranking.constrained_names
    top_names = [name for name, importance in importances.items() if importance > 0 and name in usable][:_MAX_INPUTS]
    if not top_names:
        return []
    numbers = tuple(name for name in top_names if name not in small_categories)
    positions = {name: _compute_level_positions(name, prepared, rows) for name in top_names if name in small_categories}
    spec = NeighborsSpec(
        "neighbours",
        numbers,
        positions,
        np.eye(len(top_names)),
        _get_linear_numbers(ranking),
    )
    inputs = spec.build_space(prepared).build_inputs(prepared.data.encoded.take(rows))
    input_importances = np.array([importances[name] for name in (*numbers, *positions)])
    initial_weights = _INITIAL_WEIGHT * (input_importances / input_importances.max()) ** 0.25
    weights, steps = take_weights(prepared.examples.weights, rows), settings.budget.distance_steps
    groups, times = prepared.data.training_set.groups[rows], prepared.data.training_set.times
    periods = np.zeros(len(rows), int) if times is None else np.unique(times[rows], return_inverse=True)[1]
    groups_and_periods = np.c_[np.unique(groups, return_inverse=True)[1] if times is None else periods, periods]
    max_dimensions = _MAX_LARGE_DIMENSIONS if len(prepared.data.kept) > _LARGE_ROW_COUNT else _MAX_INPUTS

    def learn_space(rotation: np.ndarray) -> NeighborsSpec:
        scales = learn_weights(inputs @ rotation, y, weights, groups_and_periods, initial_weights, steps, settings.seed)
        dimension_count = min(max_dimensions, np.sum(scales >= _MIN_WEIGHT * scales.max()))
        dimensions = np.argsort(-scales, kind="stable")[:dimension_count]
        return replace(spec, projection=(rotation * scales)[:, dimensions])

    return map_jobs(learn_space, _generate_rotations(inputs))


def _generate_rotations(inputs: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the identity and, for collinear `inputs`, a partial whitening; a full one would amplify noise."""
    yield np.eye(inputs.shape[1])
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(inputs.T)))
    if variances[0] < variances[-1] / _MIN_CONDITION_NUMBER:
        yield axes / (variances.clip(0) + _VARIANCE_FLOOR) ** 0.25 @ axes.T


def _compute_level_positions(name: str, prepared: Prepared, rows: np.ndarray) -> dict[str | None, float]:
    """Return the smoothed mean target of each level of the category `name`, scaled to unit variance over `rows`."""
    levels = prepared.data.features.levels
    categories, y = levels[name].frequent, get_encoding_target(prepared)[rows]
    codes = prepared.data.encoded.codes[rows, list(levels).index(name)]
    means = compute_category_means(codes, y, _ROWS_PER_LEVEL, len(categories) + 1)
    return dict(zip(categories, means[1:] / (means[codes].std() or 1.0), strict=True))


def _compute_ridge_residuals(design: np.ndarray, y: np.ndarray, weights: Weights) -> np.ndarray:
    """Return the residuals of `y`, by the normal equations: scikit-learn's validation is too slow for every fold."""
    weighted = design.T if weights is None else design.T * weights
    return y - design @ np.linalg.solve(weighted @ design + np.eye(design.shape[1]), weighted @ y)


def _quantize_values(values: np.ndarray) -> QuantizedArray:
    """Return `values` rounded to int16 multiples of one step."""
    step = float(np.abs(values).max(initial=0)) / MAX_INT16 or 1.0
    return QuantizedArray(steps=np.rint(values / step).astype(np.int16), step=step)
