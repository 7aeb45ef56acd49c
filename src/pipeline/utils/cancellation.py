"""Cooperative cancellation of work in a thread, which Python cannot interrupt from outside."""

import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the current context has a `cancel_event` that is set."""
    if (event := cancel_event.get()) and event.is_set():
        raise CancelledError
