"""Validation of the targets that arrived since the champion was trained."""

import numpy as np
import pandas as pd
from scipy.stats import binom
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale

from pipeline.data.dataset import Dataset
from pipeline.data.row_hashing import find_missing_columns
from pipeline.data.schema import Values
from pipeline.data.split import Split
from pipeline.errors import format_list
from pipeline.model.serialization import Record, SavedModel
from pipeline.promotion.new_rows import NewRows, get_all_windows, get_trailing_windows, sort_rows_by_arrival
from pipeline.promotion.row_matching import match_rows
from pipeline.training.extreme_rows import MIN_SHIFT_ROWS
from pipeline.utils.formatting import format_cell, format_number
from pipeline.utils.threads import limit_native_threads

_MIN_CORRELATION_ROWS = 12
_MIN_MODERATE_SHIFT_ROWS = 5
_SIGNIFICANCE_LEVEL = 1e-4
_MAX_MISSING_FRACTION = 0.1
_MIN_CORRELATION_RATIO = 0.7  # of what the champion's noise allows; scrambled targets keep none
_STANDARD_ERRORS = 3.5
_GROSS_SPREAD, _GROSS_ERROR = 2.5, 4.0  # multiples of the champion's typical error
_MAX_RATIO, _MANUAL_RATIO = 2.0, 5.0  # of targets to predictions: held for one run, and held for manual review
# A level that the table has had before is no excuse from this product of rows and ratio, or this span of days.
_CONCLUSIVE_SHIFT, _CONCLUSIVE_DAYS = 150, 2
_SERIES_RATIO = 20.0  # The errors of one series among many vary more.
_RATIO_TOLERANCE = 0.9  # The predictions have errors too.
_LEVEL_MARGIN = 1.2
_MAX_SERIES = 2_000
_MIN_SHIFTED_FRACTION = 0.8
_MAX_EXTREME_FRACTION = 0.01
_PENALTIES = np.logspace(-1, 3, 5)
_MAX_FIT_ROWS, _RECENT_ROWS = 2_000, 300


def check_new_targets(rows: NewRows, last_run: Record | None) -> list[str]:
    """Return a message if the new targets are extreme, on another scale, stuck at one value, or scrambled."""
    champion, data, split, new, y = rows.champion, rows.data, rows.split, rows.new, rows.data.y
    if not len(new):
        return _check_extreme_count(rows)
    # Where a row lacks a value that most have, a large error says nothing about its target.
    profile, values = champion.record.profile, rows.read_values(new)
    missing_masks = [
        pd.isna(cells) for name, cells in values.items() if profile[name].shares[-1] < _MAX_MISSING_FRACTION
    ]
    complete = new[~np.any(missing_masks, axis=0)] if missing_masks else new
    reference = _fit_recent_reference(data, split, champion, new, rows.noise) or (rows.predictions, rows.noise)
    fault = (
        _check_constant_targets(y, rows.predictions, new, rows.noise)
        or check_level_shift(split, rows.predictions, rows.known, complete, rows.noise)
        or _check_series_shift(rows, values)
        or _check_shuffled_targets(data, split, champion, complete, *reference)
        or _check_unconfirmed_shift(rows, complete, last_run)
    )
    return [fault] if fault else _check_extreme_count(rows)


def _check_extreme_count(rows: NewRows) -> list[str]:
    """Return a message if too many new rows were excluded as extreme for them to be isolated typing errors."""
    if len(rows.extreme) < max(MIN_SHIFT_ROWS, _MAX_EXTREME_FRACTION * len(rows.new)):
        return []
    return [f"The new rows {format_list(rows.split.all_data.row_numbers[rows.extreme])} have extreme values."]


def _check_constant_targets(y: np.ndarray, predictions: np.ndarray, new: np.ndarray, noise: float) -> str:
    """Return a message if most of the newest targets have one value that is rare and was not predicted."""
    earlier = np.delete(y, new)
    for rows in get_trailing_windows(new, 1) if len(earlier) else ():
        values, counts = np.unique(y[rows], return_counts=True)
        value, count = values[counts.argmax()], int(counts.max())
        if count < len(rows) / 2 or (value != 0 and count < _MIN_CORRELATION_ROWS):
            continue
        base_rate = (np.sum(earlier == value) + 0.01) / (len(earlier) + 1)
        is_improbable = binom.sf(count - 1, len(rows), base_rate) < _SIGNIFICANCE_LEVEL
        bias = abs(predictions[rows][y[rows] == value].mean() - value)
        # A shop that is closed on Sundays has such batches, and the champion expects them.
        is_expected = bias < 0.5 * abs(earlier.mean() - value) and bias < _GROSS_ERROR * noise
        if is_improbable and not is_expected and bias > 3 * noise / count**0.5:
            return (
                f"{count:,} of the newest {len(rows):,} targets are {value:g}, which {base_rate:.1%} of the others are."
            )
    return ""


def _fit_recent_reference(
    data: Dataset, split: Split, champion: SavedModel, new: np.ndarray, noise: float
) -> tuple[np.ndarray, float] | None:
    """Return the predictions and noise of a ridge model of the latest known rows, if it beats a lagging champion."""
    in_order = sort_rows_by_arrival(split)
    known = in_order[~np.isin(in_order, new)][-_RECENT_ROWS:]
    if not split.time_axis or len(known) < _RECENT_ROWS:
        return None
    rows, split_index = np.r_[known, new], 2 * len(known) // 3
    encoded = champion.model.features.encode(champion.model.read_values_leniently(data.table.take(rows)))
    design, y = scale(encoded.to_design_matrix()), data.y[known]
    with limit_native_threads():
        forecast = RidgeCV(_PENALTIES).fit(design[:split_index], y[:split_index]).predict(design[split_index:])
    reference_noise = max(
        float(np.std(forecast[: len(known) - split_index] - y[split_index:])), 1e-3 * float(data.y.std())
    )
    if reference_noise > noise / 2:
        return None
    predictions = np.full(len(data.y), np.nan)
    predictions[new] = forecast[len(known) - split_index :]
    return predictions, reference_noise


def _check_shuffled_targets(
    data: Dataset, split: Split, champion: SavedModel, new: np.ndarray, predictions: np.ndarray, noise: float
) -> str:
    """Return a message if the `new` targets follow neither `predictions` nor any pattern that can be learned."""
    y, relearned = data.y, None
    for rows in get_trailing_windows(new, _MIN_CORRELATION_ROWS):
        expected = predictions[rows].std() / np.hypot(predictions[rows].std(), noise)
        observed = _compute_correlation(predictions[rows], y[rows])
        fishers_z = np.arctanh(np.clip([expected, observed], -0.999, 0.999))
        shortfall = (fishers_z[0] - fishers_z[1]) * (len(rows) - 3) ** 0.5  # in standard errors
        is_gross = expected > 0.5 and np.std(y[rows] - predictions[rows]) > _GROSS_SPREAD * noise
        is_related = observed >= min(_MIN_CORRELATION_RATIO * expected, max(expected / 3, 2.5 / len(rows) ** 0.5))
        if is_related or not (shortfall > _STANDARD_ERRORS or is_gross) or not np.ptp(y[rows]):
            continue
        relearned = _cross_validate_new_rows(data, split, champion, new) if relearned is None else relearned
        chance_level = min(3 / min(len(rows), _MAX_FIT_ROWS) ** 0.5, _MIN_CORRELATION_RATIO)
        min_correlation = max(_MIN_CORRELATION_RATIO * expected, chance_level)
        if not any(_compute_correlation(each[rows], y[rows]) >= min_correlation for each in relearned):
            return (
                f"The newest {len(rows):,} targets do not correlate with their features (correlation "
                f"{observed:.2f} with the predictions, expected {expected:.2f}), and no new pattern explains them."
            )
    return ""


def _compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Return the higher of Pearson's and Spearman's correlation: outliers lower the first, and ties the second."""
    pair = pd.DataFrame({"a": a, "b": b}).dropna()
    return float(np.nan_to_num([pair.corr().iloc[0, 1], pair.rank().corr().iloc[0, 1]]).max())


def _cross_validate_new_rows(data: Dataset, split: Split, champion: SavedModel, new: np.ndarray) -> list[np.ndarray]:
    """Return out-of-fold predictions of small models that are fitted on the `new` rows, or on the recent ones."""
    observed = []
    for rows in (new[-_MAX_FIT_ROWS:], np.union1d(new[-_MAX_FIT_ROWS:], sort_rows_by_arrival(split)[-_RECENT_ROWS:])):
        values, y = champion.model.read_values_leniently(data.table.take(rows)), data.y[rows]
        design = scale(
            np.c_[champion.model.features.encode(values).to_design_matrix(), champion.model.predict_values(values)]
        )
        with limit_native_threads():
            for model in (RidgeCV(_PENALTIES), ExtraTreesRegressor(20, min_samples_leaf=2, random_state=0)):
                observed.append(np.full(len(data.y), np.nan))
                observed[-1][rows] = cross_val_predict(model, design, y, cv=KFold(5, shuffle=True, random_state=0))
    return observed


def check_level_shift(split: Split, predictions: np.ndarray, known: np.ndarray, new: np.ndarray, noise: float) -> str:
    """Return a message if some of the `new` targets have shifted so far that they need manual review."""
    y, days = split.all_data.y, split.time_axis.times if split.time_axis and split.time_axis.is_date else None
    for window in get_all_windows(new, MIN_SHIFT_ROWS):
        if ratio := _measure_shift(y, predictions, known, window, noise, _MANUAL_RATIO, days):
            return f"{len(window):,} new targets are {ratio:.3g} times what the model predicts."
    low, high = (y[known].min(), y[known].max()) if len(known) else (-np.inf, np.inf)
    is_beyond = (y[new] > low + _MANUAL_RATIO * (high - low)) | (y[new] < high - _MANUAL_RATIO * (high - low))
    if is_beyond.sum() >= MIN_SHIFT_ROWS:  # as when only one shop's unit changes
        known_range = f"{format_number(low)} to {format_number(high)}"
        return f"{is_beyond.sum():,} new targets are far outside the previous range of {known_range}."
    return ""


def _check_series_shift(rows: NewRows, values: Values) -> str:
    """Return a message if the new targets of one known series, such as a shop, are on another scale."""
    for name in (name for name in values if name in rows.data.values):
        codes, series = pd.factorize(rows.data.values[name])
        is_checked = np.bincount(codes[rows.new] + 1, minlength=len(series) + 1)[1:] >= _MIN_MODERATE_SHIFT_ROWS
        is_checked &= np.isin(np.arange(len(series)), codes[rows.known])
        for code in np.flatnonzero(is_checked)[:_MAX_SERIES]:
            new = rows.new[codes[rows.new] == code]
            if ratio := _measure_shift(rows.data.y, rows.predictions, rows.known, new, rows.noise, _SERIES_RATIO):
                subject = f"Where {name!r} is {format_cell(series[code])}, {len(new):,} new targets"
                return f"{subject} are {ratio:.3g} times what the model predicts."
    return ""


def _check_unconfirmed_shift(rows: NewRows, new: np.ndarray, last_run: Record | None) -> str:
    """Return a message for a moderate level shift, unless the previous run saw it too and more such rows came."""

    def measure_shift(window: np.ndarray) -> float | None:
        return _measure_shift(rows.data.y, rows.predictions, rows.known, window, rows.noise, _MAX_RATIO)

    window = next(filter(measure_shift, get_trailing_windows(new, _MIN_MODERATE_SHIFT_ROWS)), None)
    if window is None:
        return ""
    if last_run and not find_missing_columns(last_run.key, rows.data.table):
        in_last_run = match_rows(last_run, rows.data).in_table[new]
        earlier = get_trailing_windows(new[in_last_run], _MIN_MODERATE_SHIFT_ROWS)
        if not in_last_run.all() and measure_shift(new[~in_last_run]) and any(map(measure_shift, earlier)):
            return ""
    return (
        f"The newest {len(window):,} targets are {measure_shift(window):.3g} times what the champion predicts. "
        "If that is real, a later run with more such rows will accept it."
    )


def _measure_shift(
    y: np.ndarray,
    predictions: np.ndarray,
    known: np.ndarray,
    window: np.ndarray,
    noise: float,
    min_ratio: float,
    days: np.ndarray | None = None,
) -> float | None:
    """Return the ratio of the targets in `window` to their predictions, if it is a level shift of `min_ratio`.

    Holidays and events also move the level, so a shift must reach a level that no earlier window had.
    """
    actual, predicted = np.abs(y[window]), np.abs(predictions[window])
    ratio = max(float(actual.sum()), 1e-150) / max(float(predicted.sum()), 1e-150)
    factor = max(ratio, 1 / ratio)
    if factor < _RATIO_TOLERANCE * min_ratio or not actual.any():
        return None
    # Nearly all rows must share the shift. A fall leaves an error no larger than the prediction, however far it goes.
    larger, smaller = (actual, predicted) if ratio > 1 else (predicted, actual)
    relevant = larger > (_GROSS_ERROR if ratio > 1 else 1) * noise
    if relevant.mean() < 0.5 or np.mean(larger[relevant] > min_ratio**0.5 * smaller[relevant]) < _MIN_SHIFTED_FRACTION:
        return None
    actual, earlier = actual[actual > 0], np.abs(y[known][y[known] != 0])  # Zeros are closures, not a level.
    is_lasting = days is not None and float(np.ptp(days[window])) >= _CONCLUSIVE_DAYS
    if min_ratio >= _MANUAL_RATIO and (is_lasting or len(actual) * factor >= _CONCLUSIVE_SHIFT):
        return ratio
    levels = pd.Series(earlier).rolling(min(len(actual), len(earlier) // 4 + 1)).mean()
    return None if levels.min() / _LEVEL_MARGIN <= actual.mean() <= levels.max() * _LEVEL_MARGIN else ratio
