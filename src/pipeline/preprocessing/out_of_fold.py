"""Choices made on out-of-fold predictions, cross-fitted so that they do not bias the score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.metrics.definitions import compute_weighted_quantile
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import SeriesContext
from pipeline.model.target_scale import TargetScale

_MAX_CORRECTION = 3.0  # A larger factor indicates that the model is broken, not biased.
_PRIOR_ROWS = 120  # Weights at a squared distance of 1 from the prior cost as much as this many rows' loss,
_MAX_PRIOR_PENALTY = 0.25  # but at most this fraction of it, so that a clear winner on a small table still wins.
_SERIES_PRIOR_PENALTY = 0.5  # The errors of time series are correlated, so one unusual period could decide the weights.

# Maps each candidate's count in an average to the average's loss after adding each candidate once more.
_LossFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, repr=False)
class OutOfFold:
    """The validation rows of all folds, on which every model of a run is compared."""

    targets: ScoringSet
    fold_indices: np.ndarray
    correct_bias: bool = True
    exposure: np.ndarray | None = None  # If set, outputs are rates and `targets` are totals.
    series: SeriesContext | None = None

    def restore_predictions(self, outputs: np.ndarray, scale: TargetScale) -> tuple[np.ndarray, float]:
        """Return `outputs` in the target's units, with cross-fitted bias correction, and the factor of all folds."""

        def to_target_units(y: np.ndarray | float) -> np.ndarray:
            return scale.to_target_units(y, self.series) * (1.0 if self.exposure is None else self.exposure)

        restored, metric = scale.inverse(outputs), self.targets.metric
        # Least squares already estimates the mean on its own scale, which for RMSLE is the logarithm.
        # Totals over an exposure must balance, though, and the Huber loss or an outlier filter lowers skewed ones.
        is_least_squares = metric.loss.kind == "squared" and scale.transform == "none" and self.exposure is None
        if is_least_squares or metric.name == "rmsle" or not self.correct_bias:
            return to_target_units(restored), 1.0
        is_pinball = metric.loss.kind == "pinball"
        compute_factors = self._compute_quantile_factors if is_pinball else self._compute_mean_factors
        origin = to_target_units(scale.origin)
        factors = compute_factors(self.targets.y - origin, to_target_units(restored) - origin)
        return to_target_units(scale.apply_bias_correction(restored, factors[self.fold_indices])), float(factors[-1])

    def select_ensemble(
        self, candidates: np.ndarray, size: int, prior: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return greedy weights for the (candidates, rows) predictions, and the cross-fitted ensemble predictions.

        The fewer the rows, the closer the weights stay to those of the `prior`.
        """
        folds = [self.fold_indices == fold for fold in np.unique(self.fold_indices)]
        build_factory = self._build_gram_losses if self.targets.metric.name == "rmse" else self._build_metric_losses
        make_loss_function = build_factory(candidates, folds)
        row_penalty = min(_PRIOR_ROWS / len(self.fold_indices), _MAX_PRIOR_PENALTY)
        prior_penalty = 0.0 if prior is None else _SERIES_PRIOR_PENALTY if self.series else row_penalty
        prior_weights = np.zeros(len(candidates)) if prior is None else prior

        def fit_weights(used_folds: list[int]) -> np.ndarray:
            return _select_weights_greedily(make_loss_function(used_folds), prior_weights, prior_penalty, size)

        all_folds = list(range(len(folds)))
        predictions = np.empty(len(self.fold_indices))
        for fold, rows in enumerate(folds):
            others = all_folds[:fold] + all_folds[fold + 1 :] or all_folds
            predictions[rows] = np.einsum("a,ar->r", fit_weights(others), candidates[:, rows])
        return fit_weights(all_folds), predictions

    def _compute_mean_factors(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the factors that equalize the means: one without each fold, then one of all folds."""
        weights = 1 if self.targets.weights is None else self.targets.weights
        sums = [np.bincount(self.fold_indices, weights * values) for values in (actual, predicted)]
        actual_sums, predicted_sums = (np.append(by_fold.sum() - by_fold, by_fold.sum()) for by_fold in sums)
        with np.errstate(divide="ignore", invalid="ignore"):
            factors = actual_sums / predicted_sums
        return np.where(factors > 0, factors, 1.0).clip(1 / _MAX_CORRECTION, _MAX_CORRECTION)

    def _compute_quantile_factors(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the factors that minimize the pinball loss: a quantile of the ratios, weighted by the predictions."""
        metric = self.targets.metric
        weights = metric.get_fit_weights(self.targets.y, self.targets.weights)
        factors = np.ones(self.fold_indices.max() + 2)
        for fold in range(len(factors)):
            if (rows := (self.fold_indices != fold) & (predicted > 0)).any():
                leverage = predicted[rows] * (1 if weights is None else weights[rows])
                factors[fold] = compute_weighted_quantile(
                    actual[rows] / predicted[rows], metric.loss.quantile, leverage
                )
        return factors.clip(0, None)

    def _build_gram_losses(
        self, candidates: np.ndarray, folds: list[np.ndarray]
    ) -> Callable[[list[int]], _LossFunction]:
        """Return a factory of squared-error losses from Gram matrices, whose size is independent of the row count."""
        errors = candidates - self.targets.y
        if self.targets.weights is not None:
            errors *= np.sqrt(self.targets.weights)
        # einsum avoids BLAS, whose threads would busy-wait while torch needs the cores.
        errors_by_fold = (errors[:, rows] for rows in folds)
        grams = [np.einsum("ar,br->ab", fold_errors, fold_errors) for fold_errors in errors_by_fold]

        def make_loss_function(used_folds: list[int]) -> _LossFunction:
            gram = np.sum([grams[fold] for fold in used_folds], axis=0)

            return lambda counts: (
                (counts @ gram @ counts + (2 * gram @ counts + gram.diagonal())) / (counts.sum() + 1) ** 2
            )

        return make_loss_function

    def _build_metric_losses(
        self, candidates: np.ndarray, folds: list[np.ndarray]
    ) -> Callable[[list[int]], _LossFunction]:
        def make_loss_function(used_folds: list[int]) -> _LossFunction:
            rows = np.flatnonzero(np.any([folds[fold] for fold in used_folds], axis=0))
            targets, predictions = self.targets.take(rows), candidates[:, rows]

            def compute_losses(counts: np.ndarray) -> np.ndarray:
                averages = (np.einsum("a,ar->r", counts, predictions) + predictions) / (counts.sum() + 1)
                return np.average(targets.metric.compute_losses(targets.y, averages), axis=1, weights=targets.weights)

            return compute_losses

        return make_loss_function


def _select_weights_greedily(
    compute_losses: _LossFunction, prior: np.ndarray, prior_penalty: float, size: int
) -> np.ndarray:
    """Return weights by Caruana's ensemble selection: repeatedly add the candidate that lowers the loss most."""
    counts = np.zeros(len(prior))
    best, best_loss = counts, np.inf
    for member_count in range(1, size + 1):
        offsets = counts / member_count - prior
        distances = offsets @ offsets + 2 * offsets / member_count + 1 / member_count**2
        penalized_losses = compute_losses(counts) * (1 + prior_penalty * distances)
        counts[np.argmin(penalized_losses)] += 1
        if penalized_losses.min() < best_loss * (1 - 1e-9) or member_count == 1:
            best, best_loss = counts / member_count, penalized_losses.min()
    return best
