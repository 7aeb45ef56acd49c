"""The commands that list and compare training runs."""

import json
from pathlib import Path

import click

from pipeline.cli import options
from pipeline.errors import InputError
from pipeline.utils.console import print_line
from pipeline.utils.environment import disable_garbage_collection


@click.command()
@click.argument("name")
@options.as_json
def runs(name: str, as_json: bool) -> None:
    """List a model's training runs, and what changed in each."""
    with disable_garbage_collection():
        from pipeline.reports.run_tables import format_history
        from pipeline.tracking.run_queries import read_history
        from pipeline.tracking.sqlite_reader import open_store_for_reading
        from pipeline.tracking.store import translate_errors

        with translate_errors():
            entries = read_history(open_store_for_reading(), name)
    print_line(json.dumps({"runs": [entry.model_dump() for entry in entries]}) if as_json else format_history(entries))


@click.command()
@click.argument("run_ids", metavar="RUN_ID RUN_ID...", nargs=-1, required=True)
@options.declare_option("--report", "--output", "-o", "report_path", type=options.PATH, help="Also write an HTML page.")
@options.as_json
def compare(run_ids: tuple[str, ...], report_path: Path | None, as_json: bool) -> None:
    """Compare runs with the first, on the test rows that they share."""
    options.check_report_path(report_path)
    with disable_garbage_collection():
        from pipeline.evaluation.run_comparison import compare_runs
        from pipeline.reports.run_tables import format_comparison
        from pipeline.tracking.run_queries import read_run_outputs
        from pipeline.tracking.sqlite_reader import open_store_for_reading
        from pipeline.tracking.store import translate_errors

    with translate_errors():
        client = open_store_for_reading()
        outputs = {output.run.run_id: output for output in (read_run_outputs(client, run_id) for run_id in run_ids)}
    if len(outputs) < 2:
        raise InputError("`compare` needs two or more different runs. `pipeline runs NAME` lists their IDs.")
    comparison = compare_runs(list(outputs.values()))
    if report_path:
        from pipeline.reports.rendering import render_page

        render_page(report_path, "compare.html", comparison=comparison)
    report_line = f"\nReport: {report_path}" if report_path else ""
    print_line(comparison.model_dump_json() if as_json else format_comparison(comparison) + report_line)
