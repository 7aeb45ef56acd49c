"""The trained candidates of a run: their ranking, their intervals, and their assembly into models."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.config.presets import NAIVE_FAMILIES
from pipeline.data.schema import take_rows
from pipeline.estimators.base import Candidate
from pipeline.estimators.custom import CustomFamily
from pipeline.estimators.neural.results import SearchResult
from pipeline.model.error_model import PointPredictions, compute_disagreement
from pipeline.model.intervals import Intervals
from pipeline.model.model import Model
from pipeline.preprocessing.prepared import Prepared
from pipeline.training.background import choose_background
from pipeline.training.error_model import ErrorFit
from pipeline.training.forecasting import add_forecasting
from pipeline.training.intervals import fit_forecast_intervals, fit_intervals

REFERENCE_BASELINES = ("mean", *NAIVE_FAMILIES, "linear")  # fitted and shown in every run that they apply to
_MIN_BLEND_ROWS = 200  # On fewer, the blend weights overfit.
_MIN_FORWARD_GAIN = 0.1  # Blend weights that are cross-fitted on a few periods can score this much worse.
Candidates = Mapping[str, Candidate]


@dataclass(frozen=True, repr=False)
class TrainedCandidates:
    """Every candidate of a run, and the training set that they were selected on."""

    prepared: Prepared
    candidates: Candidates
    families: tuple[str, ...]  # the requested candidates, which the leaderboard compares
    failures: tuple[str, ...] = ()  # a warning for each custom estimator that is left out

    @property
    def storable(self) -> list[str]:
        """The families that can be registered."""
        return [name for name in self.families if is_storable(self.candidates[name], self.prepared)]

    def describe_unstorable(self) -> list[str]:
        """Return a warning for each family that cannot be registered."""
        return [
            f"The estimator {name!r} cannot be serialized safely, so it is not registered or blended: {reason}."
            if (reason := self.candidates[name].cv.serialization_problem)
            else f"The estimator {name!r} cannot guarantee `monotone`, so it is not registered or blended."
            for name in self.families
            if name not in self.storable
        ]

    @property
    def reference_baselines(self) -> list[str]:
        return get_reference_baselines(self.prepared)

    @cached_property
    def trivial_baseline(self) -> str:
        """The best of the mean and the naive forecasts in cross-validation, against which skill is stated."""
        return min((name for name in self.reference_baselines if name != "linear"), key=self.get_cv_score)

    @cached_property
    def best(self) -> str:
        """The blend, unless another family is significantly better: between near equals, an average is more robust."""
        top_scorer, folds = min(self.storable, key=self.get_cv_score), self.prepared.all_folds
        has_too_few_rows = len(folds.scored) < _MIN_BLEND_ROWS and not folds.forward
        if top_scorer == "blend" or "blend" not in self.families or has_too_few_rows:
            return top_scorer
        if self.trivial_baseline != "mean" and self.get_cv_score("blend") > self.get_cv_score(self.trivial_baseline):
            return top_scorer
        targets = self.prepared.out_of_fold.targets
        gain = targets.compute_gain(self.get_cv_predictions("blend"), self.get_cv_predictions(top_scorer))
        return top_scorer if gain.low > (_MIN_FORWARD_GAIN if folds.forward else 0) else "blend"

    @property
    def search(self) -> SearchResult | None:
        return self.candidates["torch"].cv.tuning if "torch" in self.candidates else None

    @property
    def is_pinned(self) -> bool:
        """Whether a refit must run in the main process."""
        return any(candidate.family and candidate.family.is_pinned for candidate in self.candidates.values())

    def get_cv_predictions(self, name: str) -> np.ndarray:
        return np.clip(self.candidates[name].cv.predictions, *self.prepared.bounds)

    def get_cv_score(self, name: str) -> float:
        return self.prepared.out_of_fold.targets.score(self.get_cv_predictions(name))

    def build_model(self, name: str) -> Model:
        """Return the candidate `name` as a model, with intervals from its out-of-fold errors."""
        return assemble_model(self.prepared, self.candidates[name], self.fit_intervals(name))

    def fit_intervals(self, name: str) -> Intervals:
        """Fit intervals on the out-of-fold errors of `name`. Baselines are never served, so they get no error model."""
        targets = self.prepared.out_of_fold.targets
        if (series := self.prepared.out_of_fold.series) and (schema := self.prepared.data.training_set.series):
            return fit_forecast_intervals(
                self.get_cv_predictions(name), targets, series.distances, schema.horizon_steps
            )
        if name in self.families and self._error_fit:
            return self._error_fit.fit_intervals(self._get_point_predictions(name), targets)
        return fit_intervals(self.get_cv_predictions(name), targets.y, targets.weights)

    def compute_blend_disagreement(self, name: str, predictions: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the disagreement within the blend `name`, from `predictions` by candidate; None for other models."""
        if self.candidates[name].family is not None:
            return None
        weights = self.candidates[name].cv.composition
        blend = np.asarray(sum(weight * predictions[member] for member, weight in weights.items()))
        network_weights = {index: 1.0 for index, member in enumerate(weights) if member == "torch"}
        return compute_disagreement(blend, [predictions[member] for member in weights], network_weights)

    def _get_point_predictions(self, name: str) -> PointPredictions:
        values = take_rows(self.prepared.data.training_set.values, self.prepared.all_folds.scored)
        by_candidate = {member: candidate.cv.predictions for member, candidate in self.candidates.items()}
        disagreement = self.compute_blend_disagreement(name, by_candidate)
        return PointPredictions(values, self.get_cv_predictions(name), disagreement)

    @cached_property
    def _error_fit(self) -> ErrorFit | None:
        return ErrorFit.from_predictions(self.prepared, self._get_point_predictions(self.best))


def assemble_model(prepared: Prepared, candidate: Candidate, intervals: Intervals) -> Model:
    """Return a model of raw rows from `candidate`, which was fitted on `prepared`."""
    training_set = prepared.data.training_set
    model = Model(
        target=training_set.target,
        features=prepared.data.features,
        parts=candidate.parts,
        intervals=intervals,
        background=None,
        bounds=prepared.bounds,
        calibrated_until=training_set.get_calibration_limits(),
    )
    model = add_forecasting(model, training_set)
    return model.model_copy(update={"background": choose_background(training_set, model.predict_values)})


def get_reference_baselines(prepared: Prepared) -> list[str]:
    return [name for name in REFERENCE_BASELINES if prepared.choices.history or name not in NAIVE_FAMILIES]


def is_storable(candidate: Candidate, prepared: Prepared) -> bool:
    """Return whether `candidate` may be registered or blended. Nothing makes a custom estimator monotone."""
    may_violate = isinstance(candidate.family, CustomFamily) and prepared.data.features.monotone
    return not (may_violate or candidate.cv.serialization_problem)
