"""Declaring a stage as a Prefect task, and linking Prefect's runs with MLflow's.

Prefect is imported lazily, because `pipeline.train` calls the same tasks as plain functions.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from uuid import UUID

lazy from prefect import runtime, task
lazy from prefect.artifacts import create_link_artifact, create_markdown_artifact
lazy from prefect.cache_policies import NO_CACHE
lazy from prefect.settings import get_current_settings
lazy from prefect.states import State

from pipeline.errors import TransientError
from pipeline.tracking.registry import open_registry
from pipeline.tracking.runs import FLOW_RUN_ID_TAG, FLOW_RUN_NAME_TAG, Caller, Run, start_run
from pipeline.tracking.store import translate_errors
from pipeline.tracking.ui import get_run_url
from pipeline.utils.environment import redact_secrets
from pipeline.utils.parallel.jobs import start_job
from pipeline.utils.retries import RETRY_DELAYS

# True inside this package's flows only. Prefect's own context would also be set inside a user's flow.
_is_orchestrated: ContextVar[bool] = ContextVar("is_orchestrated", default=False)
# The latest task runs of this process. A temporary server must receive their records before it stops.
task_runs: deque[UUID] = deque(maxlen=100)


def _is_transient(_task: object, _run: object, state: State) -> bool:
    return isinstance(state.data, TransientError) or isinstance(state.result(raise_on_failure=False), TransientError)


# The options of the tasks that read a source.
RETRIES = {"retries": len(RETRY_DELAYS), "retry_delay_seconds": RETRY_DELAYS, "retry_condition_fn": _is_transient}


def enable_task_runs() -> AbstractContextManager[object]:
    """Inside the block, run each declared task through Prefect."""
    return _is_orchestrated.set(True)


def declare_task[**P, R](name: str, **options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run the function as the Prefect task `name` inside this package's flows, and as a plain function elsewhere.

    The task's inputs are neither hashed nor stored, and its errors contain no password.
    """

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def run_task(*args: P.args, **kwargs: P.kwargs) -> R:
            task_runs.append(UUID(str(runtime.task_run.id)))
            with translate_errors():
                return function(*args, **kwargs)

        @cache
        def get_task() -> Any:
            return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, **options)(run_task)

        @wraps(function)
        def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> R:
            target: Callable[P, R] = get_task() if _is_orchestrated.get() else function
            return target(*args, **kwargs)

        return dispatch_call

    return decorate_function


def start_task[R](name: str, job: Callable[[], R], inputs: object, pinned: bool) -> AbstractContextManager[Future[R]]:
    """Run `job` as the task `name`, in a worker during the block; if it is `pinned`, before the block.

    A worker cannot use Prefect's client, so a thread holds the task run and waits for the worker's result. `inputs` are
    the results of earlier tasks, which Prefect links to this one.
    """

    def run_task(get_result: Callable[[], R]) -> R:
        return declare_task(name)(lambda inputs: get_result())(inputs)

    return start_job(job, pinned, run_task)


@contextmanager
def track_run(kind: str, reference: str, **params: str) -> Iterator[Run]:
    """Start the MLflow run of a flow that uses the model `reference`: NAME, NAME@ALIAS or NAME@VERSION."""
    with translate_errors():
        registry = open_registry(reference.partition("@")[0])
    with start_run(registry.client, registry.name, kind, get_caller()) as run:
        run.log(params=params)
        yield run


def get_caller() -> Caller:
    """Return a `Caller` that links the current flow run and the MLflow run that it starts, in both directions."""
    tags = {FLOW_RUN_ID_TAG: str(runtime.flow_run.id), FLOW_RUN_NAME_TAG: str(runtime.flow_run.name)}
    if url := get_flow_run_url(runtime.flow_run.id):
        # MLflow shows this tag as the run's description, in Markdown.
        tags |= {"prefect_flow_run_url": url, "mlflow.note.content": f"[Open this run in Prefect]({url})"}
    return Caller(tags, _publish_run_link)


def get_flow_run_url(run_id: object) -> str:
    """Return the URL of the flow run `run_id` in Prefect's UI, or an empty string if no UI is configured."""
    ui_url = get_current_settings().ui_url
    return redact_secrets(f"{ui_url}/runs/flow-run/{run_id}") if ui_url else ""


def publish_artifact(model_name: str, subject: str, markdown: str) -> None:
    """Create an artifact of the current run. Prefect groups those with the same `model_name` and `subject`."""
    create_markdown_artifact(markdown, key=make_artifact_key(model_name, subject), description=subject)


def _publish_run_link(run: Run) -> None:
    create_link_artifact(get_run_url(run.experiment, run.id), "MLflow run", description="MLflow run")


def make_artifact_key(model_name: str, subject: str) -> str:
    """Return a key of a-z, digits and dashes. A `model_name` with other characters gets a hash suffix."""
    slug = re.sub("[^a-z0-9]+", "-", model_name.lower())
    suffix = "" if slug == model_name else f"-{hashlib.sha256(model_name.encode()).hexdigest()[:8]}"
    return f"{slug}{suffix}-{subject}".lstrip("-")
