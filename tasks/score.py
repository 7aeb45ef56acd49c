"""Loading a registered model, and batch scoring with it."""

from contextlib import ExitStack

import pandas as pd

from pipeline.config.job_settings import PredictOptions
from pipeline.config.settings import ReadOptions
from pipeline.io.table import Table
from pipeline.io.writers.destinations import Destination
from pipeline.monitoring.prediction_log import LOGGED_COLUMNS, open_prediction_log
from pipeline.serving.batch import ScoringSummary, score_source, write_forecast
from pipeline.serving.loaded_model import LoadedModel
from pipeline.tasks.stage import RETRIES, declare_task
from pipeline.tracking.registry import LoadedVersion
from pipeline.tracking.runs import Run
from pipeline.tracking.targets import combine_versions, load_versions


@declare_task("load model")
def load_model(run: Run, reference: str) -> tuple[LoadedModel, list[LoadedVersion]]:
    """Return the model that `reference` names, and the version of each of its targets."""
    versions = load_versions(reference)
    model = combine_versions(reference.partition("@")[0], versions)
    run.log(params=model.version_columns)
    return model, versions


@declare_task("score", **RETRIES)
def score_rows(
    run: Run,
    model: LoadedModel,
    versions: list[LoadedVersion],
    source: str,
    output: Destination,
    reading: ReadOptions,
    id_column: str | None,
    options: PredictOptions,
) -> ScoringSummary:
    """Write the predictions for `source` to `output`. With `id_column`, also log each target's for monitoring."""
    with ExitStack() as stack:
        loggers = [
            stack.enter_context(open_prediction_log(loaded.name, run.id, id_column, loaded.saved.record))
            for loaded in versions
        ]

        def log_chunk(table: Table, scored: pd.DataFrame) -> None:
            for member, log_predictions in zip(model.members, loggers, strict=True):
                names = {model.get_output_name(name, member): name for name in LOGGED_COLUMNS}
                log_predictions(table, scored.rename(columns=names))

        summary = score_source(model, source, output, reading, log_chunk, options)
    return _log_summary(run, summary, options)


@declare_task("forecast", **RETRIES)
def forecast_rows(run: Run, model: LoadedModel, output: Destination, options: PredictOptions) -> ScoringSummary:
    """Write the next horizon of every active series to `output`."""
    return _log_summary(run, write_forecast(model, output, options), options)


def _log_summary(run: Run, summary: ScoringSummary, options: PredictOptions) -> ScoringSummary:
    run.log({"rows": summary.rows, "rows_with_warnings": summary.rows_with_warnings}, options.model_dump())
    return summary
