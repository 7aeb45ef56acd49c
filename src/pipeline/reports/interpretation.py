"""Model interpretation: feature importance, partial dependence, and Shapley values of example rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.data.schema import Values, take_rows
from pipeline.model.model import Model
from pipeline.utils.formatting import format_cell, get_thousands_separator

MAX_IMPORTANT_COLUMNS = 12
MAX_SCREENED_COLUMNS = 200
SAMPLE_ROWS = 2_000
# These limits bound the number of predictions per report, and therefore its run time.
_SCREENING_ROWS, _SHUFFLED_CELLS = 32, 4_000
_MAX_CURVES, _CURVE_POINTS, _CURVE_ROWS = 3, 9, 125
_MAX_PLOTTED_VALUES = 20
_CATEGORY_SCREENING_PREDICTIONS, _MIN_CATEGORY_SCREENING_ROWS = 6_000, 3
_EXPLAINED_QUANTILES = {"A low prediction": 0.1, "A typical one": 0.5, "A high one": 0.95}
_MAX_EFFECTS = 5


@dataclass(frozen=True)
class Effect:
    column: str
    cell: str
    size: float


@dataclass(frozen=True)
class ExplainedRow:
    title: str
    row: int
    prediction: float
    lower: float
    upper: float
    base: float
    effects: list[Effect]  # the largest in absolute value
    remainder: float | None  # the sum of the other effects


@dataclass(frozen=True, repr=False)
class Interpretation:
    importance: pd.Series  # in descending order
    dependence: dict[str, pd.Series]
    value_counts: dict[str, int]  # the number of distinct sampled values of each column in `dependence`
    explained_rows: list[ExplainedRow]


def interpret_model(
    model: Model, sample: Values, row_numbers: np.ndarray, priority_columns: list[str]
) -> Interpretation:
    """Return the interpretation of `model` on `sample`, whose rows are in random order.

    If there are more than `MAX_SCREENED_COLUMNS` features, `priority_columns` are screened first.
    """
    predictions = model.predict_values(sample)
    roles = {column.name: column.role for column in model.features.columns}
    names = [name for name in dict.fromkeys([*priority_columns[: MAX_SCREENED_COLUMNS // 2], *roles]) if name in roles]
    if len(names) > MAX_IMPORTANT_COLUMNS:
        names = compute_importance(
            model, sample, predictions, names[:MAX_SCREENED_COLUMNS], _SCREENING_ROWS
        ).index.tolist()
    names = names[:MAX_IMPORTANT_COLUMNS]
    importance = compute_importance(model, sample, predictions, names, _SHUFFLED_CELLS // len(names))
    curve_columns = [
        name
        for name in importance.index[importance > 0]
        # The exposure's curve is a straight line, and constrained columns have a section of their own.
        if roles[name] in {"number", "category"} and name not in {model.features.exposure, *model.features.monotone}
    ]
    return Interpretation(
        importance=importance,
        dependence={
            name: compute_partial_dependence(model, sample, predictions, name) for name in curve_columns[:_MAX_CURVES]
        },
        value_counts={name: pd.Series(sample[name]).nunique() for name in curve_columns[:_MAX_CURVES]},
        explained_rows=_explain_rows(model, sample, predictions, row_numbers) if model.background else [],
    )


def compute_importance(
    model: Model, sample: Values, predictions: np.ndarray, names: list[str], row_count: int
) -> pd.Series:
    """Return, for each column in `names`, the standard deviation of a row's prediction as only that column varies.

    This is the square root of Sobol's total effect, by Jansen's estimator. It uses no targets, so it is also valid on
    rows that `model` was trained on.
    """
    rows = _sample_stratified_rows(predictions, row_count)
    stacked, permuted_rows = take_rows(sample, np.tile(rows, len(names))), np.random.default_rng(0).permutation(rows)
    for index, name in enumerate(names):
        stacked[name][index * len(rows) : (index + 1) * len(rows)] = sample[name][permuted_rows]
    changes = model.predict_values(stacked).reshape(len(names), -1) - predictions[rows]
    return pd.Series(np.sqrt(np.square(changes).mean(axis=1) / 2), names).sort_values(ascending=False, kind="stable")


def compute_partial_dependence(model: Model, sample: Values, predictions: np.ndarray, name: str) -> pd.Series:
    """Return the mean prediction with column `name` set to one value in every row, by value.

    With more than `_MAX_PLOTTED_VALUES` values, a number is evaluated at quantiles, and a category at the values that
    give the lowest and the highest predictions.
    """
    cells = pd.Series(sample[name]).dropna()
    grid = np.unique(cells) if sample[name].dtype.kind != "O" else np.asarray(cells.unique(), object)
    if len(grid) > _MAX_PLOTTED_VALUES and grid.dtype.kind == "O":
        row_count = max(_CATEGORY_SCREENING_PREDICTIONS // len(grid), _MIN_CATEGORY_SCREENING_ROWS)
        ranked = grid[np.argsort(_predict_mean_changes(model, sample, predictions, name, grid, row_count))]
        grid = np.r_[ranked[: _MAX_PLOTTED_VALUES // 2], ranked[-_MAX_PLOTTED_VALUES // 2 :]]
    elif len(grid) > _MAX_PLOTTED_VALUES:
        grid = cells.quantile(np.linspace(0.02, 0.98, _CURVE_POINTS), "nearest").dropna().drop_duplicates().to_numpy()
    # The subsample estimates only the change; the mean prediction comes from the whole sample.
    changes = _predict_mean_changes(model, sample, predictions, name, grid, _CURVE_ROWS)
    return pd.Series(np.clip(predictions.mean() + changes, *model.bounds), grid)


def _predict_mean_changes(
    model: Model, sample: Values, predictions: np.ndarray, name: str, grid: np.ndarray, row_count: int
) -> np.ndarray:
    """Return the mean change in `row_count` predictions when column `name` is set to each value of `grid`."""
    rows = _sample_stratified_rows(predictions, row_count)
    stacked = {**take_rows(sample, np.tile(rows, len(grid))), name: np.repeat(grid, len(rows))}
    return (model.predict_values(stacked).reshape(len(grid), len(rows)) - predictions[rows]).mean(axis=1)


def _sample_stratified_rows(predictions: np.ndarray, row_count: int) -> np.ndarray:
    """Return the indices of `row_count` rows at evenly spaced quantiles of `predictions`."""
    row_count = min(row_count, len(predictions))
    return np.argsort(predictions, kind="stable")[
        ((np.arange(row_count) + 0.5) * len(predictions) / row_count).astype(int)
    ]


def _explain_rows(model: Model, sample: Values, predictions: np.ndarray, row_numbers: np.ndarray) -> list[ExplainedRow]:
    rows = np.argsort(predictions, kind="stable")[
        (np.array([*_EXPLAINED_QUANTILES.values()]) * len(predictions)).astype(int)
    ]
    values, names = take_rows(sample, rows), model.effect_names
    (base, effects), outputs = model.explain_values(values), model.predict_interval(values)

    def format_value(name: str, index: int) -> str:
        if name not in values:
            return "earlier rows of its series"
        return format_cell(values[name][index], get_thousands_separator(sample[name]))

    explained_rows = []
    for index, (title, row_effects) in enumerate(zip(_EXPLAINED_QUANTILES, effects, strict=True)):
        largest, others = np.split(np.argsort(-np.abs(row_effects), kind="stable"), [_MAX_EFFECTS])
        largest_effects = [
            Effect(
                names[column_index],
                format_value(names[column_index], index),
                row_effects[column_index],
            )
            for column_index in largest
        ]
        prediction, lower, upper = outputs[:, index]
        remainder = row_effects[others].sum() if len(others) else None
        explained_rows.append(
            ExplainedRow(title, row_numbers[rows[index]], prediction, lower, upper, base, largest_effects, remainder)
        )
    return explained_rows
