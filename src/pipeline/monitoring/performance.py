"""A model version's errors on new rows, compared with its test metrics."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.metrics.definitions import RMSE, Metric, is_covered
from pipeline.model.serialization import Record
from pipeline.utils.formatting import format_number

MIN_ROWS = 20
_Z_THRESHOLD = 3.0
# Minimum effect sizes: a smaller change raises no alert, even if it is statistically significant.
_MIN_LOG_INCREASE, _MIN_COVERAGE_DROP = math.log(1.15), 0.05
# Upper bounds of the tolerance for the variation between test periods.
_MAX_PERIOD_LOG_INCREASE, _MAX_PERIOD_DROP = math.log(2), 0.2


@dataclass(frozen=True)
class ErrorSums:
    """Weighted sums over rows, so that a source of any size can be evaluated in chunks."""

    rows: int = 0
    weight: float = 0.0
    squared_weight: float = 0.0
    loss: float = 0.0
    squared_loss: float = 0.0
    squared_error: float = 0.0
    interval_weight: float = 0.0  # of the rows that have an interval
    covered_weight: float = 0.0

    @classmethod
    def from_predictions(cls, metric: Metric, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> ErrorSums:
        """Return the sums for `outputs` of shape (3, rows): predictions, then lower and upper bounds or NaN."""
        predictions, lower, upper = outputs
        losses = metric.compute_losses(y, predictions)
        terms = (
            1,
            weights,
            losses,
            losses**2,
            RMSE.compute_losses(y, predictions),
            lower <= upper,
            is_covered(y, lower, upper),
        )
        return cls(len(y), *(float(np.sum(weights * term)) for term in terms))

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def rmse(self) -> float | None:
        return float(RMSE.aggregate_loss(np.array(self.squared_error / self.weight))) if self.rows else None

    @property
    def coverage(self) -> float | None:
        return self.covered_weight / self.interval_weight if self.interval_weight else None


@dataclass(frozen=True, repr=False)
class Performance:
    """The errors of one model version on rows that it was not trained on."""

    version: int | None  # None for predictions that the monitored version computes in this run
    record: Record
    sums: ErrorSums

    @property
    def metric(self) -> Metric:
        return self.record.get_metric()

    @property
    def score(self) -> float:
        return float(self.metric.aggregate_loss(np.array(self.sums.loss / self.sums.weight)))

    @property
    def expected_score(self) -> float:
        """The test score, or the cross-validated score if the version had no test rows."""
        metrics, name = self.record.metrics, self.record.metric
        return metrics.get(f"test_{name}", metrics[f"cv_{name}"])

    @property
    def has_test_rows(self) -> bool:
        return f"test_{self.record.metric}" in self.record.metrics

    @property
    def expected_coverage(self) -> float:
        """The coverage on the test rows, or the nominal level if the version had none."""
        return self.record.metrics.get("test_coverage", DEFAULT_LEVEL)

    @property
    def degraded(self) -> bool:
        return self.sums.rows >= MIN_ROWS and (self._has_error_increased() or self._has_coverage_decreased())

    def __str__(self) -> str:
        prefix = "" if self.version is None else f"Version {self.version}: "
        current, reference = f"{self.metric.label} is {format_number(self.score)}", format_number(self.expected_score)
        if self.sums.coverage is not None:
            current += f" and intervals cover {self.sums.coverage:.0%}"
            reference += f"{' and' if self.has_test_rows else '; nominal coverage:'} {self.expected_coverage:.0%}"
        source = "its test" if self.has_test_rows else "cross-validation"
        return f"{prefix}{current} on {self.sums.rows:,} rows (in {source}: {reference})."

    def _compute_sampling_variance(self) -> float:
        """Return the variance of the difference between a mean over the new rows and one over the test rows.

        The result assumes a variance of 1 per row.
        """
        held_out = self.record.held_out
        test_row_count = len(held_out.ids) if held_out else len(self.record.footprints[0].hashes) / 4
        return self.sums.squared_weight / self.sums.weight**2 + 1 / test_row_count

    def _has_error_increased(self) -> bool:
        sums, held_out = self.sums, self.record.held_out
        if self.score <= max(self.expected_score, 1e-9 * np.abs(self.record.prediction_profile.edges).max()):
            return False
        # The standard error of a log mean scales with the coefficient of variation; a square root halves it.
        relative_variance = max(sums.squared_loss * sums.weight / sums.loss**2 - 1, 0)
        standard_error = math.sqrt(relative_variance * self._compute_sampling_variance()) / (
            2 if self.metric.root else 1
        )
        period_tolerance = min(2 * held_out.score_spread, _MAX_PERIOD_LOG_INCREASE) if held_out else 0.0
        tolerance = max(math.hypot(_Z_THRESHOLD * standard_error, period_tolerance), _MIN_LOG_INCREASE)
        return self.score > self.expected_score * math.exp(tolerance)

    def _has_coverage_decreased(self) -> bool:
        held_out, expected = self.record.held_out, min(self.expected_coverage, DEFAULT_LEVEL)
        standard_error = math.sqrt(expected * (1 - expected) * self._compute_sampling_variance())
        period_tolerance = min(2 * held_out.coverage_spread, _MAX_PERIOD_DROP) if held_out else 0.0
        tolerance = max(math.hypot(_Z_THRESHOLD * standard_error, period_tolerance), _MIN_COVERAGE_DROP)
        return self.sums.coverage is not None and self.sums.coverage < expected - tolerance
