"""Flow runs that never reach a final state by themselves: those whose process died, and superseded ones."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Crashed, State

from pipeline.flows.final_states import publish_outcome_card
from pipeline.flows.notifications import format_state_message, send_notification
from pipeline.utils.locks import get_home_id, is_alive

_HOME_LABEL = "pipeline.home"
_MODEL_LABEL = "pipeline.model"
_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def claim_flow_run(run: FlowRun, model_name: str) -> None:
    """Label `run` with its model, and with this home, whose locks then show whether its process is running."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(run.id, {_HOME_LABEL: get_home_id(), _MODEL_LABEL: model_name})


def report_final_state(run: FlowRun, state: State) -> None:
    """Send the notification for `state`, and publish the outcome card of a run that did not complete."""
    send_notification(run, state)
    if state.is_completed():
        return
    with get_client(sync_client=True) as client:
        model_name = client.read_flow_run(run.id).labels.get(_MODEL_LABEL)
        # The run may have failed before `claim_flow_run`. `pipeline up` names each deployment after its model.
        if not model_name:
            model_name = client.read_deployment(run.deployment_id).name if run.deployment_id else run.name
    publish_outcome_card(run.id, str(model_name), str(state.name), format_state_message(state), {})


def force_final_state(client: SyncPrefectClient, run_id: UUID, state: State) -> None:
    """End the flow run `run_id` and its unfinished task runs in `state`, unless it has ended already."""
    run = client.read_flow_run(run_id)
    if run.state and run.state.is_final():
        return
    client.set_flow_run_state(run_id, state, force=True)
    report_final_state(run, state)
    unfinished = TaskRunFilter.model_validate({**_UNFINISHED, "flow_run_id": {"any_": [run_id]}})
    for task_run in read_all_pages(client.read_task_runs, task_run_filter=unfinished):
        client.set_task_run_state(task_run.id, state, force=True)


def close_stale_runs(idle_deployments: Collection[UUID] = ()) -> None:
    """Close this home's stale runs, and those of `idle_deployments` that died before they could be claimed."""
    this_home = get_home_id()
    with get_client(sync_client=True) as client:
        for run in read_all_pages(client.read_flow_runs, flow_run_filter=FlowRunFilter.model_validate(_UNFINISHED)):
            owner = run.labels.get(_HOME_LABEL, this_home if run.deployment_id in idle_deployments else None)
            if owner == this_home and not is_alive(str(run.id)):
                force_final_state(client, run.id, Crashed(message="Its process died."))


def cancel_overdue_runs(run: FlowRun) -> None:
    """Cancel the missed runs of the same schedule. `run` reads the current source, so it supersedes them."""
    overdue = {
        "deployment_id": {"any_": [run.deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED", "PENDING"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    with get_client(sync_client=True) as client:
        for other in read_all_pages(client.read_flow_runs, flow_run_filter=FlowRunFilter.model_validate(overdue)):
            if other.auto_scheduled and other.parameters == run.parameters:
                skipped: State = Cancelled(name="Skipped", message=f"Superseded by the run {run.name}.")
                client.set_flow_run_state(other.id, skipped, force=True)


def read_all_pages[T](read_page: Callable[..., list[T]], **filters: Any) -> list[T]:
    """Call a client's `read_` method until a page is empty. Only sorting by ID gives pages a stable order."""
    results: list[T] = []
    while page := read_page(**filters, sort="ID_DESC", offset=len(results)):
        results += page
    return results
