"""A forked worker process, which exits with its parent.

A fork shares the table and the imported libraries with its parent, and never imports `__main__` again.
"""

import contextvars
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pipeline.errors import PipelineError
from pipeline.utils.parallel.system_calls import set_parent_death_signal

_MAX_MISSING_MODULES = 100  # Importing more takes longer than a new fork.


class Worker:
    """The parent's handle of a process that runs `serve(connection)`. It must not outlive the creating thread."""

    def __init__(self, serve: Callable[[socket.socket], None]) -> None:
        self._connection, child_connection = socket.socketpair()
        self._module_count, parent_pid = len(sys.modules), os.getpid()
        self._is_stopped = False
        # Python warns about locks that other threads may hold. Jobs only compute, and use none of their state.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if not self.pid:
            try:
                self._connection.close()
                gc.freeze()  # Finalizers of inherited objects would close the parent's connections and files.
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                set_parent_death_signal()
                if os.getppid() == parent_pid:
                    contextvars.Context().run(serve, child_connection)
            except Exception:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(0)
        child_connection.close()

    @property
    def is_outdated(self) -> bool:
        """Whether the parent has imported a large library, such as torch, since the fork."""
        return len(sys.modules) > self._module_count + _MAX_MISSING_MODULES

    def fileno(self) -> int:
        return self._connection.fileno()

    def send_descriptor(self, descriptor: int) -> None:
        with suppress(ConnectionError):  # `receive` reports a worker that has died.
            socket.send_fds(self._connection, [b"\0"], [descriptor])

    def receive(self) -> Any:
        """Return the next object that the worker pickles to its connection."""
        try:
            with self._connection.makefile("rb") as file:
                return pickle.load(file)
        except EOFError, pickle.UnpicklingError, ConnectionError:
            raise PipelineError(
                f"The worker process {self.pid} exited unexpectedly. If memory ran out, lower `workers`."
            ) from None

    def stop(self) -> None:
        """Make an idle worker exit. Closing would not, since later forks hold copies of the connection."""
        self._connection.shutdown(socket.SHUT_RDWR)
        self._is_stopped = True

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def reap(self, wait: bool) -> bool:
        """Release the resources of a stopped worker that has exited, and return whether it has."""
        with suppress(ChildProcessError):  # The application ignores SIGCHLD, so the kernel has reaped the process.
            if not (self._is_stopped and os.waitpid(self.pid, 0 if wait else os.WNOHANG)[0]):
                return False
        self._connection.close()
        return True
