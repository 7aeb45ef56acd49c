"""`pipeline up`: Prefect's server, the MLflow UI and the scheduled deployments, until it is stopped."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType

import pipeline
from pipeline.errors import InputError
from pipeline.services.servers import start_mlflow_server, start_prefect_server
from pipeline.services.session import STARTUP_LOCK, UP_LOCK, check_prefect_health, publish_ports
from pipeline.tracking.replay import load_run_settings
from pipeline.utils.console import print_line
from pipeline.utils.environment import get_home, get_tracking_uri
from pipeline.utils.locks import acquire_lock, is_locked
from pipeline.utils.sockets import bind_port

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_stopped(configs: Sequence[Path], prefect_port: int, mlflow_port: int) -> None:
    """Run the servers and the deployments of `configs` until a stop signal arrives.

    A server that PREFECT_API_URL or an HTTP MLFLOW_TRACKING_URI specifies is used instead of a local one.
    """
    jobs = [load_run_settings(config) for config in configs]
    _check_package_not_shadowed()
    is_local_prefect, is_local_mlflow = not os.environ.get("PREFECT_API_URL"), not get_tracking_uri().startswith("http")
    if is_locked(UP_LOCK):
        raise InputError(f"`pipeline up` is already running for {get_home()}. Restart it with all configs.")
    with ExitStack() as listeners:
        if is_local_prefect:
            listeners.enter_context(bind_port(prefect_port, "--prefect-port"))
        if is_local_mlflow:
            listeners.enter_context(bind_port(mlflow_port, "--mlflow-port"))
    os.environ["PIPELINE_HOME"] = str(get_home())  # Flow runs have other working directories.
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, _handle_stop_signal)

    with suppress(KeyboardInterrupt), acquire_lock(UP_LOCK), ExitStack() as stack:
        servers = []
        with acquire_lock(STARTUP_LOCK):
            publish_ports(prefect_port if is_local_prefect else None, mlflow_port if is_local_mlflow else None)
            if is_local_prefect:
                servers.append(stack.enter_context(start_prefect_server(prefect_port)))
            from pipeline.services.schedules import Schedules  # Slow, so it overlaps the server's startup.

            schedules = Schedules(jobs)
            if is_local_mlflow:
                servers.append(stack.enter_context(start_mlflow_server(mlflow_port)))
            for server in servers:
                server.wait_until_ready()
        check_prefect_health()
        schedules.run(servers, is_local_prefect)
    print_line("Stopped.")


def _check_package_not_shadowed() -> None:
    """Raise if the working directory shadows `pipeline`. Prefect imports from it first, so every run would crash."""
    spec = PathFinder.find_spec("pipeline", [str(Path.cwd())])
    if spec and spec.origin and not Path(spec.origin).samefile(pipeline.__file__):
        raise InputError(
            f"Scheduled runs would import {spec.origin} instead of the package `pipeline`. "
            f"Rename it, or start `pipeline up` in another directory with PIPELINE_HOME={get_home()}."
        )


def _handle_stop_signal(_signal_number: int, _frame: FrameType | None) -> None:
    """Shut down gracefully on the first signal. A second one terminates at once, and the next start cleans up."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    raise KeyboardInterrupt
