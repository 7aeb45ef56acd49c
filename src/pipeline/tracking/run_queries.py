"""Reading training runs from the store, for `pipeline runs` and `pipeline compare`."""

import json
import tempfile
from pathlib import Path
from typing import Any

lazy import mlflow.entities
lazy import pandas as pd

from pipeline.evaluation.run_history import HistoryEntry, StoredRun, build_history
from pipeline.tracking.artifact_names import PREDICTIONS_FILE, RESULT_FILE, SCORING_FILE
from pipeline.tracking.registry import Registry
from pipeline.tracking.relocation import get_local_path
from pipeline.tracking.sqlite_reader import SqliteReader
from pipeline.tracking.store import iterate_pages
lazy from pipeline.evaluation.run_comparison import RunOutputs
lazy from pipeline.evaluation.shared_rows import StoredTestRows
lazy from pipeline.tracking.runs import get_training_run

_OUTPUT_FILES = (RESULT_FILE, PREDICTIONS_FILE, SCORING_FILE)


def read_history(client: Any, name: str) -> list[HistoryEntry]:
    """Return the training runs of the model `name`, or of each of its targets, oldest first within a target.

    `client` is a result of `open_store_for_reading`.
    """
    registry = Registry(client, name)
    names = dict.fromkeys([*(member.name for member in registry.list_members()), name])
    entries = [entry for each in names for entry in build_history(_list_training_runs(client, each))]
    if not entries:
        registry.require_registered_model()
    return entries


def _list_training_runs(client: Any, name: str) -> list[StoredRun]:
    if isinstance(client, SqliteReader):
        return [StoredRun(**fields) for fields in client.read_training_runs("experiments.name", name)]
    if (experiment := client.get_experiment_by_name(name)) is None:
        return []
    runs = iterate_pages(client.search_runs, [experiment.experiment_id], "tags.kind = 'train'", max_results=1000)
    return [_convert_run(run, name) for run in runs]


def _convert_run(run: mlflow.entities.Run, name: str) -> StoredRun:
    info, data = run.info, run.data
    return StoredRun(
        info.run_id, name, info.start_time, info.status, data.params, data.tags, data.metrics, info.artifact_uri
    )


def read_run_outputs(client: Any, run_id: str) -> RunOutputs:
    """Return the training run `run_id` with the results and the test rows that it stored."""
    if isinstance(client, SqliteReader) and (matches := client.read_training_runs("run_uuid", run_id)):
        stored = StoredRun(**matches[0])
    else:
        run = get_training_run(client, run_id)
        stored = _convert_run(run, client.get_experiment(run.info.experiment_id).name)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if (directory := get_local_path(stored.artifact_uri)) is None:
            directory = Path(temporary_directory)
            for name in {artifact.path for artifact in client.list_artifacts(stored.run_id)} & set(_OUTPUT_FILES):
                client.download_artifacts(stored.run_id, name, temporary_directory)
        result_path, *table_paths = (directory / name for name in _OUTPUT_FILES)
        result = json.loads(result_path.read_bytes()) if result_path.exists() else {}
        table, scoring = (pd.read_parquet(path) if path.exists() else None for path in table_paths)
    test = None if table is None else StoredTestRows.from_tables(table, scoring, stored.settings)
    return RunOutputs(stored, result.get("baselines", {}) | result.get("models", {}), test)
