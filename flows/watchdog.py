"""Enforcing `run_timeout` from a separate process.

Prefect's `timeout_seconds` raises an exception inside the run, which a blocked C call never sees. A thread cannot run
while such a call holds the GIL. The watchdog imports Prefect and MLflow only once the timeout has expired.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

lazy from prefect import get_client
lazy from prefect.settings import get_current_settings
lazy from prefect.states import Failed

lazy from pipeline.config.durations import parse_timeout_seconds
lazy from pipeline.flows.stale_runs import force_final_state
lazy from pipeline.tracking.runs import terminate_stale_mlflow_runs
lazy from pipeline.tracking.store import disable_retries, open_store
lazy from pipeline.utils.locks import mark_run_alive

_REPORT_TIMEOUT_SECONDS = 120  # The server that blocked the run can block the report too.


@contextmanager
def enforce_timeout(run_id: UUID, model_name: str, run_timeout: str) -> Iterator[None]:
    """If the block outlasts `run_timeout`, mark the flow run `run_id` as TimedOut and kill this process."""
    arguments = (os.getpid(), run_id, model_name, run_timeout, parse_timeout_seconds(run_timeout))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
        stdin=subprocess.PIPE,
        env=os.environ | get_current_settings().to_environment_variables(exclude_unset=True),
        start_new_session=True,  # Signals to the run's process group must not interrupt the report.
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _report_timeout(run_id: UUID, run_timeout: str) -> None:
    message = f'The run exceeded run_timeout = "{run_timeout}" and was killed. Its log shows how far it got.'
    with get_client(sync_client=True) as client:
        force_final_state(client, run_id, Failed(name="TimedOut", message=message))


def _close_mlflow_runs(run_id: UUID, model_name: str) -> None:
    with suppress(Exception), disable_retries():  # If the store is unavailable, the next run closes them.
        with mark_run_alive(str(run_id)):  # Acquiring the run's lock waits for its process to exit.
            experiment = open_store().get_experiment_by_name(model_name)
        if experiment:
            terminate_stale_mlflow_runs(model_name, experiment.experiment_id)


def _terminate_run(pid: int, run_id: UUID, model_name: str, run_timeout: str) -> None:
    """Report before the kill, because the runner reports a run that dies without a final state as Crashed."""
    if os.getppid() != pid:  # The run has died, and a process that it forked keeps standard input open.
        return
    os.kill(pid, signal.SIGSTOP)  # The run must not promote or write anything during the report.
    try:
        _call_with_timeout(_REPORT_TIMEOUT_SECONDS, _report_timeout, run_id, run_timeout)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    _call_with_timeout(_REPORT_TIMEOUT_SECONDS, _close_mlflow_runs, run_id, model_name)


def _call_with_timeout(timeout_seconds: float, function: Callable[..., object], *arguments: object) -> bool:
    """Return whether `function` ended in time. The clock is monotonic, so a system suspend does not count."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(min(timeout_seconds, threading.TIMEOUT_MAX))
    return not thread.is_alive()


if __name__ == "__main__":
    pid, run_id, model_name, run_timeout, timeout_seconds = sys.argv[1:]
    # The read returns when the run exits, which closes standard input.
    if not _call_with_timeout(float(timeout_seconds), os.read, sys.stdin.fileno(), 1):
        _terminate_run(int(pid), UUID(run_id), model_name, run_timeout)
