"""Matching of the current rows to those of a stored model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.row_hashing import find_missing_columns
from pipeline.data.row_keys import compute_row_ids
from pipeline.model.serialization import Record
from pipeline.model.snapshot import Snapshot, to_float32

_MIN_REMOVED_FRACTION = 0.05  # of the earlier rows; fewer are corrections
_MIN_TARGET_CORRELATION = 0.999  # correlation, which allows for rounding
_ROUNDING_TOLERANCE = 0.05  # of the targets' standard deviation
_MIN_DISTINCT_FRACTION = 0.8  # the fraction of distinct targets from which a target can identify its row


@dataclass(frozen=True, repr=False)
class MatchedRows:
    ids: np.ndarray  # of the current rows, under the model's key
    in_table: np.ndarray  # The row was in the model's table,
    trained_on: np.ndarray  # or the model was fitted on it or on its group.
    re_exported: int  # the count of rows that were matched only by their targets

    def take_first(self, row_count: int) -> MatchedRows:
        return MatchedRows(
            self.ids[:row_count], self.in_table[:row_count], self.trained_on[:row_count], self.re_exported
        )

    @property
    def warnings(self) -> list[str]:
        if not self.re_exported:
            return []
        return [
            f"{self.re_exported:,} rows look new but have the targets of rows that the champion knows, as after a "
            "re-export with rounded values. They count as known. Set `id` to a column that identifies each row."
        ]


def match_rows(record: Record, data: Dataset) -> MatchedRows:
    """Match the rows of `data` by the key of `record`, which still holds after columns or the split change."""
    computed_ids = compute_row_ids(record.key, data)
    ids = _match_by_target(computed_ids, data.y, record.snapshot) if record.snapshot else computed_ids
    trained_on = np.isin(ids, record.footprints[0].hashes)
    in_table = np.isin(ids, record.snapshot.ids) if record.snapshot else trained_on.copy()
    for groups in record.footprints[1:]:
        if not find_missing_columns(groups.key, data.table):
            trained_on |= np.isin(compute_row_ids(groups.key, data), groups.hashes)
    return MatchedRows(ids, in_table, trained_on, int((ids != computed_ids).sum()))


def look_up_values(ids: np.ndarray, known_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the entry of `values` for each of `ids`, or NaN. For a duplicate in `known_ids`, the first is used."""
    by_id = pd.Series(values, known_ids, float)
    return by_id[~by_id.index.duplicated()].reindex(ids).to_numpy(copy=True)


def _match_by_target(ids: np.ndarray, y: np.ndarray, snapshot: Snapshot) -> np.ndarray:
    """Return `ids` with the previous IDs restored where many removed rows reappear with the same targets."""
    is_removed, is_new = ~np.isin(snapshot.ids, ids), ~np.isin(ids, snapshot.ids)
    if is_removed.mean() < _MIN_REMOVED_FRACTION or not is_new.any():
        return ids
    ids, count = ids.copy(), len(snapshot.ids)
    if len(y) >= count and y[:count].std() > 0:
        is_similar = np.corrcoef(y[:count], snapshot.targets)[0, 1] > _MIN_TARGET_CORRELATION
        # A table that is sorted by its target correlates with any other such table, so that case needs equal targets.
        is_sorted = abs(np.sign(np.diff(snapshot.targets)).mean()) > 0.5
        is_similar = is_similar and np.abs(y[:count] - snapshot.targets).mean() < _ROUNDING_TOLERANCE * y.std()
        # In a rolling window, the rows that are still known have moved up.
        is_aligned = np.mean(is_new[:count] | (ids[:count] == snapshot.ids)) > 1 - _MIN_REMOVED_FRACTION
        if is_aligned and (np.array_equal(to_float32(y[:count]), snapshot.targets) or (is_similar and not is_sorted)):
            ids[:count] = np.where(is_new[:count], snapshot.ids, ids[:count])
            return ids
    targets, first = np.unique(snapshot.targets[is_removed], return_index=True)
    indices = np.searchsorted(targets, to_float32(y)).clip(max=len(targets) - 1)
    matched = is_new & (targets[indices] == to_float32(y))
    if len(targets) >= _MIN_DISTINCT_FRACTION * is_removed.sum() and len(np.unique(indices[matched])) >= 0.9 * len(
        targets
    ):
        ids[matched] = snapshot.ids[is_removed][first][indices[matched]]
    return ids
