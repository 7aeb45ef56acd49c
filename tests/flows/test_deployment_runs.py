"""Deployments and their runs on a real Prefect server."""

import json
import signal
import threading
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect import get_client, task
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import PrefectHTTPStatusError
from prefect.flow_engine import run_flow
from prefect.states import Running

from factories import QUICK, make_linear_frame
from pipeline.config.durations import parse_timeout_seconds
from pipeline.config.loading import load_settings
from pipeline.config.settings import Settings
from pipeline.errors import InputError
from pipeline.flows.deployments import _get_config_options, build_deployments
from pipeline.flows.score import score
from pipeline.flows.stale_runs import claim_flow_run, close_stale_runs
from pipeline.flows.train import train
from pipeline.services.schedules import Schedules, _pause_removed_deployments
from pipeline.utils.locks import acquire_lock, get_home_id, is_alive

JOBS = {"score": {"source": "new.csv", "output": "scores.csv"}, "monitor": {"source": "new.csv"}}
ENGINE_SCRIPT = "import runpy; runpy.run_module('prefect.engine', run_name='__main__')"
# PyDLL keeps the GIL during the call, so neither a signal handler nor a thread of this process can run.
BLOCKED_RUN = """
import ctypes, sys
from pipeline.flows.watchdog import enforce_timeout
from pipeline.utils.locks import mark_run_alive

with mark_run_alive(sys.argv[1]), enforce_timeout(sys.argv[1], sys.argv[2], "0.5s"):
    ctypes.PyDLL(None).sleep(3600)
"""


@pytest.fixture
def prefect_client(prefect_api, client, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    with get_client(sync_client=True) as prefect_client:
        yield prefect_client


@pytest.fixture
def notifications():
    return []


@pytest.fixture
def settings(tmp_path, notifications):
    """Settings with a unique name, whose notifications a loopback server appends to `notifications`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notifications.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"json://127.0.0.1:{server.server_port}/"
        yield Settings(source=str(tmp_path / "table.csv"), target="y", name=uuid4().hex, notify=url, **QUICK)
        server.shutdown()


def register_deployments(settings):
    schedules = Schedules([settings])
    return [schedules._register_deployment(deployment) for deployment in schedules.deployments]


def get_state(prefect_client, flow_run):
    return prefect_client.read_flow_run(flow_run.id).state


def get_outcome_card(prefect_client, flow_run):
    artifacts = prefect_client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [flow_run.id]}))
    (card,) = [artifact for artifact in artifacts if str(artifact.key).endswith("-outcome")]
    return card


@given(st.integers(1, 999), st.sampled_from([("s", 1), ("m", 60), (" minutes", 60), ("H", 3600), ("d", 86_400)]))
def test_timeout_is_converted_to_seconds(count, unit):
    assert parse_timeout_seconds(f"{count}{unit[0]}") == count * unit[1]


@pytest.mark.parametrize("text", ["0h", "-1h", "6", "500ms", "soon"])
def test_invalid_timeout_is_rejected(text):
    with pytest.raises(InputError, match=r"'run_timeout' cannot be .* such as 6h"):
        load_settings(None, [f"run_timeout={text}"], source="table.csv")


def test_time_limit_above_timeout_is_rejected():
    with pytest.raises(InputError, match="Raise `run_timeout`"):
        build_deployments(Settings(source="table.csv", time_limit=8 * 3600))


def test_every_deployment_receives_timeout():
    training, scoring, monitoring = build_deployments(Settings(source="table.csv", run_timeout="2h", **JOBS))
    parameters = [training.parameters["settings"], scoring.parameters, monitoring.parameters]
    assert [values["run_timeout"] for values in parameters] == ["2h"] * 3


def test_worker_reads_timeout_from_config(tmp_path):
    (tmp_path / "job.toml").write_text('source = "houses.csv"\nrun_timeout = "2h"')
    assert _get_config_options({"config": str(tmp_path / "job.toml")}) == ("houses", "2h")


def test_run_waiting_for_lock_times_out(fork_server, prefect_client, settings, notifications):
    make_linear_frame().to_csv(settings.input.source, index=False)
    (deployment_id,) = register_deployments(settings.with_values(run_timeout="2s"))
    flow_run = prefect_client.create_flow_run_from_deployment(deployment_id)
    with acquire_lock(f"train {settings.operations.name}"):
        assert fork_server.run_script(ENGINE_SCRIPT, flow_run.id).returncode == -signal.SIGKILL
    assert get_state(prefect_client, flow_run).is_failed()
    assert not is_alive(str(flow_run.id))
    assert [notification["title"] for notification in notifications] == [f"train/{settings.operations.name}: TimedOut"]
    assert 'run_timeout = "2s"' in notifications[0]["message"]
    assert get_outcome_card(prefect_client, flow_run).data.startswith("**TimedOut.**")


def test_run_blocked_in_native_code_times_out(fork_server, prefect_client, client):
    flow_run = prefect_client.create_flow_run(score, state=Running())
    task_run = prefect_client.create_task_run(task(make_linear_frame), flow_run.id, "0", state=Running())
    tags = {"kind": "score", "pipeline.home": get_home_id(), "prefect_flow_run_id": str(flow_run.id)}
    mlflow_run = client.create_run(client.create_experiment("blocked"), tags=tags)
    assert fork_server.run_script(BLOCKED_RUN, flow_run.id, "blocked").returncode == -signal.SIGKILL
    assert get_state(prefect_client, flow_run).name == "TimedOut"
    assert prefect_client.read_task_run(task_run.id).state.name == "TimedOut"
    assert client.get_run(mlflow_run.info.run_id).info.status == "KILLED"


def test_notification_includes_every_warning(prefect_client, settings, notifications):
    make_linear_frame().assign(leak=lambda frame: frame.y * 2).to_csv(settings.input.source, index=False)
    (deployment_id,) = register_deployments(settings.with_values(reuse_search=True))
    flow_run = prefect_client.create_flow_run_from_deployment(deployment_id)
    result = run_flow(train, flow_run=flow_run, parameters=flow_run.parameters)
    (notification,) = notifications
    assert result.warnings
    assert [text for text in [result.reason, *result.warnings] if text not in notification["message"]] == []


def test_failed_and_crashed_runs_publish_outcome_card(prefect_client, settings):
    (deployment_id,) = register_deployments(settings)
    failed = prefect_client.create_flow_run_from_deployment(deployment_id)
    run_flow(train, flow_run=failed, parameters=failed.parameters, return_type="state")
    crashed = prefect_client.create_flow_run_from_deployment(deployment_id, state=Running())
    close_stale_runs([deployment_id])
    failed_card, crashed_card = get_outcome_card(prefect_client, failed), get_outcome_card(prefect_client, crashed)
    assert failed_card.key == crashed_card.key == f"{settings.operations.name}-train-outcome"
    assert failed_card.data.startswith("**Failed.**")
    assert "table.csv" in failed_card.data
    assert crashed_card.data == "**Crashed.** Its process died."


def test_cleanup_reads_all_result_pages(prefect_client, settings, monkeypatch):
    for method_name in ("read_flow_runs", "read_deployments"):  # A server's page size is configurable.
        method = getattr(type(prefect_client), method_name)
        monkeypatch.setattr(type(prefect_client), method_name, partialmethod(method, limit=2))
    deployment_ids = register_deployments(settings.with_values(notify=None, **JOBS))
    dead_runs = [prefect_client.create_flow_run(train, state=Running()) for _ in range(3)]
    for flow_run in dead_runs:
        claim_flow_run(flow_run, settings.operations.name)
    close_stale_runs()
    assert [get_state(prefect_client, flow_run).name for flow_run in dead_runs] == ["Crashed"] * 3
    _pause_removed_deployments([], is_local_server=False)
    assert [prefect_client.read_deployment(uuid).paused for uuid in deployment_ids] == [True] * 3


def test_removed_deployment_has_no_schedule_until_registered_again(prefect_client, settings):
    (deployment_id,) = register_deployments(settings)
    _pause_removed_deployments([], is_local_server=False)
    assert prefect_client.read_deployment_schedules(deployment_id) == []
    register_deployments(settings)
    assert [schedule.active for schedule in prefect_client.read_deployment_schedules(deployment_id)] == [True]
    register_deployments(settings.with_values(cron=None))
    assert prefect_client.read_deployment_schedules(deployment_id) == []


def test_run_form_hides_uncommon_settings_but_validates_them(prefect_client, settings):
    deployment_id, *_ = register_deployments(settings.with_values(search={"trials": 2}, **JOBS))
    definitions = prefect_client.read_deployment(deployment_id).parameter_openapi_schema["definitions"]
    fields = definitions["Settings"]["properties"]
    assert sorted(fields, key=lambda name: fields[name]["position"])[:2] == ["source", "target"]
    assert {*QUICK, "search"} <= fields.keys()
    assert not {"seed", "score", "cron"} & fields.keys()
    assert list(definitions["SearchSettings"]["properties"]) == ["trials"]

    def create_run(**values):
        parameters = {"settings": {"source": "table.csv", **values}}
        return prefect_client.create_flow_run_from_deployment(deployment_id, parameters=parameters)

    assert create_run(seed=3, search={"epochs": 5}).parameters["settings"]["seed"] == 3
    for invalid_values in ({"seed": -1}, {"sead": 3}, {"search": {"epochs": 0}}):
        with pytest.raises(PrefectHTTPStatusError, match="Validation failed"):
            create_run(**invalid_values)
