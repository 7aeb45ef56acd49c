"""The total work of nested jobs, and their critical path: the longest chain of jobs that depend on each other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Timing(NamedTuple):
    """CPU seconds. The ratio of the two is the highest speedup that any number of workers can reach."""

    work: float
    critical_path: float


@dataclass
class JobClock:
    """The CPU clock of one process, corrected for the batches that it has finished."""

    _work_offset: float = 0.0
    _path_offset: float = 0.0

    def read(self) -> Timing:
        seconds = time.process_time()
        return Timing(seconds + self._work_offset, seconds + self._path_offset)

    def measure_since(self, start: Timing) -> Timing:
        now = self.read()
        return Timing(now.work - start.work, now.critical_path - start.critical_path)

    def record_batch(self, local: Sequence[Timing], remote: Sequence[Timing]) -> None:
        """Record independent jobs: `local` ones ran in this process, and `remote` ones in workers."""
        longest = max((timing.critical_path for timing in (*local, *remote)), default=0.0)
        self._work_offset += sum(timing.work for timing in remote)
        self._path_offset += longest - sum(timing.critical_path for timing in local)
