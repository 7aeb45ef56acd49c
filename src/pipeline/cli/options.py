"""Options and arguments that several commands share."""

from pathlib import Path
from typing import Any

import click

from pipeline.errors import InputError
from pipeline.utils.click_options import assignments as assignments
from pipeline.utils.click_options import database_table as database_table
from pipeline.utils.click_options import declare_flag as declare_flag
from pipeline.utils.click_options import declare_option as declare_option
from pipeline.utils.click_options import declare_port as declare_port
from pipeline.utils.click_options import query as query

PATH = click.Path(path_type=Path)


def check_report_path(path: Path | None) -> None:
    if path and (path.suffix.lower() not in {".html", ".htm"} or path.is_dir()):
        raise InputError(f"--report must be a file that ends in .html, but got {path}.")


def _list_values(_context: click.Context, _parameter: click.Parameter, values: tuple[Any, ...]) -> list[Any] | None:
    return list(dict.fromkeys(values)) or None


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
row_id = declare_option("--id", metavar="COLUMN", help="The column that identifies a row.")


def add_table_options(command: Any) -> Any:
    """Add the options that select and split the training table to `command`."""
    parameters = (
        click.argument("source", required=False),
        click.option(
            "--target",
            multiple=True,
            callback=_list_values,
            metavar="COLUMN",
            help="The column to predict; repeat it for several.",
        ),
        declare_option("--config", type=PATH, help="A TOML file of settings; flags override it."),
        declare_option("--from-run", metavar="RUN_ID", help="Use the settings and split of a run; flags override."),
        database_table,
        query,
        row_id,
        declare_option("--split", metavar="hash|group|time|order", help="The train/test split method."),
        declare_option("--group", metavar="COLUMN", help="Keep each group on one side of the split."),
        declare_option("--time", metavar="COLUMN", help="Test on the latest rows by this column."),
        declare_option("--horizon", metavar="SPAN", help="The forecast horizon, such as 14d."),
        click.option(
            "--series",
            multiple=True,
            metavar="COLUMN",
            callback=lambda _context, _parameter, names: names or None,
            help="A column that identifies a time series; may be repeated.",
        ),
        declare_option("--weight", metavar="COLUMN", help="The column of sample weights."),
        declare_option("--exposure", metavar="COLUMN", help="The column over which the target is a total."),
        declare_option(
            "--metric", metavar="rmse|mae|mape|rmsle|poisson|tweedie|quantile", help="The metric to minimize."
        ),
        declare_option("--test-size", type=float, help="The fraction of rows held out."),
        declare_option("--test-source", metavar="SOURCE", help="Test on these rows instead of holding out any."),
        declare_flag("--refresh", "Download a UCI source again."),
        assignments,
        as_json,
    )
    for parameter in reversed(parameters):
        command = parameter(command)
    return command
