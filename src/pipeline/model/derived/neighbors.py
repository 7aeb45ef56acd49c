"""The transformer that summarizes the targets of the nearest training rows."""

from functools import cached_property, partial
from typing import Literal

import numpy as np
lazy from scipy.spatial import KDTree  # Slow to import, and most models do not need it.

from pipeline.data.schema import Values
from pipeline.model.derived.arithmetic import Standardizer, project_points
from pipeline.model.encoded import Encoded
from pipeline.utils.serialization import Array, Stored
from pipeline.utils.threads import map_row_blocks

NEIGHBOR_COUNT = 16
_DISTANCE_NEIGHBOR_COUNT = 3  # Their mean distance measures the reliability of the summaries.
_SEARCH_EPSILON = 1.0  # Approximate search is much faster; distances are within 1 + this times the exact ones.
_SLOPE_PENALTY = 0.01  # of the local linear fit, in units of the neighborhood's radius
MAX_INT16 = np.iinfo(np.int16).max


class QuantizedArray(Stored):
    """Floats stored as int16 multiples of `step`."""

    steps: Array
    step: float

    def dequantize_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.steps[rows] * self.step


class MetricSpace(Stored):
    """An embedding of rows in which nearby rows have similar targets."""

    standardiser: Standardizer
    categories: list[int]
    level_positions: list[Array]  # for each of `categories`, indexed by code
    projection: Array  # (numbers and categories, dimensions), onto an int16 grid

    def build_inputs(self, rows: Encoded) -> np.ndarray:
        """Return the standardized numeric columns of `rows`, then one coordinate for each category."""
        pairs = zip(self.categories, self.level_positions, strict=True)
        levels = [positions[rows.codes[:, category], None] for category, positions in pairs]
        return np.hstack([self.standardiser.transform_clipped(rows.numbers), *levels])

    def project_rows(self, rows: Encoded) -> np.ndarray:
        """Return the grid coordinates of `rows`. Grid distances are exact, so ties break equally on any machine."""
        return np.rint(project_points(self.build_inputs(rows), self.projection)).clip(-MAX_INT16, MAX_INT16)


class Neighbors(Stored):
    kind: Literal["neighbours"] = "neighbours"
    names: list[str]
    space: MetricSpace
    points: Array  # (training rows, dimensions) int16
    targets: QuantizedArray  # on the fitted scale
    residuals: QuantizedArray  # of a linear model
    weights: Array | None
    local_linear: bool
    quantile: float | None
    own_radius: float = 0.0  # Distinct rows are rarely this close, so a closer neighbor is the query row itself.

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points, leafsize=NEIGHBOR_COUNT, balanced_tree=False)

    def derive(self, values: Values, rows: Encoded) -> np.ndarray:
        return self.summarize_neighbors(self.space.project_rows(rows))

    def summarize_neighbors(self, points: np.ndarray) -> np.ndarray:
        """Return the (points, summaries) features at `points`, in the order of `get_summary_names`."""
        return map_row_blocks(partial(self._compute_summaries, self._tree), points)

    def compute_nearest_distances(self, points: np.ndarray) -> np.ndarray:
        return self._tree.query(points, eps=_SEARCH_EPSILON)[0]

    def _query_neighbors(self, tree: KDTree, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices of the neighbors of `points`, nearest first."""
        distances, indices = tree.query(
            points, range(1, min(NEIGHBOR_COUNT, len(self.points)) + 1), eps=_SEARCH_EPSILON
        )
        if not (distances[:, 0] < self.own_radius).any():
            return distances, indices
        # In training, no row was its own neighbor, so a self-match would count the row's target twice.
        # Its distance is raised toward that of the last neighbor, gradually, so that predictions stay continuous.
        reflected = self.own_radius**2 / np.maximum(distances, 1e-9)
        distances = np.maximum(distances, np.minimum(reflected, distances[:, -1:]))
        order = np.argsort(distances, axis=1, kind="stable")
        return np.take_along_axis(distances, order, axis=1), np.take_along_axis(indices, order, axis=1)

    def _compute_summaries(self, tree: KDTree, points: np.ndarray) -> np.ndarray:
        distances, indices = self._query_neighbors(tree, points)
        distances += 1 + distances[:, -1:] / 1000  # so that a row at the same point has a finite weight
        targets, inverse_distances = self.targets.dequantize_rows(indices), 1 / distances
        row_weights = 1.0 if self.weights is None else self.weights[indices]
        kernels = [
            row_weights * power for power in (inverse_distances, inverse_distances**2, np.square(inverse_distances**2))
        ]
        wide, middle, narrow = (kernel / kernel.sum(axis=1, keepdims=True) for kernel in kernels)
        summaries = [
            _compute_weighted_means(narrow, targets),
            _compute_weighted_means(wide, targets),
            _compute_weighted_means(middle, self.residuals.dequantize_rows(indices)),
            np.log(distances[:, :_DISTANCE_NEIGHBOR_COUNT].mean(axis=1)),
        ]
        if self.local_linear:
            offsets = (self.points[indices] - points[:, None]) / distances[:, -1:, None]
            summaries.append(_predict_local_linear(offsets, targets, middle))
        if self.quantile is not None:
            summaries.append(_compute_weighted_quantiles(targets, wide, self.quantile))
        return np.array(summaries).T


def get_summary_names(has_local_linear: bool, quantile: float | None) -> list[str]:
    optional = {"local linear fit": has_local_linear, "quantile": quantile is not None}
    optional_names = [name for name, is_enabled in optional.items() if is_enabled]
    return ["closest targets", "mean target", "mean residual", "distance", *optional_names]


def _compute_weighted_means(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("rk,rk->r", weights, values)


def _predict_local_linear(offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the intercept of a weighted linear fit of `targets` on `offsets`: (rows, neighbors, dimensions)."""
    center, mean = weights[:, None] @ offsets, _compute_weighted_means(weights, targets)
    centered = offsets - center
    weighted = (centered * weights[..., None]).mT
    gram = weighted @ centered + _SLOPE_PENALTY * np.eye(offsets.shape[2])
    slopes = np.linalg.solve(gram, weighted @ (targets - mean[:, None])[..., None])
    return mean - (center @ slopes)[:, 0, 0]


def _compute_weighted_quantiles(targets: np.ndarray, weights: np.ndarray, quantile: float) -> np.ndarray:
    order = np.argsort(targets, axis=1, kind="stable")
    ranks = (np.take_along_axis(weights, order, axis=1).cumsum(axis=1)[:, :-1] < quantile).sum(axis=1)
    return np.take_along_axis(targets, order, axis=1)[np.arange(len(targets)), ranks]
