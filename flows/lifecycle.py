"""What wraps every flow: its lock, its timeout, the cleanup of stale runs, and the report of its final state.

Runs are serialized by file locks in the home. Prefect's concurrency limits depend on leases, which a crashed run holds
for minutes, a restarted server loses while their slots stay occupied, and a suspended machine fails to renew.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any, NamedTuple
from uuid import UUID

from prefect import Flow, flow, get_run_logger, runtime
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.exceptions import CancelledRun, ObjectNotFound
from prefect.logging.handlers import APILogHandler
from prefect.states import Cancelled, Completed, State

from pipeline.errors import PipelineError
from pipeline.flows.final_states import FinalState, publish_outcome_card
from pipeline.flows.stale_runs import cancel_overdue_runs, claim_flow_run, close_stale_runs, report_final_state
from pipeline.flows.watchdog import enforce_timeout
from pipeline.tasks.stage import enable_task_runs
from pipeline.tracking.runs import resolve_model_name
from pipeline.utils.environment import redact_secrets, reduce_garbage_collection
from pipeline.utils.locks import acquire_lock, is_locked, mark_run_alive

log = logging.getLogger("pipeline")


class RunOptions(NamedTuple):
    model_name: str
    run_timeout: str


def get_run_options(parameters: Mapping[str, Any]) -> RunOptions:
    """Read the options from a flow's `settings` parameter, or else from its `model` and `run_timeout`."""
    if settings := parameters.get("settings"):
        return RunOptions(resolve_model_name(settings), settings.operations.run_timeout)
    return RunOptions(parameters["model"].partition("@")[0], parameters["run_timeout"])


def declare_flow[**P](
    name: str, get_options: Callable[[Mapping[str, Any]], RunOptions] = get_run_options
) -> Callable[[Callable[P, FinalState]], Flow[P, Any]]:
    """Declare a flow that can run unattended on a schedule. `get_options` receives its parameters by name."""

    def decorate_function(function: Callable[P, FinalState]) -> Flow[P, Any]:
        @wraps(function)
        def run_supervised_flow(*args: P.args, **kwargs: P.kwargs) -> State:
            context = FlowRunContext.get()
            assert context and context.flow_run
            run = context.flow_run
            _configure_logging()
            parameters = inspect.signature(function).bind(*args, **kwargs)
            parameters.apply_defaults()
            model_name, run_timeout = get_options(parameters.arguments)
            watchdog = enforce_timeout(run.id, model_name, run_timeout) if run.deployment_id else nullcontext()
            with watchdog, mark_run_alive(str(run.id)), ExitStack() as stack:
                claim_flow_run(run, model_name)
                close_stale_runs()
                if run.deployment_id:
                    reduce_garbage_collection()  # A deployment's run has its own process.
                    lock_name = f"deployment {run.deployment_id}"
                    if run.auto_scheduled and is_locked(lock_name):
                        return Cancelled(name="Skipped", message="An earlier run of this deployment is still running.")
                    stack.enter_context(acquire_lock(lock_name, "Waiting for another run of this deployment to end."))
                    cancel_overdue_runs(run)
                with enable_task_runs():
                    return _complete_flow_run(run.id, function(*args, **kwargs))

        hooks: Any = {event: [report_state] for event in ("on_completion", "on_failure", "on_crashed")}
        return flow(name=name, persist_result=False, **hooks)(run_supervised_flow)

    return decorate_function


def rename_flow_run(name: str) -> None:
    """Rename the current flow run, on the server and for the tags of the MLflow runs that it starts."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    context.flow_run.name = redact_secrets(name)
    context.client.update_flow_run(context.flow_run.id, name=context.flow_run.name)


def start_sibling_deployment(flow_name: str) -> None:
    """Start the deployment of `flow_name` that has the name of the current run's deployment, if the run has one."""
    if not runtime.deployment.id:
        return
    name = f"{flow_name}/{runtime.deployment.name}"
    try:
        run_deployment(name, timeout=0, as_subflow=False)
    except ObjectNotFound:
        log.warning("There is no deployment %r to start after this run. `pipeline up` creates it.", name)


def report_state(flow: Any, flow_run: FlowRun, state: State) -> None:
    """Call `report_final_state` with the signature of a state hook."""
    report_final_state(flow_run, state)


def _complete_flow_run(run_id: UUID, final_state: FinalState) -> State:
    message = redact_secrets(final_state.message)
    publish_outcome_card(run_id, final_state.name, final_state.state, message, final_state.links)
    get_run_logger().info("%s: %s", final_state.state.lower(), message)
    return Completed(name=final_state.state, message=message, data=final_state.result)


def _filter_traceback(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, PipelineError):  # Its message is sufficient.
        record.exc_info = None
    return not isinstance(error, CancelledRun)  # The engine logs a skipped run as an unexpected exception.


def _configure_logging() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_filter_traceback)
    if not any(isinstance(handler, APILogHandler) for handler in log.handlers):
        handler = APILogHandler()
        handler.addFilter(lambda _: FlowRunContext.get() is not None)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
