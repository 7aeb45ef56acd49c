"""Cross-validation of a family that is defined by one fit function, which is called once per fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.estimators.base import CrossValidation
from pipeline.metrics.definitions import Loss
from pipeline.model.model import EnsembleComponent
from pipeline.model.predictors import Predictor
from pipeline.model.target_scale import TargetScale
from pipeline.preprocessing.prepared import Examples, Prepared
from pipeline.utils.execution import Deadline, Resources


@dataclass(frozen=True, repr=False)
class FitRequest:
    train: Examples
    validation: Examples | None  # None in the final fit
    loss: Loss
    settings: ModelSettings
    deadline: Deadline


@dataclass(frozen=True, repr=False)
class FitData:
    """The examples, target scale and loss that one family is fitted with."""

    examples: Examples
    scale: TargetScale
    loss: Loss

    @classmethod
    def from_prepared(cls, prepared: Prepared) -> FitData:
        return cls(prepared.examples, prepared.scale, prepared.loss)

    @classmethod
    def from_base_features(cls, prepared: Prepared) -> FitData:
        """Return the data of `prepared` without the derived features, and without the scaling by level."""
        prepared = prepared.with_choices(history=None) if prepared.level_scaling else prepared
        return cls(prepared.examples.select_base_features(), prepared.scale, prepared.loss)

    @classmethod
    def from_non_target_features(cls, prepared: Prepared) -> FitData:
        """Return the data of `prepared` with the target-derived features zeroed, which keeps the column indices."""
        examples, x = prepared.examples, prepared.data.encoded
        if count := prepared.data.features.target_feature_count:
            x = replace(x, numbers=np.hstack([x.numbers[:, :-count], np.zeros((len(x), count))]))
        return cls(replace(examples, x=x, derived_by_fold=None), prepared.scale, prepared.loss)

    @classmethod
    def from_original_units(cls, prepared: Prepared) -> FitData:
        """Return the data of `prepared` with the untransformed target."""
        y = prepared.data.y
        examples = replace(prepared.examples, y=y, weights=prepared.data.weights)
        return cls(examples, TargetScale(lowest=y.min(), highest=y.max()), Loss())


@dataclass(frozen=True, repr=False)
class FitJob:
    """One fit, which can run on any worker. Its rows are copied only when it starts."""

    fit: Callable[[FitRequest], Any]
    data: FitData
    train: np.ndarray
    validation: np.ndarray | None
    settings: ModelSettings
    fold: int | None = None
    cost: float = 1.0

    def __call__(self, seconds: float) -> Any:
        examples = self.data.examples
        is_whole_table = self.fold is None and len(self.train) == len(examples)  # This needs no copy.
        train = examples if is_whole_table else examples.take(self.train, self.fold)
        validation = None if self.validation is None else examples.take(self.validation, self.fold)
        return self.fit(FitRequest(train, validation, self.data.loss, self.settings, Deadline.from_timeout(seconds)))


def fit_each_fold(
    fit: Callable[[FitRequest], Any], data: FitData, prepared: Prepared, resources: Resources, pinned: bool = False
) -> list:
    folds = enumerate(prepared.folds.get_splits())
    return resources.run([FitJob(fit, data, *rows, prepared.settings, fold) for fold, rows in folds], pinned)


def fit_kept_rows(fit: Callable[[FitRequest], Any], data: FitData, prepared: Prepared, resources: Resources) -> Any:
    return resources.run([FitJob(fit, data, prepared.data.kept, None, prepared.settings)])[0]


def predict_folds(
    by_fold: Sequence[Sequence[Predictor]], data: FitData, prepared: Prepared
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the mean out-of-fold prediction of the predictors in `by_fold`, and their bias correction factors."""
    outputs = []
    for fold, predictors in enumerate(by_fold):
        rows = data.examples.take(prepared.folds.get_validation_rows(fold), fold).x
        outputs.append(np.vstack([predictor.predict(rows) for predictor in predictors]))
    restored = [prepared.out_of_fold.restore_predictions(row, data.scale) for row in np.hstack(outputs)]
    return np.mean([predictions for predictions, _ in restored], axis=0), tuple(factor for _, factor in restored)


def make_component(predictor: Predictor, scale: TargetScale, weight: float, factor: float) -> EnsembleComponent:
    return EnsembleComponent(predictor=predictor, scale=scale, weights=np.array([weight]), factors=np.array([factor]))


@dataclass(frozen=True)
class CrossValidatedFamily:
    """A family whose only tuned values are its bias correction factors."""

    fit_predictors: Callable[[FitRequest], list[Predictor]]  # Their predictions are averaged.
    cost: float
    get_fit_data: Callable[[Prepared], FitData] = FitData.from_prepared
    is_pinned = False

    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[tuple[float, ...]]:
        data = self.get_fit_data(prepared)
        by_fold = fit_each_fold(self.fit_predictors, data, prepared, resources)
        predictions, factors = predict_folds(by_fold, data, prepared)
        return CrossValidation(
            predictions, factors, {f"bias_factor_{index}": factor for index, factor in enumerate(factors)}
        )

    def fit(self, prepared: Prepared, tuning: tuple[float, ...], resources: Resources) -> list[EnsembleComponent]:
        data = self.get_fit_data(prepared)
        predictors = fit_kept_rows(self.fit_predictors, data, prepared, resources)
        return [
            make_component(predictor, data.scale, 1 / len(predictors), factor)
            for predictor, factor in zip(predictors, tuning, strict=True)
        ]
