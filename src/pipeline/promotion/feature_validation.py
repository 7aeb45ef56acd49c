"""Faults in the features of new rows: a leak, a change of unit, and two swapped columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from pipeline.data.quality_checks import LEAK_HINT, find_leaks
from pipeline.data.row_hashing import hash_rows
from pipeline.data.schema import Values, take_rows
from pipeline.data.training_set import subsample
from pipeline.parsing.strings import normalize_name
from pipeline.promotion.new_rows import NewRows, get_all_windows, get_trailing_windows
from pipeline.utils.formatting import format_number

_SAMPLE_ROWS = 5_000
_MIN_ROWS, _MIN_DISTINCT_VALUES = 3, 12
_LEAK_CORRELATION = 0.975  # The column alone explains 95% of the target's variance.
_COPY_CORRELATION = 0.995
_R2_MARGIN = 0.02
_SCORED_ROWS = 300  # for each trial of a repair
_MAX_SWAP_COLUMNS = 12
_GROSS_RATIO = 4.0  # between a window's median and any earlier one
_RANGE_MARGIN = 0.25  # of the known range
_MIN_AFFECTED_FRACTION = 0.8
_RAISED_ERROR = 1.1  # a mean absolute error, in multiples of the champion's noise
_REPAIRED_ERROR, _REPAIRED_FLAG_ERROR = 0.7, 0.2  # the largest fraction of the error that a repair may leave
_STANDARD_ERRORS = 4.0


def check_new_leaks(rows: NewRows) -> list[str]:
    """Return a message for each column that leaks the target, and that did not in the champion's table."""
    used = {normalize_name(column.name) for column in rows.champion.model.features.columns}
    train, metrics = rows.split.train, rows.champion.record.metrics
    champion_r2 = metrics.get("test_r2", metrics.get("cv_r2", 0.0))
    for columns, sentence in find_leaks(train):
        if not used.issuperset(map(normalize_name, columns)):
            return [sentence]
    leaks = []
    for name in (column.name for column in train.features if column.role == "number"):
        values, y = rows.data.values[name], rows.data.y
        correlation = _measure_correlation(values, y, rows.known)
        r2 = champion_r2
        if normalize_name(name) in used:  # Had it leaked before, the champion would fit its training rows as well.
            r2 = 1.0 if np.isnan(values).mean() > 0.5 else max(r2, metrics.get("train_r2", 0.0)) + _R2_MARGIN
        if correlation > _LEAK_CORRELATION and correlation**2 > r2:
            leaks.append(name)
        elif correlation < _LEAK_CORRELATION:
            windows = get_trailing_windows(rows.new, _MIN_DISTINCT_VALUES)
            leaks += [name] * any(_measure_correlation(values, y, window) > _COPY_CORRELATION for window in windows)
    return [f"Column {name!r} now predicts the target almost alone: a likely leak. {LEAK_HINT}" for name in leaks]


def _measure_correlation(values: np.ndarray, y: np.ndarray, rows: np.ndarray) -> float:
    """Return the absolute rank correlation in `rows`, or 0 if there are too few distinct values to tell."""
    rows = subsample(_SAMPLE_ROWS, rows[~np.isnan(values[rows])])
    if min(len(np.unique(values[rows])), len(np.unique(y[rows]))) < _MIN_DISTINCT_VALUES:
        return 0.0
    return abs(float(np.corrcoef(pd.Series(values[rows]).rank(), pd.Series(y[rows]).rank())[0, 1]))


@dataclass(frozen=True, repr=False)
class _Repair:
    """A possible fault in some of the new rows, and those rows' features with the fault undone."""

    sentence: str
    window: np.ndarray  # indices into the new rows
    values: Values
    is_gross: bool  # The values alone show the fault, unless the targets bear them out.


def check_new_features(rows: NewRows) -> list[str]:
    """Return a message if a column of the new rows has another unit, or two columns are swapped.

    A real shift of a feature moves the target with it. So a fault is told from a shift by undoing it: the champion's
    error then falls for a fault, and rises for a shift.
    """
    if len(rows.new) < _MIN_ROWS or len(rows.known) < _MIN_DISTINCT_VALUES:
        return []
    new, known = rows.read_values(rows.new), rows.read_values(rows.known[-4 * _SAMPLE_ROWS :])
    errors = np.abs(rows.data.y - rows.predictions)[rows.new]
    windows = get_all_windows(np.arange(len(rows.new)), _MIN_ROWS)
    worst = max(windows, key=lambda window: (np.median(errors[window]) - rows.noise) * len(window) ** 0.5)
    suspect = worst if np.mean(errors[worst]) > _RAISED_ERROR * rows.noise else None
    faults = []
    for repair in (
        *_propose_swap_repairs(rows, new, known, windows, suspect),
        *_propose_unit_repairs(new, known, windows, suspect),
    ):
        window = subsample(_SCORED_ROWS, repair.window)
        predictions = rows.champion.model.predict_values(take_rows(new | repair.values, window))
        before, after = errors[window], np.abs(rows.data.y[rows.new[window]] - predictions)
        margin = _STANDARD_ERRORS * np.std(before - after) / len(window) ** 0.5
        if repair.is_gross:
            is_fault = after.mean() < before.mean() / _REPAIRED_ERROR + 0.1 * rows.noise
        else:
            # Flags that all rows of a day share are one observation, which a holiday can fit by chance.
            distinct_count = len(np.unique(hash_rows(take_rows(repair.values, window))))
            ratio = _REPAIRED_ERROR if distinct_count >= _MIN_DISTINCT_VALUES else _REPAIRED_FLAG_ERROR
            is_fault = after.mean() < min(ratio * before.mean(), before.mean() - margin, 2 * rows.noise)
        if is_fault:
            faults.append((not repair.is_gross, after.mean() / (before.mean() or 1), repair.sentence))
    # A swap also looks like two changes of unit, so it is named first.
    gross = [sentence for is_subtle, _, sentence in faults if not is_subtle]
    return gross[:1] or [sentence for _, _, sentence in sorted(faults)[:1]]


def _propose_unit_repairs(
    new: Values, known: Values, windows: list[np.ndarray], suspect: np.ndarray | None
) -> Iterator[_Repair]:
    for name in (name for name, values in new.items() if values.dtype.kind == "f"):
        values, earlier = new[name], known[name][~np.isnan(known[name])]
        if len(np.unique(earlier)) < 3 or (np.diff(earlier) >= 0).all():  # A flag has no unit; a counter grows.
            continue
        gross = _find_out_of_range_window(values, earlier, windows)
        window = suspect if gross is None else gross
        if window is None or not len(present := values[window][~np.isnan(values[window])]):
            continue
        recent = earlier[-max(len(window), _SCORED_ROWS) :]
        if gross is None and not _is_outside_historical_range(present, earlier):
            continue
        repaired = _match_distribution(values, present, recent)
        sentence = (
            f"Column {name!r} seems to have another unit in {len(window):,} new rows: its mean there is "
            f"{format_number(present.mean())}, and it was {format_number(recent.mean())}."
        )
        yield _Repair(sentence, window, {name: repaired}, gross is not None)


def _match_distribution(values: np.ndarray, present: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """Convert `values` so that those in `present` resemble `recent`: by a factor if one suits, else with an offset."""
    if min(present.min(), recent.min()) >= 0 and present.any() and recent.any():
        factor = recent.mean() / present.mean()
        if recent.std() / 2 < factor * present.std() < 2 * recent.std():
            return values * factor
    return (values - present.mean()) * recent.std() / (present.std() or np.inf) + recent.mean()


def _find_out_of_range_window(values: np.ndarray, earlier: np.ndarray, windows: list[np.ndarray]) -> np.ndarray | None:
    """Return the largest window whose values lie far outside the range or the magnitude of the `earlier` ones."""
    low, high = np.quantile(earlier, [0.001, 0.999])
    margin, sizes = _RANGE_MARGIN * (high - low), np.abs(earlier[earlier != 0])
    is_out_of_range = (values < low - margin) | (values > high + margin)
    is_out_of_range |= np.abs(values) < np.quantile(sizes, 0.01) / _GROSS_RATIO
    is_informative = ~np.isnan(values) & (values != 0)
    is_out_of_range &= is_informative
    if is_out_of_range.sum() < _MIN_ROWS:
        return None
    for window in sorted(windows, key=len, reverse=True):
        count = is_out_of_range[window].sum()
        if count >= max(_MIN_ROWS, _MIN_AFFECTED_FRACTION * is_informative[window].sum(), len(window) / 4):
            return window
    return None


def _is_outside_historical_range(values: np.ndarray, earlier: np.ndarray) -> bool:
    """Return whether no run of as many `earlier` values has a mean as high, or as low, as that of `values`."""
    means = pd.Series(earlier).rolling(min(len(values), len(earlier) // 4 + 1)).mean()
    return not means.min() <= values.mean() <= means.max()


def _propose_swap_repairs(
    rows: NewRows, new: Values, known: Values, windows: list[np.ndarray], suspect: np.ndarray | None
) -> Iterator[_Repair]:
    roles = {column.name: column.role for column in rows.champion.model.features.columns}
    is_out_of_range = {
        name: _mask_out_of_range(new[name], known[name]) for name in new if roles[name] in {"number", "category"}
    }
    names = sorted(is_out_of_range, key=lambda name: -is_out_of_range[name].mean())[:_MAX_SWAP_COLUMNS]
    for first, second in combinations(names, 2):
        if roles[first] != roles[second]:
            continue
        gross = None
        if (is_crossed := is_out_of_range[first] & is_out_of_range[second]).sum() >= _MIN_ROWS:
            is_crossed &= ~_mask_out_of_range(new[first], known[second]) & ~_mask_out_of_range(
                new[second], known[first]
            )
            gross = max(
                (each for each in windows if is_crossed[each].mean() >= _MIN_AFFECTED_FRACTION), key=len, default=None
            )
        if (window := suspect if gross is None else gross) is not None:
            pair = " and ".join(repr(name) for name in new if name in (first, second))
            sentence = f"Columns {pair} seem to be swapped in {len(window):,} new rows."
            yield _Repair(sentence, window, {first: new[second], second: new[first]}, gross is not None)


def _mask_out_of_range(values: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are outside the range, or the categories, of the `earlier` ones."""
    if values.dtype.kind == "O":
        return ~pd.Series(values).isin(pd.unique(earlier)).to_numpy()
    return (values < np.fmin.reduce(earlier)) | (values > np.fmax.reduce(earlier))
