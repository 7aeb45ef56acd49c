import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.errors import PipelineError
from pipeline.tracking.pruning import prune_runs
from pipeline.tracking.registry import open_registry
from pipeline.tracking.runs import Caller, start_run
from pipeline.tracking.store import open_store
from pipeline.utils.locks import get_home_id


def train_model(slope=3.0):
    return pipeline.train(make_linear_frame(slope=slope), target="y", name="houses", **QUICK)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def log_score_runs(count):
    for _ in range(count):
        with start_run(open_store(), "houses", "score", Caller()) as run:
            run.client.log_text(run.id, "text", "file.txt")


def test_training_and_pruning_in_copied_home_leave_original_unchanged(client, home, monkeypatch):
    train_model(), train_model()
    original_id, original_files = get_home_id(), read_files(home)
    copy = shutil.copytree(home, home.with_name("copy é 100%"), symlinks=True)
    monkeypatch.setenv("PIPELINE_HOME", str(copy))

    result = train_model(slope=8)
    open_store().delete_model_version("houses", "1")

    assert len(prune_runs(open_registry("houses"), 1).runs) == 2
    assert read_files(home) == original_files
    assert len(list(copy.rglob("MLmodel"))) == 1
    assert Path(result.test_predictions).resolve().is_relative_to(copy)
    assert get_home_id() != original_id


def test_backup_restores_at_another_path(client, home, tmp_path, monkeypatch):
    result, original_id = train_model(), get_home_id()
    client.copy_model_version("models:/houses/1", "houses-prod")
    expected = pipeline.load("houses").predict(make_linear_frame())
    archive, restored = tmp_path / "backup.tar.gz", tmp_path / "restored"
    subprocess.run(["tar", "-czf", archive, "-C", home, "."], check=True)
    shutil.rmtree(home)
    restored.mkdir()
    subprocess.run(["tar", "-xzf", archive, "-C", restored], check=True)
    monkeypatch.setenv("PIPELINE_HOME", str(restored))

    pd.testing.assert_frame_equal(pipeline.load("houses").predict(make_linear_frame()), expected)
    pd.testing.assert_frame_equal(pipeline.load("houses-prod@1").predict(make_linear_frame()), expected)
    assert (restored / "reports/houses" / result.run_id / "test_predictions.parquet").is_file()
    assert get_home_id() == original_id
    assert not home.exists()


@pytest.mark.slow
@pytest.mark.parametrize("format_version", [1, 2])
def test_moved_store_of_earlier_format_resolves_artifact_uris(home, tmp_path, format_version):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"fixtures/format-{format_version}.zip") as archive:
        archive.extractall(home)
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        script = (home / "mlflow.sql").read_text().replace("@HOME@", str(tmp_path / "previous"))
        database.executescript(script)

    registry = open_registry("old")
    client, champion = registry.client, registry.get_version()

    assert len(pipeline.load("old").predict(pd.read_csv(home / "old.csv").head(3))) == 3
    assert "outcome.json" in [artifact.path for artifact in client.list_artifacts(champion.tags["parent_run"])]
    models = client.search_logged_models([client.get_experiment_by_name("old").experiment_id])
    locations = [champion.source, *(model.artifact_location for model in models)]
    assert all(mlflow.artifacts.list_artifacts(location) for location in locations)


def test_run_active_during_copy_is_marked_killed_in_copy(client, home, monkeypatch):
    with start_run(client, "houses", "train", Caller()) as run:
        copy = shutil.copytree(home, home.with_name("copy"), symlinks=True)
    monkeypatch.setenv("PIPELINE_HOME", str(copy))
    train_model()
    assert open_store().get_run(run.id).info.status == "KILLED"


@pytest.mark.parametrize("copy_kind", ["database only", "linked artifacts", "shared database"])
def test_prune_rejects_artifacts_of_another_home(client, home, tmp_path, monkeypatch, copy_kind):
    if copy_kind == "linked artifacts":
        (tmp_path / "disk").mkdir()
        (home / "artifacts").symlink_to(tmp_path / "disk")
    log_score_runs(2)
    client.create_registered_model("houses")
    copy = shutil.copytree(home, home.with_name("copy"), symlinks=True)
    if copy_kind == "database only":
        shutil.rmtree(copy / "artifacts")
    if copy_kind == "shared database":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    monkeypatch.setenv("PIPELINE_HOME", str(copy))

    with pytest.raises(PipelineError, match="belong to the home"):
        prune_runs(open_registry("houses"), 1)
    assert len(read_files((home / "artifacts").resolve())) == 2


def test_moved_home_with_external_database_raises(home, empty_database, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_database, tmp_path / 'shared.db')}")
    log_score_runs(1)
    monkeypatch.setenv("PIPELINE_HOME", str(home.rename(home.with_name("moved"))))
    with pytest.raises(PipelineError, match=r"was moved .* link"):
        log_score_runs(1)
