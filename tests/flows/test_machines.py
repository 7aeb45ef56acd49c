import os
import signal
import threading
from contextlib import ExitStack

import pytest
from distributed import Client, LocalCluster

from databases import PASSWORD
from factories import ALL_FAMILIES, make_linear_frame, make_nonlinear_frame
from pipeline.services.ports import find_free_port, is_responding
from pipeline.tracking.pruning import prune_runs
from pipeline.tracking.registry import Registry, load_version
from processes import QUICK_FLAGS, start_process, wait_until


def test_dask_result_equals_local_result_after_worker_is_killed(train, train_via_api):
    train_via_api(make_nonlinear_frame(), **ALL_FAMILIES, name="local")
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        dask = Client(cluster, set_as_default=False)
        worker_pids, killed = dask.run(os.getpid), []

        def kill_busy_worker():
            killed.append(wait_until(lambda: next((w for w, jobs in dask.processing().items() if jobs), None)))
            os.kill(worker_pids[killed[0]], signal.SIGKILL)

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        train(make_nonlinear_frame(), **ALL_FAMILIES, name="remote", dask_scheduler=cluster.scheduler_address)
        dask.close()
    assert killed
    for family in ("sklearn", "torch", "blend"):
        local, remote = (load_version(f"{name}@{family}").saved.model for name in ("local", "remote"))
        assert local.to_bytes() == remote.to_bytes()


def test_training_on_remote_mlflow_server_survives_restart(train, fork_server, postgres, home, tmp_path, monkeypatch):
    port = find_free_port()
    command = [
        "mlflow",
        "server",
        "--backend-store-uri",
        postgres,
        "--artifacts-destination",
        tmp_path / "served",
    ]

    def start_server():
        return start_process(
            tmp_path / "log",
            *command,
            "--port",
            port,
            "--workers",
            1,
            cwd=tmp_path,
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
    with ExitStack() as stack:
        stack.enter_context(start_server())
        wait_until(lambda: is_responding(port, "/health"))
        assert train(make_linear_frame(), report=True).promoted

        def restart_server(*_):
            stack.close()
            stack.enter_context(start_server())

        with monkeypatch.context() as patch:
            patch.setattr("pipeline.training.stages.fit_networks", restart_server)
            assert train(make_linear_frame(slope=5)).champion == 2
        loaded = load_version("table")
        assert loaded.saved.model.predict(make_linear_frame(slope=5)).prediction.mean() == pytest.approx(
            make_linear_frame(slope=5).y.mean(), abs=0.2
        )
        assert PASSWORD not in str(
            loaded.client.search_runs([loaded.client.get_experiment_by_name("table").experiment_id])
        )
        assert len(list((tmp_path / "served").rglob("MLmodel"))) == 2
        loaded.client.delete_model_version("table", "1")
        assert [len(prune_runs(Registry(loaded.client, "table"), 1).runs) for _ in range(2)] == [1, 0]
    assert len(list((tmp_path / "served").rglob("MLmodel"))) == 1 and not (home / "artifacts").exists()
    files = [path for directory in (home, tmp_path / "served") for path in directory.rglob("*") if path.is_file()]
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]

    failed_process = fork_server.run_pipeline(
        "train", tmp_path / "table.csv", *QUICK_FLAGS, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"
    )
    assert failed_process.returncode == 1 and f"127.0.0.1:{port} failed" in failed_process.stderr.splitlines()[-1]
    assert PASSWORD not in failed_process.stderr and "Traceback" not in failed_process.stderr
