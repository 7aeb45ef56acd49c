"""What a split took from the data and from earlier runs. With it, another run puts each row on the same side."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import pandas as pd

from pipeline.config.settings import Settings
from pipeline.data.row_hashing import RowKey
from pipeline.utils.serialization import Array, Stored


class SplitRecord(Stored):
    key: RowKey
    time_column: str | None
    ids: Array  # of all rows
    copy_ids: Array  # of the near-copies that follow another row,
    copy_groups: Array  # and the ID of that row

    @classmethod
    def from_groups(cls, identities: Mapping[RowKey, np.ndarray], groups: np.ndarray, time_column: str | None) -> Self:
        """Return the record of a split, given its `identities` and the group of each row."""
        key, ids = next(iter(identities.items()))
        is_copy = np.all([groups != hashes for hashes in identities.values()], axis=0)
        copy_ids, first_indices = np.unique(ids[is_copy], return_index=True)
        copy_groups = groups[is_copy][first_indices]
        return cls(key=key, time_column=time_column, ids=ids, copy_ids=copy_ids, copy_groups=copy_groups)

    def disable_time_detection(self, settings: Settings) -> Settings:
        """Return `settings` with a split by hash, if the recorded split had no time axis and none is requested."""
        data = settings.data
        is_requested = data.split or data.time or data.horizon or data.series or data.past_covariates
        return settings if self.time_column or is_requested else settings.with_values(split="hash")

    def restore_groups(self, ids: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        """Return the recorded group of each known row. A new row joins a known row of its entry in `clusters`."""
        groups, is_known = clusters.copy(), pd.Index(ids).isin(self.ids)
        groups[is_known] = _replace_hashes(ids[is_known], self.copy_ids, self.copy_groups)
        order = np.argsort(ids[is_known])  # The result must not depend on the row order.
        known_clusters, first_indices = np.unique(clusters[is_known][order], return_index=True)
        groups[~is_known] = _replace_hashes(clusters[~is_known], known_clusters, groups[is_known][order][first_indices])
        return groups


def _replace_hashes(hashes: np.ndarray, keys: np.ndarray, replacements: np.ndarray) -> np.ndarray:
    """Return `hashes` with each that is among the distinct `keys` replaced by its entry in `replacements`."""
    indices, result = pd.Index(keys).get_indexer(pd.Index(hashes)), hashes.copy()
    result[indices >= 0] = replacements[indices[indices >= 0]]
    return result
