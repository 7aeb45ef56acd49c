"""Child processes whose whole process group is killed when the parent exits, even by SIGKILL."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def start_child_process(module: str, *arguments: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run `module`, which must call `exit_with_parent`, in a new session so that Ctrl-C reaches only the parent."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)
    try:
        yield process
    finally:
        _kill_process_group(process.pid)  # Databases and atomic file writes lose no committed state.
        process.communicate()


def exit_with_parent() -> None:
    """Kill this child's process group when the pipe from its parent closes, which it does even on SIGKILL."""

    def watch_parent_pipe() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            continue
        _kill_process_group(os.getpid())

    threading.Thread(target=watch_parent_pipe, daemon=True).start()


def _kill_process_group(group_id: int) -> None:
    with suppress(OSError):  # The processes have already exited.
        os.killpg(group_id, signal.SIGKILL)
