"""Reading a SQLite store without MLflow, whose import takes most of the time of a short command.

The queries depend on MLflow's SQL schema. A test compares their results with those of its client.
"""

import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

lazy from mlflow import MlflowClient

from pipeline.tracking.relocation import get_sqlite_path, relocate_artifacts
from pipeline.tracking.store import open_store
from pipeline.utils.locks import acquire_lock

_REGISTRY_VARIABLES = ("MLFLOW_REGISTRY_URI", "MLFLOW_ENABLE_WORKSPACES", "MLFLOW_WORKSPACE")  # They redirect reads.
_NAME_FILTER = re.compile(r"name = '([^']*)'")
_MATCHES_NAME = "workspace = 'default' AND name = ?"
_LAST_RUN_HELD_QUERY = f"""
    SELECT (SELECT value FROM tags WHERE tags.run_uuid = runs.run_uuid AND key = 'held')
    FROM runs JOIN tags AS kinds USING (run_uuid)
    WHERE experiment_id IN (SELECT experiment_id FROM experiments WHERE {_MATCHES_NAME})
        AND kinds.key = 'kind' AND kinds.value = 'train' AND status = 'FINISHED' AND lifecycle_stage = 'active'
    ORDER BY start_time DESC, run_uuid LIMIT 1
"""
_TRAINING_RUNS_QUERY = """
    SELECT run_uuid, experiments.name, start_time, status, artifact_uri
    FROM runs JOIN experiments USING (experiment_id) JOIN tags USING (run_uuid)
    WHERE workspace = 'default' AND runs.lifecycle_stage = 'active' AND key = 'kind' AND value = 'train' AND {} = ?
"""
_RUN_FIELDS = ("run_id", "name", "start_time", "status", "artifact_uri")
_RUN_TABLES = {"params": "params", "tags": "tags", "metrics": "latest_metrics"}


class _SinglePage(list[Any]):
    token = None


class SqliteReader:
    """The registry reads of `MlflowClient`, in SQL. Other calls and missing records are delegated to that client."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get_registered_model(self, name: str) -> Any:
        return self._find_registered_model(name) or self._client.get_registered_model(name)

    def get_model_version(self, name: str, version: str) -> Any:
        return self._read_versions(name).get(str(version)) or self._client.get_model_version(name, version)

    def get_model_version_download_uri(self, name: str, version: str) -> str:
        if match := self._read_versions(name).get(str(version)):
            return match.location
        return self._client.get_model_version_download_uri(name, version)

    def search_model_versions(self, filter_string: str, *args: Any, **kwargs: Any) -> Any:
        if match := _NAME_FILTER.fullmatch(filter_string):
            return _SinglePage(self._read_versions(match[1]).values())
        return self._client.search_model_versions(filter_string, *args, **kwargs)

    def is_last_run_held(self, name: str) -> bool:
        """Return whether the gate held the last finished training run of the model `name`."""
        return self._query(_LAST_RUN_HELD_QUERY, name) == [("true",)]

    def read_training_runs(self, column: Literal["experiments.name", "run_uuid"], value: str) -> list[dict[str, Any]]:
        """Return the fields, params, tags and metrics of each training run that has `value` in `column`.

        `search_runs` builds an ORM object for each param, tag and metric, which takes seconds for a few hundred runs.
        """
        query = _TRAINING_RUNS_QUERY.format(column)
        runs = {row[0]: dict(zip(_RUN_FIELDS, row, strict=True)) for row in self._query(query, value)}
        for field, table in _RUN_TABLES.items():
            entries: dict[str, dict[str, Any]] = defaultdict(dict)
            entries_query = (
                f"SELECT run_uuid, key, value FROM {table} WHERE run_uuid IN (SELECT run_uuid FROM ({query}))"
            )
            for run_id, key, entry in self._query(entries_query, value):
                entries[run_id][key] = entry
            runs = {run_id: run | {field: entries[run_id]} for run_id, run in runs.items()}
        return list(runs.values())

    def check_schema(self) -> None:
        """Raise sqlite3.Error if the store lacks a table or a column that the queries need."""
        for read in (self._find_registered_model, self._read_versions, self.is_last_run_held):
            read("")

    @cached_property
    def _client(self) -> MlflowClient:
        return open_store()

    def _find_registered_model(self, name: str) -> SimpleNamespace | None:
        tags = self._query(f"SELECT key, value FROM registered_model_tags WHERE {_MATCHES_NAME}", name)
        aliases = self._query(f"SELECT alias, version FROM registered_model_aliases WHERE {_MATCHES_NAME}", name)
        exists = self._query(f"SELECT 1 FROM registered_models WHERE {_MATCHES_NAME}", name)
        return SimpleNamespace(name=name, tags=dict(tags), aliases=dict(aliases)) if exists else None

    def _read_versions(self, name: str) -> dict[str, SimpleNamespace]:
        query = f"""
            SELECT version, creation_time, coalesce(storage_location, source), key, value
            FROM model_versions LEFT JOIN model_version_tags USING (workspace, name, version)
            WHERE {_MATCHES_NAME} AND current_stage != 'Deleted_Internal'
        """
        versions: dict[str, SimpleNamespace] = {}
        for number, timestamp, location, key, value in self._query(query, name):
            empty = SimpleNamespace(name=name, version=number, creation_timestamp=timestamp, location=location, tags={})
            versions.setdefault(str(number), empty).tags.update({} if key is None else {key: value})
        return versions

    def _query(self, query: str, name: str) -> list[Any]:
        with closing(sqlite3.connect(self._path, timeout=60)) as database:
            return database.execute(query, [name]).fetchall()


def open_store_for_reading() -> SqliteReader | MlflowClient:
    """Return a `SqliteReader` if the registry is a SQLite file with the expected schema, else MLflow's client."""
    path = get_sqlite_path()
    if path and path.is_file() and not any(map(os.environ.get, _REGISTRY_VARIABLES)):
        with suppress(sqlite3.Error), acquire_lock("store"):  # MLflow's client then reports the error.
            reader = SqliteReader(path)
            reader.check_schema()
            relocate_artifacts()
            return reader
    return open_store()
