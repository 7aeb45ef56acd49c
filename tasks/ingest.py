"""Reading the source into a dataset for each target."""

import logging
from typing import Any

lazy from prefect import runtime

from pipeline.config.settings import Settings
from pipeline.data.targets import TargetJobs, build_target_jobs
from pipeline.errors import format_list
from pipeline.io.sources import open_training_source
from pipeline.tasks.stage import RETRIES, declare_task
from pipeline.utils.retries import RETRY_DELAYS

log = logging.getLogger("pipeline")


@declare_task("ingest", **RETRIES)
def ingest_source(settings: Settings) -> TargetJobs:
    return read_targets(settings, is_last_attempt=runtime.task_run.run_count > len(RETRY_DELAYS))


def read_targets(settings: Settings, is_last_attempt: bool, frame: Any = None, test_frame: Any = None) -> TargetJobs:
    """Load a dataset for each target, and log its rows and unused columns. The caller retries a `TransientError`."""
    targets = build_target_jobs(open_training_source(settings, is_last_attempt, frame, test_frame), settings)
    for data, _ in targets.jobs:
        log.info("Read %s rows of %r: %s", f"{len(data.y):,}", data.target.name, data.origin)
        if unused := [f"{column.name!r} ({column.reason})" for column in data.columns if column.role == "unused"]:
            log.info("Unused columns: %s", format_list(unused, 12))
    return targets
