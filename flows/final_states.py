"""A flow run's final state in Prefect: its name, its message and its links."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate

from pipeline.evaluation.run_result import MultiTargetResult, RunResult
from pipeline.io.writers.destinations import Destination
from pipeline.serving.batch import ScoringSummary
from pipeline.serving.loaded_model import LoadedModel, Member
from pipeline.tasks.stage import make_artifact_key
from pipeline.tracking import ui
from pipeline.tracking.registry import LoadedVersion
from pipeline.tracking.runs import Run
from pipeline.tracking.store import open_store, translate_errors
from pipeline.utils.formatting import escape_markdown

PROMOTED, HELD, DRIFT, DEGRADED = "Promoted", "Held", "Drift", "Degraded"
_STATES_BY_URGENCY = (HELD, PROMOTED, "Kept", "Unchanged", DEGRADED, DRIFT, "Stable")


@dataclass(frozen=True)
class FinalState:
    """The return value of a function that `declare_flow` decorates. The caller of the flow gets `result`."""

    result: Any
    state: str
    name: str
    message: str
    links: Mapping[str, str]


def combine_states(result: Any, name: str, states: Mapping[str, FinalState]) -> FinalState:
    """Return the most urgent of `states`, which are by target, with the messages and links of all."""
    state = min((final_state.state for final_state in states.values()), key=_STATES_BY_URGENCY.index)
    message = "\n".join(f"{target}: {final_state.message}" for target, final_state in states.items())
    links = {f"{each.name}: {text}": url for each in states.values() for text, url in each.links.items()}
    return FinalState(result, state, name, message, links)


def build_training_state(result: RunResult | MultiTargetResult) -> FinalState:
    if isinstance(result, MultiTargetResult):
        states = {target: build_training_state(run_result) for target, run_result in result.targets.items()}
        return combine_states(result, result.name, states)
    with translate_errors():
        experiment = open_store().get_run(result.run_id).info.experiment_id
    links = {"MLflow run": ui.get_run_url(experiment, result.run_id)}
    if result.report:
        links["Report"] = ui.get_report_url(experiment, result.run_id)
    for role, version in (("challenger", result.challenger), ("champion", result.champion)):
        if version:
            links[f"Version {version} ({role})"] = ui.get_version_url(result.name, version)
    lines = [f"{result.headline} {result.reason}", *(f"Warning: {warning}" for warning in result.warnings)]
    default_state = "Unchanged" if result.status == "unchanged" else "Kept"
    state = PROMOTED if result.promoted else HELD if result.held else default_state
    return FinalState(result, state, result.name, "\n".join(lines), links)


def build_scoring_state(run: Run, model: LoadedModel, summary: ScoringSummary, output: Destination) -> FinalState:
    message = f"{summary} Wrote {output} with {model.version_text}."
    return FinalState(summary.rows, "Scored", model.name, message, _build_links(run, *model.members))


def build_monitoring_state(run: Run, loaded: LoadedVersion, result: dict[str, Any]) -> FinalState:
    links = {"Report": ui.get_report_url(run.experiment, run.id), **_build_links(run, loaded)}
    message = f"Version {loaded.version}: {result['verdict']}"
    state = DEGRADED if result["degraded"] else DRIFT if result["found"] else "Stable"
    return FinalState(result, state, loaded.name, message, links)


def _build_links(run: Run, *versions: LoadedVersion | Member) -> dict[str, str]:
    links = {"MLflow run": ui.get_run_url(run.experiment, run.id)}
    for loaded in versions:
        text = f"Version {loaded.version}" + (f" of {loaded.name}" if len(versions) > 1 else "")
        links[text] = ui.get_version_url(loaded.name, loaded.version)
    return links


def publish_outcome_card(
    run_id: UUID, model_name: str, state_name: str, message: str, links: Mapping[str, str]
) -> None:
    """Create the card of `run_id`, from any process. Prefect lists the cards of one model and flow under one key."""
    link_line = " · ".join(f"[{text}]({url})" for text, url in links.items())
    paragraphs = "\n\n".join(map(escape_markdown, message.splitlines()))
    with get_client(sync_client=True) as client:
        flow_name = client.read_flow(client.read_flow_run(run_id).flow_id).name
        card = ArtifactCreate(
            type="markdown",
            key=make_artifact_key(model_name, f"{flow_name.split()[0]}-outcome"),
            description=state_name,
            flow_run_id=run_id,
            data=f"{link_line}\n\n**{state_name}.** {paragraphs}".lstrip(),
        )
        client.create_artifact(card)
