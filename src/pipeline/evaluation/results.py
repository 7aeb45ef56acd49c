"""Evaluation of every candidate of a run on the same rows, in the target's units."""

from dataclasses import dataclass

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.entities import ENTITY_REFIT_COST, format_group_option
from pipeline.data.schema import take_rows
from pipeline.data.split import Split
from pipeline.data.training_set import subsample
from pipeline.evaluation.calibration import Calibration, calibrate_intervals
from pipeline.evaluation.coefficient_recovery import recover_coefficients
from pipeline.evaluation.period_encoding import encode_test_period
from pipeline.evaluation.run_result import ConstraintCost
from pipeline.evaluation.unseen_entities import UnseenEntityResults, cross_validate_entities
from pipeline.metrics.definitions import compute_coverage, compute_scores
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import Encoded, SeriesContext
from pipeline.preprocessing.prepared import Prepared
from pipeline.training.candidates import Candidates, TrainedCandidates
from pipeline.training.ensemble_selection import predict_candidates
from pipeline.training.stages import refit_candidates
from pipeline.utils.execution import Resources, track_job_progress

_MAX_TRAIN_ROWS_SCORED = 10_000


@dataclass(frozen=True, repr=False)
class Evaluation:
    trained: TrainedCandidates
    test: ScoringSet
    metrics: dict[str, dict[str, float]]  # of every candidate
    test_predictions: dict[str, np.ndarray]  # of fitted candidates, by models not trained on the row
    calibrations: dict[str, Calibration]  # of fitted candidates
    recovered_coefficients: dict[str, dict[str, float]]  # true and recovered, for a synthetic source
    unseen_entities: UnseenEntityResults | None = None
    test_series: SeriesContext | None = None  # of the test rows, as of their origins
    constraint_cost: ConstraintCost | None = None

    @property
    def leaderboard(self) -> list[str]:
        return [*self.trained.reference_baselines, *self.trained.families]

    @property
    def warnings(self) -> list[str]:
        trained = self.trained
        cv, baseline = trained.prepared.out_of_fold.targets, trained.trivial_baseline
        has_no_skill = (
            cv.compute_gain(trained.get_cv_predictions(baseline), trained.get_cv_predictions(trained.best)).low <= 0
        )
        unseen = self.unseen_entities
        memorized = unseen.get_warnings(trained, trained.best, format_group_option(unseen.column)) if unseen else []
        no_skill = f"No model beats the {baseline.replace('_', ' ')} baseline significantly in cross-validation."
        return [*trained.failures, *trained.describe_unstorable(), *memorized, *([no_skill] if has_no_skill else [])]


def evaluate_candidates(trained: TrainedCandidates, data: Dataset, split: Split, resources: Resources) -> Evaluation:
    """Return the cross-validated metrics of every candidate, and the train and test metrics of the fitted ones."""
    prepared = trained.prepared
    test = split.all_data.to_scoring_set(prepared.metric).take(split.test_rows)
    unseen = None
    if split.entity_column:
        entity_resources = resources.allocate_fraction(ENTITY_REFIT_COST / (split.refit_count - 1))
        unseen = cross_validate_entities(trained, split.entity_column, trained.families, entity_resources)
    test_predictions, test_series = _predict_test_periods(trained, split, resources)
    train_sample = subsample(_MAX_TRAIN_ROWS_SCORED, prepared.data.kept)
    train_rows = prepared.data.features.encode(take_rows(split.train.values, train_sample))
    train_predictions = _predict_rows(prepared, trained.candidates, train_rows)
    calibrations = {
        name: calibrate_intervals(trained, name, split, test, test_predictions, unseen, test_series)
        for name in test_predictions
    }

    def compute_prefixed_scores(prefix: str, targets: ScoringSet, predictions: np.ndarray) -> dict[str, float]:
        values = compute_scores(targets.metric, targets.y, predictions, targets.weights, prepared.data.encoded.width)
        return {f"{prefix}_{name}": value for name, value in values.items()}

    metrics, train_targets = {}, split.train.to_scoring_set(prepared.metric).take(train_sample)
    for name, candidate in trained.candidates.items():
        scores = compute_prefixed_scores("cv", prepared.out_of_fold.targets, trained.get_cv_predictions(name))
        scores["fit_seconds"] = candidate.seconds
        if candidate.parts:
            scores |= compute_prefixed_scores("train", train_targets, train_predictions[name])
        if candidate.parts and len(test):
            scores |= compute_prefixed_scores("test", test, test_predictions[name])
            scores["test_coverage"] = compute_coverage(test.y, *calibrations[name].test_interval, test.weights)
        if unseen and name in unseen.predictions:
            scores |= compute_prefixed_scores("unseen", unseen.targets, unseen.predictions[name])
        metrics[name] = scores
    coefficients = recover_coefficients(trained, data.truth) if data.truth else {}
    return Evaluation(trained, test, metrics, test_predictions, calibrations, coefficients, unseen, test_series)


def _predict_test_periods(
    trained: TrainedCandidates, split: Split, resources: Resources
) -> tuple[dict[str, np.ndarray], SeriesContext | None]:
    """Return rolling-origin predictions: period 0 by `trained`, each later one by a refit on the preceding rows.

    Lag features follow the level without a refit, so such a model is refitted only for the last period.
    """
    later = range(1, len(split.test_periods))
    names = [name for name, candidate in trained.candidates.items() if candidate.parts]

    def needs_refit(period: int) -> bool:
        return period > 0 and (period == later[-1] or not trained.prepared.data.features.has_lags)

    def predict_period(period: int, period_resources: Resources) -> tuple[dict[str, np.ndarray], SeriesContext | None]:
        prepared, candidates = trained.prepared, trained.candidates
        if needs_refit(period):
            fit_set = split.all_data.take(split.get_fit_rows(period))
            prepared, candidates = refit_candidates(trained, fit_set, names, period_resources)
        rows = encode_test_period(prepared, split, period)
        return _predict_rows(prepared, candidates, rows), rows.series

    results = [predict_period(0, resources)]
    if later:
        pinned = range(len(later) if trained.is_pinned else 0)
        with track_job_progress(f"Predicting {len(later)} later test periods"):
            results += resources.map(predict_period, later, [float(needs_refit(each)) + 0.01 for each in later], pinned)
    by_period, contexts = zip(*results, strict=True)
    series = contexts[0] and SeriesContext(*map(np.concatenate, zip(*contexts, strict=True)))
    return {name: np.concatenate([predictions[name] for predictions in by_period]) for name in names}, series


def _predict_rows(prepared: Prepared, candidates: Candidates, rows: Encoded) -> dict[str, np.ndarray]:
    unclipped = predict_candidates(candidates, rows)
    return {name: np.clip(predictions, *prepared.bounds) for name, predictions in unclipped.items()}
