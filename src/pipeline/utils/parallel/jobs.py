"""Running independent jobs in parallel. Outside `use_workers`, they run sequentially in the calling thread."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from threading import get_ident
from typing import Any

from pipeline.utils.parallel.batch import Batch, Pool, current_pool
from pipeline.utils.parallel.job_queue import Jobs
from pipeline.utils.parallel.slots import CpuSlots
from pipeline.utils.threads import limit_native_threads, thread_limit

log = logging.getLogger(__name__)

FORK_DELAY_SECONDS = 0.2  # A fit that ends sooner would lose more time to a fork than it gains.


@contextmanager
def use_workers(worker_count: int) -> Iterator[None]:
    """Inside the block, run jobs in `worker_count` processes, including this one.

    At the end, the `Timing` of the block is logged at the debug level, as the record's attribute `timing`.
    """
    with closing(CpuSlots(worker_count)) as slots, limit_native_threads():
        slots.acquire()
        pool = Pool(slots, time.monotonic() + FORK_DELAY_SECONDS)
        start = pool.clock.read()
        with closing(pool), current_pool.set(pool), thread_limit.set(slots.count):
            yield
        timing = pool.clock.measure_since(start)
        log.debug("Work: %.2f CPU seconds. Critical path: %.2f.", *timing, extra={"timing": timing})


def map_jobs[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`. A worker's changes to its arguments are not returned."""
    return run_jobs([partial(function, item) for item in items])


def run_jobs(jobs: Jobs, pinned: Collection[int] = (), on_start: Callable[[int], None] = lambda _: None) -> list[Any]:
    """Return the results of `jobs` in order. Those at the indices `pinned` run in this process.

    Before each job that this process runs, `on_start` receives the number of jobs that have started.
    """
    results: list[Any] = []
    pool = _get_pool()
    if pool is None or len(jobs) < 2:
        for job in jobs:
            on_start(len(results))
            results.append(job())
        return results
    with Batch(pool, [job for index, job in enumerate(jobs) if index not in pinned]) as batch:
        batch.start_workers(reserved_count=0 if pinned else 1)
        for index in sorted(pinned):
            on_start(len(results))
            with batch.record_local_job():
                results.append(jobs[index]())
        batch.run_remaining_jobs(lambda index: on_start(len(pinned) + index))
        with nullcontext() if batch.is_complete else pool.release_slot():
            shared_results = batch.collect_results()
    for index, result in zip(sorted(pinned), results, strict=True):
        shared_results.insert(index, result)
    return shared_results


@contextmanager
def start_job[Result](
    job: Callable[[], Result],
    pinned: bool = False,
    supervise: Callable[[Callable[[], Result]], Result] = lambda get_result: get_result(),
) -> Iterator[Future[Result]]:
    """Run `job` in a worker during the block, or before the block if it is `pinned` or no worker is free.

    `supervise` is called in this process, with a function that blocks until it can return the result of `job`.
    """
    pool, future = _get_pool(), Future[Result]()
    if pool is None or pinned:
        future.set_result(supervise(job))
        yield future
        return
    # On an exception, the batch exits first and kills the worker, which ends the thread.
    with ThreadPoolExecutor(1) as thread, Batch(pool, [job]) as batch:
        if count_available_workers() > 1:
            batch.start_workers()
        if batch.has_workers:
            future = thread.submit(copy_context().run, supervise, lambda: batch.collect_results()[0])
        else:
            with batch.record_local_job():
                future.set_result(supervise(job))
        with batch.record_local_job():
            yield future
        with pool.release_slot():
            future.result()


def count_available_workers() -> int:
    """Return the number of processes, including this one, that could start a job now."""
    pool = _get_pool()
    return max(pool.slots.count_available(), 1) if pool else 1


def is_worker_process() -> bool:
    pool = current_pool.get()
    return bool(pool and pool.is_worker)


def _get_pool() -> Pool | None:
    pool = current_pool.get()
    return pool if pool and pool.thread_id == get_ident() else None  # Another thread may have copied the context.
