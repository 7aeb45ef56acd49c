"""The selection of the rows that may enter a history: those whose time and keys locate them in a series."""

import numpy as np
import pandas as pd

from pipeline.data.series import MIN_SERIES_DENSITY, MIN_SERIES_LENGTH, SeriesSchema
from pipeline.data.spelling_variants import unify_spellings
from pipeline.data.training_set import TrainingSet

_MAX_GAP_STEPS = 3  # a weekend
_REFERENCE_STEPS = 16  # the latest ones, which give the typical row count of a step
_MIN_UNIQUE_FRACTION = 0.9


def select_history_rows(rows: TrainingSet, schema: SeriesSchema) -> TrainingSet:
    """Return `rows` without those that have a missing or mistyped time, or an accidentally missing key."""
    assert rows.times is not None
    rows = rows.take(np.flatnonzero(schema.mask_valid_times(rows.values, rows.times)))
    step_values, step_indices, counts = np.unique(schema.get_steps(rows.values), False, True, True)
    is_invalid = step_indices >= _count_regular_steps(step_values, counts)
    if _is_latest_row_misdated(step_indices[np.argsort(rows.row_numbers, kind="stable")], step_values):
        is_invalid[step_indices.argmax()] = True
    is_invalid |= _mask_unidentified_rows(rows, schema, step_indices)
    return rows.take(np.flatnonzero(~is_invalid)) if 0 < is_invalid.sum() < len(rows) else rows


def _count_regular_steps(steps: np.ndarray, counts: np.ndarray) -> int:
    """Return the number of `steps` before a gap that less than half of a typical step's row count follows."""
    later_counts = counts.sum() - counts.cumsum()[:-1]
    is_cutoff = (np.diff(steps) > _MAX_GAP_STEPS) & (2 * later_counts < np.median(counts[-_REFERENCE_STEPS:]))
    return int(is_cutoff.argmax()) + 1 if is_cutoff.any() else len(steps)


def _is_latest_row_misdated(step_indices: np.ndarray, steps: np.ndarray) -> bool:
    """Return whether one row follows a gap in `steps`, and alone breaks the source's order of `step_indices`."""
    latest = int(step_indices.argmax())
    if len(steps) < 2 or steps[-1] - steps[-2] <= _MAX_GAP_STEPS or not 0 < latest < len(step_indices) - 1:
        return False
    others = pd.Index(np.delete(step_indices, latest))
    return others.max() < step_indices[latest] and (others.is_monotonic_increasing or others.is_monotonic_decreasing)


def _mask_unidentified_rows(rows: TrainingSet, schema: SeriesSchema, step_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the rows with a missing key value, unless they form a series, as a country's total may."""
    mask = np.zeros(len(rows), bool)
    for name in schema.key_columns:
        mask |= pd.isna(rows.values[name])
    if mask.any():
        keys = [pd.factorize(unify_spellings(rows.values[name][mask]))[0] for name in schema.key_columns]
        grouped = pd.Series(step_indices[mask]).groupby(keys)
        first, last, size, length = (grouped.transform(each).to_numpy() for each in ("min", "max", "size", "nunique"))
        min_length = np.maximum(MIN_SERIES_DENSITY * (last - first + 1), _MIN_UNIQUE_FRACTION * size)
        mask[mask] = length < np.maximum(min_length, MIN_SERIES_LENGTH)
    return mask
