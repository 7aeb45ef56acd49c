"""The errors that a user can cause or fix. Each message names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class PipelineError(Exception):
    """An expected failure, which is reported as a one-line message without a traceback."""

    exit_status = 1


class InputError(PipelineError, ValueError):
    """Invalid data or invalid settings."""

    exit_status = 2


class TransientError(PipelineError):
    """A failure that a retry may resolve, such as a timeout."""


class EstimatorError(PipelineError):
    """A custom estimator failed. A training run continues without it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)  # `args` must match the signature, so that a worker can pickle the error.
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"The estimator {self.name!r} {self.cause.rstrip('.')}."


def suggest_name(unknown_name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `names` to `unknown_name`, or else lists the first 12."""
    valid_names = list(names)
    if name := find_closest_name(unknown_name, valid_names):
        return f"Did you mean {name!r}?"
    return f"Known: {format_list(map(repr, valid_names), max_count=12) or 'none'}."


def find_closest_name(unknown_name: str, names: Iterable[str]) -> str | None:
    """Return the closest of `names` to `unknown_name`, or the only one that contains it, but never an exact match."""
    names_by_key, query = {name.casefold(): name for name in names if name != unknown_name}, unknown_name.casefold()
    # One or two typos leave a long name 80% similar, which an unrelated word rarely is. A short name loses more.
    if matches := get_close_matches(query, names_by_key, n=1, cutoff=0.8 if len(query) > 4 else 0.65):
        return names_by_key[matches[0]]
    superstrings = [name for key, name in names_by_key.items() if len(query) > 2 and query in key]
    return superstrings[0] if len(superstrings) == 1 else None


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    strings = [str(item) for item in items]
    suffix = f" and {len(strings) - max_count:,} more" if len(strings) > max_count else ""
    return ", ".join(strings[:max_count]) + suffix
