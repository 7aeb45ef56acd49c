"""The comparison of a run's models, and the interpretation and error diagnostics for its report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pipeline.config.presets import BASELINES
from pipeline.data.dataset import Dataset
from pipeline.data.schema import Values
from pipeline.data.split import Split
from pipeline.errors import InputError
from pipeline.estimators.custom import CustomFamily
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.refit import RefitResult
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.run_result import RunResult
from pipeline.evaluation.segments import coarsen_values, compute_segments
from pipeline.evaluation.totals import summarize_totals
from pipeline.metrics.definitions import Metric
from pipeline.metrics.uncertainty import MIN_GROUPS, Estimate
from pipeline.model.features import Features
from pipeline.model.model import Model
from pipeline.reports.coefficients import LinearColumn, summarize_linear_model
from pipeline.reports.data_summary import DataSummary
from pipeline.reports.diagnostics import Diagnostics, WorstRow
from pipeline.reports.interpretation import SAMPLE_ROWS, Interpretation, compute_partial_dependence, interpret_model
from pipeline.reports.model_diagnostics import diagnose_model
from pipeline.reports.model_overview import ModelOverview, compute_median_error
from pipeline.training.background import sample_by_weight
from pipeline.training.candidates import TrainedCandidates
from pipeline.utils.formatting import format_cell, get_thousands_separator

_WORST_ROW_COUNT = 10
_WORST_ROW_COLUMNS = 3
_TRIVIAL_DESCRIPTIONS = {
    "mean": "the best constant",
    "naive": "the last known value",
    "seasonal_naive": "the last known value at the same point of the cycle",
}


@dataclass(frozen=True)
class LeaderboardEntry:
    name: str
    version: int | None
    composition: str
    metrics: dict[str, float]
    size: int | None  # of the serialized model, in bytes


@dataclass(frozen=True, repr=False)
class ModelSummary:
    serving: ModelOverview  # the champion, or the challenger if there is none that loads
    challenger: ModelOverview
    interpreted: ModelOverview  # `serving`, or the challenger if the champion cannot read this run's rows
    interpretation: Interpretation
    held_out: HeldOutRows  # this and the following fields describe the current run
    diagnostics: Diagnostics
    leaderboard: list[LeaderboardEntry]
    baselines: dict[str, float]
    torch_comparison: str | None
    intercept: float
    linear_columns: list[LinearColumn]
    fitted_curve: tuple[pd.Series, pd.Series] | None  # with one feature: the test points and the fitted curve
    constrained: ModelOverview  # `interpreted` if it has this run's monotone constraints, or else the challenger
    constraint_curves: dict[str, pd.Series]  # its partial dependence on each constrained column


def summarize_models(
    data: Dataset,
    split: Split,
    data_summary: DataSummary,
    evaluation: Evaluation,
    refit_results: Mapping[str, RefitResult],
    run_result: RunResult,
    earlier_champion: ModelOverview | None,
    confidence: float,
    segment_columns: Values,
) -> ModelSummary:
    """Return the model summary for the report of a run.

    `earlier_champion` is the champion if this run did not replace it. `confidence` is the gate's confidence level.
    """
    trained, best = evaluation.trained, evaluation.trained.best
    held_out = HeldOutRows.from_evaluation(evaluation, split)
    targets, metric = held_out.targets, held_out.targets.metric
    median_error = compute_median_error(targets.y, held_out.predictions, targets.weights, relative=data.y.min() > 0)
    challenger = ModelOverview(
        run_result.challenger or 0,
        best,
        refit_results[best].model,
        metric,
        evaluation.metrics[best],
        len(refit_results[best].rows),
        median_error,
        run_result,
        diagnostics=None,
    )
    interpreted, features = earlier_champion or challenger, challenger.model.features
    try:
        interpretation = _interpret_version(interpreted, data, split, data_summary)
    except InputError:
        interpreted, interpretation = challenger, _interpret_version(challenger, data, split, data_summary)
    important_columns = [name for name in interpretation.importance.index if name in data.values]
    segmentable_columns = [
        name
        for name in important_columns
        if (data.values[name].dtype.kind == "O" or name in data_summary.numeric_columns) and name != features.exposure
    ]
    columns = segment_columns or {name: data.values[name] for name in segmentable_columns[:1]}
    predictions_by_row = np.full(len(data.y), np.nan)
    predictions_by_row[held_out.rows] = held_out.predictions
    if not data_summary.includes_rows:
        columns = {name: coarsen_values(values) for name, values in columns.items()}
        predictions_by_row = coarsen_values(predictions_by_row)
    segments = {name: compute_segments(values, held_out) for name, values in columns.items()}
    exposure = data.values[features.exposure] if features.exposure else None
    cv = Estimate(trained.get_cv_score(best), run_result.standard_errors[best]["cv"])
    intercept, linear_columns = summarize_linear_model(trained)
    diagnostics = Diagnostics(
        version=challenger.version,
        side=held_out.side,
        row_count=len(held_out.rows),
        is_weighted=targets.weights is not None,
        median_error=median_error,
        split_purpose=data_summary.split_purpose,
        cautions=diagnose_model(held_out, split, cv, segments),
        segments=segments,
        by_prediction=compute_segments(predictions_by_row, held_out),
        worst_rows=_find_worst_rows(held_out, data, important_columns[:_WORST_ROW_COLUMNS]),
        totals=summarize_totals(held_out, exposure, columns) if _has_totals(data.y, features, metric) else None,
        includes_rows=data_summary.includes_rows,
    )
    challenger = replace(challenger, diagnostics=diagnostics)
    constrained = interpreted if interpreted.model.features.monotone == features.monotone else challenger
    return ModelSummary(
        serving=earlier_champion or challenger,
        challenger=challenger,
        interpreted=interpreted,
        interpretation=interpretation,
        held_out=held_out,
        diagnostics=diagnostics,
        leaderboard=[
            _build_leaderboard_entry(name, evaluation, refit_results, run_result) for name in evaluation.leaderboard
        ],
        baselines={name: trained.get_cv_score(name) for name in trained.candidates if name in BASELINES},
        torch_comparison=_compare_torch_with_sklearn(evaluation, confidence),
        intercept=intercept,
        linear_columns=linear_columns,
        fitted_curve=_compute_fitted_curve(challenger.model, data, split)
        if [c.role for c in data.features] == ["number"]
        else None,
        constrained=constrained,
        constraint_curves=_compute_constraint_curves(constrained, data, split) if features.monotone else {},
    )


def _has_totals(y: np.ndarray, features: Features, metric: Metric) -> bool:
    """Return whether the report compares totals: for a pricing model, or a target of counts or mostly zeros."""
    is_pricing_model = features.exposure or features.monotone or metric.loss.kind == "poisson" or np.median(y) == 0
    return bool(is_pricing_model and metric.estimates_mean and y.min() >= 0)


def _compute_constraint_curves(overview: ModelOverview, data: Dataset, split: Split) -> dict[str, pd.Series]:
    model, (_, sample) = overview.model, _sample_training_rows(overview, data, split)
    predictions = model.predict_values(sample)
    return {name: compute_partial_dependence(model, sample, predictions, name) for name in model.features.monotone}


def _interpret_version(
    overview: ModelOverview, data: Dataset, split: Split, data_summary: DataSummary
) -> Interpretation:
    rows, sample = _sample_training_rows(overview, data, split)
    return interpret_model(overview.model, sample, split.all_data.row_numbers[rows], data_summary.numeric_columns)


def _sample_training_rows(overview: ModelOverview, data: Dataset, split: Split) -> tuple[np.ndarray, Values]:
    """Return the indices of a sample of the training rows, and their values as the model of `overview` reads them."""
    rows = split.train_rows[sample_by_weight(split.train, min(SAMPLE_ROWS, len(split.train_rows)))]
    if overview.trained_on:  # An earlier version may parse the cells differently from this run.
        return rows, overview.model.read_values(data.table.take(rows))
    return rows, {column.name: data.values[column.name][rows] for column in data.features}


def _find_worst_rows(held_out: HeldOutRows, data: Dataset, names: list[str]) -> list[WorstRow]:
    """Return the rows of `held_out` with the largest weighted loss, with their values in the columns `names`."""
    targets = held_out.targets
    weights = 1 if targets.weights is None else targets.weights
    losses = targets.metric.compute_losses(targets.y, held_out.predictions) * weights
    separators = {name: get_thousands_separator(data.values[name][held_out.rows]) for name in names}
    return [
        WorstRow(
            row_number=str(data.table.frame.index[held_out.rows[index]]),
            actual=targets.y[index],
            prediction=held_out.predictions[index],
            cells={name: format_cell(data.values[name][held_out.rows[index]], separators[name]) for name in names},
        )
        for index in np.argsort(-losses, kind="stable")[:_WORST_ROW_COUNT]
    ]


def _build_leaderboard_entry(
    name: str, evaluation: Evaluation, refit_results: Mapping[str, RefitResult], run_result: RunResult
) -> LeaderboardEntry:
    version = run_result.models.get(name, {}).get("version")
    size = len(refit_results[name].model.to_bytes()) if name in refit_results else None
    return LeaderboardEntry(
        name,
        int(version) if version else None,
        _describe_composition(evaluation.trained, name),
        evaluation.metrics[name],
        size,
    )


def _describe_composition(trained: TrainedCandidates, name: str) -> str:
    candidate = trained.candidates[name]
    if isinstance(candidate.family, CustomFamily):
        suffix = "" if name in trained.storable else ", not stored"
        return f"a custom {type(candidate.family.estimator).__name__}{suffix}"
    if name in _TRIVIAL_DESCRIPTIONS:
        return _TRIVIAL_DESCRIPTIONS[name]
    return ", ".join(f"{component} {weight:.0%}" for component, weight in candidate.cv.composition.items())


def _compare_torch_with_sklearn(evaluation: Evaluation, confidence: float) -> str | None:
    trained, test = evaluation.trained, evaluation.test
    if not {"sklearn", "torch"} <= set(trained.families):
        return None
    cv = trained.prepared.out_of_fold.targets
    gain = cv.compute_gain(trained.get_cv_predictions("sklearn"), trained.get_cv_predictions("torch"), confidence)
    verdict = "The difference between torch and scikit-learn is not statistically significant"
    if gain.low > 0:
        verdict = "Torch is significantly better than scikit-learn"
    elif gain.high < 0:
        verdict = "Scikit-learn is significantly better than torch"
    test_clause = ""
    if test.group_count >= MIN_GROUPS:
        predictions = evaluation.test_predictions
        test_clause = (
            f", and on the test rows {test.compute_gain(predictions['sklearn'], predictions['torch'], confidence)}"
        )
    return f"{verdict}. Torch's gain in cross-validated {test.metric.label} is {gain}{test_clause}."


def _compute_fitted_curve(model: Model, data: Dataset, split: Split) -> tuple[pd.Series, pd.Series]:
    name = data.features[0].name
    grid = np.linspace(np.nanmin(data.values[name]), np.nanmax(data.values[name]), 100)
    points = pd.Series(data.y[split.test_rows], data.values[name][split.test_rows], name=name)
    return points, pd.Series(model.predict_values({name: grid}), grid)
