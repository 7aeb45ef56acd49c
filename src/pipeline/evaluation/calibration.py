"""Calibration of a model's prediction intervals on held-out errors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.data.schema import take_rows
from pipeline.data.split import Split
from pipeline.evaluation.unseen_entities import UnseenEntityResults
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import SeriesContext
from pipeline.model.error_model import PointPredictions
from pipeline.model.intervals import Intervals, clip_to_bounds
from pipeline.preprocessing.prepared import Prepared
from pipeline.training.candidates import TrainedCandidates
from pipeline.training.intervals import fit_forecast_intervals, fit_intervals


@dataclass(frozen=True, repr=False)
class Calibration:
    intervals: Intervals  # for the registered model
    test_interval: tuple[np.ndarray, np.ndarray]  # (lower, upper) per test row, calibrated without that row


def calibrate_intervals(
    trained: TrainedCandidates,
    name: str,
    split: Split,
    test: ScoringSet,
    test_predictions: Mapping[str, np.ndarray],
    unseen: UnseenEntityResults | None = None,
    test_series: SeriesContext | None = None,
) -> Calibration:
    """Return the intervals of candidate `name`, calibrated on its out-of-fold errors.

    With a time axis and a refit, the errors of the test periods are included, since they are the most recent.
    """
    disagreement = trained.compute_blend_disagreement(name, test_predictions)
    point_predictions = PointPredictions(
        take_rows(split.all_data.values, split.test_rows), test_predictions[name], disagreement, test_series
    )

    def fit_pooled_intervals(test_rows: np.ndarray) -> Intervals:
        is_within_horizon = _mask_within_horizon(trained.prepared)
        targets = trained.prepared.out_of_fold.targets.take(is_within_horizon).concatenate(test.take(test_rows))
        predictions = np.r_[
            trained.get_cv_predictions(name)[is_within_horizon], point_predictions.predictions[test_rows]
        ]
        cv_series, schema = trained.prepared.out_of_fold.series, split.all_data.series
        if not (cv_series and test_series and schema):
            return fit_intervals(predictions, targets.y, targets.weights)
        distances = np.r_[cv_series.distances, test_series.distances[test_rows]]
        return fit_forecast_intervals(predictions, targets, distances, schema.horizon_steps)

    def add_unseen_intervals(intervals: Intervals, fitted_rows: np.ndarray | slice) -> Intervals:
        if not unseen or name not in unseen.predictions:
            return intervals
        return unseen.add_intervals(intervals, name, split.all_data.values[unseen.column][fitted_rows])

    will_refit = trained.prepared.settings.refit
    if split.time_axis and will_refit:
        row_periods, periods = split.test_period_indices, range(len(split.test_periods))
        intervals = fit_pooled_intervals(np.full(len(test), not split.without_test_source))
        by_period = [
            add_unseen_intervals(fit_pooled_intervals(row_periods < index), split.get_fit_rows(index))
            for index in periods
        ]
        bounds = np.hstack(
            [by_period[index].compute_endpoints(point_predictions.take(row_periods == index)) for index in periods]
        )
    else:
        intervals = trained.fit_intervals(name)
        bounds = add_unseen_intervals(intervals, split.train_rows).compute_endpoints(point_predictions)
    lower, upper = clip_to_bounds(bounds, trained.prepared.bounds)
    registered_rows = split.get_fit_rows(len(split.test_periods) if will_refit else 0)
    return Calibration(add_unseen_intervals(intervals, registered_rows), (lower, upper))


def _mask_within_horizon(prepared: Prepared) -> np.ndarray:
    """Return the mask of validation rows that lie less than one horizon after the start of their fold."""
    folds, training_set = prepared.all_folds, prepared.data.training_set
    if prepared.out_of_fold.series:  # The origins advance within a longer fold.
        return np.ones(len(folds.scored), bool)
    assert training_set.times is not None
    times = training_set.times[folds.scored]
    starts = np.array([times[folds.fold_indices == fold].min() for fold in range(len(folds))])
    return times < starts[folds.fold_indices] + training_set.horizon
