"""A server that imports the third-party libraries once, and forks a process for each command.

Prefect reads its settings at import and a stored model bundles its own `pipeline`, so neither is preloaded.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

PRELOADED_MODULES = (
    "alembic.script",
    "feature_engine.encoding",
    "feature_engine.imputation",
    "feature_engine.selection",
    "matplotlib.figure",
    "mlflow.pyfunc",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "sklearn.ensemble",
    "torch",
)
COMMAND_LINE_SCRIPT = "from pipeline.cli import main; main()"
TIMEOUT_SECONDS = 400


class ForkServer:
    """Its methods match `processes.run_command`, for tests that do not depend on which libraries are imported."""

    def __init__(self, process):
        self.process = process

    def run_pipeline(self, *arguments, **options):
        return self.run_script(COMMAND_LINE_SCRIPT, *arguments, **options)

    def run_script(self, script, *arguments, cwd=None, **variables):
        """Run `script` as `python -c` does, with `variables` added to the current environment."""
        argv = ["-c", *map(str, arguments)]
        with tempfile.TemporaryDirectory() as directory:
            paths = [f"{directory}/stdout", f"{directory}/stderr"]
            request = [script, argv, str(cwd or Path.cwd()), os.environ | variables, paths]
            print(json.dumps(request), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            return subprocess.CompletedProcess(argv, status, *map(read_output, paths))


def read_output(path):
    """Wait until every process that inherited the file at `path` has closed it, as the reader of a pipe does."""
    with Path(path).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return file.read()


@contextmanager
def start_fork_server():
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ForkServer(process)


def execute_request(script, argv, cwd, environment, output_paths):
    """Run `script`, and return its exit status."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    signal.alarm(TIMEOUT_SECONDS)
    try:
        exec(script, {"__name__": "__main__"})
    except SystemExit as error:
        return error.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def exit_without_teardown(status):
    """In a fork, the interpreter's teardown copies the pages of every preloaded module, which takes seconds."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve_requests():
    """Answer each line of standard input with the exit status of a child process."""
    status = 1
    atexit.register(lambda: exit_without_teardown(status))  # The first handler to be registered runs last.
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    importlib.import_module("sqlalchemy.orm").configure_mappers()
    gc.freeze()
    while line := sys.stdin.readline():
        # The warning is about the idle threads of native libraries, which restart them after a fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            status = execute_request(*json.loads(line))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve_requests()
