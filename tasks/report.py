"""Writing a training run's result, test predictions and HTML report. A failed report does not fail the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.evaluation.held_out import HeldOutRows, build_predictions_table
from pipeline.evaluation.refit import RefitResult
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.run_result import RunResult
from pipeline.evaluation.segments import compute_segments, read_segment_columns
from pipeline.evaluation.shared_rows import build_scoring_table
from pipeline.io.writers.files import write_chunks
from pipeline.promotion.decision import Decision
from pipeline.reports.data_summary import DataSummary
from pipeline.reports.model_summary import summarize_models
from pipeline.reports.pages import write_run_page
from pipeline.reports.redaction import redact_model_summary
from pipeline.reports.run_summary import build_run_result
from pipeline.tasks.stage import declare_task, publish_artifact
from pipeline.tracking.artifact_names import PREDICTIONS_FILE, RESULT_FILE, SCORING_FILE
from pipeline.tracking.history import DIAGNOSTICS_FILE, get_past_runs, load_champion_overview
from pipeline.tracking.runs import TrainingRun
from pipeline.tracking.store import is_outage
from pipeline.utils.environment import redact_secrets
from pipeline.utils.formatting import escape_markdown, format_markdown_table


@declare_task("report")
def write_report(
    run: TrainingRun,
    data: Dataset,
    split: Split,
    summary: DataSummary | None,
    evaluation: Evaluation,
    refits: dict[str, RefitResult],
    versions: dict[str, int],
    decision: Decision,
    warnings: list[str],
) -> RunResult:
    """Log and return the run's result, with the paths of the files that could be written."""
    settings, champion_version = run.settings, run.registry.get_champion()
    result = build_run_result(
        data.name, run.id, split, evaluation, refits, versions, champion_version, decision, warnings
    )
    result.label = settings.operations.label
    held_out = HeldOutRows.from_evaluation(evaluation, split)
    columns = read_segment_columns(data, settings)
    result.segments = {name: [*compute_segments(values, held_out)] for name, values in columns.items()}

    if len(split.test_rows):
        with warn_on_failure("The test predictions", result.warnings):
            path = run.prepare_report_path(data.name).with_name(PREDICTIONS_FILE)
            write_chunks(path, iter([build_predictions_table(data, split, evaluation, settings.data.weight)]))
            run.client.log_artifact(run.id, str(path))
            result.test_predictions = str(path)
            scoring_table = build_scoring_table(evaluation.test, split.all_data.row_numbers[split.test_rows])
            run.log_bytes(SCORING_FILE, scoring_table.to_parquet())

    if summary:
        with warn_on_failure("The report", result.warnings):
            champion, confidence = load_champion_overview(run, result), settings.promotion.gate.confidence
            models = summarize_models(data, split, summary, evaluation, refits, result, champion, confidence, columns)
            models = models if summary.includes_rows else redact_model_summary(models, summary)
            path = run.prepare_report_path(data.name)
            past_runs = get_past_runs(run.client, run.experiment, data.name, settings.modeling)
            images = write_run_page(path, summary, models, split, evaluation, result, past_runs, confidence)
            run.log_report(path, images)
            run.client.log_text(run.id, models.diagnostics.model_dump_json(), DIAGNOSTICS_FILE)
            result.report = str(path)

    run.client.log_text(run.id, result.model_dump_json(indent=2), RESULT_FILE)
    return result


def publish_result(result: RunResult) -> None:
    """Publish the leaderboard and the decision of `result` as Prefect artifacts."""
    publish_artifact(result.name, "leaderboard", format_markdown_table(result.leaderboard))
    sentences = [result.headline, result.reason, *result.warnings]
    publish_artifact(result.name, "decision", "\n\n".join(map(escape_markdown, sentences)))


@contextmanager
def warn_on_failure(output_name: str, warnings: list[str]) -> Iterator[None]:
    """Append an exception of the block to `warnings`, unless the MLflow server is unavailable."""
    try:
        yield
    except Exception as error:
        if is_outage(error):  # Each later request would wait for the same server again.
            raise
        warnings.append(redact_secrets(f"{output_name} could not be written: {type(error).__name__}: {error}"))
