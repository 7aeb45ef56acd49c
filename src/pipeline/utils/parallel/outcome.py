"""The result, exception, warnings and log records of a job, which a worker returns to its parent."""

import logging
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, Self

from pipeline.utils.parallel.timing import JobClock, Timing

_WARNING_REGISTRY: dict[Any, Any] = {}  # The "default" filter action shows each warning once per registry.


@dataclass(repr=False)
class Outcome:
    timing: Timing
    result: Any = None
    error: Exception | None = None
    warnings: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)
    log_records: list[logging.LogRecord] = field(default_factory=list)

    @classmethod
    def from_job(cls, job: Callable[[], Any], clock: JobClock) -> Self:
        """Run `job` in a worker. The inherited log handlers are replaced, since they use the parent's connections."""
        records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        for logger in (logging.getLogger(), logging.getLogger("pipeline")):
            logger.handlers, logger.propagate = [QueueHandler(records)], False
        start, result, error = clock.read(), None, None
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                result = job()
            except Exception as job_error:
                error = job_error
                error.add_note(f"Traceback in the worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
        messages = [(str(warning.message), warning.category, warning.filename, warning.lineno) for warning in caught]
        return cls(clock.measure_since(start), result, error, messages, [records.get() for _ in range(records.qsize())])

    def unwrap(self) -> Any:
        """Emit the job's log records and warnings in this process, then return its result or raise its exception."""
        for record in self.log_records:
            logging.getLogger(record.name).handle(record)
        for warning in self.warnings:
            warnings.warn_explicit(*warning, registry=_WARNING_REGISTRY)
        if self.error:
            raise self.error
        return self.result
