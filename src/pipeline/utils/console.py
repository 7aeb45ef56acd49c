"""Terminal output: results go to standard output, progress and one-line errors to standard error."""

import errno
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from pipeline.errors import PipelineError
from pipeline.utils.environment import redact_secrets

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # User text must not inject escape sequences.
_SIGINT_EXIT_STATUS = 130


def print_line(text: str, err: bool = False) -> None:
    """Print `text` with its secrets redacted, to standard error if `err` is set."""
    click.echo(_CONTROL_CHARACTERS.sub("?", redact_secrets(text)), err=err)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage(), err=True)


def show_progress(print_logs: bool = True) -> None:
    """Enable the progress bars and, if `print_logs` is set, print the library's log records."""
    log = logging.getLogger("pipeline")
    log.setLevel(logging.INFO)
    log.propagate = False
    if print_logs and not any(isinstance(handler, _ConsoleHandler) for handler in log.handlers):
        log.addHandler(_ConsoleHandler())


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a one-line message and a non-zero status if the block raises. Only a bug prints a traceback."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError as error:
        print_line(error.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort, KeyboardInterrupt:
        _exit_with_error("Interrupted.", _SIGINT_EXIT_STATUS)
    except PipelineError as error:
        _exit_with_error(str(error), error.exit_status)
    except Exception as error:
        if isinstance(error, OSError) and (error.filename or error.errno in {errno.ENOSPC, errno.EDQUOT}):
            _exit_with_error(f"Cannot write or open a file: {error}", 1)
        import traceback

        print_line(traceback.format_exc(), err=True)
        sys.exit(1)


def _exit_with_error(message: str, status: int) -> None:
    print_line(f"error: {' '.join(message.split())}", err=True)
    sys.exit(status)
