"""File locks between the processes that share a home. The kernel releases a lock when its process exits."""

import hashlib
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.utils.environment import ensure_home_directory
from pipeline.utils.files import write_atomically

log = logging.getLogger(__name__)


@contextmanager
def acquire_lock(name: str, wait_message: str | None = None) -> Iterator[None]:
    """Hold the lock `name` for the block. Log `wait_message` if another process holds it."""
    if wait_message and is_locked(name):
        log.info(wait_message)
    with FileLock(_get_lock_path(name)):
        yield


def is_locked(name: str) -> bool:
    try:
        with FileLock(_get_lock_path(name)).acquire(blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def mark_run_alive(run_id: str) -> Iterator[None]:
    """Mark `run_id` as running. Unlike a lease, the lock survives a system suspend and ends with the process."""
    try:
        with acquire_lock(run_id):
            yield
    finally:
        _get_lock_path(run_id).unlink(missing_ok=True)


def is_alive(run_id: str) -> bool:
    return _get_lock_path(run_id).exists() and is_locked(run_id)


def get_home_id() -> str:
    """Return the ID that tags runs whose locks are in this home. A moved home keeps its ID; a copy gets a new one."""
    path = ensure_home_directory("locks").resolve() / "id"
    origin_path = path.with_name("origin")  # holds the path at which the ID was last used
    with acquire_lock("home id"):
        origin = Path(origin_path.read_text()) if origin_path.exists() else None
        if not path.exists() or (origin and origin.exists() and not origin.samefile(path)):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(uuid.uuid4().hex)
        if origin != path:
            with write_atomically(origin_path) as temporary_path:
                temporary_path.write_text(str(path))
    return path.read_text()


def _get_lock_path(name: str) -> Path:
    return ensure_home_directory("locks") / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock"
