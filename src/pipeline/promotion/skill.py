"""Whether a challenger beats the trivial baselines by enough to be served."""

import numpy as np

from pipeline.config.settings import GateSettings
from pipeline.data.split import Split
from pipeline.evaluation.results import Evaluation
from pipeline.metrics.uncertainty import Gain, ScoringSet
from pipeline.promotion.comparison import (
    find_dominant_rows,
)


def evaluate_skill(evaluation: Evaluation, split: Split, gate: GateSettings) -> tuple[bool, str]:
    """Return whether the challenger has enough skill to be served, and its gain or else the reason why not."""
    trained, test = evaluation.trained, evaluation.test
    cv = trained.prepared.out_of_fold.targets
    cv_mean, cv_best = trained.get_cv_predictions("mean"), trained.get_cv_predictions(trained.best)
    test_mean, test_best = evaluation.test_predictions["mean"], evaluation.test_predictions[trained.best]
    no_skill = "The challenger does not beat the mean significantly"
    if split.time_axis:  # Folds and test periods are alike here, and each alone has few independent time blocks.
        mean, best = np.r_[cv_mean, test_mean], np.r_[cv_best, test_best]
        gain = _measure_gain(cv.concatenate(test), mean, best, gate.confidence)
        if trained.trivial_baseline != "mean":
            return _evaluate_forecast_skill(evaluation, gate, beats_mean=gain.low > 0)
        return (
            (True, f"beats the mean by {gain}")
            if gain.low > 0
            else (False, f"{no_skill}: its gain going forward is {gain}.")
        )
    if _measure_gain(cv, cv_mean, cv_best, 0.95).low <= 0:
        return False, f"{no_skill}: cross-validation shows no skill."
    gain = _measure_gain(test, test_mean, test_best, gate.confidence)
    return (
        (True, f"beats the mean by {gain}")
        if gain.low > 0
        else (False, f"{no_skill}: its gain on the test rows is {gain}.")
    )


def _evaluate_forecast_skill(evaluation: Evaluation, gate: GateSettings, beats_mean: bool) -> tuple[bool, str]:
    """Return `evaluate_skill` against a naive forecast. Matching it is enough: on a random walk it is optimal."""
    trained = evaluation.trained
    baseline, best = (
        np.r_[trained.get_cv_predictions(name), evaluation.test_predictions[name]]
        for name in (trained.trivial_baseline, trained.best)
    )
    targets = trained.prepared.out_of_fold.targets.concatenate(evaluation.test)
    gain, label = _measure_gain(targets, baseline, best, gate.confidence), trained.trivial_baseline.replace("_", " ")
    if gain.low > 0:
        return True, f"beats the {label} forecast by {gain}"
    if beats_mean and gain.high >= -gate.min_gain:
        return True, f"is level with the {label} forecast, with a gain of {gain}"
    return False, f"The challenger does not beat the {label} forecast: its gain going forward is {gain}."


def _measure_gain(
    targets: ScoringSet, champion_predictions: np.ndarray, challenger_predictions: np.ndarray, confidence: float
) -> Gain:
    """Return the challenger's gain without the rows that would dominate it."""
    rows = ~find_dominant_rows(targets, champion_predictions, challenger_predictions)
    return targets.take(rows).compute_gain(champion_predictions[rows], challenger_predictions[rows], confidence)
