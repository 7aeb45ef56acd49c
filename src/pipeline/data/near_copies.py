"""Detection of near-copies: rows that repeat another row up to jitter, or except in a few batch columns.

A sample decides whether the table has near-copies, and under which `CopyRule`. Only then are all rows compared.
No step depends on the order of rows or columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
lazy from scipy import sparse, spatial  # Most tables have no near-copies, and never need these modules.

from pipeline.data.dataset import Dataset
from pipeline.data.row_hashing import OCCURRENCE, RowKey, hash_rows, splitmix64
from pipeline.data.schema import to_epoch_days

_SAMPLE_ROWS, _QUERY_ROWS, _SAMPLE_COUNT = 2_000, 300, 3
_MAX_FEATURES, _MAX_BATCH_COLUMNS = 32, 3
# Distances are the largest difference in any compared column, in standard deviations of that column.
_RADII = 2.0 ** np.arange(-12, -3)
_MAX_RADIUS_WITHOUT_TARGET = 2.0**-6
_TARGET_WEIGHTS = (1.0, 256.0)  # The second separates copies from close neighbors if their target has no jitter.
_GAP_FACTOR = 4  # Copies are isolated: no other row lies within this multiple of the radius.
_MIN_ISOLATED_QUERIES, _MIN_ISOLATED_FRACTION = 8, 0.75  # Rows of a continuous distribution reach 1 / _GAP_FACTOR.
_MAX_CHANCE_FRACTION = 0.1  # of the matching pairs that independent features would produce
_MIN_TARGET_AGREEMENT = 0.8  # Cohen's kappa
_MIN_TARGET_LIFT = 10  # how much more often than random rows those with equal features share the target
_MIN_OFFSET = 30  # standard deviations from zero, at which relative jitter can exceed every radius
_MIN_BATCH_FRACTION = 0.1  # of the similar pairs, in which a batch column differs
_NEIGHBOR_COUNT = 10
_MAX_CLUSTER_ROWS = 200  # A larger connected component is a dense region, not copies of one row.
_MISSING = -1_000.0


@dataclass(frozen=True, repr=False)
class Axis:
    """A column as a coordinate. Different categories, and a missing and a present value, are at least 1 apart."""

    values: np.ndarray
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_sample(cls, values: np.ndarray, sample_rows: np.ndarray) -> Self:
        if values.dtype.kind == "O":
            return cls(values)
        values = to_epoch_days(values) if values.dtype.kind == "M" else values
        sample = values[sample_rows][np.isfinite(values[sample_rows])]
        if not len(sample):
            return cls(values)
        low, center, high = np.quantile(sample, [0.01, 0.5, 0.99])
        with np.errstate(over="ignore"):
            return cls(values, center, sample.clip(low, high).std() or sample.std() or 1.0)

    def has_large_offset(self, rows: np.ndarray) -> bool:
        """Return whether `center` is far from zero relative to `scale`, and `rows` include a non-integer."""
        return bool(abs(self.center) > _MIN_OFFSET * self.scale and (self.values[rows] % 1 > 0).any())

    def get_sort_keys(self, rows: np.ndarray) -> np.ndarray:
        """Return values in the order of the coordinates of `rows`, at a lower cost than those."""
        return self.get_coordinates(rows) if self.values.dtype.kind == "O" else np.fmax(self.values[rows], -np.inf)

    def get_coordinates(self, rows: np.ndarray | slice) -> np.ndarray:
        if self.values.dtype.kind == "O":
            return (hash_rows({"": self.values[rows]}) >> np.uint64(42)).astype(np.float32)
        # The inverse hyperbolic sine keeps relative jitter small in a heavy tail.
        coordinates = np.arcsinh((self.values[rows] - self.center) / self.scale)
        return np.nan_to_num(coordinates, nan=_MISSING).astype(np.float32)


@dataclass(frozen=True)
class CopyRule:
    """Two rows are near-copies if they are within `radius` of each other on every axis, scaled by `weights`."""

    weights: dict[int, float]  # by axis index
    radius: float
    pair_count: int  # in the sample


def cluster_near_copies(data: Dataset, key: RowKey, ids: np.ndarray, is_anchor: np.ndarray | None = None) -> np.ndarray:
    """Return `ids`, with the ID of one representative row for all rows of each cluster of near-copies.

    `ids` are the rows' hashes under `key`. A row in the mask `is_anchor` is preferred as the representative.
    """
    if OCCURRENCE in key:  # Even equal rows are separate observations.
        return ids
    distinct_rows = np.flatnonzero(~pd.Index(ids).duplicated())
    sample_rows = _select_by_hash(distinct_rows, ids, _SAMPLE_ROWS)
    cardinalities = {c.name: len(pd.unique(data.values[c.name][sample_rows])) for c in data.features}
    names = sorted(cardinalities, key=lambda name: (-cardinalities[name], name))[:_MAX_FEATURES]
    if len(names) < 2:
        return ids
    axes = [Axis.from_sample(data.values[name], sample_rows) for name in (*names, data.target.name)]
    # A jittered year differs as much as a batch column does, so it is ignored like one.
    offset_count = sum(axis.has_large_offset(sample_rows) for axis in axes[:-1])
    max_batch_columns = max(min(min(len(names) // 3, _MAX_BATCH_COLUMNS) + offset_count, len(names) // 2), 1)
    rules = [
        rule
        for rows in _sample_neighborhoods(axes[:-1], distinct_rows, ids)
        for rule in _find_copy_rules(np.array([axis.get_coordinates(rows) for axis in axes]), max_batch_columns)
    ]
    if not rules:
        return ids
    rule = max(rules, key=lambda rule: rule.pair_count)
    clusters = _find_clusters(axes, rule, ids)
    # The smallest ID would bias clusters towards the test side, so the order comes from a second hash.
    order = np.lexsort([splitmix64(ids), *([] if is_anchor is None else [~is_anchor])])
    return pd.Series(ids[order]).groupby(clusters[order]).transform("first").to_numpy()[np.argsort(order)]


def _select_by_hash(rows: np.ndarray, ids: np.ndarray, max_count: int) -> np.ndarray:
    """Return the `max_count` rows with the smallest IDs, in the order of their IDs."""
    if len(rows) > max_count:
        rows = rows[np.argpartition(ids[rows], max_count)[:max_count]]
    return rows[np.argsort(ids[rows])]


def _sample_neighborhoods(axes: Sequence[Axis], all_rows: np.ndarray, ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield samples that keep similar rows together, which a random sample of a large table does not.

    Each is a cell of a k-d tree. A split on a batch column separates copies, so the samples use disjoint axes.
    """
    sample_count = min(_SAMPLE_COUNT, len(axes)) if len(all_rows) > _SAMPLE_ROWS else 1
    for offset in range(sample_count):
        rows, previous_count = all_rows, 0
        while _SAMPLE_ROWS < len(rows) != previous_count:
            previous_count = len(rows)
            for axis in axes[offset::sample_count]:
                if len(rows) > _SAMPLE_ROWS:
                    rows = rows[_select_half(axis.get_sort_keys(rows))]
        yield _select_by_hash(rows, ids, _SAMPLE_ROWS)


def _select_half(coordinates: np.ndarray) -> np.ndarray:
    """Return a mask of about half of the rows that never separates equal `coordinates`; all rows if none exists."""
    low, median, high = np.sort(coordinates)[np.array([1, 2, 3]) * (len(coordinates) - 1) // 4]
    masks = ((coordinates >= low) & (coordinates <= high), coordinates < median, coordinates > median)
    return min((mask for mask in masks if 4 * np.count_nonzero(mask) >= len(mask)), key=np.count_nonzero)


def _find_copy_rules(points: np.ndarray, max_batch_columns: int) -> Iterator[CopyRule]:
    """Yield the rules that a sample supports. `points` is (axes, rows), with the target as the last axis."""
    target_index = len(points) - 1
    mismatch_counts = np.zeros((min(_QUERY_ROWS, points.shape[1]), points.shape[1]), np.uint8)
    for coordinates in points[:-1]:
        mismatch_counts += _compute_distances(coordinates) > _GAP_FACTOR * _RADII[-1]
    np.fill_diagonal(mismatch_counts, len(points))
    queries, neighbors = np.nonzero(mismatch_counts <= max_batch_columns)
    differences = np.array([np.abs(coordinates[queries] - coordinates[neighbors]) for coordinates in points])

    is_different = differences > _RADII[-1] / 2
    is_similar = ~is_different[-1] & (is_different.sum(axis=0) <= max_batch_columns)
    rates = is_different[:-1, is_similar].sum(axis=1) / max(is_similar.sum(), 1)
    ranking = np.argsort(-rates, kind="stable").tolist()
    for batch_count in range(min(max_batch_columns, int(np.count_nonzero(rates >= _MIN_BATCH_FRACTION))) + 1):
        features = ranking[batch_count:]
        feature_distances = differences[features].max(axis=0)
        for target_weight in _TARGET_WEIGHTS:
            distances = np.maximum(feature_distances, target_weight * differences[-1])
            if not (radius := _find_radius(queries, distances, _RADII[-1])):
                continue
            is_match = distances <= radius
            pair_count = int(np.count_nonzero(is_match))
            agreement = pair_count / np.count_nonzero(feature_distances <= radius)
            chance = np.mean(target_weight * _compute_distances(points[-1]) <= radius)
            # In a factorial design, rows also match in all columns but one; there the target differs.
            shares_target = not batch_count or agreement - chance > _MIN_TARGET_AGREEMENT * (1 - chance)
            is_supported = shares_target and _exceeds_chance(points[features], radius, pair_count)
            # Coarse features cannot identify a row. Its target can, unless it is a function of the features.
            is_common = len(np.unique(queries[is_match])) > len(mismatch_counts) / 2
            if is_supported or (is_common and _MIN_TARGET_LIFT * chance < agreement < 0.5):
                yield CopyRule(dict.fromkeys(features, 1.0) | {target_index: target_weight}, radius, pair_count)
        if not batch_count:
            # Jittered features with any target. Exactly equal features with other targets are separate observations.
            is_jittered = feature_distances > 0
            distances = feature_distances[is_jittered]
            radius = _find_radius(queries[is_jittered], distances, _MAX_RADIUS_WITHOUT_TARGET)
            if radius and _exceeds_chance(points[features], radius, pair_count := int((distances <= radius).sum())):
                yield CopyRule(dict.fromkeys(features, 1.0), radius, pair_count)


def _compute_distances(coordinates: np.ndarray) -> np.ndarray:
    """Return the (query rows, sample rows) distances on one axis."""
    return np.abs(coordinates[:_QUERY_ROWS, None] - coordinates)


def _find_radius(queries: np.ndarray, distances: np.ndarray, max_radius: float) -> float | None:
    """Return a radius inside a gap of the pairs' `distances`, or None if they have no gap."""
    is_near = distances <= _GAP_FACTOR * max_radius
    queries, distances = queries[is_near], distances[is_near]
    best_radius, best_count = None, _MIN_ISOLATED_QUERIES - 1
    for radius in _RADII[max_radius >= _RADII]:
        inner = np.bincount(queries[distances <= radius], minlength=_QUERY_ROWS)
        outer = np.bincount(queries[distances <= _GAP_FACTOR * radius], minlength=_QUERY_ROWS)
        isolated_count = int(np.count_nonzero((inner > 0) & (inner == outer)))
        if isolated_count > best_count and isolated_count >= _MIN_ISOLATED_FRACTION * np.count_nonzero(outer):
            best_radius, best_count = float(2 * radius), isolated_count
    return best_radius


def _exceeds_chance(points: np.ndarray, radius: float, pair_count: int) -> bool:
    """Return whether `pair_count` is far above the matches of independent axes, as it is not in a coarse table."""
    expected_count = float(min(_QUERY_ROWS, points.shape[1]) * points.shape[1])
    for coordinates in points:
        expected_count *= np.mean(_compute_distances(coordinates) <= radius)
    return expected_count <= _MAX_CHANCE_FRACTION * pair_count


def _find_clusters(axes: Sequence[Axis], rule: CopyRule, ids: np.ndarray) -> np.ndarray:
    """Return each row's connected component, where an edge joins rows that share an ID or match by `rule`."""
    id_codes, distinct_ids = pd.factorize(ids, sort=True)
    coordinates = {
        str(index): weight * axes[index].get_coordinates(slice(None)) for index, weight in rule.weights.items()
    }
    point_hashes = hash_rows({name: values.astype(float) for name, values in coordinates.items()})
    _, first_rows, point_codes = np.unique(point_hashes, return_index=True, return_inverse=True)
    points = np.column_stack([values[first_rows] for values in coordinates.values()])
    neighbors = spatial.KDTree(points).query(points, _NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=rule.radius)[1]
    sources, ranks = np.nonzero(neighbors < len(points))
    # The graph's nodes are the distinct points, followed by the distinct IDs.
    edges = np.r_[sources, point_codes], np.r_[neighbors[sources, ranks], len(points) + id_codes]
    node_count = len(points) + len(distinct_ids)
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(node_count, node_count))
    components = sparse.csgraph.connected_components(graph, directed=False)[1][len(points) :]
    is_too_large = np.bincount(components)[components] > min(_MAX_CLUSTER_ROWS, len(distinct_ids) / 5)
    return np.where(is_too_large, -1 - np.arange(len(distinct_ids)), components)[id_codes]
