"""The commands that read a training table: inspect and train."""

import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import options
from pipeline.utils.console import print_line, show_progress
from pipeline.utils.environment import disable_garbage_collection, get_tracking_uri

if TYPE_CHECKING:
    from pipeline.config.settings import Settings


@click.command()
@options.add_table_options
@options.declare_option("--report", "report_path", type=options.PATH, help="Also write an HTML page about the data.")
def inspect(
    config: Path | None, assignments: tuple[str, ...], as_json: bool, report_path: Path | None, **flags: Any
) -> None:
    """Show how a table is read and what each column is."""
    from pipeline.data.external_test import append_test_source
    from pipeline.data.quality_checks import check_data_quality
    from pipeline.data.split import split_rows
    from pipeline.data.targets import build_target_jobs
    from pipeline.io.sources import open_training_source
    from pipeline.reports.inspection import build_inspection_json, format_inspection
    from pipeline.tracking.replay import load_run_settings, load_split_record
    from pipeline.utils.retries import call_with_retries

    settings = load_run_settings(config, assignments, **flags)
    options.check_report_path(report_path)
    has_no_default_name = settings.reading.query or ("${" in settings.input.source and not settings.reading.table)
    if has_no_default_name and not settings.operations.name:  # Only training requires `name`.
        settings = settings.with_values(name="query" if settings.reading.query else "table")
    targets = build_target_jobs(call_with_retries(partial(open_training_source, settings)), settings)
    record = load_split_record(settings.data.split_from) if settings.data.split_from else None
    documents, sections = {}, []
    for data, job_settings in targets.jobs:
        split = split_rows(data, job_settings, record=record)
        record = split.to_record()
        split = append_test_source(split, job_settings)
        data = split.data
        warnings = [*data.warnings, *split.warnings, *split.get_group_warnings(), *check_data_quality(split.train)]
        lines = [format_inspection(data, split), *(f"warning: {warning}" for warning in warnings)]
        if report_path:
            from pipeline.reports.data_summary import summarize_data
            from pipeline.reports.pages import write_data_page

            path = report_path.with_stem(f"{report_path.stem}-{data.name}") if len(targets.jobs) > 1 else report_path
            write_data_page(path, summarize_data(data, split, settings.operations.report_rows), warnings)
            lines.append(f"Report: {path}")
        documents[data.target.name] = document = build_inspection_json(data, split, warnings)
        sections.append("\n".join(lines))
    print_line(
        json.dumps({"targets": documents} if len(documents) > 1 else document) if as_json else "\n\n".join(sections)
    )


@click.command()
@options.add_table_options
@options.declare_option("--name", help="The MLflow experiment and registered model.")
@options.declare_option("--label", metavar="TEXT", help="The name of this run in MLflow, Prefect and the report.")
@options.declare_option("--preset", metavar="fast|default|best", help="The compute budget.")
@options.declare_option("--time-limit", type=float, metavar="SECONDS", help="The time limit for modeling.")
@options.declare_option(
    "--workers", type=int, metavar="N", help="The number of processes; by default one for each CPU."
)
@options.declare_option("--seed", type=int, help="The random seed of the folds and the models.")
@options.declare_flag("--if-changed", "Skip training if data, settings and code are unchanged.")
@options.declare_flag("--reuse-search", "Retrain with the champion's hyperparameters without searching.")
def train(config: Path | None, assignments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Train, compare, register and promote."""
    from pipeline.services.session import open_prefect_session
    from pipeline.tracking.replay import load_run_settings

    # Only deployments send notifications, and the URL is a secret that must stay out of flow parameters.
    settings = load_run_settings(config, assignments, **flags).with_values(notify=None)
    with open_prefect_session() as wait_for_server:
        if not settings.operations.if_changed:  # Such a run is unattended, so the flow must record its failure.
            _check_source(settings)
        with disable_garbage_collection():
            from pipeline.flows.train import train as flow
        wait_for_server()
        show_progress()
        result = flow(settings)
    if as_json:
        print_line(result.model_dump_json())
        return
    uri = get_tracking_uri()
    ui_command = shlex.join([str(Path(sys.executable).with_name("mlflow")), "ui", "--backend-store-uri", uri])
    print_line(f"\n{result.format_text()}\nMLflow UI: {uri if uri.startswith('http') else ui_command}")


def _check_source(settings: Settings) -> None:
    """Reject a query that has no `name`, or a path that does not exist, before the flow records a failed run."""
    from pipeline.io.readers.directory import is_directory_or_glob
    from pipeline.io.sources import get_model_name, open_source
    from pipeline.utils.uris import is_path

    path = Path(settings.input.source)
    if settings.reading.query:
        get_model_name(settings)
    if is_path(settings.input.source) and not path.exists() and not is_directory_or_glob(path):
        open_source(settings)  # This raises the reader's error, which suggests a similar file name.
