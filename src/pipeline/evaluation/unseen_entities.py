"""The error and the prediction intervals for entities, such as patients, that a model was not trained on."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from pipeline.data.entities import LATEST_FRACTION, hash_entities
from pipeline.data.schema import take_rows
from pipeline.data.training_set import MAX_SCORED_ROWS, subsample
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.intervals import Intervals, UnseenEntityIntervals
from pipeline.training.candidates import TrainedCandidates
from pipeline.training.ensemble_selection import predict_candidates
from pipeline.training.intervals import fit_intervals
from pipeline.training.stages import refit_candidates
from pipeline.utils.execution import Resources, track_job_progress
from pipeline.utils.formatting import format_number

_FOLD_COUNT = 3
_ENTITIES_PER_FOLD = 500  # If the first fold has this many, the other folds are skipped.
_MIN_KNOWN_ROWS = 2  # The encoder pools a rarer category with the unseen ones.
_MIN_ERROR_RATIO = 1.1


@dataclass(frozen=True, repr=False)
class UnseenEntityResults:
    """Predictions of training rows, by models that were fitted on no row with the same value in `column`."""

    column: str
    targets: ScoringSet  # grouped by entity
    predictions: dict[str, np.ndarray]  # by candidate

    def add_intervals(self, intervals: Intervals, name: str, known_values: np.ndarray) -> Intervals:
        """Return `intervals` with those of candidate `name` for the entities that are not in `known_values`."""
        hashes, counts = np.unique(hash_entities(known_values), return_counts=True)
        unseen = UnseenEntityIntervals(
            column=self.column,
            known_hashes=hashes[counts >= _MIN_KNOWN_ROWS],
            intervals=fit_intervals(
                self.predictions[name], self.targets.y, self.targets.weights, self.targets.group_count
            ),
        )
        return intervals.model_copy(update={"unseen_entities": unseen})

    def get_warnings(self, trained: TrainedCandidates, name: str, option: str) -> list[str]:
        """Return a warning that suggests `option` if candidate `name` is clearly worse on unseen entities."""
        unseen_score, cv_score = self.targets.score(self.predictions[name]), trained.get_cv_score(name)
        if unseen_score <= _MIN_ERROR_RATIO * cv_score:
            return []
        return [
            f"Values of {self.column!r} repeat, and the model memorizes them: its cross-validated "
            f"{self.targets.metric.label} is {format_number(cv_score)}, but {format_number(unseen_score)} for unseen "
            f"values (the mean baseline has {format_number(self.targets.score(self.predictions['mean']))}). Rows with "
            f"an unseen value get wider intervals. If the model will mostly predict such rows, use {option}."
        ]


def cross_validate_entities(
    trained: TrainedCandidates, column: str, names: Collection[str], resources: Resources
) -> UnseenEntityResults:
    """Refit the candidates `names` and the mean on folds of entities. On a time axis, each fold also looks forward.

    Masking `column` would not be enough, since other columns that are constant per entity identify it too.
    """
    training_set = trained.prepared.data.training_set
    entities = hash_entities(training_set.values[column])
    fit_mask = score_mask = np.ones(len(entities), bool)
    if training_set.times is not None:
        score_mask = training_set.times > np.quantile(training_set.times, 1 - LATEST_FRACTION)
        fit_mask = ~score_mask
    scored_entities = np.unique(entities[score_mask])
    is_large = len(scored_entities) >= _FOLD_COUNT * _ENTITIES_PER_FOLD
    fold_count = 1 if is_large else min(_FOLD_COUNT, len(scored_entities))

    def predict_fold(fold: int, fold_resources: Resources) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        is_held_out = np.isin(entities, scored_entities[fold::_FOLD_COUNT])
        fit_set = training_set.take(np.flatnonzero(fit_mask & ~is_held_out))
        prepared, candidates = refit_candidates(trained, fit_set, {"mean", *names}, fold_resources)
        rows = subsample(MAX_SCORED_ROWS, np.flatnonzero(score_mask & is_held_out))
        encoded = prepared.data.features.encode(take_rows(training_set.values, rows))
        predictions = predict_candidates(candidates, encoded)
        return rows, {name: np.clip(predictions[name], *prepared.bounds) for name in ("mean", *names)}

    with track_job_progress(f"Refitting without some values of {column!r}"):
        by_fold = resources.map(predict_fold, range(fold_count), pinned=range(fold_count if trained.is_pinned else 0))
    scored_rows, fold_predictions = zip(*by_fold, strict=True)
    rows = np.concatenate(scored_rows)
    scored = training_set.take(rows)
    return UnseenEntityResults(
        column,
        ScoringSet(scored.y, entities[rows], scored.weights, trained.prepared.metric),
        {name: np.concatenate([predictions[name] for predictions in fold_predictions]) for name in fold_predictions[0]},
    )
