"""Statistical checks of the training rows. Each check returns its findings as sentences for the report."""

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import lsqr

from pipeline.data.row_hashing import hash_rows
from pipeline.data.schema import Column, to_epoch_days
from pipeline.data.training_set import TrainingSet, subsample
from pipeline.errors import format_list
from pipeline.preprocessing.target_scale import compute_skewness
from pipeline.utils.formatting import format_number, get_thousands_separator

_MIN_SKEWNESS = 0.75
_VIF_THRESHOLD = 5.0
_CORRELATION_THRESHOLD = 0.85
_MAX_COLUMNS = 100
_MAX_FINDINGS_PER_CHECK = 4
_SIGNIFICANCE_LEVEL = 0.001
_QUARTILE_SAMPLE_ROWS = 20_000
_MIN_LEVEL_ROWS = 5  # An indicator for a rarer level would fit noise.


def diagnose_data(
    training_set: TrainingSet, sample: pd.DataFrame, numeric_names: list[str], includes_rows: bool = True
) -> list[str]:
    """Return the findings about `training_set`, from which `sample` is drawn.

    `numeric_names` is sorted by descending correlation with the target. Outliers are listed if `includes_rows`.
    """
    y = sample[training_set.target.name]
    numbers = sample[numeric_names[: min(_MAX_COLUMNS, len(y) // 5)]]
    imputed = numbers.fillna(numbers.median())
    scaled = (imputed - imputed.mean()) / imputed.std()
    return [
        *_check_skewness(y),
        *_check_collinearity(scaled)[:_MAX_FINDINGS_PER_CHECK],
        *_check_outliers(training_set, list(numbers) if includes_rows else [])[:_MAX_FINDINGS_PER_CHECK],
        *_check_heteroscedasticity(_build_design_matrix(scaled, sample, training_set.features), y.to_numpy()),
        *_check_duplicates(training_set),
    ]


def _check_skewness(y: pd.Series) -> list[str]:
    if abs(skew := compute_skewness(y.to_numpy())) < _MIN_SKEWNESS:
        return []
    direction = "right" if skew > 0 else "left"
    return [
        f"The target {y.name!r} is skewed to the {direction} (skewness {skew:.2f}): "
        f"its mean is {format_number(y.mean())} and its median {format_number(y.median())}."
    ]


def _check_collinearity(scaled: pd.DataFrame) -> list[str]:
    if scaled.shape[1] < 2:
        return []
    correlations = np.corrcoef(scaled.to_numpy().T)
    vif = np.linalg.inv(correlations + 1e-9 * np.eye(len(correlations))).diagonal()
    component_count, component_index = connected_components(np.abs(correlations) > _CORRELATION_THRESHOLD)
    findings = []
    for members in (component_index == index for index in range(component_count)):
        if members.sum() > 1 and (max_vif := vif[members].max()) > _VIF_THRESHOLD:
            findings.append(
                f"{format_list(map(repr, scaled.columns[members]), max_count=10)} are collinear (VIF "
                f"{'over 1,000' if max_vif > 1_000 else f'up to {max_vif:.0f}'}): they carry almost the same "
                "information, so their coefficients in a linear model cannot be interpreted separately."
            )
    return findings


def _check_outliers(training_set: TrainingSet, names: list[str]) -> list[str]:
    """Report each column in `names` with a few values that lie far outside its quartiles and are isolated by a gap."""
    findings, rows = [], subsample(_QUARTILE_SAMPLE_ROWS, np.arange(len(training_set.y)))
    for name in names:
        values = training_set.values[name]
        low, high = np.nanquantile(values[rows], [0.25, 0.75])
        distance = np.fmax(low - values, values - high)
        is_outlier = distance > 3 * (high - low)
        is_rare = high > low and 0 < is_outlier.sum() <= max(3, len(values) / 500)
        if is_rare and distance[is_outlier].min() - np.nanmax(distance[~is_outlier]) > high - low:
            inliers = values[~is_outlier]
            low_text, high_text = (
                format_number(value, separator=get_thousands_separator(inliers))
                for value in (np.nanmin(inliers), np.nanmax(inliers))
            )
            findings.append(
                f"{name!r} has {is_outlier.sum():,} {'outliers' if is_outlier.sum() > 1 else 'outlier'} "
                f"({format_list(map(format_number, np.unique(values[is_outlier])))}); all its other values lie between "
                f"{low_text} and {high_text}."
            )
    return findings


def _build_design_matrix(scaled: pd.DataFrame, sample: pd.DataFrame, features: list[Column]) -> sparse.csr_array:
    """Return the `scaled` numbers, a trend for each date, and indicators of categories and calendar parts."""
    numbers, factors = [scaled.to_numpy()], []
    for column in features:
        values = sample[column.name]
        if column.role == "category":
            factors.append(values)
        elif column.role == "date" and values.nunique() > 1:
            days = to_epoch_days(values.to_numpy())
            numbers.append(np.nan_to_num((days - np.nanmean(days)) / np.nanstd(days))[:, None])
            factors += [values.dt.month, values.dt.day_of_week, values.dt.hour]
    blocks = [sparse.csr_array(np.hstack(numbers))]
    for factor in factors[:_MAX_COLUMNS]:
        codes = pd.factorize(factor, use_na_sentinel=False)[0]
        indicators = sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
        blocks.append(indicators[:, np.flatnonzero(np.bincount(codes) >= _MIN_LEVEL_ROWS)])
    return sparse.hstack(blocks, format="csr")


def _check_heteroscedasticity(design: sparse.csr_array, y: np.ndarray) -> list[str]:
    """Report a residual variance that depends on the fitted value, by Koenker's form of the Breusch-Pagan test.

    The least-squares fit is not a leaderboard model, so only a ratio of residuals is reported.
    """
    if not 0 < design.shape[1] < len(y) / 2:
        return []
    fitted = y.mean() + design @ lsqr(design, y - y.mean(), atol=1e-9, btol=1e-9, iter_lim=300)[0]
    squared_residuals = (y - fitted) ** 2
    if min(fitted.std(), squared_residuals.std() ** 0.5) < 1e-6 * y.std():
        return []
    p_value = special.chdtrc(1, len(y) * np.corrcoef(fitted, squared_residuals)[0, 1] ** 2)
    low, _, high = (float(np.sqrt(part.mean())) for part in np.array_split(squared_residuals[np.argsort(fitted)], 3))
    if p_value > _SIGNIFICANCE_LEVEL or max(low, high) < 1.25 * min(low, high):
        return []
    trend, larger, smaller = ("grows", "highest", "lowest") if high > low else ("shrinks", "lowest", "highest")
    ratio = max(low, high) / max(min(low, high), 1e-6 * y.std())
    return [
        f"The error {trend} with the target: least-squares residuals are {format_number(ratio, 2)} times as large "
        f"in the {larger} third of the fitted values as in the {smaller} (Breusch-Pagan test of heteroscedasticity, "
        f"p < {_SIGNIFICANCE_LEVEL})."
    ]


def _check_duplicates(training_set: TrainingSet) -> list[str]:
    if len(pd.unique(training_set.groups)) == len(training_set.y):
        return []
    duplicate_count = len(training_set.y) - len(pd.unique(hash_rows(training_set.values)))
    text = f"{duplicate_count:,} training rows ({duplicate_count / len(training_set.y):.1%}) duplicate an earlier row."
    return [f"{text} Duplicates are assigned to the same split and fold."] if duplicate_count else []
