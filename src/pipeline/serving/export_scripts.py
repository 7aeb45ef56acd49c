"""The entry points of an export's `predict.py` and `serve.py`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from pipeline.errors import PipelineError
from pipeline.serving.commands import add_predict_options, add_serve_options, run_forecast, run_predict
from pipeline.utils.console import exit_on_error
lazy from pipeline.serving.exported_model import load_export
lazy from pipeline.serving.http.app import ServedModel
lazy from pipeline.serving.http.server import run_server


@click.command()
@click.argument("source", required=False)
@click.option("--forecast", is_flag=True, help="Instead of SOURCE, predict the next horizon of every active series.")
@add_predict_options
@click.pass_obj
def predict(directory: Path, source: str | None, forecast: bool, **flags: Any) -> None:
    """Score the rows in SOURCE: a file, a directory or a glob."""
    load = partial(load_export, directory)
    if forecast == (source is not None):
        raise click.UsageError("Pass either SOURCE or --forecast.")
    if source is not None:
        run_predict(load, source, **flags)
    elif flags["table"] or flags["query"] or flags["assignments"]:
        raise click.UsageError("--table, --query and --set describe a SOURCE, which --forecast does not read.")
    else:
        run_forecast(load, **flags)


@click.command()
@add_serve_options
@click.pass_obj
def serve(directory: Path, **flags: Any) -> None:
    """Serve this model over HTTP."""
    run_server(partial(open_export, directory), **flags)


def open_export(directory: Path) -> ServedModel:
    return ServedModel(load_export(directory))


def run_script(command: click.Command, directory: Path) -> None:
    """Run `command` on the export in `directory`, with the arguments of this process."""
    with exit_on_error():
        try:
            command.main(obj=directory, standalone_mode=False, help_option_names=["-h", "--help"])
        except ModuleNotFoundError as error:
            raise PipelineError(
                f"The Python module {error.name!r} is not installed. Install requirements.txt; README.md lists the "
                "additional packages that URLs and databases need."
            ) from None
