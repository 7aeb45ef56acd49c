"""Validation of the scikit-learn trees in a loaded estimator.

scikit-learn follows node indices without bounds checks, so an invalid index crashes the process or loops forever.
Classes are matched by name, because a stored model does not import scikit-learn unless it contains an estimator.
"""

import gc
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pipeline.utils.serialization import UnreadableError

_LEAF_CHILD = -1
_BITSET_WORD_COUNT = 8  # of 32 bits, for 256 categories
_OPAQUE_TYPES = (str, bytes, int, float, type, ModuleType, FunctionType, BuiltinFunctionType)


def validate_trees(estimator: Any) -> None:
    """Raise UnreadableError if a tree reachable from `estimator` has a child, feature or bitset index out of range."""
    # Each entry is a value, and the consecutive estimators above it that pass it their input without a check.
    stack: list[tuple[Any, tuple[Any, ...]]] = [(estimator, ())]
    visited: set[tuple[int, ...]] = set()
    while stack:
        value, parent_estimators = stack.pop()
        if isinstance(value, _OPAQUE_TYPES) or (key := (id(value), *map(id, parent_estimators))) in visited:
            continue
        visited.add(key)
        if _is_instance(value, "Tree"):
            _validate_decision_tree(value, parent_estimators)
        elif _is_instance(value, "TreePredictor"):
            _validate_histogram_tree(value, parent_estimators)
        else:
            if hasattr(value, "fit"):
                ensembles = (
                    owner for owner in parent_estimators if _is_instance(owner, "BaseEnsemble") and owner is not value
                )
                parent_estimators = (*ensembles, value) if _is_instance(value, "BaseDecisionTree") else (value,)
            stack += ((child, parent_estimators) for child in _get_children(value))


def _is_instance(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name and base.__module__.startswith("sklearn.") for base in type(value).__mro__)


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    return gc.get_referents(value)


def _get_feature_count(parent_estimators: tuple[Any, ...]) -> int:
    """Return the input width that `owners` enforce: 0 if one of them declares none, and so accepts any width."""
    counts = [getattr(owner, "n_features_in_", 0) for owner in parent_estimators]
    return min((int(count) if isinstance(count, int | np.integer) else 0 for count in counts), default=0)


def _validate_decision_tree(tree: Any, parent_estimators: tuple[Any, ...]) -> None:
    _check_condition(0 < tree.node_count <= tree.capacity, f"node_count is {tree.node_count}")
    _check_condition(tree.n_outputs > 0 and tree.max_n_classes > 0, "its nodes have no values")
    is_split = tree.children_left != _LEAF_CHILD
    feature_count = min(tree.n_features, _get_feature_count(parent_estimators))
    _validate_splits(is_split, tree.children_left, tree.children_right, tree.feature, feature_count)


def _validate_histogram_tree(tree: Any, parent_estimators: tuple[Any, ...]) -> None:
    nodes = tree.nodes
    _check_condition(nodes.ndim == 1 and len(nodes) > 0, f"nodes has shape {nodes.shape}")
    is_split = nodes["is_leaf"] == 0
    _validate_splits(
        is_split, nodes["left"], nodes["right"], nodes["feature_idx"], _get_feature_count(parent_estimators)
    )
    if len(categorical := nodes[is_split & (nodes["is_categorical"] != 0)]):
        for bitsets in (tree.raw_left_cat_bitsets, tree.binned_left_cat_bitsets):
            _check_condition(bitsets.shape[1:] == (_BITSET_WORD_COUNT,), f"its bitsets have shape {bitsets.shape}")
            _check_condition(categorical["bitset_idx"].max() < len(bitsets), "a bitset index is out of range")
        categorical_features = np.flatnonzero(
            getattr(getattr(parent_estimators[-1], "_bin_mapper", None), "is_categorical_", [])
        )
        _check_condition(
            np.isin(categorical["feature_idx"], categorical_features).all(), "a numeric feature has a bitset"
        )


def _validate_splits(
    is_split: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, feature_count: int
) -> None:
    """scikit-learn stores a child after its parent; requiring that order also rules out cycles."""
    parents = np.flatnonzero(is_split)
    for children in (left[parents], right[parents]):
        _check_condition(((parents < children) & (children < len(is_split))).all(), "a child index is out of range")
    is_valid = (features[parents] >= 0) & (features[parents] < feature_count)
    _check_condition(is_valid.all(), f"a feature index is out of range for {feature_count} features")


def _check_condition(condition: bool | np.bool_, cause: str) -> None:
    if not condition:
        raise UnreadableError(f"The model contains an invalid tree: {cause}. Restore it from a backup, or retrain it.")
