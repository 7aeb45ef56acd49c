"""Model families for the user's scikit-learn-compatible regressors."""

import pkgutil
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from pipeline.config.model_settings import EstimatorSpec, ModelSettings, check_family_name
from pipeline.errors import EstimatorError, InputError
from pipeline.estimators.base import CrossValidation
from pipeline.estimators.cross_validation import CrossValidatedFamily, FitData, FitRequest, fit_each_fold, predict_folds
from pipeline.estimators.trees import VERIFICATION_ROW_COUNT, build_training_table, compute_standardization
from pipeline.model.encoded import Encoded
from pipeline.model.estimator_files import ENVIRONMENT_VARIABLE, from_skops, get_package, is_trustable, to_skops
from pipeline.model.model import EnsembleComponent
from pipeline.model.predictors import CustomEstimator, Predictor
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.execution import Resources


class _Tuning(NamedTuple):
    factors: tuple[float, ...]  # of the bias correction
    is_frame: bool


@dataclass(frozen=True, repr=False)
class CustomFamily:
    """A family for `estimator`. It is fitted on the untransformed target, to which its parameters may refer."""

    name: str
    estimator: Any
    will_be_stored: bool = True
    input: str = "auto"  # as in EstimatorSpec
    cost: float = 20.0  # unknown, so assumed equal to that of boosting
    is_pinned = True  # The estimator may use a GPU or its own OpenMP threads, or be impossible to pickle.

    def __post_init__(self) -> None:
        check_family_name(self.name)
        if isinstance(self.estimator, type) or not _is_regressor(self.estimator):
            raise InputError(f"The estimator {self.name!r} must be an object with `fit`, `predict` and `get_params`.")

    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[_Tuning]:
        """Cross-validate on the first form of `input` that works. If none does, return the errors as `failure`."""
        causes = {}
        for form in ("array", "frame") if self.input == "auto" else (self.input,):
            try:
                return self._cross_validate_form(prepared, form == "frame", resources)
            except EstimatorError as error:
                causes[form] = error.cause
        cause = "; on a DataFrame, it ".join(dict.fromkeys(text.rstrip(".") for text in causes.values()))
        return CrossValidation(np.empty(0), _Tuning((), False), failure=str(EstimatorError(self.name, cause)))

    def _cross_validate_form(
        self, prepared: Prepared, is_frame: bool, resources: Resources
    ) -> CrossValidation[_Tuning]:
        family = self._build_family(prepared, is_frame)
        data = family.get_fit_data(prepared)
        by_fold = fit_each_fold(family.fit_predictors, data, prepared, resources, self.is_pinned)
        predictions, factors = predict_folds(by_fold, data, prepared)
        sample = data.examples.x.take(slice(VERIFICATION_ROW_COUNT))
        problem = find_serialization_problem(by_fold[0][0], sample) if self.will_be_stored else ""
        return CrossValidation(predictions, _Tuning(factors, is_frame), serialization_problem=problem)

    def fit(self, prepared: Prepared, tuning: _Tuning, resources: Resources) -> list[EnsembleComponent]:
        return self._build_family(prepared, tuning.is_frame).fit(prepared, tuning.factors, resources)

    def _build_family(self, prepared: Prepared, is_frame: bool) -> CrossValidatedFamily:
        features = prepared.data.features
        fit = partial(
            _fit_estimator, self.name, self.estimator, [*features.names, *features.levels] if is_frame else None
        )
        return CrossValidatedFamily(fit, self.cost, _get_frame_data if is_frame else FitData.from_original_units)


def _get_frame_data(prepared: Prepared) -> FitData:
    """Return the data without derived features, through which a constrained column would have other effects."""
    data = FitData.from_original_units(prepared)
    return replace(data, examples=data.examples.select_base_features())


def build_custom_families(settings: ModelSettings, will_be_stored: bool = True) -> list[CustomFamily]:
    """Return a family for each entry of `settings.estimators`."""
    return [
        CustomFamily(name, _build_estimator(name, spec), will_be_stored, spec.input)
        for name, spec in settings.estimators.items()
    ]


def _is_regressor(value: Any) -> bool:
    return all(hasattr(value, method) for method in ("fit", "predict", "get_params"))


def _build_estimator(name: str, spec: EstimatorSpec) -> Any:
    try:
        estimator_class = pkgutil.resolve_name(spec.path)
    except Exception as error:  # Importing a user's module runs it.
        raise InputError(
            f"Cannot import {spec.path!r} for the estimator {name!r}: {error}. "
            "Check the path, and install its package or add its directory to PYTHONPATH."
        ) from None
    if not (isinstance(estimator_class, type) and _is_regressor(estimator_class)):  # Nothing else is ever called.
        raise InputError(f"{spec.path!r}, for the estimator {name!r}, is not a class with `fit` and `predict`.")
    try:
        return estimator_class(**spec.params)
    except (TypeError, ValueError) as error:
        raise InputError(f"The `params` of the estimator {name!r} are invalid for {spec.path}: {error}") from None


def _fit_estimator(name: str, template: Any, column_names: list[str] | None, request: FitRequest) -> list[Predictor]:
    train, seed = request.train, request.settings.seed
    table, level_values = build_training_table(train.winsorize_target(request.loss), seed)
    center, scale = compute_standardization(table)
    if train.weights is not None and not has_fit_parameter(template, "sample_weight"):
        raise EstimatorError(name, "does not accept `sample_weight` in `fit`, which row weights require")
    weights = {} if train.weights is None else {"sample_weight": train.weights}
    try:
        estimator = clone(template)
        unseeded = [
            key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded, seed % 2**31))  # Some libraries take a signed 32-bit seed.
        predictor = CustomEstimator(
            name=name,
            estimator=estimator,
            level_values=level_values,
            centre=center,
            spread=scale,
            column_names=column_names,
        )
        estimator.fit(predictor.convert_table(table), train.y, **weights)
    except Exception as error:
        raise EstimatorError(name, f"failed to fit: {type(error).__name__}: {error}") from error
    return [predictor]


def find_serialization_problem(predictor: CustomEstimator, rows: Encoded) -> str:
    """Return why `predictor` fails a skops round trip with equal predictions on `rows`, or an empty string."""
    package = get_package(predictor.estimator)
    if not is_trustable(predictor.estimator):
        return f"{package!r} belongs to no installed package. If you trust it, set {ENVIRONMENT_VARIABLE}={package}"
    try:
        copy = predictor.model_copy(update={"estimator": from_skops(to_skops(predictor.estimator), [package])})
        is_equal = np.allclose(copy.predict(rows), predictor.predict(rows))
    except Exception as error:  # skops and the estimator's library may raise anything.
        return str(error).partition(" If you trust")[0].rstrip(".")
    return "" if is_equal else "its stored copy predicts differently"
