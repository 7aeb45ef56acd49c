"""Declarations of click options, and the options that the scripts of an export share with `pipeline`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

Decorator = Callable[[Any], Any]


def declare_option(*names: str, default: Any = None, **attributes: Any) -> Decorator:
    """Return a click option that rejects conflicting repeats, of which click would silently keep the last."""
    if default is not None:
        attributes |= {"default": (default,), "show_default": True}
    return click.option(*names, multiple=True, callback=_require_single_value, **attributes)


def declare_flag(name: str, help: str) -> Decorator:
    """Return a click flag that defaults to None, so that an absent flag does not override the config."""
    return click.option(name, is_flag=True, default=None, help=help)


def declare_port(name: str, default: int, help: str) -> Decorator:
    return declare_option(name, type=click.IntRange(1, 65535), default=default, help=help)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return a decorator that adds the options `decorators` to a command, in that order."""
    return lambda command: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), command)


def _require_single_value(_: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(distinct := list(dict.fromkeys(values))) > 1:
        raise click.UsageError(f"{parameter.opts[0]} takes one value, but got {' and '.join(map(str, distinct))}.")
    return values[0] if values else None


assignments = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting, such as decimal=,"
)
database_table = declare_option("--table", metavar="NAME", help="The table to read from a database.")
query = declare_option("--query", metavar="SQL", help="The query that returns the rows from a database.")
