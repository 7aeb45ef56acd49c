"""The test rows that a run stored, and the matching of those that several runs share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd

from pipeline.io.table import Table
from pipeline.metrics.uncertainty import ScoringSet

_IDENTITY_COLUMNS = ["row", "row_hash", "test_period"]
_FAMILY_PREFIX = "prediction_"


def build_scoring_table(test: ScoringSet, row_numbers: np.ndarray) -> pd.DataFrame:
    """Return what scores a run's test predictions: the `target`, `group` and `weight` of each `row`."""
    weights = 1.0 if test.weights is None else test.weights
    return pd.DataFrame({"row": row_numbers, "target": test.y, "group": test.groups, "weight": weights})


@dataclass(frozen=True, repr=False)
class StoredTestRows:
    hashes: pd.Series  # under the run's own row key
    columns: pd.DataFrame  # of the source
    targets: ScoringSet
    predictions: dict[str, np.ndarray]  # by family

    @classmethod
    def from_tables(cls, table: pd.DataFrame, scoring: pd.DataFrame | None, settings: dict[str, str]) -> Self:
        """Read a run's predictions `table`. With no `scoring` table, `settings` name the columns that replace it."""
        first_output = list(table.columns).index("prediction")
        columns = table.iloc[:, :first_output].drop(columns=_IDENTITY_COLUMNS, errors="ignore")
        predictions = {
            name.removeprefix(_FAMILY_PREFIX): table[name].to_numpy(float)
            for name in table.columns[first_output:]
            if name.startswith(_FAMILY_PREFIX)
        }
        if scoring is None:
            source = Table(columns)
            matches = {key: source.find_column(settings[key]) for key in ("group", "weight") if key in settings}
            scoring = pd.DataFrame({key: columns[name] for key, name in matches.items() if name is not None})
            target = source.find_column(settings["target"]) or source.find_column(f"{settings['target']} (2)")
            scoring = scoring.reindex(table.index).assign(target=columns[target])
        else:
            scoring = scoring.set_index("row").loc[table["row"]]
        groups = pd.factorize(scoring.get("group", table["row_hash"]), sort=True, use_na_sentinel=False)[0]
        weights = scoring["weight"].to_numpy(float) if "weight" in scoring else None
        return cls(
            table["row_hash"], columns, ScoringSet(scoring["target"].to_numpy(float), groups, weights), predictions
        )


def match_shared_rows(tests: Sequence[StoredTestRows]) -> list[np.ndarray]:
    """Return, for each of `tests`, the indices of the rows that all have with the same target, in one order.

    Rows match by their hashes or, since those depend on each run's row key, by their cells if that matches more.
    """
    by_hash = _intersect_rows([test.hashes.to_frame() for test in tests], tests)
    if len(by_hash[0]) == min(len(test.targets) for test in tests):
        return by_hash
    frames = [test.columns.apply(_normalize_cells) for test in tests]
    names = [
        name
        for name in frames[0]
        if all(name in frame and frame[name].dtype == frames[0][name].dtype for frame in frames)
    ]
    if len(names) < 2:  # One is the target, which alone identifies no row.
        return by_hash
    by_cells = _intersect_rows([frame[names] for frame in frames], tests)
    return by_cells if len(by_cells[0]) > len(by_hash[0]) else by_hash


def _normalize_cells(cells: pd.Series) -> pd.Series:
    """Return `cells` in one dtype for each kind of value, whatever the source's file type."""
    if cells.dtype.kind in "iuf":
        return cells.astype(np.float32)
    return cells.dt.as_unit("us") if cells.dtype.kind == "M" else cells.astype("str")


def _intersect_rows(frames: Sequence[pd.DataFrame], tests: Sequence[StoredTestRows]) -> list[np.ndarray]:
    keys = []
    for frame, test in zip(frames, tests, strict=True):
        hashes = pd.util.hash_pandas_object(frame, index=False) + pd.util.hash_array(test.targets.y.astype(np.float32))
        keys.append(pd.Index(hashes + hashes.groupby(hashes).cumcount().to_numpy(np.uint64)))  # Equal rows pair up.
    shared_keys = reduce(pd.Index.intersection, keys)
    return [key.get_indexer(shared_keys) for key in keys]
