"""The deployments of `pipeline up`: registration, supervision of their runner, and cleanup of stale runs."""

import os
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.settings import get_current_settings

from pipeline.config.settings import Settings
from pipeline.errors import InputError
from pipeline.flows.deployments import build_deployments, get_deployment_version
from pipeline.flows.notifications import set_notification_url
from pipeline.flows.stale_runs import close_stale_runs, read_all_pages
from pipeline.services.prefect_internals import get_parameter_schema
from pipeline.services.run_form import shorten_run_form
from pipeline.services.servers import Server
from pipeline.services.subprocesses import start_child_process
from pipeline.tracking.runs import terminate_stale_mlflow_runs
from pipeline.tracking.store import disable_retries, ensure_experiment, open_store, translate_errors
from pipeline.tracking.ui import get_runs_url
from pipeline.utils.console import print_line
from pipeline.utils.uris import get_secret_variables

_RESTART_SECONDS = 10


class Schedules:
    """The deployments of the given `jobs`, which the constructor validates."""

    def __init__(self, jobs: Sequence[Settings]) -> None:
        self.deployments: list[RunnerDeployment] = []
        self.notification_urls: dict[str, str | None] = {}
        for job in jobs:
            for deployment in build_deployments(job):
                if deployment.full_name in self.notification_urls:
                    raise InputError(
                        f"Two configs define the deployment {deployment.full_name!r}. Set a distinct `name` in one."
                    )
                schema = get_parameter_schema(deployment)
                shorten_run_form(schema.properties, schema.definitions, deployment.parameters)
                self.deployments.append(deployment)
                self.notification_urls[deployment.full_name] = job.operations.notify
        client = open_store()
        with translate_errors():
            self.experiment_ids = {entry.name: ensure_experiment(client, entry.name)[0] for entry in self.deployments}

    def run(self, servers: Sequence[Server], is_local_server: bool) -> None:
        """Run the schedules until interrupted, or until one of `servers` stops."""
        deployment_ids = [self._register_deployment(deployment) for deployment in self.deployments]
        _pause_removed_deployments(deployment_ids, is_local_server)
        self._close_stale_runs(deployment_ids)
        print_line(f"Prefect: {get_current_settings().ui_url}/runs")
        for experiment_id in self.experiment_ids.values():
            print_line(f"MLflow:  {get_runs_url(experiment_id)}")
        try:
            while True:
                self._supervise_runner(servers)
                print_line(f"The runner exited. Restarting it in {_RESTART_SECONDS} s.", err=True)
                time.sleep(_RESTART_SECONDS)
                with suppress(Exception):  # A server may still be unavailable; each flow run also cleans up.
                    self._close_stale_runs(deployment_ids)
        finally:
            with suppress(Exception), disable_retries():  # If this fails, the next start cleans up.
                _pause_deployments(deployment_ids)
                self._close_stale_runs(deployment_ids)

    def _register_deployment(self, deployment: RunnerDeployment) -> UUID:
        deployment_id: Any = deployment.apply()  # Prefect types it as a possible coroutine.
        set_notification_url(deployment_id, self.notification_urls[deployment.full_name])
        with get_client(sync_client=True) as client:
            client.resume_deployment(deployment_id)
        return deployment_id

    def _supervise_runner(self, servers: Sequence[Server]) -> None:
        """Start the runner and return when it exits, as it does when Prefect's server is unavailable for long."""
        with start_child_process("pipeline.services.runner", env=os.environ | get_secret_variables()) as runner:
            assert runner.stdin
            pickle.dump(self.deployments, runner.stdin)
            runner.stdin.flush()
            while runner.poll() is None:
                for server in servers:
                    server.check_running()
                time.sleep(0.5)

    def _close_stale_runs(self, deployment_ids: Sequence[UUID]) -> None:
        close_stale_runs(deployment_ids)
        for name, experiment_id in self.experiment_ids.items():
            terminate_stale_mlflow_runs(name, experiment_id)


def _pause_removed_deployments(deployment_ids: Sequence[UUID], is_local_server: bool) -> None:
    """Pause this home's deployments other than `deployment_ids`, which after SIGKILL would keep creating Late runs."""
    with get_client(sync_client=True) as client:
        deployments = read_all_pages(client.read_deployments)
    unserved = [entry for entry in deployments if entry.id not in deployment_ids and not entry.work_pool_name]
    if is_local_server:
        removed = [deployment for deployment in unserved if str(deployment.entrypoint).startswith("pipeline.flows.")]
    else:
        removed = [deployment for deployment in unserved if deployment.version == get_deployment_version()]
    _pause_deployments([deployment.id for deployment in removed])
    # The UI shows the schedule of a paused deployment as "Active". A schedule that is merely deactivated would stay
    # inactive when its config returns, because Prefect preserves that flag.
    with get_client(sync_client=True) as client:
        for deployment in removed:
            for schedule in deployment.schedules:
                client.delete_deployment_schedule(deployment.id, schedule.id)


def _pause_deployments(deployment_ids: Sequence[UUID]) -> None:
    with get_client(sync_client=True) as client:
        for deployment_id in deployment_ids:
            client.pause_deployment(deployment_id)
