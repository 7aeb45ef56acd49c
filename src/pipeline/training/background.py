"""Selection of the background rows that represent the training set in Shapley explanations."""

import numpy as np
import pandas as pd

from pipeline.data.schema import Values, take_rows
from pipeline.data.training_set import TrainingSet
from pipeline.model.explanations import Background, Predict

# Explaining a row takes up to 2 x columns predictions for each background row, so wider tables get fewer.
_ROWS_BY_COLUMN_COUNT = {16: 128, 32: 64, 256: 32}
_MIN_ROWS = 8
_STRATUM_SIZE = 32  # candidate rows for each background row
_BALANCED_COLUMNS = 100
_STEPS = 7  # of a numeric column's distribution function; a category gets twice as many indicators
_PASSES = 3  # Further ones change almost nothing.


def choose_background(training_set: TrainingSet, predict: Predict) -> Background:
    """Return one row from each equal-sized stratum of the predictions, matching each column's distribution too.

    This is kernel herding. Its means are several times closer to the table's than those of a random sample.
    """
    names = [column.name for column in training_set.features]
    values = {name: training_set.values[name] for name in names}
    count = next((rows for columns, rows in _ROWS_BY_COLUMN_COUNT.items() if len(names) <= columns), _MIN_ROWS)
    if len(training_set) <= count and training_set.weights is None:
        return Background.from_values(values)
    rows = sample_by_weight(training_set, count * _STRATUM_SIZE)
    distinct, inverse = np.unique(rows, return_inverse=True)
    sample, predictions = take_rows(values, rows), predict(take_rows(values, distinct))[inverse]
    strata = np.argsort(predictions, kind="stable").reshape(count, _STRATUM_SIZE)
    balanced = {name: sample[name] for name in names[:_BALANCED_COLUMNS]}
    # The predictions count as much as all columns together: their mean becomes `base`.
    moments = np.hstack([_compute_moments(balanced), len(balanced) ** 0.5 * _standardize_values(predictions)[:, None]])
    return Background.from_values(take_rows(sample, _select_by_herding(moments - moments.mean(axis=0), strata)))


def sample_by_weight(training_set: TrainingSet, count: int) -> np.ndarray:
    """Return `count` row indices by systematic sampling of the shuffled rows, in proportion to their weights."""
    shuffled = np.random.default_rng(0).permutation(len(training_set))
    totals = (np.ones(len(shuffled)) if training_set.weights is None else training_set.weights[shuffled]).cumsum()
    return shuffled[np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]


def _compute_moments(values: Values) -> np.ndarray:
    """Return (rows, moments) whose means describe the distribution of each column in `values`."""
    moments = []
    for column in values.values():
        if column.dtype.kind == "O":
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            moments += [codes == code for code in np.argsort(-np.bincount(codes), kind="stable")[: 2 * _STEPS]]
        else:
            ranks = pd.Series(column).rank(pct=True).fillna(0).to_numpy()
            moments += [(ranks > step / (_STEPS + 1)) / 2 for step in range(1, _STEPS + 1)]
            moments.append(_standardize_values(column) / 2 if column.dtype.kind == "f" else ranks)
    return np.array(moments, float).T


def _standardize_values(numbers: np.ndarray) -> np.ndarray:
    """Return the z-scores of `numbers`, with 0 for a missing value."""
    scaled = pd.Series(numbers / (np.nanmax(np.abs(numbers), initial=0) or 1))
    return ((scaled - scaled.mean()) / (scaled.std() or 1)).fillna(0).to_numpy()


def _select_by_herding(moments: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return one row of each of the `strata`, by coordinate descent on the norm of the summed centered `moments`."""
    selected = strata[:, _STRATUM_SIZE // 2].copy()
    total = moments[selected].sum(axis=0)
    for stratum in np.tile(np.arange(len(strata)), _PASSES):
        totals = total - moments[selected[stratum]] + moments[strata[stratum]]
        best = np.square(totals).sum(axis=1).argmin()
        selected[stratum], total = strata[stratum, best], totals[best]
    return selected
