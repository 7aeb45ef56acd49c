"""A summary of a model's training data, which a later run compares its data with."""

import numpy as np

from pipeline.utils.serialization import Array, Stored


class CategoryStatistics(Stored):
    count: int
    last_time: float  # 0 if the table has no time axis


class Snapshot(Stored):
    ids: Array  # of all rows, in the table's order
    targets: Array  # float32
    labels: dict[str, dict[str, CategoryStatistics]]  # each category's frequent values
    time_column: str | None
    times: Array  # a subset of the distinct times, ascending, including the first and the last
    rows_from: Array  # the number of rows at or after each of `times`


def to_float32(values: np.ndarray) -> np.ndarray:
    limit = np.finfo(np.float32).max
    return values.clip(-limit, limit).astype(np.float32)
