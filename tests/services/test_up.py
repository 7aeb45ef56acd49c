import json
import signal
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from factories import make_linear_frame
from pipeline.config.settings import Settings
from pipeline.errors import InputError
from pipeline.flows.deployments import build_deployments
from pipeline.services.ports import bind_port, find_free_port, is_responding
from pipeline.tracking.registry import Registry
from pipeline.utils.locks import acquire_lock
from processes import QUICK_FLAGS, ROOT, run_command, start_process, wait_until

SECRET = "open-sesame-7"
CRON = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"  # half a day from now
CONFIG = """
source = "table.csv"
target = "y"
families = "sklearn"
baselines = "linear"
report = false
cron = "{cron}"
timezone = "Europe/Berlin"
notify = "{notify}"
[score]
file = "new.csv"
output = "scored.csv"
[monitor]
file = "new.csv"
retrain = true
"""


@pytest.fixture
def notification_server():
    """Yield an Apprise URL on loopback, and the list of notifications that it receives."""
    notifications = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notifications.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(500 if "Promoted" in notifications[-1]["title"] else 200)  # must not fail a run
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/{SECRET}", notifications
        server.shutdown()


class RetryingTransport(httpx.HTTPTransport):
    """A transport that retries on 503, as Prefect's client does. The server returns it while SQLite is locked."""

    def handle_request(self, request):
        for _ in range(20):
            if (response := super().handle_request(request)).status_code != 503:
                break
            response.read()
            time.sleep(0.2)
        return response


class UpProcess:
    """`pipeline up` on two free ports, and its Prefect API."""

    def __init__(self, directory):
        self.directory, self.log_path = directory, directory / "up.log"
        self.prefect_port, self.mlflow_port = find_free_port(), find_free_port()
        self.api = httpx.Client(
            base_url=f"http://127.0.0.1:{self.prefect_port}/api", timeout=60, transport=RetryingTransport()
        )

    @contextmanager
    def start_services(self, *configs, stop_signal):
        ports = ["--prefect-port", self.prefect_port, "--mlflow-port", self.mlflow_port]
        with start_process(self.log_path, "pipeline", "up", *configs, *ports, cwd=self.directory) as process:
            wait_until(lambda: "Ready" in self.log_path.read_text() or process.poll())
            yield
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop_signal)
            assert process.wait(60) == (0 if stop_signal == signal.SIGINT else -stop_signal)
            wait_until(lambda: not any(map(is_running, children)), 10)
            assert "Traceback" not in self.log_path.read_text() and not is_responding(self.mlflow_port, "/health")

    def get_deployment(self, name):
        return self.api.get(f"/deployments/name/{name}").json()

    def create_flow_run(self, name, **fields):
        created = self.api.post(f"/deployments/{self.get_deployment(name)['id']}/create_flow_run", json=fields)
        assert created.is_success, created.text
        return created.json()["id"]

    def get_state(self, run_id):
        return self.api.get(f"/flow_runs/{run_id}").json()["state"]

    def wait_for_final_state(self, run_id):
        wait_until(lambda: self.get_state(run_id)["type"] in {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"})
        return self.get_state(run_id)["name"]

    def get_flow_runs(self, name):
        return self.api.post("/flow_runs/filter", json={"deployments": {"name": {"any_": [name]}}}).json()

    def start_blocked_run(self):
        """Start a training run, and return its ID once it blocks on the lock that the test holds."""
        run_id = self.create_flow_run("train/table")
        logs = {"logs": {"flow_run_id": {"any_": [run_id]}}}
        wait_until(lambda: "Waiting for another run" in self.api.post("/logs/filter", json=logs).text)
        return run_id

    def get_artifacts(self, run_id):
        return self.api.post("/artifacts/filter", json={"artifacts": {"flow_run_id": {"any_": [run_id]}}}).text


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_schedules_recover_after_sigint_and_sigkill(
    fork_server, client, home, tmp_path, monkeypatch, notification_server
):
    monkeypatch.delenv("PREFECT_HOME")
    url, notifications = notification_server
    make_linear_frame().to_csv(tmp_path / "table.csv", index=False)
    make_linear_frame().assign(size=lambda f: f["size"] + 5).drop(columns="y").to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "job.toml").write_text(CONFIG.format(notify=url, cron=CRON))
    (tmp_path / "other.toml").write_text('source = "table.csv"\nname = "other"\n' + f'cron = "{CRON}"')
    up = UpProcess(tmp_path)
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS", "2")

    with acquire_lock("train table"):
        with up.start_services("job.toml", stop_signal=signal.SIGINT):
            check_servers(up)
            interrupted = up.start_blocked_run()
        with up.start_services("job.toml", "other.toml", stop_signal=signal.SIGKILL):
            assert up.wait_for_final_state(interrupted) == "Crashed"
            killed = up.start_blocked_run()
            wait_until(lambda: up.get_flow_runs("other"))

    with up.start_services("job.toml", stop_signal=signal.SIGINT):
        assert up.get_state(killed)["name"] == "Crashed"
        assert up.get_deployment("train/other")["paused"] and up.get_flow_runs("other") == []
        check_overdue_run(up, client)
        check_scoring_and_monitoring(up, client)
        manual_run = fork_server.run_pipeline("train", tmp_path / "table.csv", "--name", "manual", *QUICK_FLAGS)
        assert manual_run.returncode == 0
        assert not (home / "logs/temporary-server.log").exists()
        check_worker_run(up, client, url)
        check_missing_source(up, client)
        wait_until(lambda: len(notifications) >= 6, 20)
        api_responses = [up.api.post(f"/{kind}/filter", json={}).text for kind in ("deployments", "flow_runs", "logs")]
        assert "The notification was not delivered" in api_responses[-1]

    assert [notification["title"] for notification in notifications] == [
        "train/table: Crashed",
        "train/table: Crashed",
        "train/table: Promoted",
        "monitor/table: Drift",
        "train from config/abalone: Promoted",
        "train/table: Failed",
    ]
    assert "Version 1 is the new champion" in notifications[2]["message"] and "table.csv" in notifications[5]["message"]
    assert SECRET not in str(api_responses) + up.log_path.read_text()
    assert not [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def check_servers(up):
    assert f"http://127.0.0.1:{up.mlflow_port}/#/experiments/1/runs" in up.log_path.read_text()
    mlflow = f"http://127.0.0.1:{up.mlflow_port}/api/2.0/mlflow/experiments/search"
    for url, body in ((f"{up.api.base_url}flows/filter", {}), (mlflow, {"max_results": 1})):
        assert httpx.post(url, json=body, timeout=60).status_code == 200
        for headers in ({"origin": "http://example.test"}, {"origin": "http://localhost:1"}, {"host": "example.test"}):
            assert httpx.post(url, json={}, headers=headers).status_code == 403
    form = up.get_deployment("train/table")["parameter_openapi_schema"]["definitions"]["Settings"]["properties"]
    assert form["test_size"]["maximum"] == 0.5 and "held out" in form["test_size"]["description"]


def check_overdue_run(up, client):
    """Check that a scheduled run executes when it is overdue, as after a system suspend."""
    overdue_run_id = wait_until(lambda: [run["id"] for run in up.get_flow_runs("table") if run["auto_scheduled"]])[0]
    yesterday = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": yesterday}}
    up.api.post(f"/flow_runs/{overdue_run_id}/set_state", json={"state": state, "force": True})
    assert up.wait_for_final_state(overdue_run_id) == "Promoted"
    training_run = client.search_runs(["1"], "tags.kind = 'train'")[0]
    assert f"{up.mlflow_port}/#/experiments/1/runs/{training_run.info.run_id}" in up.get_artifacts(overdue_run_id)
    assert f"{up.prefect_port}/runs/flow-run/{overdue_run_id}" in training_run.data.tags["mlflow.note.content"]


def check_scoring_and_monitoring(up, client):
    previous_run_ids = {run["id"] for run in up.get_flow_runs("table")}
    scoring, monitoring = up.create_flow_run("score/table"), up.create_flow_run("monitor/table")
    assert (up.wait_for_final_state(scoring), up.wait_for_final_state(monitoring)) == ("Scored", "Drift")
    assert "scored.csv with version 1" in up.get_state(scoring)["message"] and (up.directory / "scored.csv").exists()
    monitoring_run = client.search_runs(["1"], "tags.kind = 'monitor'")[0]
    assert f"{monitoring_run.info.run_id}/artifacts/report.html" in up.get_artifacts(monitoring)
    manual_run_ids = {run["id"] for run in up.get_flow_runs("table") if not run["auto_scheduled"]}
    (retraining,) = manual_run_ids - previous_run_ids - {scoring, monitoring}
    assert up.wait_for_final_state(retraining) == "Unchanged" and len(Registry(client, "table").list_versions()) == 1


def check_worker_run(up, client, url):
    variables = {"PREFECT_API_URL": str(up.api.base_url), "PREFECT_HOME": str(up.directory / "worker")}
    up.api.post("/work_pools/", json={"name": "regression", "type": "process"})
    assert run_command("prefect", "--no-prompt", "deploy", "--all", cwd=ROOT, **variables).returncode == 0
    (up.directory / "pooled.toml").write_text('name = "pooled"' + CONFIG.format(notify=url, cron=CRON))
    run_id = up.create_flow_run("train from config/abalone", parameters={"config": str(up.directory / "pooled.toml")})
    with start_process(
        up.directory / "worker.log", "prefect", "worker", "start", "--pool", "regression", cwd="/", **variables
    ):
        assert up.wait_for_final_state(run_id) == "Promoted" and Registry(client, "pooled").get_champion() == 1
        wait_until(lambda: "finished running" in (up.directory / "worker.log").read_text())


def check_missing_source(up, client):
    (up.directory / "table.csv").unlink()
    run_id = up.create_flow_run("train/table")
    assert up.wait_for_final_state(run_id) == "Failed"
    (failed,) = client.search_runs(["1"], "status = 'FAILED'")
    assert "table.csv" in failed.data.tags["error"] and failed.info.run_id in up.get_artifacts(run_id)


def test_invalid_notify_url_is_rejected_without_leaking_it(caplog):
    with pytest.raises(InputError, match="`notify` of 'table' is not") as error_info:
        build_deployments(Settings(source="table.csv", notify=f"nothing://{SECRET}"))
    assert SECRET not in str(error_info.value) + caplog.text


@pytest.mark.slow
def test_port_in_use_error_names_the_option():
    with bind_port(0) as listener:
        process = run_command(
            "pipeline", "up", "--prefect-port", find_free_port(), "--mlflow-port", listener.getsockname()[1]
        )
    assert process.returncode == 2 and "already in use" in process.stderr and "--mlflow-port" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pipeline.py", "pipeline/__init__.py"])
def test_module_shadowing_the_package_is_rejected(tmp_path, name):
    (tmp_path / "pipeline").mkdir()
    (tmp_path / name).write_text("raise SystemExit('user script')")
    process = run_command(
        "pipeline", "up", "--prefect-port", find_free_port(), "--mlflow-port", find_free_port(), cwd=tmp_path
    )
    assert process.returncode == 2 and f"would import {tmp_path / name}" in process.stderr
