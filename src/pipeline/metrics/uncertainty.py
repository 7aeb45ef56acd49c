"""Sampling uncertainty of scores: a paired bootstrap for differences, and standard errors for single scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.metrics.definitions import RMSE, Metric, Weights, take_weights

MIN_GROUPS = 5  # A bootstrap of fewer groups is unreliable.
_RESAMPLE_COUNT = 2_000
_MAX_GROUPS = 1_000  # More are pooled at random, which keeps them independent.


@dataclass(frozen=True)
class Gain:
    """A relative reduction of the metric. Each bound holds with one-sided confidence."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} (interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True, repr=False)
class ScoringSet:
    """The targets, groups, weights and metric with which predictions are scored."""

    y: np.ndarray
    groups: np.ndarray  # Rows of one group are not independent, so they are resampled together.
    weights: Weights = None
    metric: Metric = RMSE

    def __len__(self) -> int:
        return len(self.y)

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    def take(self, rows: np.ndarray) -> ScoringSet:
        return ScoringSet(self.y[rows], self.groups[rows], take_weights(self.weights, rows), self.metric)

    def concatenate(self, other: ScoringSet) -> ScoringSet:
        weights = None if self.weights is None else np.r_[self.weights, other.weights]
        return ScoringSet(np.r_[self.y, other.y], np.r_[self.groups, other.groups], weights, self.metric)

    def score(self, predictions: np.ndarray) -> float:
        return self.metric.score(self.y, predictions, self.weights)

    def bootstrap_scores(self, model_predictions: Sequence[np.ndarray]) -> np.ndarray:
        """Return (resamples, models) scores of `model_predictions`. All models share the same resamples."""
        group_indices = np.unique(self.groups, return_inverse=True)[1] % _MAX_GROUPS
        weights = np.ones(len(self)) if self.weights is None else self.weights
        sizes = np.bincount(group_indices, weights)
        draws = np.random.default_rng(0).integers(len(sizes), size=(_RESAMPLE_COUNT, len(sizes)))
        losses = [
            np.bincount(group_indices, weights * self.metric.compute_losses(self.y, predictions))
            for predictions in model_predictions
        ]
        totals = np.array([group_losses[draws].sum(axis=1) for group_losses in losses])
        return self.metric.aggregate_loss(totals / sizes[draws].sum(axis=1)).T

    def compute_gain(self, old: np.ndarray, new: np.ndarray, confidence: float = 0.95) -> Gain:
        """Return the gain of the predictions `new` over `old`, with bootstrap bounds at `confidence`."""
        gains = _compute_relative_reduction(*self.bootstrap_scores([old, new]).T)
        low, high = np.quantile(gains, [1 - confidence, confidence])
        value = _compute_relative_reduction(np.array(self.score(old)), np.array(self.score(new)))
        return Gain(float(value), float(low), float(high))


def _compute_relative_reduction(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    # The floor keeps the ratio finite where the old model is perfect.
    return (before - after) / np.maximum(before, after * 1e-6 + 1e-300)


class Estimate(NamedTuple):
    value: float
    standard_error: float | None  # None if there are fewer than `MIN_GROUPS` groups


def estimate_mean(values: np.ndarray, targets: ScoringSet) -> Estimate:
    """Return the mean of `values`, weighted and grouped as in `targets`, with its cluster-robust standard error."""
    weights = np.ones(len(values)) if targets.weights is None else targets.weights
    mean = float(np.average(values, weights=weights))
    group_deviations = (
        np.bincount(np.unique(targets.groups, return_inverse=True)[1], weights * (values - mean)) / weights.sum()
    )
    group_count = len(group_deviations)
    return Estimate(
        mean,
        float(np.linalg.norm(group_deviations) * (group_count / (group_count - 1)) ** 0.5)
        if group_count >= MIN_GROUPS
        else None,
    )


def estimate_score(predictions: np.ndarray, targets: ScoringSet) -> Estimate:
    """Return the score of `predictions` on `targets`. The standard error of a root metric uses the delta method."""
    mean, error = estimate_mean(targets.metric.compute_losses(targets.y, predictions), targets)
    score = targets.score(predictions)
    return Estimate(score, error / (2 * score) if error and mean and targets.metric.root else error)
