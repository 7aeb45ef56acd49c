import errno
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import get_client

from factories import make_linear_frame
from pipeline.tracking.registry import Registry, load_version
from pipeline.utils.console import exit_on_error
from processes import QUICK_FLAGS, run_command

# Sends the process a signal just after the first call of a function, then runs the command line.
SIGNAL_AFTER_CALL_SCRIPT = """
import os, pkgutil, sys, time
from pipeline.cli import main

owner, name, signal_number, *arguments = sys.argv[1:]
owner = pkgutil.resolve_name(owner)
original = getattr(owner, name)

def call_then_signal(*args, **kwargs):
    original(*args, **kwargs)
    os.kill(os.getpid(), int(signal_number))
    time.sleep(60)

setattr(owner, name, call_then_signal)
main(arguments)
"""
TWO_FAMILIES = {"families": ["sklearn", "torch"], "preset": "fast", "outliers": "auto"}
REGISTRY = "pipeline.tracking.registry:Registry"


def get_run_statuses(client):
    return {run.info.status for run in client.search_runs([client.get_experiment_by_name("table").experiment_id])}


@pytest.mark.parametrize(
    ("owner", "name", "signal_number"),
    [
        ("pipeline.training.stages", "fit_baselines", signal.SIGINT),
        ("pipeline.training.stages", "fit_networks", signal.SIGKILL),
        ("mlflow:MlflowClient", "log_model_artifacts", signal.SIGKILL),
        (REGISTRY, "add_version", signal.SIGKILL),
        (REGISTRY, "_set_tag", signal.SIGKILL),
        (REGISTRY, "_record_promotion", signal.SIGKILL),
        (REGISTRY, "set_champion", signal.SIGINT),
    ],
)
def test_run_after_kill_recovers_without_duplicate_versions(
    train, train_via_api, fork_server, client, tmp_path, owner, name, signal_number
):
    train_via_api(make_linear_frame())
    make_linear_frame(slope=5).to_csv(tmp_path / "table.csv", index=False)
    flags = [*QUICK_FLAGS, "--preset", "fast", "--set", 'families=["sklearn", "torch"]']
    killed = fork_server.run_script(
        SIGNAL_AFTER_CALL_SCRIPT, owner, name, int(signal_number), "train", tmp_path / "table.csv", *flags
    )
    assert killed.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert "Traceback" not in killed.stderr
    registry = Registry(client, "table")
    assert all(load_version(f"table@{alias}") for alias in registry.get_aliases()) and not registry.is_pinned()

    result = train(**TWO_FAMILIES)
    assert len(registry.list_versions()) == 3 and result.champion == result.challenger
    assert get_run_statuses(client) == {"FINISHED", "KILLED"} and len(registry.get_history()) == 2
    assert any("Restored the network search" in warning for warning in result.warnings) == (name != "fit_baselines")
    experiment = client.get_experiment_by_name("table").experiment_id
    assert "PENDING" not in {str(model.status) for model in client.search_logged_models([experiment])}
    killed_run = client.search_runs([experiment], "status = 'KILLED' and tags.kind = 'train'")[0]
    with get_client(sync_client=True) as prefect:
        assert prefect.read_flow_run(killed_run.data.tags["prefect_flow_run_id"]).state.is_crashed()


def test_full_disk_is_reported_and_next_run_succeeds(train, train_via_api, client, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_via_api(make_linear_frame())
    with monkeypatch.context() as patch, pytest.raises(SystemExit), exit_on_error():
        patch.setattr("pipeline.utils.files.os.fsync", raise_disk_full)
        train(make_linear_frame(slope=5))
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert load_version("table").version == 1
    assert train(make_linear_frame(slope=5)).champion == 2 and get_run_statuses(client) == {"FINISHED", "FAILED"}


def test_deleted_experiment_is_restored(train_via_api, client):
    train_via_api(make_linear_frame())
    client.delete_experiment(client.get_experiment_by_name("table").experiment_id)
    assert load_version("table").version == 1
    result = train_via_api(make_linear_frame(slope=5))
    assert result.champion == 2 and "had been deleted" in result.warnings[0]


def test_report_failure_does_not_block_promotion(train, monkeypatch):
    monkeypatch.setattr("pipeline.tasks.report.summarize_models", lambda *_: 1 / 0)
    result = train(make_linear_frame(), report=True)
    assert result.promoted and result.report is None and "report could not be written" in result.warnings[-1]


@pytest.mark.slow
def test_concurrent_runs_on_new_store_promote_once(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_HOME")
    make_linear_frame().to_csv(tmp_path / "table.csv", index=False)
    with ThreadPoolExecutor(3) as pool:
        processes = list(
            pool.map(
                lambda _: run_command("pipeline", "train", tmp_path / "table.csv", *QUICK_FLAGS, "--json"), range(3)
            )
        )
    assert [process.returncode for process in processes] == [0] * 3, [process.stderr for process in processes]
    results = [json.loads(process.stdout) for process in processes]
    assert sorted(result["challenger"] for result in results) == [1, 2, 3]
    assert sum(result["promoted"] for result in results) == 1


def test_search_checkpoint_is_ignored_after_row_reordering(train_via_api, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.training.stages.fit_networks", lambda *_: 1 / 0)
        train_via_api(make_linear_frame(), **TWO_FAMILIES)
    result = train_via_api(make_linear_frame().sample(frac=1, random_state=0), **TWO_FAMILIES)
    assert result.warnings == [] and result.models["torch"]["cv_rmse"] < 1
