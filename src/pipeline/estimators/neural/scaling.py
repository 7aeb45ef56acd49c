"""Fitting of the `Scaler`, which converts encoded rows to network inputs."""

import numpy as np

from pipeline.config.types import Scaling
from pipeline.data.training_set import subsample
from pipeline.model.encoded import Encoded
from pipeline.model.scaling import Scaler, Selection
from pipeline.preprocessing.monotone import Directions

_QUANTILE_COUNT = 65
_MAX_SAMPLE_ROWS = 50_000
_MAX_CODE_VALUES = 32
_MAX_CODE_COLUMNS = 128
_MAX_EMBEDDED_LEVELS = 4_000  # over all categories; every training step updates them all


def select_inputs(rows: Encoded, mask: np.ndarray) -> Selection:
    """Return the `Selection` for `mask`, which has one entry for each numeric column, then for each category."""
    numeric_count = rows.numbers.shape[1]
    numbers, categories = np.flatnonzero(mask[:numeric_count]), np.flatnonzero(mask[numeric_count:])
    embedded_count = sum(rows.levels[category] > rows.one_hot_levels for category in categories)
    return Selection(
        numbers=numbers,
        derived=int(np.sum(numbers >= numeric_count - rows.derived)),
        categories=categories,
        max_level=max(_MAX_EMBEDDED_LEVELS // max(embedded_count, 1), rows.one_hot_levels),
    )


def fit_scaler(rows: Encoded, scaling: Scaling, selection: Selection, directions: Directions = None) -> Scaler:
    """Return a `Scaler` fitted on the columns in `selection` of a sample of `rows`.

    A column with a nonzero entry in `directions` gets no indicators, since they are not monotone.
    """
    rows = selection.select_columns(rows.take(subsample(_MAX_SAMPLE_ROWS, np.arange(len(rows)))))
    numbers = rows.numbers
    center, scale = numbers.mean(axis=0), numbers.std(axis=0)
    quantiles = np.quantile(numbers, np.linspace(0, 1, _QUANTILE_COUNT), axis=0) if numbers.size else numbers
    if scaling == "robust" and numbers.size:
        low, center, high = quantiles[:: _QUANTILE_COUNT // 4][1:4]
        scale = np.where(high > low, high - low, np.maximum(2 * scale, np.ptp(numbers, axis=0) / 4))
    elif scaling == "none":
        center, scale = np.zeros_like(center), np.ones_like(scale)
    distinct = [np.unique(column) for column in rows.select_base_features().numbers.T]
    ranked = [index for index, values in enumerate(distinct) if len(values) > 2]
    codes = [
        (index, value)
        for index in ranked
        if scaling == "robust" and len(distinct[index]) <= _MAX_CODE_VALUES and not (distinct[index] % 1).any()
        if directions is None or not directions[selection.numbers[index]]
        for value in distinct[index]
    ]
    code_columns, code_values = np.array(codes if len(codes) <= _MAX_CODE_COLUMNS else []).reshape(-1, 2).T
    return Scaler(
        scaling=scaling,
        centre=center,
        spread=np.where(scale > 0, scale, 1.0),
        ranked=np.array(ranked, int),
        knots=[_compute_knots(quantiles[:, index]) for index in ranked],
        code_columns=code_columns.astype(int),
        code_values=code_values,
        selection=selection,
    )


def get_input_directions(scaler: Scaler, directions: Directions) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the `directions` of the leading dense inputs and of the ranks that `scaler` builds."""
    if directions is None or scaler.selection is None:
        return (), ()
    selected = directions[scaler.selection.numbers]
    return tuple(np.trim_zeros(selected, "b").tolist()), tuple(selected[scaler.ranked].tolist())


def _compute_knots(quantiles: np.ndarray) -> np.ndarray:
    """Return (2, knots): the distinct `quantiles`, and the mean rank of each, from -1 to 1."""
    values, inverse = np.unique(quantiles, return_inverse=True)
    return np.array([values, np.bincount(inverse, np.linspace(-1, 1, len(quantiles))) / np.bincount(inverse)])
