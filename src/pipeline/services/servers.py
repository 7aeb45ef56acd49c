"""Startup and health checks of Prefect's server and the MLflow UI."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.services.ports import get_local_url, is_responding
from pipeline.services.subprocesses import start_child_process
from pipeline.utils.environment import ensure_home_directory

_SERVER_MODULE = "pipeline.services.server_process"
_STARTUP_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    health_path: str  # returns status 200 once the server is ready
    process: subprocess.Popen[bytes]
    log_path: Path

    def check_running(self) -> None:
        """Raise a PipelineError with the log's last line if the server's process has exited."""
        if self.process.poll() is not None:
            last_line = (self.log_path.read_text(errors="replace").strip().splitlines() or ["no message"])[-1]
            raise PipelineError(f"The {self.name} server exited: {last_line[:300]} (see {self.log_path}).")

    def wait_until_ready(self) -> None:
        """Block until `health_path` responds. Raise a PipelineError if the process exits or the startup times out."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while not is_responding(self.port, self.health_path):
            self.check_running()
            if time.monotonic() > deadline:
                raise PipelineError(
                    f"The {self.name} server did not start within {_STARTUP_TIMEOUT_SECONDS} s (see {self.log_path})."
                )
            time.sleep(0.05)


def start_prefect_server(port: int, temporary: bool = False) -> AbstractContextManager[Server]:
    """Start Prefect's server on `port`. Call this before importing Prefect, which reads its settings at import."""
    os.environ.setdefault("PREFECT_HOME", str(ensure_home_directory("prefect")))
    os.environ["PREFECT_API_URL"] = f"{get_local_url(port)}/api"
    ui_variables = {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_ENABLED": str(not temporary)}
    return _start_server("prefect", "temporary" if temporary else "prefect", port, "/api/health", ui_variables)


def start_mlflow_server(port: int) -> AbstractContextManager[Server]:
    return _start_server("mlflow", "mlflow", port, "/health", {})


@contextmanager
def _start_server(app_name: str, name: str, port: int, health_path: str, variables: dict[str, str]) -> Iterator[Server]:
    log_path = ensure_home_directory("logs") / f"{name}-server.log"
    with (
        log_path.open("wb") as output,
        start_child_process(
            _SERVER_MODULE, app_name, port, stdout=output, stderr=output, env=os.environ | variables
        ) as process,
    ):
        yield Server(name, port, health_path, process, log_path)
