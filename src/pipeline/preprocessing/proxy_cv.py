"""A fast cross-validation on a subsample, for the preprocessing choices that precede the final models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.config.types import Transform
from pipeline.data.folds import Folds
from pipeline.data.training_set import subsample
from pipeline.metrics.definitions import Loss, Metric, take_weights
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import Encoded
from pipeline.preprocessing.prepared import EncodedData, Examples, Prepared
from pipeline.utils.parallel.jobs import run_jobs
from pipeline.utils.winsorize import winsorize

# Sized so that one cross-validation takes about a tenth of a second.
PROXY_ROWS = 3_000
_PROXY_CELLS = 120_000
_MIN_PROXY_ROWS = 500
MIN_FIT_ROWS = 10
_ENSEMBLE_SIZE = 4

# Maps training examples, validation rows, the loss and a seed to (models, validation rows) outputs.
ProxyModels = Callable[[Examples, Encoded, Loss, int], np.ndarray]

# One stage's result is the next stage's baseline. EncodedData is immutable, so other rows or features are another key.
_LOSS_CACHE: WeakKeyDictionary[EncodedData, dict[tuple[Transform, ProxyModels], np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RequiredGain:
    """The improvement that a step must show to be kept."""

    gain: float  # the minimum relative decrease of the metric
    standard_errors: float  # the minimum decrease of the mean loss, in standard errors

    def is_met(self, losses_without: np.ndarray, losses_with: np.ndarray, metric: Metric) -> bool:
        """Return whether a step qualifies, given each validation row's loss without and with it."""
        gains = losses_without - losses_with
        is_significant = gains.mean() > self.standard_errors * gains.std() / len(gains) ** 0.5
        # An extreme target adds the same amount to both pinball losses, and would make any gain look small.
        baseline = winsorize(losses_without).mean() if metric.loss.kind == "pinball" else losses_without.mean()
        decrease = metric.aggregate_loss(losses_without.mean()) - metric.aggregate_loss(losses_with.mean())
        return bool(is_significant and decrease > self.gain * metric.aggregate_loss(baseline))


@dataclass(frozen=True, repr=False)
class ProxyCrossValidation:
    rows: np.ndarray
    folds: Folds
    proxy_models: ProxyModels

    @classmethod
    def from_prepared(cls, prepared: Prepared, proxy_models: ProxyModels, max_rows: int = PROXY_ROWS) -> Self:
        """Subsample the folds of `prepared` to at most `max_rows` rows."""
        encoded, folds = prepared.data.encoded, prepared.all_folds
        width = encoded.numbers.shape[1] + len(encoded.levels)
        size = int(np.clip(_PROXY_CELLS // width, _MIN_PROXY_ROWS, PROXY_ROWS)) * max_rows // PROXY_ROWS
        rows = subsample(size, np.arange(len(encoded)), prepared.settings.seed)
        # Where few of the sampled rows are validation rows, any validation row may be scored.
        scores_any_row = folds.forward or len(rows) < len(encoded) / 20
        scored = subsample(size, np.flatnonzero(np.isin(folds.scored, rows) | scores_any_row))
        fit = []
        for all_rows in folds.fit:
            shared = np.intersect1d(all_rows, rows, assume_unique=True)
            fit.append(shared if len(shared) > MIN_FIT_ROWS else subsample(size, all_rows))
        return cls(rows, Folds(fit, folds.scored[scored], folds.fold_indices[scored], folds.forward), proxy_models)

    def compute_losses(self, prepared: Prepared) -> np.ndarray:
        """Return each validation row's weighted loss under the ensemble of the proxy models."""
        cache, key = _LOSS_CACHE.setdefault(prepared.data, {}), (prepared.choices.transform, self.proxy_models)
        if key not in cache:
            cache[key] = self._cross_validate(replace(prepared, all_folds=self.folds))
        return cache[key]

    def compute_score(self, prepared: Prepared) -> float:
        """Return the metric of the proxy models. It is not cached, so this sample need not be the shared one."""
        return float(
            prepared.metric.aggregate_loss(self._cross_validate(replace(prepared, all_folds=self.folds)).mean())
        )

    def compute_constant_losses(self, prepared: Prepared) -> np.ndarray:
        """Return each validation row's weighted loss under the best constant prediction, or constant rate."""
        out_of_fold, data, rows = replace(prepared, all_folds=self.folds).out_of_fold, prepared.data, self.folds.scored
        constant = np.array(prepared.metric.compute_best_constant(data.y[rows], take_weights(data.weights, rows)))
        predictions = constant if out_of_fold.exposure is None else constant * out_of_fold.exposure
        return _compute_weighted_losses(out_of_fold.targets, predictions)

    def _cross_validate(self, prepared: Prepared) -> np.ndarray:
        examples, out_of_fold, seed = prepared.examples, prepared.out_of_fold, prepared.settings.seed
        jobs = [
            partial(self.proxy_models, examples.take(fit, fold), examples.take(validation, fold).x, prepared.loss, seed)
            for fold, (fit, validation) in enumerate(prepared.folds.get_splits())
            if len(validation)
        ]
        outputs = run_jobs(jobs)
        by_model = [out_of_fold.restore_predictions(row, prepared.scale)[0] for row in np.hstack(outputs)]
        _, predictions = out_of_fold.select_ensemble(np.array(by_model), _ENSEMBLE_SIZE)
        return _compute_weighted_losses(out_of_fold.targets, predictions)


def _compute_weighted_losses(targets: ScoringSet, predictions: np.ndarray) -> np.ndarray:
    losses = targets.metric.compute_losses(targets.y, predictions)
    return losses if targets.weights is None else losses * targets.weights / targets.weights.mean()
