import sqlite3
import sys
from contextlib import closing

import pytest
from mlflow import MlflowClient

from factories import make_linear_frame, train_saved_model
from pipeline.errors import InputError
from pipeline.tracking.registry import Registry, open_registry_for_reading
from pipeline.tracking.sqlite_reader import open_store_for_reading
from processes import run_command


@pytest.fixture
def registry(client, tmp_path):
    """A model with version 1, a deleted version 2 and a champion 3, beside a model with a similar name."""
    for name in ("table", "Table"):
        client.create_registered_model(name)
        for tags in ({}, {"family": "torch"}, {"family": "sklearn", "cv_rmse": "1.5", "label": name}):
            client.create_model_version(name, (tmp_path / name).as_uri(), tags=tags)
    client.delete_model_version("table", "2")
    registry = Registry(client, "table")
    registry.set_champion(3, "gate")
    return registry


def test_reader_returns_same_records_and_errors_as_mlflow(registry, client):
    direct = open_registry_for_reading("table")
    assert direct.get_overview() == registry.get_overview()
    expected_uri = client.get_model_version_download_uri("table", "3")
    assert direct.client.get_model_version_download_uri("table", "3") == expected_uri
    with pytest.raises(InputError, match="no version 2"):
        direct.get_version(2)
    with pytest.raises(InputError, match="no model 'tables'"):
        open_registry_for_reading("tables")


def test_reader_delegates_writes_to_mlflow(registry):
    registry.set_alias("champion", 1)
    assert open_registry_for_reading("table").get_overview()["history"][-1]["by"] == "MLflow"
    assert registry.get_history()[-1].version == 1


def test_only_last_finished_training_run_decides_hold(client):
    reader, experiment = open_store_for_reading(), client.create_experiment("table")
    runs = [
        ("train", "FINISHED", "true", True),
        ("train", "FAILED", "false", True),
        ("score", "FINISHED", "false", True),
        ("train", "FINISHED", "false", False),
    ]
    for start_time, (kind, status, held, expected) in enumerate(runs, start=1):
        run_id = client.create_run(experiment, start_time, {"kind": kind, "held": held}).info.run_id
        client.set_terminated(run_id, status)
        assert reader.is_last_run_held("table") == expected
    client.delete_run(run_id)
    assert reader.is_last_run_held("table")


def test_separate_registry_uses_mlflow(client, empty_database, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{empty_database}")
    assert isinstance(open_store_for_reading(), MlflowClient)


def test_unexpected_schema_uses_mlflow(client, home):
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        database.execute("ALTER TABLE model_versions RENAME COLUMN storage_location TO location")
    assert type(open_store_for_reading()) is MlflowClient


def test_predict_and_models_commands_import_no_training_or_tracking_library(registry, tmp_path):
    train_saved_model(tmp_path, make_linear_frame()).save(tmp_path / "table/data/fitted")
    script = """
import sys
from pipeline.cli import main
main(["models", "table"])
main(["predict", "table", "table.csv", "--output", "scored.csv"])
print(sorted({"mlflow", "prefect", "sklearn", "sqlalchemy", "torch"} & set(sys.modules)))
"""
    process = run_command(sys.executable, "-c", script, cwd=tmp_path)
    assert "Scored 300 rows" in process.stdout, process.stderr
    assert process.stdout.endswith("[]\n")
