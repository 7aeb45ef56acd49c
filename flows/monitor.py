"""The monitoring flow."""

from prefect.deployments import run_deployment

from pipeline.config.durations import Timeout
from pipeline.config.loading import resolve_relative_to_home
from pipeline.config.settings import DEFAULT_RUN_TIMEOUT, ReadOptions
from pipeline.flows.final_states import FinalState, build_monitoring_state, combine_states
from pipeline.flows.lifecycle import declare_flow
from pipeline.tasks.monitor import combine_drift_results, detect_drift, list_member_references, report_drift
from pipeline.tasks.score import load_model
from pipeline.tasks.stage import track_run
from pipeline.tracking.provenance import log_source


@declare_flow("monitor")
def monitor(
    model: str,
    file: str,
    reading: ReadOptions = ReadOptions(),
    on_drift: str | None = None,
    id: str | None = None,
    run_timeout: Timeout = DEFAULT_RUN_TIMEOUT,
) -> FinalState:
    """Compare a source with the champion's training rows. Drift or degraded errors start `on_drift`, if named."""
    source = resolve_relative_to_home(file)
    states = {}
    for reference in list_member_references(model):
        with track_run("monitor", reference, file=source) as run:
            log_source(run.client, run.id, source, reading, "monitoring")
            _, (loaded,) = load_model(run, reference)
            drift = detect_drift(loaded, source, reading, id)
            result = report_drift(run, loaded, drift)
        states[loaded.saved.model.target.name] = state = build_monitoring_state(run, loaded, result)
    if len(states) > 1:
        result = combine_drift_results({target: state.result for target, state in states.items()})
        state = combine_states(result, model.partition("@")[0], states)
    if (result["found"] or result["degraded"]) and on_drift:
        run_deployment(on_drift, timeout=0, as_subflow=False)
    return state
