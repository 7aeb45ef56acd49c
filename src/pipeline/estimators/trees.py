"""Code shared by the tree families: target encoding, and conversion of scikit-learn's trees to arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sklearn

from pipeline.errors import PipelineError
from pipeline.metrics.definitions import take_weights
from pipeline.model.predictors import LinearStart, Trees, build_tree_table
from pipeline.preprocessing.monotone import Directions
from pipeline.preprocessing.prepared import Examples
from pipeline.preprocessing.target_encoding import assign_encoding_folds, compute_category_means

VERIFICATION_ROW_COUNT = 32
_LEVEL_PRIOR_ROWS = 10  # A level's mean is shrunk as if it had this many more rows at the overall mean.
_MAX_IN_SAMPLE_LEVELS = 32  # With more, a row's own target would leak through its level's mean.
_INNER_FOLDS = 5


class Nodes(NamedTuple):
    """One tree, as arrays over its nodes."""

    is_leaf: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray


def build_training_table(train: Examples, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the table that trees are fitted on, and the target encoding of each categorical column by code.

    In the table, a high-cardinality column is cross-fitted; it is 0 if all rows are in one inner fold.
    """
    x, all_rows = train.x, np.arange(len(train))

    def encode_column(column: int, rows: np.ndarray) -> np.ndarray:
        codes, weights = x.codes[rows, column], take_weights(train.weights, rows)
        return compute_category_means(codes, train.y[rows], _LEVEL_PRIOR_ROWS, x.levels[column] + 1, weights)

    level_values = [encode_column(column, all_rows) for column in range(len(x.levels))]
    table = build_tree_table(x.numbers, x.codes.T, level_values)
    cross_fitted = [column for column, level_count in enumerate(x.levels) if level_count > _MAX_IN_SAMPLE_LEVELS]
    if not cross_fitted:
        return table, level_values
    folds = assign_encoding_folds(train.groups, train.times, _INNER_FOLDS, seed)
    for fold in np.unique(folds):
        train_rows, query_rows = all_rows[folds != fold], all_rows[folds == fold]
        for column in cross_fitted:
            values = encode_column(column, train_rows)[x.codes[query_rows, column]] if len(train_rows) else 0.0
            table[query_rows, x.numbers.shape[1] + column] = values
    return table, level_values


def get_table_directions(train: Examples) -> Directions:
    """Return scikit-learn's `monotonic_cst` for the table of `train`, in which the categories are free."""
    return None if train.directions is None else np.pad(train.directions, (0, len(train.x.levels)))


def compute_standardization(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each column of `table`; a constant column has scale 1."""
    return table.mean(axis=0), np.where(np.ptp(table, axis=0) > 0, table.std(axis=0), 1.0)


def concatenate_trees(
    trees: Sequence[Nodes],
    depths: list[int],
    start: float,
    level_values: list[np.ndarray],
    linear_start: LinearStart | None = None,
) -> Trees:
    """Return one predictor for the sum of `trees` and `start`."""
    sizes = np.array([len(tree.is_leaf) for tree in trees])
    roots = np.cumsum(sizes) - sizes
    nodes = Nodes(*(np.concatenate(field) for field in zip(*trees, strict=True)))
    children = np.stack([nodes.left, nodes.right], axis=1) + np.repeat(roots, sizes)[:, None]
    node_indices = np.arange(sizes.sum())[:, None]
    cuts, threshold = np.unique(np.where(nodes.is_leaf, 0.0, nodes.threshold), return_inverse=True)
    return Trees(
        level_values=level_values,
        roots=roots.astype(np.int32),
        depths=np.array(depths, np.uint8),
        feature=_downcast_indices(np.where(nodes.is_leaf, 0, nodes.feature)),
        threshold=_downcast_indices(threshold),
        children=_downcast_indices(np.where(nodes.is_leaf[:, None], node_indices, children)),
        # An unscaled target can put the values outside the range of float32.
        value=nodes.value.astype(np.float32 if 1e-20 < np.abs(nodes.value).max() < 1e30 else float),
        start=start,
        cuts=cuts,
        linear_start=linear_start,
    )


def _downcast_indices(indices: np.ndarray) -> np.ndarray:
    return indices.astype(np.min_scalar_type(indices.max()))


def make_tree_layout_error() -> PipelineError:
    return PipelineError(
        f"The tree layout of scikit-learn {sklearn.__version__} is not supported. Install the version in "
        "constraints.txt, or exclude boosting from `baselines`."
    )
