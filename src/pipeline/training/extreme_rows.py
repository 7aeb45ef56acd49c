"""Isolated rows whose target or feature value is so extreme that it would decide a fit or a comparison alone.

A heavy tail thins out gradually, so a row is extreme only if a gap separates it from all other rows, and that gap is
improbable under the tail index of those rows (a trimmed Hill test).
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.tree import DecisionTreeRegressor

from pipeline.config.model_settings import ModelSettings
from pipeline.data.split import Split
from pipeline.data.training_set import TrainingSet, subsample
from pipeline.errors import format_list
from pipeline.estimators.binning import Booster
from pipeline.model.features import Derivation
from pipeline.preprocessing.target_encoding import compute_category_means
from pipeline.utils.formatting import format_number
from pipeline.utils.threads import limit_native_threads

MIN_SHIFT_ROWS = 3  # This many extreme targets at the end of a time axis are a level shift, which the gate evaluates.
_MAX_FRACTION, _MAX_COUNT = 0.002, 100  # More extreme rows than this are part of the distribution.
_TAIL_SIZE, _MIN_TAIL_SIZE = 50, 20  # order statistics from which the tail index is estimated
_MIN_SPACING = 3.5  # in mean spacings; the largest value of a Pareto tail exceeds it in 3% of samples
_MIN_ERROR_GAP, _MIN_LOG_ERROR_GAP, _MIN_FEATURE_GAP = 3.0, 1.5, 20.0  # ratios to the next largest deviation
_MIN_TARGET_RATIO = 8.0
_FIT_ROWS, _MAX_COLUMNS, _FOLDS = 10_000, 40, 5
_PRIOR_ROWS = 5  # shrinks the target encoding of a rare category


def exclude_extreme_rows(split: Split, settings: ModelSettings) -> Split:
    """Return `split` without its extreme rows on either side, and with a warning that names them."""
    extreme, warnings = find_extreme_rows(split.all_data, settings)
    if not warnings:
        return split
    test_periods = [rows[~extreme[rows]] for rows in split.test_periods]
    return replace(
        split,
        train_rows=split.train_rows[~extreme[split.train_rows]],
        unscored_rows=split.unscored_rows[~extreme[split.unscored_rows]],
        test_periods=[rows for rows in test_periods if len(rows)] or test_periods[:1],
        warnings=[*split.warnings, *warnings],
    )


def find_extreme_rows(rows: TrainingSet, settings: ModelSettings) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the extreme rows, and a warning for each column that has any."""
    mask = np.zeros(len(rows), bool)
    warnings: list[str] = []
    if settings.extreme_rows == "keep" or len(rows) <= _MIN_TAIL_SIZE:
        return mask, warnings
    by_column = {rows.target.name: _find_extreme_targets(rows)}
    for column in rows.features:
        if column.role == "number":
            values = rows.values[column.name]
            center = np.nanmedian(values[:: len(values) // _FIT_ROWS + 1])
            by_column[column.name] = _find_isolated_deviations(np.nan_to_num(np.abs(values - center)), _MIN_FEATURE_GAP)
    for name, indices in by_column.items():
        if len(indices) and not _is_level_shift(indices, rows):
            mask[indices] = True
            cells = format_list(
                f"row {rows.row_numbers[i]} ({format_number(rows.values[name].item(i), 6)})" for i in np.sort(indices)
            )
            warnings.append(
                f"Excluded from fitting and evaluation, because {name!r} is far from all comparable rows: {cells}. "
                'Correct the data, or set extreme_rows = "keep".'
            )
    return mask, warnings


def _find_isolated_deviations(deviations: np.ndarray, min_gap: float) -> np.ndarray:
    """Return the indices of the largest `deviations`, if an improbable gap of `min_gap` times lies below them."""
    max_count = int(np.clip(_MAX_FRACTION * len(deviations), 2 * MIN_SHIFT_ROWS, _MAX_COUNT))
    size = min(max_count + _TAIL_SIZE + 1, int(np.count_nonzero(deviations)) // 2)
    if size <= _MIN_TAIL_SIZE:
        return np.empty(0, int)
    largest = np.argpartition(deviations, -size)[-size:]
    largest = largest[np.argsort(-deviations[largest], kind="stable")]
    log_gaps = -np.diff(np.log(deviations[largest]))
    spacings = log_gaps * np.arange(1, size)  # Under a Pareto tail, these are independent and exponential.
    for index in np.flatnonzero(log_gaps[: min(max_count, size - _MIN_TAIL_SIZE)] > np.log(min_gap))[::-1]:
        if spacings[index] > _MIN_SPACING * spacings[index + 1 :][:_TAIL_SIZE].mean():
            return largest[: index + 1]
    return np.empty(0, int)


def _find_extreme_targets(rows: TrainingSet) -> np.ndarray:
    """Return the indices of the targets that are isolated by their absolute or their relative error."""
    y = rows.y
    scores = ndtri((pd.Series(y).rank().to_numpy() - 0.5) / len(y))  # No target can dominate a fit on its rank.
    sample = subsample(_FIT_ROWS, np.arange(len(y)))
    design, is_calendar = _build_design(rows, scores, sample)
    booster = Booster(learning_rate=0.3, max_iter=25, max_leaf_nodes=16, max_bins=63, early_stopping=False)
    with limit_native_threads():
        predicted_scores = booster.fit(design[sample], scores[sample]).predict(design)
    expected = np.interp(predicted_scores, np.sort(scores), np.sort(y))
    errors = np.abs(y - expected)
    candidates, is_gross = _find_isolated_deviations(errors, _MIN_ERROR_GAP), np.zeros(len(y), bool)
    if y.min() >= 0 and y.any():  # In a small series among large ones, only the relative error stands out.
        offset = np.quantile(y[y > 0], 0.01)
        log_errors = np.abs(np.log((y + offset) / (expected + offset)))
        is_gross = (y > 0) & (log_errors > np.log(_MIN_TARGET_RATIO)) & (errors > np.quantile(errors, 0.9))
        relative = _find_isolated_deviations(log_errors, _MIN_LOG_ERROR_GAP)
        candidates = np.union1d(candidates, relative[is_gross[relative]])
    # A target that other rows have too may be a rare but real outcome, unless it is off by an order of magnitude.
    others = np.delete(y, candidates)
    candidates = candidates[(is_gross | (y > others.max()) | (y < others.min()))[candidates]]
    return _drop_explained_rows(candidates, design[:, ~is_calendar], y, errors, sample)


def _build_design(rows: TrainingSet, scores: np.ndarray, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, columns) inputs that correlate most with `scores`, and a mask of those that come from dates."""
    columns: list[tuple[np.ndarray, bool]] = []
    for column in rows.features:
        if column.role == "category":
            codes = pd.factorize(rows.values[column.name], use_na_sentinel=False)[0]
            columns.append((compute_category_means(codes, scores, _PRIOR_ROWS)[codes], False))
        elif column.role != "text":
            derivation = Derivation(columns=(column,), squares=(), with_blanks=(), topics={})
            columns += [(values, column.role == "date") for _, values in derivation.derive(rows.values)]
    if len(columns) > _MAX_COLUMNS:
        with np.errstate(all="ignore"):
            strengths = [abs(pd.Series(values[sample]).corr(pd.Series(scores[sample]))) for values, _ in columns]
        columns = [columns[i] for i in np.argsort(-np.nan_to_num(strengths, nan=0), kind="stable")[:_MAX_COLUMNS]]
    columns.append((np.zeros(len(rows)), False))  # A table of dates or texts alone still needs one input.
    design = np.empty((len(rows), len(columns)), np.float32, order="F")
    for index, (values, _) in enumerate(columns):
        design[:, index] = np.nan_to_num(values, nan=-1e30).clip(-1e30, 1e30)
    return design, np.array([is_calendar for _, is_calendar in columns])


def _drop_explained_rows(
    candidates: np.ndarray, design: np.ndarray, y: np.ndarray, errors: np.ndarray, sample: np.ndarray
) -> np.ndarray:
    """Return the `candidates` that a full-depth tree of the other rows does not predict, as it would a rare event."""
    unexplained = [candidates[:0]]
    for fold in filter(len, (candidates[start::_FOLDS] for start in range(_FOLDS))):
        fit_rows = np.setdiff1d(np.union1d(sample, candidates), fold)
        tree = DecisionTreeRegressor(random_state=0).fit(design[fit_rows], y[fit_rows])
        unexplained.append(fold[np.abs(tree.predict(design[fold]) - y[fold]) > errors[fold] / 2])
    return np.concatenate(unexplained)


def _is_level_shift(indices: np.ndarray, rows: TrainingSet) -> bool:
    """Return whether `indices` are most of the newest rows of a time axis."""
    if rows.times is None or len(indices) < MIN_SHIFT_ROWS:
        return False
    return bool(2 * len(indices) > np.sum(rows.times >= rows.times[indices].min()))
