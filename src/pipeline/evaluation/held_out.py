"""The held-out rows of a run with their predictions, for the report, the segments and the predictions file."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.data.type_inference import read_typed_column
from pipeline.errors import InputError
from pipeline.evaluation.results import Evaluation
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.model.error_model import PointPredictions
from pipeline.model.intervals import clip_to_bounds
from pipeline.parsing.numbers import is_missing
from pipeline.parsing.strings import make_unique_names
from pipeline.training.intervals import fit_intervals


@dataclass(frozen=True, repr=False)
class HeldOutRows:
    """The best family's predictions and 90% intervals, each from a model that was not trained on the row."""

    side: str  # "test" rows, or "out-of-fold" training rows when there are none
    rows: np.ndarray  # indices into the dataset
    targets: ScoringSet
    predictions: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, split: Split) -> Self:
        trained, best = evaluation.trained, evaluation.trained.best
        if len(split.test_rows):
            bounds = evaluation.calibrations[best].test_interval
            return cls("test", split.test_rows, evaluation.test, evaluation.test_predictions[best], *bounds)
        prepared, predictions = trained.prepared, trained.get_cv_predictions(best)
        targets = prepared.out_of_fold.targets
        # The error model was fitted on these rows, so it would bias their coverage optimistically.
        intervals = fit_intervals(predictions, targets.y, targets.weights)
        lower, upper = clip_to_bounds(intervals.compute_endpoints(PointPredictions({}, predictions)), prepared.bounds)
        return cls("out-of-fold", split.train_rows[prepared.all_folds.scored], targets, predictions, lower, upper)

    def take(self, index: np.ndarray) -> HeldOutRows:
        return HeldOutRows(
            self.side,
            self.rows[index],
            self.targets.take(index),
            self.predictions[index],
            self.lower[index],
            self.upper[index],
        )


def build_predictions_table(
    data: Dataset, split: Split, evaluation: Evaluation, weight: str | None = None
) -> pd.DataFrame:
    """Return a frame of the test rows: their identifiers, their source columns and the predictions of each model."""
    rows, best = split.test_rows, evaluation.trained.best
    source_rows = data.table.frame.iloc[rows]
    for column in (data.target, *data.features):
        if column.role in {"number", "date"}:
            source_rows[data.table.find_column(column.name)] = data.values[column.name][rows]
    for name in (data.table.find_column(column.name) for column in data.columns if column.role == "unused"):
        if weight and data.weights is not None and name == data.table.find_column(weight):
            source_rows[name] = data.weights[rows]
        elif (values := _parse_unused_column(data, name)) is not None:
            source_rows[name] = values[rows]
    identity = {
        "row": source_rows.index.to_numpy(),
        "row_hash": [f"{row_hash:016x}" for row_hash in split.ids[rows].tolist()],
    }
    lower, upper = evaluation.calibrations[best].test_interval
    results = {"prediction": evaluation.test_predictions[best], "lower": lower, "upper": upper}
    results |= {f"prediction_{name}": evaluation.test_predictions[name] for name in evaluation.leaderboard}
    if split.time_axis:
        identity["test_period"] = split.test_period_indices + 1
    names = make_unique_names([*identity, *results, *source_rows.columns])[len(identity) + len(results) :]
    frames = [
        pd.DataFrame(identity, source_rows.index),
        source_rows.set_axis(names, axis=1),
        pd.DataFrame(results, source_rows.index),
    ]
    return pd.concat(frames, axis=1).sort_index(kind="stable")


def _parse_unused_column(data: Dataset, name: object) -> np.ndarray | pd.api.extensions.ExtensionArray | None:
    """Return the numbers or dates of a text column, or None to keep it as written because a cell would be lost."""
    cells, na_values = data.table.get_cells(name), data.target.missing
    if cells.dtype.kind != "O":
        return None
    try:
        column, values, _ = read_typed_column(data.table, name, None, na_values)
    except InputError:  # The format is ambiguous.
        return None
    if column.role not in {"number", "date"}:
        return None
    if not all(is_missing(cell, na_values) for cell in cells[pd.isna(values)].dropna().unique()):
        return None
    if column.role == "date":
        return values
    if (np.abs(values) >= 2**53).any():  # float64 may have rounded an identifier.
        return None
    return values if (values % 1 > 0).any() else pd.array(values, "Int64")
