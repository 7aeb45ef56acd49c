"""Temporary homes and timed commands for the benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PIPELINE = Path(sys.executable).with_name("pipeline")


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_gb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


@contextmanager
def create_temporary_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
            os.environ.pop(name, None)
        os.environ.update(PIPELINE_HOME=f"{directory}/home", PREFECT_HOME=f"{directory}/prefect", PIPELINE_OFFLINE="1")
        Path(directory, "prefect").mkdir()
        yield Path(directory)


def time_command(*command: object, statuses: tuple[int, ...] = (0,)) -> CommandResult:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if os.waitstatus_to_exitcode(status) not in statuses:
            raise RuntimeError(errors.read())
        return CommandResult(seconds, usage.ru_maxrss * 1024 / 1e9, output.read())


def time_fastest_run(repeats: int, *command: object) -> CommandResult:
    return min((time_command(*command) for _ in range(repeats)), key=lambda result: result.seconds)
