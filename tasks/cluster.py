"""Distributing network and baseline fits over the workers of a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from pipeline.errors import InputError, PipelineError
from pipeline.utils.environment import redact_secrets
from pipeline.utils.execution import Deadline, Executor, Job
from pipeline.utils.threads import limit_native_threads


@task(name="fit on a worker", cache_policy=NO_CACHE, persist_result=False)
def fit_on_worker(job: Callable[[float], Any], seconds: float) -> Any:
    with limit_native_threads():
        return job(seconds)


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask `scheduler`, if there is one. Dask reruns a lost worker's jobs."""
    if scheduler is None:
        yield None
        return
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise InputError('`dask_scheduler` needs the dask extra: pip install ".[dask]"') from None
    with ExitStack() as stack:
        try:
            runner = stack.enter_context(DaskTaskRunner(address=scheduler))
            thread_count = max(sum(runner.client.nthreads().values()), 1)
        except (OSError, ValueError) as error:
            raise PipelineError(redact_secrets(f"Cannot reach the Dask scheduler {scheduler}: {error}")) from None

        # Submitted from inside a task, each job would carry all of that task's arguments.
        flow_context = copy_context()

        def run_on_workers(jobs: Sequence[Job], deadline: Deadline) -> Iterator[Any]:
            total_cost = sum(job.cost for job in jobs)
            time_limits = [deadline.remaining_seconds * min(thread_count * job.cost / total_cost, 1) for job in jobs]
            # Pass a bound method, since Prefect and Dask would traverse and rebuild the job field by field.
            futures = [
                flow_context.run(runner.submit, fit_on_worker, {"job": job.__call__, "seconds": time_limit})
                for job, time_limit in zip(jobs, time_limits, strict=True)
            ]
            return (future.result() for future in futures)

        yield run_on_workers
