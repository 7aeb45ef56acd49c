"""CPU slots, which limit the number of running processes across all levels of nested batches."""

import fcntl
import os
import time

from pipeline.utils.parallel.system_calls import create_memory_file

_POLL_SECONDS = 0.001


class CpuSlots:
    """A semaphore for a process and its forks. A process holds one slot while it computes.

    Each slot is a POSIX record lock, which a fork does not inherit and which the kernel releases if its holder dies.
    """

    def __init__(self, count: int) -> None:
        self.count, self._descriptor = count, create_memory_file("cpu-slots")

    def try_acquire(self) -> bool:
        return any(map(self._try_lock, range(self.count)))

    def acquire(self) -> None:
        while not self.try_acquire():  # A blocking call could wait for only one of the locks.
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def count_available(self) -> int:
        """Return the number of slots that no other process holds. The caller must hold one, and keeps one."""
        available = list(filter(self._try_lock, range(self.count)))
        for index in available[1:]:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, index)
        return len(available)

    def close(self) -> None:
        os.close(self._descriptor)

    def _try_lock(self, index: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
        except BlockingIOError, PermissionError:
            return False
        return True
