"""Measuring and reporting the drift of a source against a registered model."""

from dataclasses import replace
from typing import Any

from pipeline.config.settings import ReadOptions
from pipeline.monitoring.drift import Drift, measure_drift
from pipeline.monitoring.retention import record_targets
from pipeline.reports.pages import write_drift_page
from pipeline.tasks.stage import RETRIES, declare_task, publish_artifact
from pipeline.tracking.monitoring import get_prediction_log, log_drift
from pipeline.tracking.registry import LoadedVersion, open_registry
from pipeline.tracking.runs import Run
from pipeline.tracking.store import translate_errors
from pipeline.utils.formatting import escape_markdown, format_markdown_table

_MAX_LISTED_COLUMNS = 50


@declare_task("measure drift", **RETRIES)
def detect_drift(loaded: LoadedVersion, source: str, reading: ReadOptions, id_column: str | None) -> Drift:
    with record_targets(loaded.name, id_column) as collect_ids:
        prediction_log = replace(get_prediction_log(loaded, id_column), on_targets=collect_ids)
        return measure_drift(loaded.saved, source, reading, prediction_log)


@declare_task("report drift")
def report_drift(run: Run, loaded: LoadedVersion, drift: Drift) -> dict[str, Any]:
    """Log the metrics and the HTML report of `drift`, and return what `pipeline monitor --json` prints."""
    log_drift(run, drift)
    path = run.prepare_report_path(loaded.name)
    run.log_report(path, write_drift_page(path, loaded.name, loaded.version, drift))
    rows = [(name, f"{column.distance:.1%}", f"{column.threshold:.1%}") for name, column in drift.comparisons.items()]
    table = format_markdown_table([("column", "distance", "threshold"), *rows[:_MAX_LISTED_COLUMNS]])
    publish_artifact(loaded.name, "drift", f"{escape_markdown(drift.verdict)}\n\n{table}")
    fields = ("drifted", "predictions_drifted", "degraded", "verdict", "rows", "test_rmse", "test_coverage")
    return {
        **{name: getattr(drift, name) for name in fields},
        "found": drift.any_drift,
        "rmse": drift.errors.rmse,
        "coverage": drift.errors.coverage,
        "version": loaded.version,
        "report": str(path),
    }


def list_member_references(reference: str) -> list[str]:
    """Return `reference` with the registered name of each of its targets."""
    name, separator, alias_or_number = reference.partition("@")
    with translate_errors():
        return [f"{member.name}{separator}{alias_or_number}" for member in open_registry(name).list_members()]


def combine_drift_results(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return what `pipeline monitor --json` prints for `results`, which are by target."""
    return {
        **{key: any(result[key] for result in results.values()) for key in ("found", "degraded")},
        "verdict": "\n".join(f"{target}: {result['verdict']}" for target, result in results.items()),
        "targets": results,
    }
