"""The protocol of a model family, and the cross-validated candidates of a run."""

import pkgutil
import time
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pipeline.config.presets import FAMILIES, NAIVE_FAMILIES
from pipeline.model.model import EnsembleComponent
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.execution import Resources


@dataclass(frozen=True, repr=False)
class CrossValidation[Tuning]:
    predictions: np.ndarray  # of `prepared.out_of_fold`, in the target's units
    tuning: Tuning  # the values selected in cross-validation, such as the number of trees; only the family reads it
    params: dict[str, float] = field(default_factory=dict)  # logged to MLflow
    composition: dict[str, float] = field(default_factory=dict)  # ensemble weights, by member name
    serialization_problem: str = ""  # the reason that the model cannot be serialized, or empty
    failure: str = ""  # a custom estimator's error message, or empty; a candidate that has one is left out


class Family[Tuning](Protocol):
    @property
    def cost(self) -> float:
        """The fit time relative to a linear fit. A time limit is allocated in proportion to it."""

    @property
    def is_pinned(self) -> bool:
        """Whether the family must be fitted in the main process, because it would not work in a fork."""

    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[Tuning]:
        """Fit on each fold of `prepared`, and return the predictions of the validation rows."""

    def fit(self, prepared: Prepared, tuning: Tuning, resources: Resources) -> list[EnsembleComponent]:
        """Fit on all kept rows of `prepared`. In a refit, `tuning` was selected on other rows."""


def load_family(name: str) -> Family[Any]:
    return pkgutil.resolve_name((FAMILIES | NAIVE_FAMILIES)[name])


@dataclass(frozen=True, repr=False)
class Candidate:
    """A cross-validated model. It has `parts` once it is fitted on all training rows."""

    name: str
    family: Family[Any] | None  # None for an ensemble of other candidates, which `cv.composition` names
    cv: CrossValidation[Any]
    seconds: float
    parts: list[EnsembleComponent] = field(default_factory=list)


def cross_validate_family(name: str, family: Family[Any], prepared: Prepared, resources: Resources) -> Candidate:
    start = time.monotonic()
    return Candidate(name, family, family.cross_validate(prepared, resources), time.monotonic() - start)


def fit_candidate(candidate: Candidate, prepared: Prepared, resources: Resources) -> Candidate:
    """Return `candidate` with `parts` fitted on all kept rows of `prepared`."""
    assert candidate.family is not None
    start = time.monotonic()
    parts = candidate.family.fit(prepared, candidate.cv.tuning, resources)
    return replace(candidate, parts=parts, seconds=candidate.seconds + time.monotonic() - start)
