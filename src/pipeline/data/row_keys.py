"""Row keys, the columns that identify rows, and the conversion of a dataset to a training set."""

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset, reject_missing_values
from pipeline.data.near_copies import cluster_near_copies
from pipeline.data.row_hashing import (
    OCCURRENCE,
    SINGLE_PRECISION,
    RowKey,
    hash_key,
    hash_rows,
    infer_id_column,
    splitmix64,
)
from pipeline.data.schema import Column
from pipeline.data.training_set import TrainingSet
from pipeline.errors import InputError

_MIN_DISTINCT_ID_FRACTION = 0.9  # A few duplicate IDs are corrections; below this fraction, the column is not an ID.


def choose_row_key(data: Dataset) -> tuple[RowKey, np.ndarray]:
    """Return the key for `data`, and each row's hash under it.

    The key is the features, plus the target if the features do not identify the rows.
    """
    features = (*data.features, SINGLE_PRECISION)
    feature_hashes = compute_row_ids(features, data)
    feature_row_count = len(pd.unique(feature_hashes))
    row_hashes = splitmix64(feature_hashes) + compute_row_ids((data.target, SINGLE_PRECISION), data)
    distinct_row_count = len(pd.unique(row_hashes))
    # With low-cardinality features and target, as in ratings by region, equal rows are separate observations.
    if (
        2 * distinct_row_count < len(data.y)
        and max(feature_row_count, len(pd.unique(data.y))) <= 0.75 * distinct_row_count
    ):
        key = (*features, data.target, OCCURRENCE)
    elif 2 * feature_row_count > distinct_row_count:
        return features, feature_hashes
    else:
        key = (*features, data.target)
    return key, compute_row_ids(key, data)


def build_id_key(data: Dataset, name: str) -> RowKey:
    """Return a key of the ID column `name`. Raise `InputError` if it does not identify the rows."""
    column = Column(name=str(data.table.require_column(name, "the `id`")), role="category")
    ids = column.read(data.table)
    reject_missing_values(ids, "id", column.name, data.table)
    if (distinct_count := len(pd.unique(ids))) < _MIN_DISTINCT_ID_FRACTION * len(pd.unique(hash_rows(data.values))):
        raise InputError(
            f"The `id` column {column.name!r} has only {distinct_count:,} distinct values in {len(ids):,} rows. "
            "Set `id` to a column of unique values, or use `group` to keep related rows together."
        )
    return (infer_id_column(column.name, ids),)


def compute_row_ids(key: RowKey, data: Dataset) -> np.ndarray:
    """Return the hash of each row of `data` under `key`, which may come from an earlier run."""
    return hash_key(key, data.table, [*data.features, data.target], data.values)


def build_training_set(data: Dataset, groups: np.ndarray | None = None) -> TrainingSet:
    """Return `data` as a training set. If `groups` is None, each row forms a group with its copies and near-copies."""
    if groups is None:
        groups = cluster_near_copies(data, *choose_row_key(data))
    return TrainingSet(
        features=data.features,
        target=data.target,
        values=data.values,
        row_numbers=data.table.frame.index.to_numpy(),
        groups=groups,
        weights=data.weights,
    )
