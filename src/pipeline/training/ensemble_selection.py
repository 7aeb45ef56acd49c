"""Ensembles of other candidates: the best baseline, and the blend."""

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.config.presets import FAMILIES, NAIVE_FAMILIES
from pipeline.estimators.base import Candidate, CrossValidation
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.encoded import Encoded
from pipeline.model.model import EnsembleComponent, predict_components
from pipeline.preprocessing.out_of_fold import OutOfFold

_BLEND_SIZE = 16  # Weights are multiples of 1/16; finer ones would overfit.
# The blend weights of a typical table. A custom estimator has the prior weight of boosting.
_PRIOR_WEIGHTS = {"torch": 0.6, "boosting": 0.25, "plain_boosting": 0.2}
_SERIES_PRIOR_WEIGHTS = {"torch": 0.4, "boosting": 0.35, "plain_boosting": 0.3}
_MAX_SCORE_RATIO = 1.3
LIKELY_BLEND_MEMBERS = tuple(_PRIOR_WEIGHTS)


def choose_best_candidate(members: Sequence[Candidate], targets: ScoringSet) -> CrossValidation[None]:
    """Select the member with the best score on `targets`, or the mean if none is significantly better.

    The choice is not cross-fitted: between nearly equal members, that would score it below each of them.
    """
    best = min(members, key=lambda member: targets.score(member.cv.predictions))
    mean = next((member for member in members if member.name == "mean"), None)
    if mean and not targets.compute_gain(mean.cv.predictions, best.cv.predictions).low > 0:
        best = mean
    return CrossValidation(best.cv.predictions, None, composition={best.name: 1.0})


def choose_blend(members: Sequence[Candidate], out_of_fold: OutOfFold) -> CrossValidation[None]:
    """Weight `members` by greedy ensemble selection, regularized towards `_PRIOR_WEIGHTS`."""
    if out_of_fold.series:
        # A weak member gains weight from a few unusual periods, and then adds error in all the ordinary ones.
        scores = [out_of_fold.targets.score(member.cv.predictions) for member in members]
        members = [each for each, score in zip(members, scores, strict=True) if score <= _MAX_SCORE_RATIO * min(scores)]
    by_member = np.array([member.cv.predictions for member in members])
    names = [member.name if member.name in FAMILIES | NAIVE_FAMILIES else "boosting" for member in members]
    weight_by_name = _SERIES_PRIOR_WEIGHTS if out_of_fold.series else _PRIOR_WEIGHTS
    prior_weights = np.array([weight_by_name.get(name, 0.0) for name in names])
    prior = prior_weights / prior_weights.sum() if "boosting" in names else None
    weights, predictions = out_of_fold.select_ensemble(by_member, _BLEND_SIZE, prior)
    composition = {member.name: float(weight) for member, weight in zip(members, weights, strict=True) if weight}
    return CrossValidation(predictions, None, composition=composition)


def weight_components(composition: Mapping[str, float], members: Mapping[str, Candidate]) -> list[EnsembleComponent]:
    """Return the components of the `members` in `composition`, each scaled by its member's weight."""
    return [part.with_weight(weight) for name, weight in composition.items() for part in members[name].parts]


def predict_candidates(candidates: Mapping[str, Candidate], rows: Encoded) -> dict[str, np.ndarray]:
    """Return each fitted candidate's predictions for `rows`. An ensemble reuses those of its members."""
    fitted = [candidate for candidate in candidates.values() if candidate.parts]
    predictions = {member.name: predict_components(member.parts, rows) for member in fitted if member.family}
    for candidate in fitted:
        if candidate.family is None:
            terms = [weight * predictions[name] for name, weight in candidate.cv.composition.items()]
            predictions[candidate.name] = np.sum(terms, axis=0)
    return predictions
