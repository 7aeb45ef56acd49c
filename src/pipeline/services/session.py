"""Selection of the Prefect server for one command: the user's, that of `pipeline up`, or a temporary one."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pipeline.errors import PipelineError
from pipeline.services.ports import find_free_port, get_local_url
from pipeline.services.prefect_internals import flush_events_and_logs
from pipeline.services.servers import start_prefect_server
from pipeline.utils.environment import ensure_home_directory, get_tracking_uri, redact_secrets
from pipeline.utils.files import write_atomically
from pipeline.utils.locks import acquire_lock, is_locked

UP_LOCK = "up"  # the lock that `pipeline up` holds
STARTUP_LOCK = "prefect start"  # Concurrent migrations of one database fail, so startups are serialized.
_FLUSH_TIMEOUT_SECONDS = 20
_PORTS_FILE = "ports.json"


def publish_ports(prefect_port: int | None, mlflow_port: int | None) -> None:
    """Record the ports of `pipeline up` for this process and later commands. An external server's port is None."""
    with write_atomically(ensure_home_directory("locks") / _PORTS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps([prefect_port, mlflow_port]))
    _set_ui_urls(prefect_port, mlflow_port)


@contextmanager
def open_prefect_session() -> Iterator[Callable[[], None]]:
    """Yield a function that waits for the server, so that the caller's imports overlap its startup."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # It prints every error's traceback.
    with ExitStack() as stack, ExitStack() as startup_stack:
        server = None
        if os.environ.get("PREFECT_API_URL"):
            _set_ui_urls(None, _read_published_ports()[1])
        else:
            startup_stack.enter_context(acquire_lock(STARTUP_LOCK))
            prefect_port, mlflow_port = _read_published_ports()
            # A temporary server writes to the database that `pipeline up` shows, so links lead there.
            _set_ui_urls(prefect_port or 4200, mlflow_port)
            if prefect_port and is_locked(UP_LOCK):
                os.environ["PREFECT_API_URL"] = f"{get_local_url(prefect_port)}/api"
            else:
                server = stack.enter_context(start_prefect_server(find_free_port(), temporary=True))

        def wait_for_server() -> None:
            if server:
                server.wait_until_ready()
                stack.callback(_wait_for_task_runs)
            else:
                check_prefect_health()
            startup_stack.close()

        yield wait_for_server


def check_prefect_health() -> None:
    """Raise a PipelineError if the health check of Prefect's API fails."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise PipelineError(redact_secrets(f"Cannot reach Prefect at {client.api_url}: {error}"))


def _read_published_ports() -> list[int | None]:
    path = ensure_home_directory("locks") / _PORTS_FILE
    return json.loads(path.read_text()) if path.exists() else [None, None]


def _set_ui_urls(prefect_port: int | None, mlflow_port: int | None) -> None:
    if prefect_port:
        os.environ.setdefault("PREFECT_UI_URL", get_local_url(prefect_port))
    if mlflow_port and not get_tracking_uri().startswith("http"):
        os.environ.setdefault("PIPELINE_MLFLOW_UI_URL", get_local_url(mlflow_port))


def _wait_for_task_runs() -> None:
    """Wait until the server has stored each task run's final state. Stopping it earlier would lose those events."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from pipeline.tasks.stage import task_runs

    flush_events_and_logs(_FLUSH_TIMEOUT_SECONDS)
    deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
    with get_client(sync_client=True) as client, suppress(Exception):  # The flow's own result matters more.
        while task_runs and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(task_runs[-1]).state) and state.is_final():
                    task_runs.pop()
                    continue
            time.sleep(0.02)
