"""The process that starts the flow runs of `pipeline up`. It reads the deployments from standard input.

It has its own process group, so that it can be killed together with its runs, and so that Ctrl-C reaches none of them.
"""

import asyncio
import os
import pickle
import sys
from typing import Any

from pipeline.services.subprocesses import exit_with_parent
from pipeline.utils.console import print_line


async def _serve_deployments(deployments: list[Any]) -> None:
    from prefect.runner import Runner

    # The limit bounds the processes that start when many runs are due at once, as after a system suspend.
    runner = Runner(name="pipeline-up", limit=len(deployments) + 1, pause_on_shutdown=False)
    for deployment in deployments:
        await runner.aadd_deployment(deployment)
        crons = [f"{entry.schedule.cron} ({entry.schedule.timezone})" for entry in deployment.schedules or ()]
        print_line(f"Deployment {deployment.full_name}: {', '.join(crons) or 'on demand'}")
    print_line("Ready. Ctrl-C stops everything.")
    await runner.start()


def _unwrap_exception_group(error: Exception) -> Exception:
    return _unwrap_exception_group(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


if __name__ == "__main__":
    os.environ.setdefault("PREFECT_RUNNER_POLL_FREQUENCY", "2")
    received_deployments = pickle.load(sys.stdin.buffer)
    exit_with_parent()
    try:
        asyncio.run(_serve_deployments(received_deployments))
    except Exception as error:
        print_line(f"The runner failed: {_unwrap_exception_group(error)!r}"[:400], err=True)
        sys.exit(1)
