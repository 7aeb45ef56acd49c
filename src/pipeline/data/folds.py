"""Cross-validation folds, which every model of a run shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.row_hashing import splitmix64
from pipeline.data.training_set import MAX_SCORED_ROWS, TrainingSet
from pipeline.errors import InputError

# A small forward fold makes model selection noisy, so it is extended by up to `_MAX_HORIZONS` horizons.
_MIN_VALIDATION_ROWS, _PREFERRED_VALIDATION_ROWS, _MAX_HORIZONS = 50, 500, 3
# Each row of a series sees its history as of at most one horizon earlier, so one fit validates many forecast origins.
_SERIES_HORIZONS, _MAX_SERIES_SCORED_ROWS = 24, 16_000
_MAX_PERIOD_FRACTION = 1 / 6


@dataclass(frozen=True, repr=False)
class Folds:
    fit: list[np.ndarray]  # the rows that each fold's models are fitted on
    scored: np.ndarray  # the rows that get an out-of-fold prediction, ordered by fold
    fold_indices: np.ndarray  # the fold index of each row in `scored`
    forward: bool  # Each fold is fitted on rows that are earlier than those it scores.

    def __len__(self) -> int:
        return len(self.fit)

    def get_validation_rows(self, fold: int) -> np.ndarray:
        return self.scored[self.fold_indices == fold]

    def get_splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the training rows and the validation rows of each fold."""
        return [(fit, self.get_validation_rows(fold)) for fold, fit in enumerate(self.fit)]

    def exclude_rows(self, is_excluded: np.ndarray) -> Folds:
        """Return the folds without the rows in the mask `is_excluded`. Validation rows are never removed."""
        filtered = [rows[~is_excluded[rows]] for rows in self.fit]
        return replace(self, fit=[new if len(new) > 1 else old for new, old in zip(filtered, self.fit, strict=True)])


def assign_periods(times: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Return each row's period index. Boundaries lie between distinct `times`, nearest to `fractions` of the rows."""
    _, rank, counts = np.unique(times, return_inverse=True, return_counts=True)
    cumulative_fractions = counts.cumsum()[:-1] / len(times)
    boundaries = np.unique(
        [np.abs(cumulative_fractions - fraction).argmin() for fraction in fractions if len(cumulative_fractions)]
    )
    return np.searchsorted(boundaries, rank)


def mask_last_horizon(times: np.ndarray, horizon: float, min_rows: int) -> np.ndarray:
    """Return a mask of the `times` within one `horizon` of the latest, extended to at least `min_rows` rows."""
    if len(times) <= min_rows:
        return np.ones(len(times), bool)
    start = times.max() - horizon * (1 - 1e-6)  # The tolerance excludes a row exactly one horizon earlier.
    return times >= min(start, np.partition(times, -min_rows)[-min_rows])


def hold_out_groups(
    groups: np.ndarray, is_earlier: np.ndarray, is_later: np.ndarray, is_preferred: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows of the groups that are scored on their later rows and not fitted on.

    They are the groups with no earlier row and those in `is_preferred`, or else the one with the smallest hash.
    """
    is_scored = is_later & (is_preferred | ~np.isin(groups, groups[is_earlier]))
    is_held_out = np.isin(groups, groups[is_scored] if is_scored.any() else groups[is_later].min())
    if not (is_earlier & ~is_held_out).any():
        raise InputError(
            "A split by time with `group` has no earlier row of another group to train on. Remove `group`, or set "
            '`split` to "group".'
        )
    return is_held_out


def _mask_validation_rows(times: np.ndarray, training_set: TrainingSet) -> np.ndarray:
    """Return a mask of the latest of `times`, which are one period of `training_set`."""
    horizon = training_set.horizon
    if training_set.series:
        return mask_last_horizon(times, _SERIES_HORIZONS * horizon, _PREFERRED_VALIDATION_ROWS)
    is_preferred = mask_last_horizon(times, horizon, _PREFERRED_VALIDATION_ROWS)
    return is_preferred & mask_last_horizon(times, _MAX_HORIZONS * horizon, _MIN_VALIDATION_ROWS)


def make_folds(training_set: TrainingSet, fold_count: int, seed: int) -> Folds:
    """Return up to `fold_count` folds: by group hash or, on a time axis, forward by about one horizon."""
    times = training_set.times
    group_hashes = splitmix64(training_set.groups + np.uint64(seed + 1))
    distinct, rank = np.unique(group_hashes if times is None else times, return_inverse=True)
    if len(distinct) < 2:
        unit = "groups or distinct rows" if times is None else "distinct times"
        raise InputError(f"Cross-validation requires at least 2 {unit} in the training rows, but got {len(distinct)}.")
    if times is None:
        fold_count = min(fold_count, len(distinct))
        fold = rank % fold_count
        fit = [np.flatnonzero(fold != index) for index in range(fold_count)]
    else:
        # Each fold scores the end of one period. The first half of the rows, or more, is only ever fitted on.
        fold = (
            assign_periods(
                times, np.linspace(max(0.5, 1 - fold_count * _MAX_PERIOD_FRACTION), 1, fold_count + 1)[:-1].tolist()
            )
            - 1
        )
        fold_count, fit = int(fold.max()) + 1, []
        for index in range(fold_count):
            period = np.flatnonzero(fold == index)
            validation = _mask_validation_rows(times[period], training_set)
            fold[period[~validation]] = -1
            is_earlier = times < times[period[validation]].min()
            if training_set.separates_groups:
                is_fold_group = np.unique(group_hashes, return_inverse=True)[1] % max(fold_count, 2) == index
                is_held_out = hold_out_groups(group_hashes, is_earlier, fold == index, is_fold_group)
                fold[(fold == index) & ~is_held_out] = -1
                is_earlier &= ~is_held_out
            fit.append(np.flatnonzero(is_earlier))
    scored = np.flatnonzero(fold >= 0)
    if len(scored) > (max_rows := _MAX_SERIES_SCORED_ROWS if training_set.series else MAX_SCORED_ROWS):
        scored = np.random.default_rng(seed).choice(scored, max_rows, replace=False)
        scored = np.union1d(scored, np.unique(fold, return_index=True)[1][-fold_count:])  # No fold is left empty.
    scored = scored[np.argsort(fold[scored], kind="stable")]
    return Folds(fit, scored, fold[scored], times is not None)
