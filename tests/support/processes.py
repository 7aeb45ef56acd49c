"""Helpers that run commands and servers as subprocesses."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
QUICK_FLAGS = ["--target", "y", "--set", "families=sklearn", "--set", "baselines=linear", "--set", "report=false"]

# A suite started as a background job ignores Ctrl-C, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def build_environment(**variables):
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}


def run_command(*command, cwd=None, **variables):
    return subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=build_environment(**variables),
        timeout=400,
    )


@contextmanager
def start_process(log_path, *command, cwd=None, **variables):
    with log_path.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=output,
            stderr=output,
            cwd=cwd,
            env=build_environment(**variables),
            start_new_session=True,
        )
    try:
        yield process
    except BaseException:
        print(log_path.read_text())
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` with exponential backoff, since its requests compete for CPU with the awaited process."""
    deadline, delay_seconds = time.monotonic() + timeout_seconds, 0.05
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} s."
        time.sleep(delay_seconds)
        delay_seconds = min(1.1 * delay_seconds, 0.5)
    return result


def find_program(name, search_path=None):
    """Return the path of the executable `name`. If it is not installed, skip the test, or fail it in CI."""
    if not (path := shutil.which(name, path=search_path)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
