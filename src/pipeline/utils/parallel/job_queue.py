"""The jobs of one batch, in an in-memory file from which several processes claim them."""

import fcntl
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Self

import cloudpickle

from pipeline.utils.parallel.system_calls import create_memory_file

type Jobs = Sequence[Callable[[], Any]]

_MAX_PICKLE_BYTES = 2**25  # Copying more takes longer than a fork, which shares the memory instead.
_COUNTER_BYTES = 8


class _TooLargeError(Exception):
    pass


class _SizeCheckingPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Reject a large array or tensor before pickling copies it."""
        byte_count = value.nbytes if hasattr(type(value), "nbytes") else 0
        if isinstance(byte_count, int) and byte_count > _MAX_PICKLE_BYTES:
            raise _TooLargeError
        return super().reducer_override(value)


class JobQueue:
    """A file that holds the number of unclaimed jobs, followed by the pickled jobs if they are small."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, job_count: int) -> Self:
        queue = cls(create_memory_file("job-queue"))
        os.write(queue.descriptor, job_count.to_bytes(_COUNTER_BYTES))
        return queue

    def __len__(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, _COUNTER_BYTES, 0))

    def claim(self, max_count: int = 1) -> int:
        """Remove up to `max_count` jobs, and return the number of unclaimed jobs before that."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        count = len(self)
        os.pwrite(self.descriptor, max(count - max_count, 0).to_bytes(_COUNTER_BYTES), 0)
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        return count

    def store_jobs(self, jobs: Jobs) -> bool:
        """Pickle `jobs` for workers that already exist. Return False if they are too large or cannot be pickled."""
        try:
            _SizeCheckingPickler(self).dump(jobs)
        except _TooLargeError, pickle.PicklingError, TypeError:
            os.ftruncate(self.descriptor, _COUNTER_BYTES)
            return False
        return True

    def load_jobs(self) -> Jobs:
        return pickle.loads(os.pread(self.descriptor, os.fstat(self.descriptor).st_size, _COUNTER_BYTES))

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        """Append `data` for the pickler, which passes large arrays without copying them."""
        view = pickle.PickleBuffer(data).raw()
        if os.fstat(self.descriptor).st_size + len(view) > _MAX_PICKLE_BYTES:
            raise _TooLargeError
        os.write(self.descriptor, view)

    def close(self) -> None:
        os.close(self.descriptor)
