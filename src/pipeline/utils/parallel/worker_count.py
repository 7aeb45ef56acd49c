"""The default number of workers: one for each CPU, unless the table is too large for that many jobs at once."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.utils.threads import get_cpu_count

_CGROUP_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Peak memory, as a constant and an amount for each cell of the table. A job copies the rows of its fold.
_MAIN_BYTES, _MAIN_BYTES_PER_CELL = 1e9, 70
_WORKER_BYTES, _WORKER_BYTES_PER_CELL = 1e8, 20


def choose_worker_count(cell_count: int) -> int:
    """Return the number of workers, including the main process, for a table of `cell_count` cells."""
    spare_bytes = get_memory_limit() - _MAIN_BYTES - _MAIN_BYTES_PER_CELL * cell_count
    return min(get_cpu_count(), 1 + int(max(spare_bytes, 0) / (_WORKER_BYTES + _WORKER_BYTES_PER_CELL * cell_count)))


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # The file is absent, or holds "max".
            limits.append(int(path.read_text()))
    return min(limits)
