"""The known series of a model, and the position of any row relative to them."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.row_hashing import splitmix64
from pipeline.data.schema import Values
from pipeline.data.series import SeriesSchema
from pipeline.model.levels import Levels
from pipeline.utils.serialization import Array, Stored

UNKNOWN_SERIES = -1
_MAX_STEP = 2**24  # bounds the step of a time that is centuries away


@dataclass(frozen=True, repr=False)
class Positions:
    """Each row's series and step, and its origin: the latest step whose targets it may see."""

    series: np.ndarray
    key_codes: np.ndarray  # (rows, key columns); not positive for an unknown category
    steps: np.ndarray
    origins: np.ndarray

    def take(self, rows: np.ndarray) -> Positions:
        return Positions(self.series[rows], self.key_codes[rows], self.steps[rows], self.origins[rows])

    def with_rolling_origins(self, cutoff: int | np.ndarray, horizon_steps: int) -> Positions:
        """Return the positions with the origin `cutoff`, advanced by one horizon whenever a row lies beyond it."""
        return replace(self, origins=cutoff + (self.steps - cutoff - 1) // horizon_steps * horizon_steps)


class SeriesIndex(Stored):
    series_schema: SeriesSchema
    levels: list[Levels]  # of each key column
    hashes: Array  # of each series' key codes, ascending; a series is identified by its index here
    last_steps: Array  # of each series

    def locate_rows(self, values: Values) -> Positions:
        """Return the positions of the rows of `values`, each of which may see all earlier steps."""
        steps = np.nan_to_num(self.series_schema.get_steps(values), nan=self.last_steps.max() + 1)
        steps = steps.clip(-_MAX_STEP, _MAX_STEP).astype(np.int64)
        key_codes = encode_keys(self.series_schema, self.levels, values)
        hashes = hash_keys(key_codes)
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return Positions(np.where(self.hashes[indices] == hashes, indices, UNKNOWN_SERIES), key_codes, steps, steps - 1)

    def compute_distances(self, positions: Positions) -> np.ndarray:
        """Return the number of steps from each row's origin, or from the last step of all series if that is earlier."""
        return positions.steps - np.minimum(positions.origins, self.last_steps.max())


def encode_keys(schema: SeriesSchema, levels: list[Levels], values: Values) -> np.ndarray:
    """Return the (rows, key columns) category codes of `values`."""
    codes = [each.encode(values[name]) for name, each in zip(schema.key_columns, levels, strict=True)]
    return np.array(codes, np.int64).reshape(len(codes), len(values[schema.time_columns[0]])).T


def hash_keys(key_codes: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(key_codes), np.uint64)
    for codes in key_codes.T:
        hashes = splitmix64(hashes + codes.astype(np.uint64))
    return hashes
