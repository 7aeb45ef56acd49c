"""The commands that apply a stored model: predict, forecast and monitor."""

import json
import sys
from typing import Any

import click

from pipeline.cli import options
from pipeline.serving.commands import add_output_options, add_predict_options, normalize_uri, run_forecast, run_predict
from pipeline.utils.console import print_line
from pipeline.utils.environment import disable_garbage_collection
lazy from pipeline.tracking.references import load_model

_DRIFT_EXIT_STATUS = 3


@click.command()
@click.argument("name")
@click.argument("source")
@add_predict_options
def predict(name: str, source: str, **flags: Any) -> None:
    """Score a source."""
    run_predict(lambda: load_model(name), source, **flags)


@click.command()
@click.argument("name")
@add_output_options
def forecast(name: str, **flags: Any) -> None:
    """Predict the next horizon of every active series."""
    run_forecast(lambda: load_model(name), **flags)


@click.command()
@click.argument("name")
@click.argument("source")
@options.database_table
@options.query
@options.row_id
@options.assignments
@options.as_json
def monitor(name: str, source: str, id: str | None, assignments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Check a source for drift and degraded accuracy; exit with status 3 if either is detected."""
    from pipeline.config.loading import load_read_options
    from pipeline.services.session import open_prefect_session

    reading = load_read_options(assignments, **flags)
    with open_prefect_session() as wait_for_server:
        with disable_garbage_collection():
            from pipeline.flows.monitor import monitor as flow
        wait_for_server()
        result = flow(name, normalize_uri(source), reading, id=id)
    reports = [f"Report: {each['report']}" for each in result.get("targets", {name: result}).values()]
    print_line(json.dumps(result) if as_json else "\n".join([result["verdict"], *reports]))
    if result["found"] or result["degraded"]:
        sys.exit(_DRIFT_EXIT_STATUS)
