"""Data drift and prediction errors of a saved model on the rows of a source."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config.settings import ReadOptions
from pipeline.data.dataset import check_weights
from pipeline.data.schema import Column
from pipeline.errors import InputError, format_list
from pipeline.io.sources import read_source
from pipeline.io.table import Table
from pipeline.model.distributions import NEW_CATEGORY, Distribution, to_comparable_values
from pipeline.model.scored_table import resolve_input_columns, resolve_target_outputs
from pipeline.model.serialization import Record, SavedModel
from pipeline.monitoring.performance import MIN_ROWS, ErrorSums, Performance
from pipeline.monitoring.prediction_log import (
    LOGGED_COLUMNS,
    look_up_logged_predictions,
    mask_training_rows,
    read_scored_predictions,
)

PREDICTIONS = "(predictions)"
_MAX_NEW_CATEGORIES = 100  # per column and chunk
_OUT_OF_RANGE_POINTS = 30  # for each chunk and each end of the training range


@dataclass(frozen=True, repr=False)
class DistributionComparison:
    training: Distribution
    counts: np.ndarray
    new_categories: tuple[str, ...] = ()  # by descending frequency
    out_of_range: tuple[tuple[float, int], ...] = ()  # ascending (value, row count) points outside the training range

    @property
    def distance(self) -> float:
        return self.training.compute_distance(self.counts)

    @property
    def threshold(self) -> float:
        return self.training.compute_threshold(int(self.counts.sum()))

    @property
    def drifted(self) -> bool:
        return self.distance > self.threshold


@dataclass(frozen=True)
class PredictionLog:
    """Access to the logged predictions and the version records of the registered model `name`."""

    name: str
    get_record: Callable[[int], Record | None]  # None for a version that cannot be loaded
    id: str | None = None  # the key column under which scheduled score runs logged their predictions
    on_targets: Callable[[Table, np.ndarray], None] | None = None  # receives each chunk and its mask of known targets


@dataclass(frozen=True, repr=False)
class Drift:
    file: str
    rows: int
    # Each feature, then the predictions. Empty if the source has no feature columns.
    compared: dict[str, DistributionComparison]
    rows_with_target: int
    performances: list[Performance]
    test_rmse: float | None
    test_coverage: float | None

    @property
    def drifted(self) -> list[str]:
        return [name for name, comparison in self.compared.items() if comparison.drifted and name != PREDICTIONS]

    @property
    def comparisons(self) -> dict[str, DistributionComparison]:
        """The entries of `compared`, by descending ratio of distance to threshold."""
        return dict(sorted(self.compared.items(), key=lambda item: -item[1].distance / item[1].threshold))

    @property
    def predictions_drifted(self) -> bool:
        return PREDICTIONS in self.compared and self.compared[PREDICTIONS].drifted

    @property
    def any_drift(self) -> bool:
        return any(comparison.drifted for comparison in self.comparisons.values())

    @property
    def degraded(self) -> bool:
        """Whether any version is degraded, or all versions pooled: with frequent retraining, each has few rows."""
        if not self.performances:
            return False
        same_metric = [each for each in self.performances if each.metric == self.performances[-1].metric]
        worst = max(same_metric, key=lambda each: each.expected_score)
        pooled = replace(worst, sums=sum((each.sums for each in same_metric), ErrorSums()))
        return any(each.degraded for each in (pooled, *self.performances))

    @property
    def errors(self) -> ErrorSums:
        """The error sums, pooled over all versions."""
        return sum((performance.sums for performance in self.performances), ErrorSums())

    @property
    def verdict(self) -> str:
        sources = {"the test" if each.has_test_rows else "cross-validation" for each in self.performances}
        reference = " or ".join(sorted(sources))
        sentences = []
        if self.degraded:
            sentences.append(f"Degraded: the predictions are significantly worse than in {reference}.")
        drifted = {name: comparison for name, comparison in self.comparisons.items() if comparison.drifted}
        if self.comparisons:
            sentences.append(f"Drift in {', '.join(drifted)}." if drifted else f"No drift in {self.rows:,} rows.")
        sentences += [
            f"New categories in {name}: {format_list(map(repr, comparison.new_categories), 3)}."
            for name, comparison in drifted.items()
            if comparison.new_categories
        ]
        degraded_first = sorted(self.performances, key=lambda performance: not performance.degraded)
        sentences += map(str, degraded_first[:3])
        if excluded_count := self.rows_with_target - self.errors.rows:
            sentences.append(
                f"{excluded_count:,} rows with a target are not evaluated (trained on, not scored, or weight 0)."
            )
        return " ".join(sentences)


def measure_drift(
    saved: SavedModel, source: str | Path, read_options: ReadOptions, log: PredictionLog | None = None
) -> Drift:
    """Return the drift and the prediction errors of `saved` on the rows of `source`.

    With a `log`, a row's logged prediction is evaluated if it has one, and the model's current prediction otherwise.
    """
    model, record = saved.model, saved.record
    get_record = cache(lambda version: (log and version and log.get_record(version)) or record)
    profiles = {**record.profile, PREDICTIONS: record.prediction_profile}
    counts: dict[str, np.ndarray] = {}
    new_categories: dict[str, Counter[str]] = defaultdict(Counter)
    out_of_range: dict[str, list[tuple[float, int]]] = defaultdict(list)
    sums: dict[int | None, ErrorSums] = defaultdict(ErrorSums)
    row_count = target_count = 0
    feature_names = [column.name for column in model.features.columns]
    for chunk in read_source(source, read_options, [*feature_names, model.target.name]):
        table = resolve_input_columns(resolve_target_outputs(chunk, model.target.name), feature_names)
        has_target = table.find_column(model.target.name) is not None
        predictions = _find_logged_predictions(table, log) if log and has_target else None
        if predictions is None or all(table.find_column(column.name) is not None for column in model.features.columns):
            values = model.read_values(table)
            current = pd.DataFrame(model.predict_interval(values).T, columns=LOGGED_COLUMNS[:3])
            current["model_version"] = np.nan
            compared = {
                column.name: to_comparable_values(values[column.name], column, model.features)
                for column in model.features.columns
            }
            for name, cells in {**compared, PREDICTIONS: current["prediction"].to_numpy()}.items():
                chunk_counts = profiles[name].count_by_bin(cells)
                counts[name] = counts.get(name, 0) + chunk_counts
                if profiles[name].labels is None:
                    out_of_range[name] += _summarize_out_of_range(cells, chunk_counts)
                if cells.dtype.kind == "O":
                    unseen = pd.Series(values[name][cells == NEW_CATEGORY], dtype=object)
                    new_categories[name].update(unseen.value_counts().head(_MAX_NEW_CATEGORIES).to_dict())
            predictions = (
                current
                if predictions is None
                else predictions.where(predictions["prediction"].notna(), current, axis=0)
            )
        row_count += len(table)
        if has_target:
            y = model.target.read(table)
            if log and log.on_targets:
                log.on_targets(table, np.isfinite(y))
            target_count += int(np.isfinite(y).sum())
            for version, error_sums in _compute_errors_by_version(y, predictions, table, get_record):
                sums[version] += error_sums
    if row_count < MIN_ROWS:
        raise InputError(f"Drift detection requires at least {MIN_ROWS} rows, but {table.label} has {row_count}.")
    if not counts and not sums:
        missing = [repr(c.name) for c in model.features.columns if table.find_column(c.name) is None]
        raise InputError(
            f"{table.label} is missing the feature columns {format_list(missing)}, and no row with a value in "
            f"{model.target.name!r} has a logged prediction. Add the feature columns, or score the rows first."
        )
    comparisons = {
        name: DistributionComparison(
            profiles[name],
            bin_counts,
            tuple(category for category, _ in new_categories[name].most_common()),
            tuple(sorted(out_of_range[name])),
        )
        for name, bin_counts in counts.items()
    }
    return Drift(
        file=table.label,
        rows=row_count,
        compared=comparisons,
        rows_with_target=target_count,
        performances=[Performance(version, get_record(version), sums[version]) for version in sums],
        test_rmse=record.metrics.get("test_rmse"),
        test_coverage=record.metrics.get("test_coverage"),
    )


def _summarize_out_of_range(values: np.ndarray, bin_counts: np.ndarray) -> list[tuple[float, int]]:
    """Return order statistics of the `values` in the two outer bins, each with its row count since the previous one."""
    # A column that was missing in every training row has one bin for all numbers.
    below_count, above_count = bin_counts[0], bin_counts[-2] if len(bin_counts) > 2 else 0
    if not below_count + above_count:
        return []
    ascending = np.sort(values[~np.isnan(values)])
    points: list[Any] = []
    for tail in (ascending[:below_count], ascending[len(ascending) - above_count :]):
        ranks = np.unique(np.linspace(1, len(tail), min(_OUT_OF_RANGE_POINTS, len(tail))).astype(int))
        points += zip(tail[ranks - 1].tolist(), np.diff(ranks, prepend=0).tolist(), strict=True)
    return points


def _find_logged_predictions(table: Table, log: PredictionLog) -> pd.DataFrame | None:
    """Return the predictions in `table`, or else those that were logged for its IDs; None if `log` has no `id`."""
    scored = read_scored_predictions(table)
    return look_up_logged_predictions(log.name, table, log.id) if scored is None and log.id else scored


def _compute_errors_by_version(
    y: np.ndarray, predictions: pd.DataFrame, table: Table, get_record: Callable[[int | None], Record]
) -> Iterator[tuple[int | None, ErrorSums]]:
    """Yield each version and the error sums of its `predictions`, by its metric, excluding its training rows."""
    outputs = predictions[LOGGED_COLUMNS[:3]].to_numpy().T
    versions = predictions["model_version"].fillna(0).to_numpy(int)
    for version in np.unique(versions).tolist():
        record = get_record(version or None)
        metric, weights = record.get_metric(), np.ones(len(y))
        mask = (versions == version) & np.isfinite(y) & np.isfinite(outputs[0]) & ~mask_training_rows(record, table)
        mask &= metric.accepts(y)
        if record.weight and table.find_column(record.weight) is not None and mask.any():
            weights = Column(name=record.weight, role="number").read(table)
            check_weights(weights[mask], f"The weight {record.weight!r}", table.take(np.flatnonzero(mask)))
            mask &= weights > 0
        if mask.any():
            yield version or None, ErrorSums.from_predictions(metric, y[mask], outputs[:, mask], weights[mask])
