"""Execution of modeling jobs: time limits, progress reporting and executors."""

import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

from tqdm import tqdm

from pipeline.utils.parallel.jobs import count_available_workers, is_worker_process, run_jobs

log = logging.getLogger(__name__)
# A long-running job calls this with its completed fraction. In a worker, the callback is a no-op.
job_progress: ContextVar[Callable[[float], None]] = ContextVar("job_progress", default=lambda fraction: None)


@dataclass(frozen=True)
class Deadline:
    """A time on the monotonic clock; infinite when there is no time limit."""

    timestamp: float = math.inf

    @classmethod
    def from_timeout(cls, seconds: float | None) -> Self:
        return cls(math.inf if seconds is None else time.monotonic() + seconds)

    @property
    def remaining_seconds(self) -> float:
        return max(self.timestamp - time.monotonic(), 0.0)


class Job(Protocol):
    """A unit of work that can run on any machine, with a time limit of `seconds`."""

    @property
    def cost(self) -> float: ...

    def __call__(self, seconds: float) -> Any: ...


# Runs jobs on other machines, and yields their results in order.
Executor = Callable[[Sequence[Job], Deadline], Iterator[Any]]


@dataclass(frozen=True)
class Resources:
    """A deadline, and where jobs run: on `executor` if it is set, and otherwise in the workers of `use_workers`."""

    deadline: Deadline = Deadline()
    executor: Executor | None = None

    @classmethod
    def from_time_limit(cls, seconds: float | None, executor: Executor | None = None) -> Self:
        return cls(Deadline.from_timeout(seconds), executor)

    def allocate_fraction(self, fraction: float) -> Self:
        """Return resources with `fraction` of the currently remaining time."""
        return replace(self, deadline=Deadline.from_timeout(self.deadline.remaining_seconds * fraction))

    def run(self, jobs: Sequence[Job], pinned: bool = False) -> list[Any]:
        """Return the results of `jobs` in order. Without an executor, `pinned` jobs run in this process."""
        if self.executor is None:
            return self.map(_run_job, jobs, [job.cost for job in jobs], range(len(jobs) if pinned else 0))
        results = []
        for result in self.executor(jobs, self.deadline):
            results.append(result)
            job_progress.get()(len(results) / len(jobs))
        return results

    def map[Item, Result](
        self,
        function: Callable[[Item, Resources], Result],
        items: Sequence[Item],
        costs: Sequence[float] | None = None,
        pinned: Collection[int] = (),
    ) -> list[Result]:
        """Return `function(item, resources)` for each of `items`, in parallel. `function` may itself run jobs.

        Each item gets time in proportion to its cost when it starts, so unused time goes to later items. The items at
        the indices `pinned` run in this process, as all do with an executor, whose connection a fork cannot use.
        """
        costs, pinned = costs or [1.0] * len(items), range(len(items)) if self.executor else pinned
        worker_count = 1 if pinned else count_available_workers()
        jobs = []
        for index, item in enumerate(items):
            remaining_cost = sum(costs[index - index % worker_count :])  # including the items that start with this one
            jobs.append(partial(_run_item, function, item, self, min(worker_count * costs[index] / remaining_cost, 1)))
        report_progress, started_count = job_progress.get(), 0

        def report_item_progress(fraction: float) -> None:
            report_progress((started_count + fraction) / len(jobs))

        def start_item(index: int) -> None:
            nonlocal started_count
            started_count = index
            report_item_progress(0)

        with job_progress.set(report_item_progress):
            return run_jobs(jobs, pinned, start_item)


def _run_job(job: Job, resources: Resources) -> Any:
    return job(resources.deadline.remaining_seconds)


def _run_item(function: Callable[[Any, Resources], Any], item: Any, resources: Resources, fraction: float) -> Any:
    return function(item, resources.allocate_fraction(fraction))


@contextmanager
def track_job_progress(title: str | None) -> Iterator[None]:
    """Show the `job_progress` of the block as a progress bar, unless `title` is None."""
    if title is None:
        yield
        return
    reported_fraction = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal reported_fraction
        if fraction > reported_fraction:
            advance(fraction - reported_fraction)
            reported_fraction = fraction

    with track_progress(title, 1) as advance, job_progress.set(report_progress):
        yield


@contextmanager
def track_progress(title: str, total: float | None, unit: str = "") -> Iterator[Callable[[float], Any]]:
    """Yield a callback that advances a progress bar (terminals only), then log `title` with the elapsed time."""
    start = time.monotonic()
    if is_worker_process():  # Only the main process draws on the terminal.
        yield lambda _: None
    else:
        is_interactive = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        bar_format = None if unit else "{l_bar}{bar}| {elapsed}"
        with tqdm(
            desc=title, total=total, unit=f" {unit}", bar_format=bar_format, leave=False, disable=not is_interactive
        ) as bar:
            yield bar.update
    log.info("%s (%.1f s)", title, time.monotonic() - start)
