"""Fitted predictors stored as arrays, so that they do not depend on the version of the library that fitted them.

Each maps encoded rows to (outputs, rows) on the target's fitted scale.
"""

import threading
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, SerializeAsAny, ValidationInfo

from pipeline.errors import EstimatorError
from pipeline.model.encoded import Encoded
from pipeline.model.estimator_files import from_skops, to_skops
from pipeline.model.network import Scorer
from pipeline.model.network_shape import Shape
from pipeline.model.scaling import Scaler
from pipeline.model.tree_scoring import BitSlicedTrees, Forest, traverse_trees
from pipeline.utils.serialization import Array, Stored, deserialize_array, serialize_array
from pipeline.utils.threads import map_row_blocks

_MIN_SLICED_ROWS = 256  # On fewer, traversal is as fast, and needs no preparation.
_ESTIMATOR_LOCK = threading.RLock()  # Row blocks are scored in threads, and a user's `predict` may not be thread-safe.


class Linear(Stored):
    kind: Literal["linear"] = "linear"
    coefficients: Array  # for the numbers, then the one-hot columns
    intercept: float
    derived: bool = False  # whether the numbers include the derived features

    def predict(self, rows: Encoded) -> np.ndarray:
        numbers = (rows if self.derived else rows.select_base_features()).numbers
        of_numbers, of_levels = np.split(self.coefficients, [numbers.shape[1]])
        level_terms = np.append(of_levels, 0.0).take(rows.to_one_hot_indices())
        return (np.einsum("rf,f->r", numbers, of_numbers) + level_terms.sum(axis=1) + self.intercept)[None]


class LinearStart(Stored):
    """The initial linear prediction of boosting. Trees cannot correct extrapolation, so it is clipped."""

    linear: Linear
    lowest: float
    highest: float

    def predict(self, rows: Encoded) -> np.ndarray:
        return np.nan_to_num(self.linear.predict(rows)[0]).clip(self.lowest, self.highest)


class Trees(Stored):
    """A sum of trees whose nodes are stored in shared arrays. A leaf is its own child."""

    kind: Literal["trees"] = "trees"
    level_values: list[Array]  # for each category, the target encoding of each code
    roots: Array
    depths: Array
    feature: Array
    threshold: Array  # or, if `cuts` is set, indices into `cuts`
    children: Array  # (nodes, 2)
    value: Array
    start: float
    cuts: Array | None = None  # the distinct thresholds
    linear_start: LinearStart | None = None

    def predict(self, rows: Encoded) -> np.ndarray:
        sums = self.predict_table(build_tree_table(rows.numbers, rows.codes.T, self.level_values))
        return (sums + self.linear_start.predict(rows) if self.linear_start else sums)[None]

    def predict_table(self, table: np.ndarray) -> np.ndarray:
        """Return the sum of the trees and `start` for each row of `table`, without `linear_start`."""
        sliced = self._sliced_trees if len(table) >= _MIN_SLICED_ROWS else None
        return map_row_blocks(sliced.sum_trees if sliced else partial(traverse_trees, self._nodes), table) + self.start

    @cached_property
    def _nodes(self) -> Forest:
        return Forest(
            roots=self.roots.astype(np.intp),
            depths=self.depths,
            feature=self.feature.astype(np.intp),
            threshold=self.threshold if self.cuts is None else self.cuts[self.threshold],
            children=self.children.astype(np.intp),
            value=self.value,
        )

    @cached_property
    def _sliced_trees(self) -> BitSlicedTrees | None:
        return BitSlicedTrees.from_forest(self._nodes)


def build_tree_table(numbers: np.ndarray, codes: Iterable[np.ndarray], level_values: list[np.ndarray]) -> np.ndarray:
    """Return the (rows, columns) `numbers`, then each category's (rows,) `codes` mapped through its `level_values`."""
    categories = [values[column, None] for values, column in zip(level_values, codes, strict=True)]
    table = np.empty((len(numbers), numbers.shape[1] + len(categories)))  # row-major, which `numbers` may not be
    return np.concatenate([numbers, *categories], axis=1, out=table)


class Networks(Stored):
    """An ensemble of networks, with one output for each."""

    kind: Literal["networks"] = "networks"
    scaler: Scaler
    shapes: list[Shape]
    weights: list[Array]  # for each shape, (networks, weights) float16 or float32

    @cached_property
    def _scorers(self) -> list[Scorer]:
        return [Scorer(shape, flat) for shape, flat in zip(self.shapes, self.weights, strict=True)]

    def predict(self, rows: Encoded) -> np.ndarray:
        inputs = self.scaler.build_inputs(rows)
        return np.vstack([scorer.predict(*inputs) for scorer in self._scorers])


class NaiveForecast(Stored):
    """The last known target of a row's series or, if `is_seasonal`, the last one at the row's phase."""

    kind: Literal["naive"] = "naive"
    is_seasonal: bool

    def predict(self, rows: Encoded) -> np.ndarray:
        assert rows.series is not None
        return (rows.series.seasonal_naive if self.is_seasonal else rows.series.naive)[None]


def _serialize_estimator(estimator: Any, info: SerializationInfo) -> str:
    return serialize_array(np.frombuffer(to_skops(estimator), np.uint8), info)


def _deserialize_estimator(value: Any, info: ValidationInfo) -> Any:
    return from_skops(deserialize_array(value, info).tobytes()) if isinstance(value, str) else value


class CustomEstimator(Stored):
    """A user's regressor, fitted on the tree table. It requires its library at inference."""

    kind: Literal["estimator"] = "estimator"
    name: str = "custom"
    estimator: Annotated[Any, PlainValidator(_deserialize_estimator), PlainSerializer(_serialize_estimator)]
    level_values: list[Array]
    centre: Array
    spread: Array
    column_names: list[str] | None = None  # If set, it takes a frame of these columns, which are the base features.

    def convert_table(self, table: np.ndarray) -> np.ndarray | pd.DataFrame:
        """Return the tree table `table` as the estimator takes it: as a frame, or else standardized."""
        if self.column_names is None:
            return (table - self.centre) / self.spread
        return pd.DataFrame(table, columns=self.column_names)

    def predict(self, rows: Encoded) -> np.ndarray:
        if not len(rows):  # scikit-learn rejects an empty table.
            return np.empty((1, 0))
        rows = rows if self.column_names is None else rows.select_base_features()
        table = self.convert_table(build_tree_table(rows.numbers, rows.codes.T, self.level_values))
        try:
            with _ESTIMATOR_LOCK:
                predictions = np.asarray(self.estimator.predict(table), float).reshape(1, len(rows))
        except Exception as error:
            raise EstimatorError(self.name, f"failed to predict: {type(error).__name__}: {error}") from error
        if not np.isfinite(predictions).all():
            raise EstimatorError(self.name, "returned NaN or infinite predictions")
        return predictions


# Without SerializeAsAny, pydantic tries a union member with a cached property twice, and stores its arrays twice.
Predictor = Annotated[
    Linear | Trees | Networks | NaiveForecast | CustomEstimator, Field(discriminator="kind"), SerializeAsAny()
]
