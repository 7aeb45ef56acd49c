"""Data quality warnings for training rows: target leaks and missing-value codes."""

import re

import numpy as np
import pandas as pd

from pipeline.data.training_set import TrainingSet, subsample
from pipeline.errors import format_list

LEAK_HINT = "If it is not available at prediction time, exclude it with `drop`."
_SAMPLE_ROWS = 5_000
_COPY_THRESHOLD = 0.999  # correlation, or fraction of the variance explained
_EXACT_TOLERANCE = 1e-5  # floating-point error, in standard deviations of the target
_ROUNDING_TOLERANCE = 0.01  # error from rounding, such as of a price to cents, in the same unit
_MIN_PRESENT_FRACTION = 0.8  # A column with more missing values would leave too few complete rows for the fit.
_MAX_TERMS = 5
_MAX_COLUMNS = 300
_ALL_NINES = re.compile(r"-?9{2,}(\.9+)?")


def check_data_quality(training_set: TrainingSet) -> list[str]:
    return [*(message for _, message in find_leaks(training_set)), *find_missing_value_codes(training_set)]


def find_leaks(training_set: TrainingSet) -> list[tuple[list[str], str]]:
    """Return each set of columns in `training_set` that leaks the target, with its warning message."""
    rows = subsample(_SAMPLE_ROWS, np.arange(len(training_set.y)))
    y, numbers, leaks = pd.Series(training_set.y[rows]), {}, []
    ranks = y.rank()
    for column in training_set.features:
        values, is_copy = pd.Series(training_set.values[column.name][rows]), False
        if column.role == "number" and values.count() >= 20 and values.max() > values.min():
            numbers[column.name] = values
            with np.errstate(invalid="ignore", divide="ignore"):  # The target may be constant on the present rows.
                target_ranks = y.mask(values.isna()).rank() if values.hasnans else ranks
                is_copy = max(abs(values.corr(y)), abs(values.rank().corr(target_ranks))) > _COPY_THRESHOLD
        elif column.role == "category" and values.nunique() < len(rows) / 4:
            residual_variance = (y - y.groupby(values, dropna=False).transform("mean")).var()
            is_copy = residual_variance < (1 - _COPY_THRESHOLD) * y.var()
        if is_copy:
            leaks.append(
                ([column.name], f"Column {column.name!r} is a likely copy of the target (a leak). {LEAK_HINT}")
            )
    if leaks or not 1 < len(numbers) <= _MAX_COLUMNS:
        return leaks
    for relation, find_terms in (
        ("an exact weighted sum", _find_sum_terms),
        ("a product or ratio", _find_product_terms),
    ):
        if 1 < len(terms := find_terms(pd.DataFrame(numbers), y)) <= _MAX_TERMS:
            return [(terms, f"The target is {relation} of {format_list(map(repr, terms))}: a likely leak. {LEAK_HINT}")]
    return []


def _find_sum_terms(columns: pd.DataFrame, y: pd.Series) -> list[str]:
    """Return the names of the `columns` whose weighted sum is `y`, if any."""
    weights, _, residual_std = _fit_least_squares(columns, y)
    return weights.index[weights.abs() > 1e-4].tolist() if residual_std < _EXACT_TOLERANCE else []


def _find_product_terms(columns: pd.DataFrame, y: pd.Series) -> list[str]:
    """Return the names of the `columns` whose product or ratio is `y`, if any, from a linear fit of logarithms."""
    logs, log_y = np.log(columns.abs().where(columns != 0)), np.log(y.abs().where(y != 0))
    # A factor is zero only where the target is.
    factors = logs.loc[:, logs[log_y.notna()].notna().mean() > _MIN_PRESENT_FRACTION]
    weights, powers, residual_std = _fit_least_squares(factors, log_y)
    powers = powers[weights.abs() > 3 * _ROUNDING_TOLERANCE]
    has_integer_powers = ((powers - powers.round()).abs() < 0.1).all() and (powers.round() != 0).all()
    is_product = residual_std < _EXACT_TOLERANCE or (residual_std < _ROUNDING_TOLERANCE and has_integer_powers)
    return powers.index.tolist() if is_product else []


def _fit_least_squares(columns: pd.DataFrame, y: pd.Series) -> tuple[pd.Series, pd.Series, float]:
    """Fit `y` on the complete rows of `columns`.

    Return the standardized weights, the raw weights, and the residuals' standard deviation relative to that of `y`.
    """
    is_complete = columns.notna().all(axis=1) & y.notna()
    columns, y = columns[is_complete], y[is_complete]
    columns = columns.loc[:, columns.std() > 0]
    if not 1 < columns.shape[1] < len(y) / 3 - 1 or not y.std() > 0:
        return pd.Series(dtype=float), pd.Series(dtype=float), 1.0
    x, target = ((columns - columns.mean()) / columns.std()).to_numpy(), ((y - y.mean()) / y.std()).to_numpy()
    weights = pd.Series(np.linalg.lstsq(x, target)[0], columns.columns)
    return weights, weights * y.std() / columns.std(), float(np.std(x @ weights.to_numpy() - target))


def find_missing_value_codes(training_set: TrainingSet) -> list[str]:
    columns_by_code: dict[float, list[str]] = {}
    rows = subsample(20 * _SAMPLE_ROWS, np.arange(len(training_set)))
    for column in (training_set.target, *training_set.features):
        if column.role == "number":
            values = training_set.values[column.name][rows]
            for code in _find_sentinel_values(values[~np.isnan(values)]):
                columns_by_code.setdefault(code, []).append(repr(column.name))
    return [
        f"{code:g} is a frequent outlier in {format_list(names)}, so it is probably a missing-value code. "
        f'If so, set missing = ["{code:g}"].'
        for code, names in columns_by_code.items()
    ]


def _find_sentinel_values(values: np.ndarray) -> list[float]:
    """Return the minimum and the maximum of `values` if they are frequent outliers such as -200 or 999."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 10:
        return []
    codes = []
    for index, neighbor_index in ((0, 1), (-1, -2)):
        code, other_values = float(distinct[index]), values[values != distinct[index]]
        is_plausible = (code < 0 and code.is_integer()) or _ALL_NINES.fullmatch(f"{code:g}")
        is_outlier = abs(code - distinct[neighbor_index]) > 3 * other_values.std() or code < 0 <= other_values.min()
        if is_plausible and is_outlier and counts[index] >= max(3, len(values) / 200):
            codes.append(code)
    return codes
