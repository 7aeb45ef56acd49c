"""The scoring commands, which both `pipeline` and the scripts of an export run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pipeline.utils import click_options as options
from pipeline.utils.console import print_line, show_progress
from pipeline.utils.environment import disable_garbage_collection
from pipeline.utils.uris import make_uri_absolute, redact_uri
lazy from pipeline.config.job_settings import PredictOptions

# --help needs none of these.
lazy from pipeline.config.loading import load_read_options, validate_section
lazy from pipeline.io.writers.destinations import Destination
lazy from pipeline.serving.batch import score_source, write_forecast
lazy from pipeline.serving.loaded_model import LoadedModel
lazy from pipeline.utils.retries import call_with_retries

add_output_options = options.combine_options(
    options.declare_option(
        "--output", "-o", required=True, help="A .csv, .tsv, .parquet or .xlsx file or URL, or a database."
    ),
    options.declare_option("--output-table", metavar="NAME", help="The table to write in that database."),
    options.declare_option(
        "--if-exists",
        type=click.Choice(["fail", "replace", "append"]),
        help="For an existing output; by default, fail for a table and replace for a file.",
    ),
    options.declare_option("--level", type=float, metavar="FRACTION", help="The intervals' coverage; by default 0.9."),
    options.declare_flag("--explain", "Add each column's effect on each prediction."),
)
add_predict_options = options.combine_options(
    options.database_table, options.query, add_output_options, options.assignments
)
add_serve_options = options.combine_options(
    options.declare_option(
        "--host", default="127.0.0.1", help="The address to listen on. Any but loopback requires PIPELINE_SERVE_TOKEN."
    ),
    options.declare_port("--port", 5001, "The port to listen on."),
    options.declare_option("--workers", type=click.IntRange(min=1), default=1, help="The number of processes."),
    click.option("--allow-unauthenticated", is_flag=True, help="Serve any address and Host header without a token."),
)


def run_predict(load: Callable[[], LoadedModel], source: str, assignments: tuple[str, ...], **flags: Any) -> None:
    """Score `source` with the model that `load` returns, given the values of `add_predict_options`."""
    with disable_garbage_collection():
        source = normalize_uri(source)
        reading = load_read_options(assignments, table=flags["table"], query=flags["query"])
        destination, predict_options = _read_output_options(**flags)
        model = load()
    show_progress(print_logs=False)
    summary = call_with_retries(lambda _: score_source(model, source, destination, reading, options=predict_options))
    print_line(f"{summary} Wrote {destination} with {model.version_text}.")


def run_forecast(load: Callable[[], LoadedModel], **flags: Any) -> None:
    """Write the forecast of the model that `load` returns, given the values of `add_output_options`."""
    with disable_garbage_collection():
        destination, predict_options = _read_output_options(**flags)
        model = load()
    summary = call_with_retries(lambda _: write_forecast(model, destination, predict_options))
    print_line(f"{summary} Wrote {destination} with {model.version_text}.")


def _read_output_options(output: str, **flags: Any) -> tuple[Destination, PredictOptions]:
    destination = Destination(normalize_uri(output), flags["output_table"], flags["if_exists"]).expand_timestamps()
    values = {key: flags[key] for key in ("level", "explain") if flags[key] is not None}
    return destination, validate_section(PredictOptions, values)


def normalize_uri(uri: str) -> str:
    """Return `uri` as an absolute URI with its secrets redacted, so that it can be a flow parameter."""
    return redact_uri(make_uri_absolute(uri, Path.cwd()))
