"""Running the application under uvicorn, in this process or in several worker processes."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from pipeline.errors import InputError, PipelineError
from pipeline.serving.http.access import AccessPolicy
from pipeline.utils.console import exit_on_error, print_line
from pipeline.utils.environment import disable_garbage_collection
from pipeline.utils.sockets import bind_port

# These import pandas, which an error in the address or the token need not wait for.
lazy from pipeline.serving.http.app import ScoringApp, ServedModel
lazy from pipeline.serving.http.metrics import MULTIPROCESS_VARIABLE

_UVICORN_OPTIONS: dict[str, Any] = {
    "log_level": "warning",
    "lifespan": "off",
    "ws": "none",
    "factory": True,
    "timeout_keep_alive": 75,  # Load balancers commonly reuse a connection that has been idle for up to 60 s.
    "timeout_graceful_shutdown": 600,
    "timeout_worker_healthcheck": 60,  # A starting worker answers no health check until its imports finish.
}


def run_server(
    open_model: Callable[[], ServedModel], host: str, port: int, workers: int, allow_unauthenticated: bool
) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight. Each worker calls `open_model`."""
    address = _resolve_host(host)
    policy = AccessPolicy.from_environment(address, allow_unauthenticated)
    with bind_port(port, address=address) as listener:
        # asyncio sets this only on sockets that it opened; without it, each response waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises the signal again after its shutdown.
        with disable_garbage_collection():
            served = open_model()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        print_line(
            f"Serving {served.current.version_text} of {served.current.name} at {url}/invocations\n"
            f"Documentation: {url}/docs"
        )
        if workers == 1:
            served.start_updates()
            uvicorn.Server(uvicorn.Config(partial(ScoringApp, served, policy), **_UVICORN_OPTIONS)).run([listener])
        else:
            del served
            _supervise_workers(partial(_create_worker_app, open_model, policy), listener, workers)


def _resolve_host(host: str) -> str:
    """Return the IP address of `host`, preferring IPv4."""
    try:
        return str(min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot resolve `--host {host}`: {error}. Pass an IP address or a host name.") from None


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        """Also close this process's copy of the listener, which would queue connections that no worker accepts."""
        super().terminate_all()
        for listener in self.sockets:
            listener.close()


def _supervise_workers(create_app: Callable[[], ScoringApp], listener: socket.socket, workers: int) -> None:
    """Run `workers` processes on `listener`, and replace any that exits."""
    with tempfile.TemporaryDirectory(prefix="pipeline-metrics-") as metrics_directory:
        os.environ[MULTIPROCESS_VARIABLE] = metrics_directory
        os.environ["PYTHONSAFEPATH"] = "1"  # A spawned interpreter would import from the working directory.
        supervisor = _Supervisor(uvicorn.Config(create_app, workers=workers, **_UVICORN_OPTIONS), [listener])
        supervisor.run()
    if any(process.exitcode == uvicorn.config.STARTUP_FAILURE for process in supervisor.processes):
        raise PipelineError("A worker process could not load the model; its error is above.")


def _create_worker_app(open_model: Callable[[], ServedModel], policy: AccessPolicy) -> ScoringApp:
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    try:
        with exit_on_error(), disable_garbage_collection():
            served = open_model()
    except SystemExit:
        sys.exit(uvicorn.config.STARTUP_FAILURE)  # With any other status, the supervisor restarts the worker forever.
    served.start_updates()
    return ScoringApp(served, policy)


def _terminate_with_parent() -> None:
    """Shut this worker down when the supervisor exits, even by SIGKILL."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
