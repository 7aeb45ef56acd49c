"""Measure an export in a new virtual environment, and its server against `mlflow models serve`.

Usage: python benchmarks/serving.py NAME ROWS DIRECTORY

NAME is a model with at least two versions in the current home, whose champion is changed and restored. ROWS is a CSV
file of its input rows. The export is installed into DIRECTORY, unless that exists from an earlier run.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path

import pandas as pd
import psutil

import pipeline
from harness import PIPELINE
from pipeline.services.ports import find_free_port, is_responding
from pipeline.tracking.registry import open_registry
from pipeline.utils.environment import get_tracking_uri

CLIENT_COUNT = 16
LOAD_SECONDS = 6
OUTPUTS = ["prediction", "lower", "upper"]


def build_clean_environment(directory: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIPELINE"))}
    return variables | {"PATH": f"{directory / 'venv/bin'}:/usr/bin:/bin"}


def replay_dockerfile(export: Path, directory: Path) -> None:
    """Run the COPY and RUN steps of the export's Dockerfile in `directory`/app, with a new virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    (app := directory / "app").mkdir()
    for line in (export / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split():
            case ["COPY", *sources, destination]:
                for source in (path for pattern in sources for path in export.glob(pattern)):
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, app / destination)
            case ["RUN", *_]:
                command = line.removeprefix("RUN")
                subprocess.run(command, shell=True, check=True, cwd=app, env=build_clean_environment(directory))


@contextmanager
def start_server(command: list[object], environment: dict[str, str]) -> Iterator[tuple[int, psutil.Process, float]]:
    """Yield the port and the process of the server, and the seconds that it took to become ready."""
    port, start = find_free_port(), time.perf_counter()
    process = psutil.Popen([*map(str, command), "--port", str(port)], env=environment, stdout=subprocess.DEVNULL)
    try:
        while not is_responding(port, "/health") and process.poll() is None:
            time.sleep(0.01)
        yield port, process, time.perf_counter() - start
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        process.wait()


def generate_load(port: int, bodies: list[bytes], action: Callable[[], object]) -> str:
    """Send `bodies` from all clients while `action` runs, and return a summary."""
    stop_event, latencies, outcomes = threading.Event(), [], []

    def send_requests(offset: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            for body in cycle(bodies[offset::CLIENT_COUNT]):
                if stop_event.is_set():
                    return
                start = time.perf_counter()
                connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
                (response := connection.getresponse()).read()
                latencies.append(time.perf_counter() - start)
                outcomes.append((response.status, response.getheader("X-Model-Version")))

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(send_requests, range(CLIENT_COUNT))
        try:
            action()
        finally:
            stop_event.set()
        list(results)
    rate, median = len(latencies) / (time.perf_counter() - start), statistics.median(latencies) * 1000
    return f"{rate:.0f} requests/s, median {median:.0f} ms, by status and version {dict(Counter(outcomes))}"


def measure_rss_megabytes(process: psutil.Process) -> float:
    return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]) / 1e6


def change_champion(name: str) -> None:
    registry = open_registry(name)
    champion = registry.get_champion()
    other = next(int(item.version) for item in registry.list_versions() if int(item.version) != champion)
    for version in (other, champion):
        registry.promote_version(version)
        time.sleep(4)


def main(name: str, rows_path: Path, directory: Path) -> None:
    clean_environment, python = build_clean_environment(directory), directory / "venv/bin/python"
    if not directory.exists():
        subprocess.run([PIPELINE, "export", name, "--output", directory / "export"], check=True)
        replay_dockerfile(directory / "export", directory)
    output = directory / "scored.parquet"
    subprocess.run([python, directory / "app/predict.py", rows_path, "-o", output], env=clean_environment, check=True)
    rows = pd.read_csv(rows_path, keep_default_na=False, na_values=[""])
    difference = (pd.read_parquet(output)[OUTPUTS] - pipeline.load(name).predict(rows)[OUTPUTS]).abs().max(axis=None)
    print(f"largest difference from the registry on {len(rows):,} rows: {difference:.1e}")

    records = json.loads(rows.head(1000).to_json(orient="records"))
    bodies = [json.dumps({"dataframe_records": [record]}).encode() for record in records]
    mlflow_command = [PIPELINE.with_name("mlflow"), "models", "serve", "-m", f"models:/{name}@champion"]
    environment = os.environ | {"MLFLOW_TRACKING_URI": get_tracking_uri()}
    for label, command, variables in [
        ("serve.py", [python, directory / "app/serve.py"], clean_environment),
        ("mlflow models serve", [*mlflow_command, "--env-manager", "local"], environment),
        ("pipeline serve", [PIPELINE, "serve", name], environment),
    ]:
        with start_server(command, variables) as (port, process, seconds):
            summary = generate_load(port, bodies, lambda: time.sleep(LOAD_SECONDS))
            print(f"{label}: ready in {seconds:.2f} s, {summary}, then {measure_rss_megabytes(process):.0f} MB")
            if label == "pipeline serve":
                print(f"through two promotions: {generate_load(port, bodies, lambda: change_champion(name))}")
    files = [path for path in (directory / "venv").rglob("*") if path.is_file(follow_symlinks=False)]
    print(f"virtual environment after use: {sum(path.stat().st_size for path in files) / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3]).resolve())
