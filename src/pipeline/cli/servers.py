"""The commands that run until Ctrl-C: serve and up."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.flows import ABALONE
from pipeline.serving.commands import add_serve_options
lazy from pipeline.services.model_server import open_served_model
lazy from pipeline.serving.http.server import run_server


@click.command()
@click.argument("name")
@add_serve_options
def serve(name: str, **flags: Any) -> None:
    """Serve a model over HTTP."""
    run_server(partial(open_served_model, name), **flags)


@click.command()
@click.argument("configs", nargs=-1, type=options.PATH)
@options.declare_port("--prefect-port", 4200, "The port of Prefect's server and UI.")
@options.declare_port("--mlflow-port", 5000, "The port of the MLflow UI.")
def up(configs: tuple[Path, ...], prefect_port: int, mlflow_port: int) -> None:
    """Run Prefect, the MLflow UI and the schedules."""
    from pipeline.services.up import run_until_stopped

    run_until_stopped(configs or [ABALONE], prefect_port, mlflow_port)
