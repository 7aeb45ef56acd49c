"""Encoded rows, the input of every predictor: numeric columns and category codes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

ONE_HOT_LEVELS = 40  # the most frequent levels of a category


class SeriesContext(NamedTuple):
    """What each row's own series shows as of the row's origin."""

    distances: np.ndarray  # steps since the last visible observation
    is_new: np.ndarray  # The series has no visible observation.
    offsets: np.ndarray  # A model on a relative scale predicts `(target - offset) / unit`.
    units: np.ndarray
    naive: np.ndarray
    seasonal_naive: np.ndarray

    def take(self, rows: np.ndarray | slice) -> SeriesContext:
        return SeriesContext(*(column[rows] for column in self))


@dataclass(frozen=True, repr=False)
class Encoded:
    numbers: np.ndarray  # (rows, numbers) float64, with no missing values; base features, then derived ones
    codes: np.ndarray  # (rows, categories) int32
    levels: tuple[int, ...]  # the number of frequent levels of each category
    one_hot_levels: int = ONE_HOT_LEVELS
    derived: int = 0  # the number of derived features
    exposure: np.ndarray | None = None  # (rows,); if set, predictors output rates, which it converts to totals
    series: SeriesContext | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def one_hot_widths(self) -> np.ndarray:
        return np.minimum(self.levels, self.one_hot_levels).astype(int)

    @property
    def width(self) -> int:
        """The column count of the design matrix without derived features."""
        return self.numbers.shape[1] - self.derived + int(self.one_hot_widths.sum())

    def take(self, rows: np.ndarray | slice) -> Encoded:
        exposure = None if self.exposure is None else self.exposure[rows]
        series = self.series.take(rows) if self.series else None
        return replace(self, numbers=self.numbers[rows], codes=self.codes[rows], exposure=exposure, series=series)

    def select_base_features(self) -> Encoded:
        """Return these rows without the derived features."""
        return replace(self, numbers=self.numbers[:, : self.numbers.shape[1] - self.derived], derived=0)

    def with_derived(self, columns: np.ndarray) -> Encoded:
        """Return these rows with `columns` appended, in float32 to drop the bits that vary with the batch."""
        numbers = np.hstack([self.numbers, columns.astype(np.float32)])
        return replace(self, numbers=numbers, derived=self.derived + columns.shape[1])

    def to_one_hot_indices(self) -> np.ndarray:
        """Return (rows, categories): the one-hot column of each code, or -1 for a code that has none."""
        widths, codes = self.one_hot_widths, np.ascontiguousarray(self.codes)
        return np.where((codes > 0) & (codes <= widths), widths.cumsum() - widths + codes - 1, -1)

    def to_one_hot(self, dtype: type = float) -> np.ndarray:
        matrix, indices = np.zeros((len(self), self.one_hot_widths.sum()), dtype), self.to_one_hot_indices()
        rows, categories = np.nonzero(indices >= 0)
        matrix[rows, indices[rows, categories]] = 1
        return matrix

    def to_design_matrix(self, derived: bool = False) -> np.ndarray:
        """Return the base features, the derived features if `derived`, and the one-hot columns."""
        numbers = self.numbers if derived else self.select_base_features().numbers
        return np.hstack([numbers, self.to_one_hot()]) if self.levels else numbers
