"""Shapley values of the input columns, computed against stored background rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pipeline.data.schema import Values
from pipeline.utils.cancellation import raise_if_cancelled
from pipeline.utils.serialization import Array, Stored

Predict = Callable[[Values], np.ndarray]

_MAX_BLOCK_CELLS = 1_000_000  # of the mixed rows; bounds the memory for any row count and column count
_MAX_PREDICTED_ROWS = 16_384  # between two checks for cancellation


class Background(Stored):
    """A representative sample of training rows, which supplies the values of columns outside a coalition."""

    numbers: dict[str, Array]
    dates: dict[str, list[str]]
    labels: dict[str, list[str | None]]  # of categories and texts

    @classmethod
    def from_values(cls, values: Values) -> Self:
        """Return `values` in their stored form, grouped by dtype."""
        numbers, dates, strings = (
            {name: column for name, column in values.items() if column.dtype.kind == kind} for kind in "fMO"
        )
        return cls(
            numbers=numbers,
            dates={name: np.datetime_as_string(column).tolist() for name, column in dates.items()},
            labels={name: np.where(pd.isna(column), None, column).tolist() for name, column in strings.items()},
        )

    @cached_property
    def values(self) -> Values:
        dates = {name: np.array(column, "datetime64[us]") for name, column in self.dates.items()}
        return self.numbers | dates | {name: np.array(column, object) for name, column in self.labels.items()}


def compute_shapley_values(predict: Predict, rows: Values, background: Values) -> tuple[float, np.ndarray]:
    """Return the mean prediction of `background`, and the (rows, columns) Shapley values of `rows`.

    A path turns a background row into the explained row one column at a time, and attributes each change of the
    prediction to that column. Every background row has two paths: a random permutation and its reverse. The pair is
    exact for pairwise interactions; the error of higher orders averages out, since the permutations are independent.
    """
    background_predictions, row_predictions = predict(background), predict(rows)
    column_count = len(rows)
    # The same orders for every row and call, so that results repeat and do not depend on the batch.
    permutations = np.argsort(
        np.random.RandomState(0).random_sample((len(background_predictions), column_count)), axis=1
    )
    orders, origins = (
        np.vstack([permutations, permutations[:, ::-1]]),
        np.tile(np.arange(len(background_predictions)), 2),
    )
    effects = np.empty((len(row_predictions), column_count))
    block_size = max(_MAX_BLOCK_CELLS // (orders.size * column_count), 1)
    for start in range(0, len(row_predictions), block_size):
        block = slice(start, start + block_size)
        block_rows = {name: column[block] for name, column in rows.items()}
        path_predictions = _predict_paths(
            predict, block_rows, background, orders, origins, background_predictions, row_predictions[block]
        )
        effects[block] = np.take_along_axis(np.diff(path_predictions), np.argsort(orders)[None], axis=2).mean(axis=1)
    return float(background_predictions.mean()), effects


def _predict_paths(
    predict: Predict,
    rows: Values,
    background: Values,
    orders: np.ndarray,
    origins: np.ndarray,
    background_predictions: np.ndarray,
    row_predictions: np.ndarray,
) -> np.ndarray:
    """Return the (rows, paths, 1 + columns) predictions along the paths.

    `orders` is (paths, columns), and `origins` is the index of each path's background row.
    """
    differs = np.stack([_compute_difference_mask(rows[name], background[name]) for name in rows], axis=2)
    changes = differs[:, origins[:, None], orders]
    # Only a step that changes a cell needs a prediction, and the last such step arrives at the row itself.
    is_complete = changes.cumsum(axis=2) == changes.sum(axis=2, keepdims=True)
    row, path, step = np.nonzero(changes & ~is_complete)
    predictions = np.empty((*changes.shape[:2], 1 + changes.shape[2]))
    predictions[:, :, 0], predictions[:, :, 1:] = background_predictions[origins], row_predictions[:, None, None]
    concatenated = {name: np.concatenate([rows[name], background[name]]) for name in rows}
    column_steps, block_size = np.argsort(orders).T, min(max(_MAX_BLOCK_CELLS // len(rows), 1), _MAX_PREDICTED_ROWS)
    for start in range(0, len(row), block_size):
        raise_if_cancelled()
        block_rows, block_paths, block_steps = (index[start : start + block_size] for index in (row, path, step))
        block_origins = len(row_predictions) + origins[block_paths]
        mixed = {
            name: column[np.where(column_step[block_paths] <= block_steps, block_rows, block_origins)]
            for (name, column), column_step in zip(concatenated.items(), column_steps, strict=True)
        }
        predictions[block_rows, block_paths, 1 + block_steps] = predict(mixed)
    last_change = np.maximum.accumulate(np.where(changes, np.arange(1, predictions.shape[2]), 0), axis=2)
    predictions[:, :, 1:] = np.take_along_axis(predictions, last_change, axis=2)
    return predictions


def _compute_difference_mask(column: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a (len(column), len(others)) mask of unequal pairs. Missing values are equal to each other."""
    codes = pd.factorize(np.concatenate([column, others]))[0]
    return codes[: len(column), None] != codes[len(column) :]
