"""Retries after a transient error. Flows delegate retries to Prefect, with the same delays."""

import logging
import time
from collections.abc import Callable

from pipeline.errors import TransientError

RETRY_DELAYS = [1, 4]  # seconds
log = logging.getLogger(__name__)


def call_with_retries[R](function: Callable[[bool], R]) -> R:
    """Return `function(is_last_attempt)`, retrying after each of `RETRY_DELAYS` if it raises TransientError."""
    for delay in RETRY_DELAYS:
        try:
            return function(False)
        except TransientError as error:
            log.info("%s Retrying in %s s.", error, delay)
            time.sleep(delay)
    return function(True)
