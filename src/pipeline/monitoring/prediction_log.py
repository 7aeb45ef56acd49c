"""Logged predictions: read from a scored file, or stored by ID during scheduled score runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.data.row_hashing import OCCURRENCE, find_missing_columns, hash_key
from pipeline.data.schema import Column
from pipeline.io.table import Table
from pipeline.model.scored_table import ScoredTable
from pipeline.model.serialization import Record
from pipeline.parsing.strings import Matching
from pipeline.utils.environment import ensure_home_directory, get_home
from pipeline.utils.files import write_atomically

LOGGED_COLUMNS = ["prediction", "lower", "upper", "model_version"]
_LEVEL_COLUMN = "interval_level"
_UNPADDED_ID = "unpadded_id"  # Logs of formats 1 and 2 lack this column, and their `id` ignores letter case.
_SCHEMA = pa.schema(
    [("id", pa.uint64()), (_UNPADDED_ID, pa.uint64()), *((name, pa.float64()) for name in LOGGED_COLUMNS)]
)


def mask_training_rows(record: Record, table: Table) -> np.ndarray:
    """Return the mask of rows in `table` that the model was trained on; all False if its key cannot identify them."""
    if OCCURRENCE in record.key or find_missing_columns(record.key, table):
        return np.zeros(len(table), bool)
    return np.isin(hash_key(record.key, table), record.footprints[0].hashes)


def read_scored_predictions(table: Table) -> pd.DataFrame | None:
    """Return the columns that scoring added to `table`, a result of `resolve_input_columns`, if it has them."""
    if not isinstance(table, ScoredTable):
        return None
    outputs = table.select_outputs()
    present = [name for name in (*LOGGED_COLUMNS, _LEVEL_COLUMN) if outputs.find_column(name) is not None]
    if not {"prediction", "model_version"} <= set(present):
        return None
    return _select_logged_columns(
        pd.DataFrame({name: Column(name=name, role="number").read(outputs) for name in present})
    )


@contextmanager
def open_prediction_log(
    name: str, run_id: str, id: str | None, record: Record
) -> Iterator[Callable[[Table, pd.DataFrame], None]]:
    """Yield a function that logs a chunk's predictions by `id`. The log is written atomically if the block succeeds."""
    if id is None:
        yield lambda table, scored: None
        return
    with (
        write_atomically(ensure_home_directory("issued") / name / f"{run_id}.parquet") as temporary_path,
        pq.ParquetWriter(temporary_path, _SCHEMA) as writer,
    ):

        def log_chunk(table: Table, scored: pd.DataFrame) -> None:
            ids, has_id = hash_ids(table, id)
            frame = _select_logged_columns(scored).assign(id=ids, unpadded_id=hash_ids(table, id, "unpadded_id")[0])
            frame = frame[has_id & ~mask_training_rows(record, table)]
            writer.write_table(pa.Table.from_pandas(frame, _SCHEMA, preserve_index=False))

        yield log_chunk


def look_up_logged_predictions(name: str, table: Table, id: str) -> pd.DataFrame:
    """Return each row's latest prediction by a model that had not trained on it; NaN where there is none.

    An ID that is not logged as it is written matches under a coarser key, unless that merges IDs of `table`.
    """
    exact_ids, is_pending = hash_ids(table, id)
    predictions = pd.DataFrame(np.nan, range(len(table)), LOGGED_COLUMNS)
    paths = {path: get_log_matching_mode(path) for path in list_log_paths(name)}
    searches: list[tuple[Matching, str, Matching]] = [  # (matching of the key, log column, matching of the log)
        ("exact_id", "id", "exact_id"),
        ("unpadded_id", _UNPADDED_ID, "exact_id"),
        ("format_2", "id", "format_2"),
    ]
    for matching, column, log_matching in searches:
        selected_paths = [path for path in paths if paths[path] == log_matching]
        if selected_paths and is_pending.any():
            ids = hash_ids(table, id, matching)[0]
            is_unique = pd.Series(exact_ids).groupby(ids).transform("nunique").to_numpy() == 1
            rows = np.flatnonzero(is_pending & is_unique)
            predictions.iloc[rows] = _search_logs(selected_paths, column, ids[rows]).to_numpy()
            is_pending = is_pending & predictions["prediction"].isna().to_numpy()
    return predictions


def get_log_matching_mode(path: Path) -> Matching:
    """Return the matching under which the `id` column of the log at `path` was hashed."""
    return "exact_id" if _UNPADDED_ID in pq.read_schema(path).names else "format_2"


def _search_logs(paths: list[Path], column: str, ids: np.ndarray) -> pd.DataFrame:
    """Return, for each of `ids`, the first prediction in `paths` that has it in `column`, or NaN."""
    remaining_ids, matches = np.unique(ids), [_SCHEMA.empty_table().to_pandas()[[column, *LOGGED_COLUMNS]]]
    for path in paths:
        for batch in pq.ParquetFile(path).iter_batches(columns=[column, *LOGGED_COLUMNS]):
            frame = batch.to_pandas()
            matches.append(frame[np.isin(frame[column], remaining_ids)])
        if not len(remaining_ids := np.setdiff1d(remaining_ids, pd.concat(matches)[column])):
            break
    return pd.concat(matches).drop_duplicates(column).set_index(column).reindex(ids)


def _select_logged_columns(scored: pd.DataFrame) -> pd.DataFrame:
    """Return `LOGGED_COLUMNS` of `scored`, without intervals at another level than the tested `DEFAULT_LEVEL`."""
    logged = scored.reindex(columns=LOGGED_COLUMNS).astype(float)
    if _LEVEL_COLUMN in scored:
        logged.loc[scored[_LEVEL_COLUMN].fillna(DEFAULT_LEVEL) != DEFAULT_LEVEL, ["lower", "upper"]] = np.nan
    return logged


def list_log_paths(name: str) -> list[Path]:
    """Return the prediction logs of the registered model `name`, newest first."""
    return sorted((get_home() / "issued" / name).glob("[!.]*.parquet"), key=lambda path: -path.stat().st_mtime_ns)


def hash_ids(table: Table, id: str, matching: Matching = "exact_id") -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the column `id` of `table`, and the mask of rows whose ID is not missing."""
    column = Column(name=str(table.require_column(id, "the `id`")), role="category", matching=matching)
    values = column.read(table)
    return hash_key([column], table, [column], {column.name: values}), pd.notna(values)
