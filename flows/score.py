"""The scoring flow."""

from pipeline.config.durations import Timeout
from pipeline.config.job_settings import DEFAULT_LEVEL, PredictOptions
from pipeline.config.loading import resolve_relative_to_home, validate_section
from pipeline.config.settings import DEFAULT_RUN_TIMEOUT, ReadOptions
from pipeline.config.types import IfExists
from pipeline.flows.final_states import FinalState, build_scoring_state
from pipeline.flows.lifecycle import declare_flow
from pipeline.io.writers.destinations import Destination
from pipeline.tasks.score import forecast_rows, load_model, score_rows
from pipeline.tasks.stage import track_run
from pipeline.tracking.provenance import log_source


@declare_flow("score")
def score(
    model: str,
    file: str | None,
    output: str,
    reading: ReadOptions = ReadOptions(),
    id: str | None = None,
    level: float = DEFAULT_LEVEL,
    explain: bool = False,
    output_table: str | None = None,
    if_exists: IfExists | None = None,
    timezone: str = "UTC",
    run_timeout: Timeout = DEFAULT_RUN_TIMEOUT,
) -> FinalState:
    """Score a source with NAME's champion, or with NAME@ALIAS. With `id`, the predictions are kept for monitoring.

    If `file` is None, forecast the next horizon instead.
    """
    source = None if file is None else resolve_relative_to_home(file)
    destination = Destination(resolve_relative_to_home(output), output_table, if_exists).expand_timestamps(timezone)
    with track_run("score", model, output=destination.uri, **({"file": source} if source else {})) as run:
        options = validate_section(PredictOptions, {"level": level, "explain": explain})
        if source:
            log_source(run.client, run.id, source, reading, "scoring")
        loaded, versions = load_model(run, model)
        if source:
            summary = score_rows(run, loaded, versions, source, destination, reading, id, options)
        else:
            summary = forecast_rows(run, loaded, destination, options)
    return build_scoring_state(run, loaded, summary, destination)
