"""Thread pools for row-wise work, and limits on the thread pools of BLAS and OpenMP."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
lazy import joblib
lazy from threadpoolctl import ThreadpoolController

# The threads that this package may start: `workers` during a fit, and 1 inside a job.
thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_blas_lock, _blas_limit, _blas_user_count = threading.Lock(), ExitStack(), 0

_MIN_BLOCK_ROWS = 1_000  # A smaller block takes less time than starting a thread.
_MAX_BLOCK_ROWS = 4_096  # This bounds the peak memory of one block.


def map_row_blocks(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return `function(rows)`, computed in parallel blocks. `function` must treat rows independently."""
    thread_count = min(len(rows) // _MIN_BLOCK_ROWS, get_cpu_count()) if len(rows) > _MIN_BLOCK_ROWS else 1
    blocks = np.array_split(rows, thread_count * (len(rows) // (thread_count * _MAX_BLOCK_ROWS) + 1))
    return np.concatenate(map_in_threads(function, blocks))


def map_in_threads[Item](function: Callable[[Item], np.ndarray], items: Sequence[Item]) -> list[np.ndarray]:
    """Return `function(item)` for each of `items`, in a thread pool. Nested calls run sequentially."""
    if len(items) < 2 or get_cpu_count() == 1 or threading.current_thread().name.startswith(__name__):
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), get_cpu_count()), thread_name_prefix=__name__) as pool:
        return list(pool.map(function, items))


def get_cpu_count() -> int:
    """Return `thread_limit`, else OMP_NUM_THREADS, else the CPU count that the affinity and cgroup quota allow."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return thread_limit.get() or (int(limit) if limit.isdecimal() and int(limit) else _count_usable_cpus())


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread. Their threads busy-wait, and their results depend on the thread count.

    OpenMP has a limit for each thread. BLAS has one for the process, which the last concurrent block restores.
    """
    global _blas_user_count
    with _blas_lock:
        if not _blas_user_count:
            _blas_limit.enter_context(_get_controller().select(user_api="blas").limit(limits=1))
        _blas_user_count += 1
    try:
        with _get_controller().select(user_api="openmp").limit(limits=1):
            yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


def limit_worker_threads() -> None:
    """Limit a forked process to one thread. OpenMP would wait forever for the threads that it had before the fork."""
    global _blas_lock
    _blas_lock = threading.Lock()  # Another thread may have held it at the fork.
    _get_controller().select(user_api="openmp").limit(limits=1)
    thread_limit.set(1)


@cache
def _count_usable_cpus() -> int:
    return joblib.cpu_count()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()
