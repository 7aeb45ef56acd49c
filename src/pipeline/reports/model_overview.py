"""The overview of a model version at the top of a report: its composition and its metrics."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.evaluation.run_result import RunResult
from pipeline.metrics.definitions import MAE, Metric, Weights, compute_weighted_quantile
from pipeline.model.model import EnsembleComponent, Model
from pipeline.model.predictors import CustomEstimator, NaiveForecast, Networks, Trees
from pipeline.model.serialization import SavedModel
from pipeline.promotion.row_matching import look_up_values
from pipeline.reports.diagnostics import Diagnostics
from pipeline.utils.formatting import format_number


@dataclass(frozen=True, repr=False)
class ModelOverview:
    version: int
    family: str
    model: Model
    metric: Metric
    metrics: dict[str, float]  # from the run that trained this version
    row_count: int  # distinct rows that it was fitted on
    median_error: str | None
    run_result: RunResult | None  # None if the artifact of that run was deleted
    diagnostics: Diagnostics | None  # None if that run wrote no report, or had another best model
    trained_on: str | None = None  # the training date, only for a champion from an earlier run

    @classmethod
    def from_earlier_run(
        cls,
        version: int,
        saved: SavedModel,
        training_date: str,
        run_result: RunResult | None,
        diagnostics: Diagnostics | None,
    ) -> Self:
        record = saved.record
        metric, row_count = record.get_metric(), len(record.footprints[0].hashes)
        median_error, held_out, snapshot = None, record.held_out, record.snapshot
        if diagnostics:
            median_error = diagnostics.median_error
        elif held_out and snapshot and not record.weight:  # Sample weights are not stored.
            y = look_up_values(held_out.ids, snapshot.ids, snapshot.targets)
            median_error = compute_median_error(y, held_out.predictions, None, relative=snapshot.targets.min() > 0)
        return cls(
            version,
            record.family,
            saved.model,
            metric,
            record.metrics,
            row_count,
            median_error,
            run_result,
            diagnostics,
            training_date,
        )

    @property
    def metric_prefix(self) -> str:
        """The prefix of the held-out metrics: "test", or "cv" if the run had no test rows."""
        return "test" if "test_rmse" in self.metrics else "cv"

    def get_held_out_metric(self, name: str) -> float | None:
        return self.metrics.get(f"{self.metric_prefix}_{name}")

    @property
    def composition(self) -> str:
        """A description of the components, such as "8 neural networks (58%) and 412 decision trees (42%)"."""
        weights, counts = defaultdict[str, float](float), defaultdict[str, int](int)
        for component in self.model.parts:
            kind, count = _classify_component(component)
            weights[kind] += float(np.sum(component.weights))
            counts[kind] += count
        texts = []
        for kind in sorted(weights, key=lambda kind: -weights[kind]):
            noun = f"{kind}s" if counts[kind] > 1 else kind
            text = f"{counts[kind]:,} {noun}" if counts[kind] else noun
            texts.append(f"{text} ({weights[kind]:.0%})" if len(weights) > 1 else text)
        return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def compute_median_error(y: np.ndarray, predictions: np.ndarray, weights: Weights, relative: bool) -> str:
    """Return the formatted median absolute error; as a percentage of `y` if `relative`, which requires `y` > 0."""
    errors = MAE.compute_losses(y, predictions)
    if relative:
        return f"{compute_weighted_quantile(errors / y, 0.5, weights):.1%}"
    return format_number(compute_weighted_quantile(errors, 0.5, weights))


def _classify_component(component: EnsembleComponent) -> tuple[str, int]:
    """Return the model type of `component` and its member count, which is 0 for a type that has no members."""
    predictor = component.predictor
    if isinstance(predictor, Networks):
        return "neural network", len(component.weights)
    if isinstance(predictor, Trees):
        return "decision tree", len(predictor.roots)
    if isinstance(predictor, NaiveForecast):
        return "the seasonal naive forecast" if predictor.is_seasonal else "the naive forecast", 0
    if isinstance(predictor, CustomEstimator):
        return f"a custom {type(predictor.estimator).__name__}", 0
    return "a linear model" if predictor.coefficients.any() else "a constant", 0
