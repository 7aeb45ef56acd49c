"""Tracking of logged predictions that have no target yet, so that pruning retains them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.io.table import Table
from pipeline.monitoring.prediction_log import get_log_matching_mode, hash_ids, list_log_paths
from pipeline.parsing.strings import Matching
from pipeline.utils.files import write_atomically
from pipeline.utils.locks import acquire_lock

_NO_IDS = np.empty(0, np.uint64)


@contextmanager
def record_targets(name: str, id: str | None) -> Iterator[Callable[[Table, np.ndarray], None]]:
    """Yield a callback for a chunk and the mask of its rows that have a target. IDs are saved on success."""
    # A prediction that is logged after this point has not been evaluated.
    matchings = {path: _get_id_matching_mode(path) for path in list_log_paths(name)} if id else {}
    received = {matching: [_NO_IDS] for matching in matchings.values()}

    def collect_ids(table: Table, has_target: np.ndarray) -> None:
        if id and table.find_column(id) is not None:
            for matching, chunks in received.items():
                ids, has_id = hash_ids(table, id, matching)
                chunks.append(np.unique(ids[has_id & has_target]))

    yield collect_ids
    received_ids = {matching: np.concatenate(chunks) for matching, chunks in received.items()}
    if any(map(len, received_ids.values())):
        with acquire_lock(f"prediction log {name}"):
            for path, matching in matchings.items():
                known_ids = _read_received_ids(path)
                ids = np.union1d(known_ids, np.intersect1d(_read_column(path, "id"), received_ids[matching]))
                if len(ids) > len(known_ids):
                    with write_atomically(_get_received_ids_path(path)) as temporary_path:
                        temporary_path.write_bytes(ids.astype("<u8").tobytes())


def find_pending_rows(name: str) -> dict[Path, np.ndarray]:
    """Return each log's mask of the latest predictions for IDs that have no target yet, oldest log first."""
    newer_ids: dict[Matching, np.ndarray] = defaultdict(lambda: _NO_IDS)  # Hashes of two matchings are not comparable.
    masks = {}
    for path in list_log_paths(name):
        ids, matching = _read_column(path, "id"), _get_id_matching_mode(path)
        masks[path] = ~np.isin(ids, newer_ids[matching]) & ~np.isin(ids, _read_received_ids(path))
        newer_ids[matching] = np.union1d(newer_ids[matching], ids)
    return dict(reversed(masks.items()))


def get_pending_versions(pending_rows: dict[Path, np.ndarray]) -> set[int]:
    """Return the model versions that made the predictions in `pending_rows`."""
    versions = (np.unique(_read_column(path, "model_version")[mask]) for path, mask in pending_rows.items())
    return {int(version) for unique in versions for version in unique if np.isfinite(version)}


def compact_log(path: Path, is_pending: np.ndarray, dry_run: bool) -> int:
    """Reduce the log at `path` to its pending rows, or delete it if there are none. Return the bytes freed."""
    if is_pending.size and is_pending.all():
        return 0
    content, received_path = b"", _get_received_ids_path(path)
    if is_pending.any():
        pq.write_table(pq.read_table(path).filter(is_pending), buffer := pa.BufferOutputStream())
        content = buffer.getvalue().to_pybytes()
    freed_bytes = sum(file.stat().st_size for file in (path, received_path) if file.exists()) - len(content)
    if not dry_run:
        with acquire_lock(f"prediction log {path.parent.name}"):
            if content:
                status = path.stat()
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
                    os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))  # Logs are ordered by mtime.
            else:
                path.unlink()
            received_path.unlink(missing_ok=True)
    return freed_bytes


def _get_received_ids_path(path: Path) -> Path:
    """Return the file of the IDs in the log at `path` whose targets `monitor` has read."""
    return path.with_suffix(".received")


def _read_received_ids(path: Path) -> np.ndarray:
    received_path = _get_received_ids_path(path)
    return np.frombuffer(received_path.read_bytes(), "<u8") if received_path.exists() else _NO_IDS


def _get_id_matching_mode(path: Path) -> Matching:
    try:
        return get_log_matching_mode(path)
    except FileNotFoundError, pa.ArrowInvalid:  # `_read_column` returns no IDs for it.
        return "exact_id"


def _read_column(path: Path, column: str) -> np.ndarray:
    try:
        return pq.ParquetFile(path).read([column])[column].to_numpy()
    except FileNotFoundError, pa.ArrowInvalid:  # A log that was just pruned, or is corrupt, can match no target.
        return _NO_IDS
