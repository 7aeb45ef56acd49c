"""Two NumPy algorithms that sum trees: traversal, for any tree, and bit slicing, which is faster in batches."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

_MAX_BLOCK_NODES = 2**16  # trees times rows; stays in the CPU's cache
_MAX_SLICED_DEPTH = 8  # A path through a tree must fit in a byte.
_TREES_PER_GROUP = 64  # Their bit sets stay in the CPU's cache.


class Forest(NamedTuple):
    """Trees whose nodes are concatenated in shared arrays. A leaf is its own child."""

    roots: np.ndarray
    depths: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # (nodes, 2); the second is for values above the threshold
    value: np.ndarray


def traverse_trees(forest: Forest, table: np.ndarray) -> np.ndarray:
    """Return the sum of `forest` for each row of `table`, traversing all trees one level at a time.

    The trees are sorted deepest first, so that those still active at a level are a prefix.
    """
    order = np.argsort(forest.depths, kind="stable")[::-1]
    roots, inverse_order = forest.roots[order], np.argsort(order)
    active_counts = [int((forest.depths > level).sum()) for level in range(forest.depths.max(initial=0))]
    children, block_size = forest.children.ravel(), max(_MAX_BLOCK_NODES // len(roots), 1)
    sums = np.empty(len(table))
    for start in range(0, len(table), block_size):
        block = table[start : start + block_size]
        cells, offsets = block.ravel(), np.arange(len(block)) * block.shape[1]
        nodes = np.repeat(roots[:, None], len(block), axis=1)
        for count in active_counts:
            active_nodes = nodes[:count]
            goes_right = cells.take(forest.feature.take(active_nodes) + offsets) > forest.threshold.take(active_nodes)
            nodes[:count] = children.take(2 * active_nodes + goes_right)
        # Unlike `sum`, `cumsum` adds in the same order for any number of rows.
        sums[start : start + block_size] = forest.value.take(nodes[inverse_order]).cumsum(axis=0, dtype=float)[-1]
    return sums


class _Level(NamedTuple):
    """The splits at one depth of a group of trees, sorted by tree."""

    sources: np.ndarray  # indices into the children of the previous level: all left ones, then all right ones
    conditions: np.ndarray  # indices into the distinct pairs of feature and threshold
    trees: np.ndarray  # those that have a split at this depth
    starts: np.ndarray  # the index of the first split of each of `trees`


@dataclass(frozen=True, repr=False)
class BitSlicedTrees:
    """Shallow trees that are evaluated on bit sets of rows, so that one integer operation handles 64 rows.

    The rows that reach a split's right child are those that reach the split and meet its condition. Their union over
    the splits at one depth is one bit of each row's path, which indexes the tree's leaf values.
    """

    cuts: dict[int, np.ndarray]  # the sorted thresholds of each feature
    groups: list[tuple[list[_Level], np.ndarray]]  # the levels, and the (trees, paths) leaf values

    @classmethod
    def from_forest(cls, forest: Forest) -> Self | None:
        """Return `forest` in this form, or None if it is too deep or has no split."""
        if not 0 < forest.depths.max() <= _MAX_SLICED_DEPTH:
            return None
        is_split = forest.children[:, 0] != np.arange(len(forest.children))
        cuts: dict[int, np.ndarray] = {}
        conditions, condition_count = np.zeros(len(is_split), np.intp), 0
        for feature in np.unique(forest.feature[is_split]).tolist():
            splits = is_split & (forest.feature == feature)
            cuts[feature], cut_indices = np.unique(forest.threshold[splits], return_inverse=True)
            conditions[splits] = condition_count + cut_indices
            condition_count += len(cuts[feature])
        root_groups = np.array_split(forest.roots, -(-len(forest.roots) // _TREES_PER_GROUP))
        return cls(cuts, [_build_group(forest, roots, conditions) for roots in root_groups])

    def sum_trees(self, table: np.ndarray) -> np.ndarray:
        """Return the sum of the trees for each row of `table`, bit-identical to `traverse_trees`."""
        columns = np.pad(table, ((0, -len(table) % 64), (0, 0))).T
        meets_condition = np.vstack([_pack_comparisons(columns[feature], cuts) for feature, cuts in self.cuts.items()])
        sums = np.zeros(columns.shape[1])
        for levels, values in self.groups:
            paths = _compute_paths(levels, len(values), meets_condition)
            terms = values.take(paths + np.arange(0, values.size, values.shape[1])[:, None])
            terms[0] += sums
            sums = terms.sum(axis=0)  # Along this axis, NumPy adds the trees in order.
        return sums[: len(table)]


def _build_group(forest: Forest, roots: np.ndarray, conditions: np.ndarray) -> tuple[list[_Level], np.ndarray]:
    """Return the levels and leaf values of the trees at `roots`, given each node's index in `conditions`."""
    levels: list[_Level] = []
    max_depth = int(forest.depths.max())
    values = np.zeros((len(roots), 2**max_depth))
    nodes, trees, paths = roots, np.arange(len(roots)), np.zeros(len(roots), np.intp)
    for depth in range(max_depth):
        values[trees, paths] = forest.value[nodes]  # A split's left child overwrites its value.
        splits = np.flatnonzero(forest.children[nodes, 0] != nodes)
        if not len(splits):
            break
        sources = splits[np.argsort(trees[splits], kind="stable")]
        nodes, trees, paths = nodes[sources], trees[sources], paths[sources]
        levels.append(_Level(sources, conditions[nodes], *np.unique(trees, return_index=True)))
        nodes, trees, paths = forest.children[nodes].T.ravel(), np.r_[trees, trees], np.r_[paths, paths | 1 << depth]
    values[trees, paths] = forest.value[nodes]
    return levels, values


def _pack_comparisons(column: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return (cuts, rows / 64) bit sets of the rows whose value in `column` is above each of the sorted `cuts`."""
    dtype = np.min_scalar_type(len(cuts))  # Small integers are compared several times faster than floats.
    is_above = np.searchsorted(cuts, column).astype(dtype) > np.arange(len(cuts), dtype=dtype)[:, None]
    return np.packbits(is_above, axis=1).view(np.uint64)


def _compute_paths(levels: list[_Level], tree_count: int, meets_condition: np.ndarray) -> np.ndarray:
    """Return (trees, rows) bytes, in which bit d is set if the row goes right at depth d."""
    word_count = meets_condition.shape[1]
    children = np.full((tree_count, word_count), ~np.uint64(0))  # Every row reaches the roots.
    paths = np.zeros((tree_count, 8 * word_count), np.uint64)
    for depth, level in enumerate(levels):
        reached = children.take(level.sources, axis=0)
        children = np.empty((2 * len(reached), word_count), np.uint64)
        right = np.bitwise_and(reached, meets_condition.take(level.conditions, axis=0), out=children[len(reached) :])
        np.bitwise_xor(reached, right, out=children[: len(reached)])
        goes_right = np.zeros((tree_count, word_count), np.uint64)
        goes_right[level.trees] = np.bitwise_or.reduceat(right, level.starts)
        path_bits = np.unpackbits(goes_right.view(np.uint8), axis=1).view(np.uint64)
        paths |= np.left_shift(path_bits, depth, out=path_bits)
    return paths.view(np.uint8)
