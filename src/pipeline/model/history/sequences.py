"""Observations ordered by group and step, with statistics of each group's latest ones as of any step."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

_STEP_BITS = 26  # A sort key is the group in the high bits, and the step in these.
_STEP_OFFSET = 2 ** (_STEP_BITS - 1)


@dataclass(frozen=True, repr=False)
class Sequences:
    keys: np.ndarray  # ascending
    values: np.ndarray  # (observations, columns)
    sums: np.ndarray  # cumulative within each group, so that no other group affects their rounding

    @classmethod
    def from_observations(cls, groups: np.ndarray, steps: np.ndarray, values: np.ndarray) -> Self:
        keys = _build_keys(groups, steps)
        order = np.argsort(keys, kind="stable")
        sums = pd.DataFrame(values[order]).groupby(groups[order], sort=False).cumsum().to_numpy()
        return cls(keys[order], values[order], sums)

    def select_until(self, groups: np.ndarray, origins: np.ndarray) -> Prefixes:
        """Return, for each of `groups`, its observations at or before the step in `origins`."""
        starts = np.searchsorted(self.keys, groups.astype(np.int64) << _STEP_BITS)
        return Prefixes(self, starts, np.searchsorted(self.keys, _build_keys(groups, origins), "right"))


@dataclass(frozen=True, repr=False)
class Prefixes:
    """The range of observations that each query may see. A statistic of an empty range is NaN."""

    sequences: Sequences
    starts: np.ndarray
    ends: np.ndarray

    @property
    def is_empty(self) -> np.ndarray:
        return self.ends <= self.starts

    @property
    def last_steps(self) -> np.ndarray:
        """The step of each latest observation; meaningless for an empty range."""
        return self.sequences.keys[self.ends - 1] % 2**_STEP_BITS - _STEP_OFFSET

    def skip_latest(self, count: int) -> Prefixes:
        return Prefixes(self.sequences, self.starts, np.maximum(self.ends - count, self.starts))

    def compute_sums(self) -> np.ndarray:
        """Return the (queries, columns) sums of all visible observations, which are 0 for an empty range."""
        return np.where(self.is_empty[:, None], 0.0, self.sequences.sums[self.ends - 1])

    def compute_mean(self, count: int, column: int = 0) -> np.ndarray:
        """Return the mean of `column` in the latest `count` observations."""
        if count == 1:
            return np.where(self.is_empty, np.nan, self.sequences.values[self.ends - 1, column])
        sums, first = self.sequences.sums[:, column], np.maximum(self.starts, self.ends - count)
        totals = sums[self.ends - 1] - np.where(first > self.starts, sums[first - 1], 0.0)
        return totals / np.where(self.is_empty, np.nan, self.ends - first)

    def compute_median(self, count: int) -> np.ndarray:
        """Return the median of the first column in the latest `count` observations."""
        indices = self.ends[:, None] - 1 - np.arange(count)
        window = np.where(indices >= self.starts[:, None], self.sequences.values[indices.clip(0), 0], np.nan)
        window.sort(axis=1)
        rows, sizes = np.arange(len(window)), np.clip(self.ends - self.starts, 1, count)
        return (window[rows, (sizes - 1) // 2] + window[rows, sizes // 2]) / 2


def _build_keys(groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return (groups.astype(np.int64) << _STEP_BITS) + (steps.astype(np.int64) + _STEP_OFFSET).clip(0, 2**_STEP_BITS - 1)
