"""A batch of independent jobs, which the calling process and its workers claim from one queue.

A job may start a batch of its own. A process releases its CPU slot while it waits, so nested batches neither
oversubscribe the CPUs nor leave one idle.
"""

import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from threading import get_ident
from time import monotonic
from typing import Any, Self

from pipeline.utils.parallel.job_queue import JobQueue, Jobs
from pipeline.utils.parallel.outcome import Outcome
from pipeline.utils.parallel.slots import CpuSlots
from pipeline.utils.parallel.timing import JobClock, Timing
from pipeline.utils.parallel.worker import Worker
from pipeline.utils.threads import limit_worker_threads, thread_limit

_STANDBY_POLL_SECONDS = 0.005  # longer than the interval of `CpuSlots.acquire`, so that a resuming parent has priority


@dataclass(repr=False)
class Pool:
    """The state of one process: the slots that it shares with all others, and its own workers."""

    slots: CpuSlots
    first_fork_time: float = 0.0  # on the monotonic clock
    is_worker: bool = False
    thread_id: int = field(default_factory=get_ident)
    clock: JobClock = field(default_factory=JobClock)
    workers: list[Worker] = field(default_factory=list)
    idle_workers: list[Worker] = field(default_factory=list)

    @property
    def can_fork(self) -> bool:
        return self.slots.count > 1 and monotonic() >= self.first_fork_time

    @contextmanager
    def release_slot(self) -> Iterator[None]:
        """Let another process compute during the block. After an exception, do not wait for a slot."""
        self.slots.release()
        yield
        self.slots.acquire()

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.reap(wait=True)


current_pool: ContextVar[Pool | None] = ContextVar("current_pool", default=None)


class Batch:
    """A context manager for `jobs`. If its block raises, the workers that run them are killed."""

    def __init__(self, pool: Pool, jobs: Jobs) -> None:
        self._pool, self._jobs, self._queue = pool, jobs, JobQueue.create(len(jobs))
        self._workers: list[Worker] = []
        self._is_pickled = False
        self._results: dict[int, Any] = {}
        self._local_timings: list[Timing] = []
        self._remote_timings: list[Timing] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for worker in self._workers:
            if error_type:
                worker.kill()
            elif self._is_pickled:
                self._pool.idle_workers.append(worker)
            else:
                worker.stop()  # It would keep alive each page of a large table that this process frees.
        self._queue.close()
        self._pool.clock.record_batch(self._local_timings, self._remote_timings)

    def start_workers(self, reserved_count: int = 0) -> None:
        """Start a worker for each free slot, and one on standby for the next. `reserved_count` jobs get no worker."""
        pool = self._pool
        max_count = min(len(self._queue) - reserved_count, pool.slots.count - 1 - len(self._workers))
        if max_count <= 0 or not pool.can_fork:
            return
        pool.workers = [worker for worker in pool.workers if not worker.reap(wait=False)]
        if not self._workers:
            self._is_pickled = self._queue.store_jobs(self._jobs)
        for worker in [worker for worker in pool.idle_workers if worker.is_outdated or not self._is_pickled]:
            pool.idle_workers.remove(worker)
            worker.stop()
        for _ in range(min(pool.slots.count_available() - bool(self._workers), max_count)):
            if pool.idle_workers:
                self._workers.append(pool.idle_workers.pop())
                self._workers[-1].send_descriptor(self._queue.descriptor)
            else:
                with suppress(OSError):  # At a memory or process limit, the existing processes run the jobs.
                    pool.workers.append(Worker(partial(_serve_batches, pool.slots, self._queue, self._jobs)))
                    self._workers.append(pool.workers[-1])

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    @contextmanager
    def record_local_job(self) -> Iterator[None]:
        """Treat the block as a job that is independent of the others, and limit it to one thread."""
        start = self._pool.clock.read()
        with thread_limit.set(1):
            yield
        self._local_timings.append(self._pool.clock.measure_since(start))

    def run_remaining_jobs(self, on_start: Callable[[int], None] = lambda index: None) -> None:
        """Run jobs in this process until all are claimed. `on_start` receives the index of each."""
        while unclaimed_count := self._queue.claim():
            index = len(self._jobs) - unclaimed_count
            self.start_workers()
            on_start(index)
            with self.record_local_job():
                self._results[index] = self._jobs[index]()

    @property
    def is_complete(self) -> bool:
        return len(self._results) == len(self._jobs)

    def collect_results(self) -> list[Any]:
        """Wait for the workers, and return the results of all jobs in order."""
        while not self.is_complete:
            ready: list[Any] = wait(self._workers)  # type: ignore[arg-type]
            for index, outcome in ready[0].receive().items():
                self._remote_timings.append(outcome.timing)
                self._results[index] = outcome.unwrap()
        return [self._results[index] for index in range(len(self._jobs))]


def _serve_batches(slots: CpuSlots, queue: JobQueue, inherited_jobs: Jobs | None, connection: socket.socket) -> None:
    """The main function of a worker: run the inherited batch, then each batch that the parent sends."""
    limit_worker_threads()
    with closing(Pool(slots, is_worker=True)) as pool, current_pool.set(pool):
        while True:
            with closing(queue):
                outcomes = _run_claimed_jobs(pool, queue, inherited_jobs, connection)
            if outcomes:
                with connection.makefile("wb") as file:
                    pickle.dump(outcomes, file, protocol=5)
            outcomes.clear()
            if not (descriptors := socket.recv_fds(connection, 1, 1)[1]):
                return
            queue, inherited_jobs = JobQueue(descriptors[0]), None


def _run_claimed_jobs(pool: Pool, queue: JobQueue, jobs: Jobs | None, connection: socket.socket) -> dict[int, Outcome]:
    """Wait for a slot, and run jobs until `queue` is empty. Return their outcomes by index."""
    outcomes: dict[int, Outcome] = {}
    while len(queue) and not pool.slots.try_acquire():
        wait([connection], _STANDBY_POLL_SECONDS)
    while unclaimed_count := queue.claim():
        jobs = jobs or queue.load_jobs()
        outcome = outcomes[len(jobs) - unclaimed_count] = Outcome.from_job(jobs[-unclaimed_count], pool.clock)
        if outcome.error:
            queue.claim(len(jobs))
    pool.slots.release()
    return outcomes
