import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from mlflow import MlflowClient

from pipeline.errors import InputError, PipelineError
from pipeline.tasks.stage import make_artifact_key
from pipeline.tracking.runs import Caller, start_run
from pipeline.tracking.store import is_outage, open_store


@pytest.fixture
def failing_server():
    """Yield the server's URL, its mutable response status, and the paths of the requests that it received."""
    status, requests = [403], []

    class Handler(BaseHTTPRequestHandler):
        def send_status(self):
            requests.append(self.path)
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(status[0])
            self.end_headers()

        do_GET = do_POST = do_PUT = send_status

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", status, requests
        server.shutdown()


def test_rejected_upload_raises_one_line_error_and_fails_run(client, failing_server):
    experiment = client.create_experiment("table", f"{failing_server[0]}/api/2.0/mlflow-artifacts/artifacts/1")
    with (
        pytest.raises(PipelineError, match=r"^The MLflow store .* 403"),
        start_run(client, "table", "score", Caller()) as run,
    ):
        client.log_text(run.id, "text", "file.txt")
    assert [run.info.status for run in client.search_runs([experiment])] == ["FAILED"]


def test_missing_driver_error_names_module(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    client.create_experiment("table", "s3://bucket/table")
    with (
        pytest.raises(PipelineError, match="needs the driver 'boto3"),
        start_run(client, "table", "score", Caller()) as run,
    ):
        client.log_text(run.id, "text", "file.txt")


def test_databricks_uri_is_rejected(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://profile")
    with pytest.raises(InputError, match="Databricks cannot be the store"):
        open_store()


def test_unavailable_server_is_retried_for_first_request_only(client, failing_server, monkeypatch):
    url, status, requests = failing_server
    status[0] = 503
    for name, value in {"MAX_RETRIES": "3", "BACKOFF_FACTOR": "0", "BACKOFF_JITTER": "0"}.items():
        monkeypatch.setenv(f"MLFLOW_HTTP_REQUEST_{name}", value)
    unavailable_client = MlflowClient(url)
    with (
        pytest.raises(PipelineError) as failure,
        start_run(client, "table", "train", Caller()) as run,
        run.start_child("a", "trial"),
    ):
        monkeypatch.setattr(client, "set_terminated", unavailable_client.set_terminated)
        unavailable_client.get_run(run.id)
    assert is_outage(failure.value) and len(requests) == 4 + 1 + 1


def test_artifact_keys_are_valid_and_unique_for_unicode_names():
    keys = [make_artifact_key(name, "drift") for name in ("houses", "Houses", "дома", "房价", "a_b", "a-b")]
    assert keys[0] == "houses-drift" and len(set(keys)) == 6 and all(re.fullmatch("[a-z0-9-]+", key) for key in keys)
