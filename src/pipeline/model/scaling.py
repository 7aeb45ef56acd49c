"""Standardization and soft clipping, and the conversion of encoded rows to network inputs."""

from dataclasses import replace

import numpy as np

from pipeline.config.types import Scaling
from pipeline.model.encoded import Encoded
from pipeline.utils.serialization import Array, Stored

_SOFT_LIMIT = 3.0  # in scale units from the center
_HARD_LIMIT = 1e15  # keeps squares and float32 sums finite


class Selection(Stored):
    """The columns of the encoded rows that the networks use."""

    numbers: Array  # indices
    derived: int  # the number of derived features in `numbers`
    categories: Array
    max_level: int  # Rarer levels count as unseen.

    def select_columns(self, rows: Encoded) -> Encoded:
        codes = rows.codes[:, self.categories]
        return replace(
            rows,
            numbers=rows.numbers[:, self.numbers],
            codes=np.where(codes > self.max_level, 0, codes),
            levels=tuple(min(rows.levels[category], self.max_level) for category in self.categories),
            derived=self.derived,
        )


class Scaler(Stored):
    scaling: Scaling
    centre: Array
    spread: Array
    ranked: Array  # the indices of the numeric features that have an embedding
    knots: list[Array]  # for each of `ranked`, (2, knots): values and their ranks
    code_columns: Array  # for each indicator of an integer code, the index of its numeric feature
    code_values: Array  # for each indicator, the value that it matches
    selection: Selection | None = None  # None selects all columns

    def build_inputs(self, rows: Encoded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the dense columns (derived features last), the ranks and the embedding indices of `rows`."""
        rows = self.selection.select_columns(rows) if self.selection else rows
        indicators = rows.numbers[:, self.code_columns] == self.code_values
        scaled = standardize_values(rows.numbers, self.centre, self.spread)
        scaled = apply_soft_clip(scaled) if self.scaling == "robust" else scaled
        base, derived = np.hsplit(scaled, [rows.numbers.shape[1] - rows.derived])
        dense = np.ascontiguousarray(np.hstack([base, rows.to_one_hot(bool), indicators, derived], dtype=np.float32))
        ranks = np.empty((len(rows), len(self.ranked)), np.float32)
        for column, (index, knots) in enumerate(zip(self.ranked, self.knots, strict=True)):
            ranks[:, column] = np.interp(rows.numbers[:, index], *knots)
        level_counts = np.array(rows.levels, int)
        is_embedded = level_counts > rows.one_hot_levels
        table_sizes = level_counts[is_embedded] + 1
        return dense, ranks, rows.codes[:, is_embedded] + (np.cumsum(table_sizes) - table_sizes)


def standardize_values(values: np.ndarray, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return `(values - center) / scale`, clipped only to prevent overflow."""
    return np.clip((values - center) / scale, -_HARD_LIMIT, _HARD_LIMIT)


def apply_soft_clip(values: np.ndarray) -> np.ndarray:
    """Return the standardized `values` compressed smoothly to within `_SOFT_LIMIT` of zero."""
    return values / np.sqrt(1 + (values / _SOFT_LIMIT) ** 2)
