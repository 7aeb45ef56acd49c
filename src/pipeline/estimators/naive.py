"""The trivial forecasts of a series: its last known value, and its last known value at the same phase."""

from dataclasses import dataclass

from pipeline.estimators.base import CrossValidation
from pipeline.estimators.cross_validation import make_component
from pipeline.model.model import EnsembleComponent
from pipeline.model.predictors import NaiveForecast
from pipeline.model.target_scale import TargetScale
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.execution import Resources


@dataclass(frozen=True)
class NaiveFamily:
    is_seasonal: bool
    cost: float = 0.1
    is_pinned: bool = False

    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[None]:
        (component,) = self.fit(prepared, None, resources)
        return CrossValidation(component.predict(prepared.data.encoded.take(prepared.all_folds.scored)), None)

    def fit(self, prepared: Prepared, tuning: None, resources: Resources) -> list[EnsembleComponent]:
        return [make_component(NaiveForecast(is_seasonal=self.is_seasonal), TargetScale(), 1.0, 1.0)]


NAIVE, SEASONAL_NAIVE = NaiveFamily(is_seasonal=False), NaiveFamily(is_seasonal=True)
