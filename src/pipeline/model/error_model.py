"""A small model of each row's expected prediction error, below and above the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.schema import Values, take_rows
from pipeline.model.encoded import SeriesContext
from pipeline.model.features import Derivation
from pipeline.model.levels import Levels
from pipeline.model.predictors import Trees, build_tree_table
from pipeline.utils.serialization import Stored

_MIN_TAIL_FACTOR = 0.15  # A boosted quantile can reach zero, which would give a zero-width tail.
_MISSING_SENTINEL = -1e30  # below every number, so that a split can isolate missing values


@dataclass(frozen=True, repr=False)
class PointPredictions:
    """The `values` of some rows, and a model's `predictions` for them."""

    values: Values
    predictions: np.ndarray
    disagreement: np.ndarray | None = None  # the networks' prediction minus the blend's, in a mixed blend
    series: SeriesContext | None = None

    def take(self, rows: np.ndarray) -> PointPredictions:
        disagreement = None if self.disagreement is None else self.disagreement[rows]
        series = self.series.take(rows) if self.series else None
        return PointPredictions(take_rows(self.values, rows), self.predictions[rows], disagreement, series)


def compute_disagreement(
    blend: np.ndarray, terms: Sequence[np.ndarray], network_weights: Mapping[int, float]
) -> np.ndarray | None:
    """Return the networks' prediction minus `blend`, or None unless `terms` come from networks and other models.

    `network_weights` maps the index of each network in `terms` to the weight that its term is already multiplied by.
    """
    if not 0 < len(network_weights) < len(terms):
        return None
    return sum(terms[index] for index in network_weights) / sum(network_weights.values()) - blend


class ErrorInputs(Stored):
    """The error model's features. They use the raw columns, so they stay valid when a refit learns new features."""

    derivation: Derivation  # of numbers and dates
    levels: dict[str, Levels]
    usual_disagreement: float  # the fill value for a model that is not a blend

    def compute_numeric_inputs(self, rows: PointPredictions, expected_error: np.ndarray) -> np.ndarray:
        """Return (rows, numbers): the prediction, the relative disagreement, and the numeric features of `rows`."""
        derived = [numbers for _, numbers in self.derivation.derive(rows.values)]
        if rows.disagreement is None:
            disagreement = np.full(len(expected_error), self.usual_disagreement)
        else:
            disagreement = np.abs(rows.disagreement) / expected_error
        # Rounding hides the last bits of predictions, which may vary with the batch.
        columns = [rows.predictions, disagreement.astype(np.float32), *derived]
        return np.nan_to_num(np.array(columns, float).T, nan=_MISSING_SENTINEL)

    def encode_categories(self, rows: PointPredictions) -> list[np.ndarray]:
        return [np.maximum(levels.encode(rows.values[name]), 0) for name, levels in self.levels.items()]


class ErrorModel(Stored):
    inputs: ErrorInputs
    size: Trees  # the logarithm of the absolute error, in units of the expected error at that prediction
    tails: tuple[Trees, Trees] | None  # the lengths of the lower and upper tails, in units of `size`

    def predict_factors(self, rows: PointPredictions, expected_error: np.ndarray) -> np.ndarray:
        """Return (2, rows): the multipliers of `expected_error` below and above each prediction in `rows`."""
        table = self.build_table(rows, expected_error)
        return self.predict_error_magnitudes(table) * self.compute_tail_factors(table)

    def build_table(self, rows: PointPredictions, expected_error: np.ndarray) -> np.ndarray:
        return build_tree_table(
            self.inputs.compute_numeric_inputs(rows, expected_error),
            self.inputs.encode_categories(rows),
            self.size.level_values,
        )

    def predict_error_magnitudes(self, table: np.ndarray) -> np.ndarray:
        return np.exp(self.size.predict_table(table))

    def compute_tail_factors(self, table: np.ndarray) -> np.ndarray:
        if self.tails is None:
            return np.ones((2, len(table)))
        return np.maximum([tail.predict_table(table) for tail in self.tails], _MIN_TAIL_FACTOR)
