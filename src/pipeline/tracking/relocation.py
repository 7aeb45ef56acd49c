"""Updating MLflow's absolute artifact paths after a home has been moved, copied or restored.

MLflow has no API for this, so the statements here depend on its SQL schema.
"""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from pipeline.errors import PipelineError
from pipeline.utils.environment import get_home, get_tracking_uri
from pipeline.utils.locks import get_home_id

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def get_local_path(location: str) -> Path | None:
    """Return the path of a `file:` URI or of an absolute path, and None for any other `location`."""
    if location.startswith("file:"):
        return Path(url2pathname(urlparse(location).path))
    return Path(location) if location.startswith("/") else None


def get_sqlite_path() -> Path | None:
    """Return the database file of the tracking store, if that is SQLite."""
    scheme, _, path = get_tracking_uri().partition(":///")
    is_file = scheme.partition("+")[0] == "sqlite" and not path.startswith((":memory:", "file:"))
    return Path(path.partition("?")[0]) if is_file else None


def relocate_artifacts() -> None:
    """Point the home's own database at the home's own artifacts, in one transaction. Hold the store's lock."""
    database_path = get_sqlite_path()
    if database_path is None or database_path.parent.resolve() != get_home().resolve():
        return
    with closing(sqlite3.connect(database_path, timeout=60)) as database, database:
        locations = database.execute("SELECT artifact_location FROM experiments WHERE artifact_location IS NOT NULL")
        if not (old_homes := {old_home for (location,) in locations if (old_home := _find_old_home(location))}):
            return
        database.create_function("relocate", 1, partial(_relocate_location, old_homes))
        for table, column in _LOCATION_COLUMNS:
            database.execute(f"UPDATE {table} SET {column} = relocate({column}) WHERE {column} IS NOT NULL")
        # Runs that were active during the copy are stale here, and a home terminates only the runs that it owns.
        database.execute("UPDATE tags SET value = ? WHERE key = 'pipeline.home'", [get_home_id()])


def check_not_moved(location: str) -> None:
    """Raise if an experiment's `location` was moved with the home, and the database, being shared, was not updated."""
    if (old_home := _find_old_home(location)) and not (old_home / "artifacts").exists():
        raise PipelineError(
            f"The home was moved from {old_home} to {get_home()}, and the database that MLFLOW_TRACKING_URI names "
            "stores absolute paths. Move it back, or make the old path a symbolic link to the new one."
        )


def check_owns_artifacts(location: str) -> None:
    """Raise if an experiment's `location` is in another home, whose records and locks this one cannot see."""
    check_not_moved(location)
    path = get_local_path(location)
    owner = path.parent.parent if path and path.parent.name == "artifacts" else None
    if owner and _is_home(owner) and not _is_same_file(owner, get_home()):
        raise PipelineError(
            f"Cannot prune from the home {get_home()}: the artifacts in {path} belong to the home {owner}. "
            "Set PIPELINE_HOME to that directory, or copy its `artifacts` directory into this home."
        )


def _is_home(directory: Path) -> bool:
    return any((directory / name).exists() for name in ("locks", "mlflow.db"))


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _find_old_home(location: str) -> Path | None:
    """Return the other home that an experiment's `location` names, if this home has its own copy of that directory."""
    path = get_local_path(location)
    if path is None or path.parent.name != "artifacts" or path.parent.parent == get_home():
        return None
    old_home, local_copy = path.parent.parent, get_home() / "artifacts" / path.name
    # A copy made of links shares the artifacts or the database, and they remain the original's.
    has_shared_files = _is_same_file(path, local_copy) or _is_same_file(
        old_home / "mlflow.db", get_home() / "mlflow.db"
    )
    is_shared = has_shared_files and _is_home(old_home) and not _is_same_file(old_home, get_home())
    return old_home if local_copy.is_dir() and not is_shared else None


def _relocate_location(old_homes: set[Path], location: str) -> str:
    path = get_local_path(location)
    for old_home in old_homes:
        if path and path.is_relative_to(old_home / "artifacts"):
            return (get_home() / path.relative_to(old_home)).as_uri()
    return location
