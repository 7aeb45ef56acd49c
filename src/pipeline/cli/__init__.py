"""The command line. Each command imports its libraries when it runs, so that --help is instant."""

import click

from pipeline.cli import export, models, runs, scoring, servers, training
from pipeline.utils.console import exit_on_error
from pipeline.utils.environment import reduce_garbage_collection


@click.group(
    commands=[
        training.inspect,
        training.train,
        scoring.predict,
        scoring.forecast,
        scoring.monitor,
        runs.runs,
        runs.compare,
        models.models,
        models.promote,
        models.rollback,
        models.unpin,
        models.prune,
        export.export,
        servers.serve,
        servers.up,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="regression-pipeline")
def cli() -> None:
    """Train, compare, report on and promote regression models for a table.

    SOURCE is a file, a directory, a glob, or the URL of a file or a database; for training, also uci:ID or
    synthetic:NAME. Where a model is used, NAME means its champion; NAME@ALIAS and NAME@VERSION select other versions.
    The commands that only score also take the directory of an export as NAME.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`. On failure, exit with a one-line message and a non-zero status."""
    reduce_garbage_collection()
    with exit_on_error():
        cli.main(arguments, prog_name="pipeline", standalone_mode=False)
