"""Construction of the `Record` that is stored with each registered model."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from pipeline.data.row_hashing import hash_rows
from pipeline.data.schema import Values, take_rows
from pipeline.data.split import Split
from pipeline.data.training_set import MAX_SCORED_ROWS, TrainingSet, subsample
from pipeline.evaluation.refit import RefitResult
from pipeline.evaluation.results import Evaluation
from pipeline.metrics.definitions import compute_coverage
from pipeline.model.distributions import NEW_CATEGORY, Distribution, to_comparable_values
from pipeline.model.estimator_files import list_required_distributions
from pipeline.model.model import Model
from pipeline.model.predictors import CustomEstimator
from pipeline.model.serialization import HeldOut, Record, SavedModel
from pipeline.model.snapshot import CategoryStatistics, Snapshot, to_float32
from pipeline.parsing.strings import normalize_category

_EXAMPLE_ROWS = 5
_MIN_PROFILE_ROWS = 1_000  # for a profile of the predictions
_NOISE_WINDOW_ROWS = 30
_DISTRIBUTION_BINS = 20
_MAX_SNAPSHOT_TIMES = 2_000
_MAX_SNAPSHOT_CATEGORIES = 500
_MIN_CATEGORY_ROWS, _MIN_CATEGORY_FRACTION = 20, 0.002  # A rarer category can appear or disappear by chance.
_LIBRARIES = ("joblib", "mlflow", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "scipy")


def build_saved_models(
    refit_results: Mapping[str, RefitResult], evaluation: Evaluation, split: Split, weight: str | None = None
) -> dict[str, SavedModel]:
    """Return each model of `refit_results` with its record, by family. `weight` names the sample weight column."""
    trained, features = evaluation.trained, split.all_data.features
    source_split = split.without_test_source or split  # The next run validates its training rows against these.
    snapshot = _build_snapshot(
        source_split.all_data, source_split.ids, split.time_axis.column if split.time_axis else None
    )
    rows = subsample(MAX_SCORED_ROWS, refit_results[trained.best].rows)
    values, groups = take_rows(split.all_data.values, rows), split.all_data.groups[rows]
    distinct_row_count = len(np.unique(hash_rows(values)))
    encoding = refit_results[trained.best].model.features
    profile = {
        column.name: _fit_column_profile(
            to_comparable_values(values[column.name], column, encoding), groups, distinct_row_count
        )
        for column in features
    }
    example = {column.name: _to_json_values(values[column.name][:_EXAMPLE_ROWS]) for column in features}
    trials = {result.number: result.trial.model_dump() for result in trained.search.selected} if trained.search else {}
    saved = {}
    for family, refit in refit_results.items():
        predictions = _get_reference_predictions(evaluation, family, refit.model, values, split)
        record = Record(
            family=family,
            metric=trained.prepared.settings.metric,
            quantile=trained.prepared.settings.quantile,
            tweedie_power=trained.prepared.settings.tweedie_power,
            weight=weight,
            metrics=evaluation.metrics[family],
            footprints=split.get_training_hashes(refit.rows),
            held_out=_build_held_out_record(evaluation, family, split),
            snapshot=snapshot,
            profile=profile,
            prediction_profile=_fit_distribution(predictions, min(len(predictions), distinct_row_count)),
            trials=list(trials.values()),
            requirements=_list_requirements(refit.model),
            example=example,
            example_predictions=refit.model.predict(pd.DataFrame(example))["prediction"].to_numpy(),
        )
        saved[family] = SavedModel(refit.model, record)
    return saved


def _get_reference_predictions(
    evaluation: Evaluation, family: str, model: Model, values: Values, split: Split
) -> np.ndarray:
    """Return the drift reference for `family`: held-out predictions, since those on training rows vary more."""
    if split.time_axis:  # The held-out rows cover only a few periods, unlike the rows of the column profiles.
        return model.predict_values(
            take_rows(values, subsample(2 * _MIN_PROFILE_ROWS, np.arange(len(values[model.target.name]))))
        )
    has_enough_test_rows = len(split.test_rows) >= _MIN_PROFILE_ROWS
    return (
        evaluation.test_predictions[family] if has_enough_test_rows else evaluation.trained.get_cv_predictions(family)
    )


def _build_held_out_record(evaluation: Evaluation, family: str, split: Split) -> HeldOut | None:
    if not len(split.test_rows):
        return None
    predictions = evaluation.test_predictions[family]
    order = np.argsort(split.time_axis.times[split.test_rows], kind="stable") if split.time_axis else slice(None)
    # The median over short windows, so that a shift within the test period does not count as noise.
    windows = np.array_split((predictions - evaluation.test.y)[order], max(len(predictions) // _NOISE_WINDOW_ROWS, 1))
    noise = float(np.median([errors.std() for errors in windows]))
    test, (lower, upper) = evaluation.test, evaluation.calibrations[family].test_interval
    periods = [np.flatnonzero(split.test_period_indices == period) for period in range(len(split.test_periods))]
    return HeldOut(
        ids=split.ids[split.test_rows],
        predictions=predictions,
        forward=bool(split.time_axis),
        noise=noise,
        score_spread=np.std([np.log(test.take(rows).score(predictions[rows]) + 1e-300) for rows in periods]),
        coverage_spread=float(np.std([compute_coverage(test.y[rows], lower[rows], upper[rows]) for rows in periods])),
    )


def _list_requirements(model: Model) -> list[str]:
    names = list(_LIBRARIES)
    for component in model.parts:
        if isinstance(component.predictor, CustomEstimator):
            names += ["scikit-learn", "skops", *list_required_distributions(component.predictor.estimator)]
    return [f"{name}=={version(name).partition('+')[0]}" for name in dict.fromkeys(names)]


def _fit_column_profile(values: np.ndarray, groups: np.ndarray, distinct_rows: int) -> Distribution:
    """Return the distribution of `values`. If they are constant within `groups`, each group counts as one sample."""
    group_count = len(pd.unique(groups))
    varies_within_groups = len(pd.unique(groups + hash_rows({"value": values}))) > group_count
    return _fit_distribution(values, distinct_rows if varies_within_groups else group_count)


def _to_json_values(values: np.ndarray) -> list[Any]:
    cells = np.datetime_as_string(values) if values.dtype.kind == "M" else values
    return [None if is_missing else cell for cell, is_missing in zip(cells.tolist(), pd.isna(values), strict=True)]


def _fit_distribution(values: np.ndarray, independent_rows: int) -> Distribution:
    """Return the distribution of `values`, which come from `to_comparable_values`.

    Categories that occur once estimate the frequency of unseen ones (Good-Turing).
    """
    present = values[pd.notna(values)]
    edges, categories = np.empty(0), None
    if values.dtype.kind != "f":
        counts = pd.Series(present, dtype=object).value_counts()
        values = np.where(pd.Series(values, dtype=object).isin(counts.index[counts == 1]), NEW_CATEGORY, values)
        categories = [*counts.index[counts > 1][:_DISTRIBUTION_BINS], NEW_CATEGORY]
    elif len(present):
        edges = np.unique(np.quantile(present, np.linspace(0, 1, _DISTRIBUTION_BINS + 1), method="lower"))
    empty = Distribution(edges=edges, labels=categories, shares=np.empty(0), rows=independent_rows)
    return empty.model_copy(update={"shares": empty.count_by_bin(values) / len(values)})


def _build_snapshot(rows: TrainingSet, ids: np.ndarray, time_column: str | None) -> Snapshot:
    """Return the summary of `rows` that a later run compares its data with."""
    times = np.zeros(len(rows)) if rows.times is None else rows.times
    distinct_times, counts = np.unique(times, return_counts=True)
    indices = np.unique(np.linspace(0, len(distinct_times) - 1, _MAX_SNAPSHOT_TIMES).round().astype(int))
    categorical_columns = [column.name for column in rows.features if column.role == "category"]
    return Snapshot(
        ids=ids,
        targets=to_float32(rows.y),
        labels={name: _summarize_categories(rows.values[name], times) for name in categorical_columns},
        time_column=time_column,
        times=distinct_times[indices],
        rows_from=counts[::-1].cumsum()[::-1][indices],
    )


def _summarize_categories(categories: np.ndarray, times: np.ndarray) -> dict[str, CategoryStatistics]:
    """Return the row count and the latest of `times` for each frequent value of `categories`."""
    summary = pd.Series(times).groupby(categories).agg(["size", "max"]).nlargest(_MAX_SNAPSHOT_CATEGORIES, "size")
    summary = summary[summary["size"] >= max(_MIN_CATEGORY_ROWS, _MIN_CATEGORY_FRACTION * len(categories))]
    return {
        normalize_category(key): CategoryStatistics(count=count, last_time=last_time)
        for key, count, last_time in summary.itertuples()
    }
