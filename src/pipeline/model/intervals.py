"""Prediction intervals at any level: split conformal on held-out errors, in units of each row's expected error."""

import numpy as np

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.data.entities import hash_entities
from pipeline.errors import InputError
from pipeline.metrics.definitions import MIN_POISSON_MEAN
from pipeline.model.error_model import ErrorModel, PointPredictions
from pipeline.utils.serialization import Array, Stored

_MIN_FAR_EXPONENT = 0.25


class ErrorGrowth(Stored):
    """The growth of errors with the distance from a series' last known step, as a power of that distance."""

    exponent: float
    horizon_steps: int

    def compute_factors(self, distances: np.ndarray) -> np.ndarray:
        """Return each row's error relative to that at the horizon. Beyond it, where none was measured, it grows."""
        fractions = np.maximum(distances, 1) / self.horizon_steps
        return fractions ** np.where(fractions > 1, max(self.exponent, _MIN_FAR_EXPONENT), self.exponent)


class Intervals(Stored):
    predictions: Array
    errors: Array  # the mean absolute error near each of `predictions`
    error_model: ErrorModel | None  # predicts each row's multiplier of `errors`
    levels: Array  # ascending
    below: Array  # for each level, in units of the row's expected error times its factor
    above: Array
    unseen_entities: UnseenEntityIntervals | None = None
    growth: ErrorGrowth | None = None
    new_series: Intervals | None = None  # for a row whose series has no history

    def get_expected_error(self, predictions: np.ndarray) -> np.ndarray:
        return np.interp(predictions, self.predictions, self.errors)

    def compute_endpoints(
        self, rows: PointPredictions, level: float = DEFAULT_LEVEL, factors: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (2, rows): the lower and upper endpoints at `level`. `factors` override the error model's."""
        self.check_level(level)
        error = self.get_expected_error(rows.predictions)
        if factors is None:
            factors = self.error_model.predict_factors(rows, error) if self.error_model else np.ones((2, 1))
        below, above = (np.interp(level, self.levels, quantiles) for quantiles in (self.below, self.above))
        offsets = np.array([[below], [above]]) * error * factors
        if self.growth and rows.series:
            offsets = offsets * self.growth.compute_factors(rows.series.distances)
        if self.new_series and rows.series and rows.series.is_new.any():
            endpoints = self.new_series.compute_endpoints(rows, min(level, self.new_series.levels[-1]))
            offsets = np.maximum(offsets, np.abs(endpoints - rows.predictions) * rows.series.is_new)
        if self.unseen_entities:
            offsets = np.maximum(offsets, self.unseen_entities.get_offsets(rows, level))
        return rows.predictions + np.array([[-1], [1]]) * offsets

    def check_level(self, level: float) -> None:
        """Raise InputError if `level` is outside (0, 1), or exceeds the highest calibrated level."""
        if not 0 < level < 1:
            raise InputError(f"`level` must be strictly between 0 and 1, such as 0.8; got {level:g}.")
        if len(self.levels) == 1 and level != self.levels[0]:
            raise InputError(f"A model of format 1 supports only `level` 0.9; got {level:g}. Retrain the model.")
        if level > self.levels[-1]:
            raise InputError(
                f"The model had too few held-out rows to calibrate `level` {level:g}. "
                f"Use a level of at most {self.levels[-1]:g}."
            )


class UnseenEntityIntervals(Stored):
    """The intervals of rows whose entity, the value in `column`, the model was not trained on."""

    column: str
    known_hashes: Array  # sorted
    intervals: Intervals

    def get_offsets(self, rows: PointPredictions, level: float) -> np.ndarray:
        """Return (2, rows): the distances from each prediction to its two endpoints; 0 for a known entity."""
        hashes, known_hashes = hash_entities(rows.values[self.column]), self.known_hashes
        is_unseen = np.searchsorted(known_hashes, hashes, "left") == np.searchsorted(known_hashes, hashes, "right")
        endpoints = self.intervals.compute_endpoints(rows, min(level, self.intervals.levels[-1]))
        return np.abs(endpoints - rows.predictions) * is_unseen


def clip_to_bounds(endpoints: np.ndarray, bounds: tuple[float | None, float | None]) -> np.ndarray:
    """Return `endpoints` clipped to `bounds`. A Poisson mean is positive, but a count can be zero."""
    low, high = bounds
    return np.clip(endpoints, 0.0 if low == MIN_POISSON_MEAN else low, high)
