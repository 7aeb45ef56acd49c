"""Exclusion of the pipeline's internal fits from the caller's MLflow autologging."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_suspension = ExitStack()
_active_count = 0


@contextmanager
def suspend_autologging() -> Iterator[None]:
    """Disable MLflow's autologging until the last of any nested or concurrent blocks exits.

    MLflow's switch is one flag for the process, which its context manager clears unconditionally on exit.
    """
    global _active_count
    with _lock:
        # A process that has not imported MLflow has no autologging, and need not pay for the import.
        module = sys.modules.get("mlflow.utils.autologging_utils")
        if module and not module._AUTOLOGGING_GLOBALLY_DISABLED:
            _suspension.enter_context(module.disable_autologging())
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _suspension.close()
