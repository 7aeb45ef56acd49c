"""Compare this checkout's use of the CPUs with that of a baseline checkout, on an idle machine with two or more."""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import psutil

from harness import create_temporary_home
from scale import write_table

ROOT = Path(__file__).parents[1]
CPUS = sorted(os.sched_getaffinity(0))
MEMORY_SAMPLE_SECONDS = 0.5
ABALONE_RUN_COUNT = 3


def start_command(checkout: Path, cpu_count: int, *command: object) -> subprocess.Popen[bytes]:
    """Start `command` with the package of `checkout`, on the first `cpu_count` CPUs."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.Popen(
        ["taskset", "--cpu-list", ",".join(map(str, CPUS[:cpu_count])), *map(str, command)],
        env=environment | {"PYTHONPATH": str(checkout / "src")},
        stdout=subprocess.PIPE,
    )


def read_output(process: subprocess.Popen[bytes]) -> bytes:
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output


def measure_fits(checkout: Path, cpu_count: int, table: str, fit_count: int = 1) -> dict[str, float]:
    """Run `fit_count` fits of `table`, FILE:TARGET, at once. Return the measurements of the slowest."""
    command = (sys.executable, checkout / "benchmarks/contender.py", "default", *table.rsplit(":", 1))
    processes = [start_command(checkout, cpu_count, *command) for _ in range(fit_count)]
    return max((json.loads(read_output(process)) for process in processes), key=lambda result: result["fit_s"])


def measure_total_gb(pid: int) -> float:
    """Return the proportional set size of `pid` and its descendants, which counts each shared page once."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.Error):
                total_bytes += process.memory_full_info().pss
    return total_bytes / 1e9


def measure_training(checkout: Path, *arguments: object, samples_memory: bool = False) -> tuple[float, float]:
    """Return the seconds of `pipeline train` and, if `samples_memory`, the peak GB of all its processes."""
    start, peak_gb = time.perf_counter(), 0.0
    entry_point = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]["pipeline"]
    script = f"import pkgutil; pkgutil.resolve_name({entry_point!r})()"
    process = start_command(checkout, 2, sys.executable, "-c", script, "train", *arguments)
    with ThreadPoolExecutor(1) as thread:
        output = thread.submit(read_output, process)
        while samples_memory and not output.done():
            peak_gb = max(peak_gb, measure_total_gb(process.pid))
            time.sleep(MEMORY_SAMPLE_SECONDS)
        output.result()
    return time.perf_counter() - start, peak_gb


def compare_fits(baseline: Path, table: str) -> np.ndarray:
    """Print the comparison on `table`. Return the seconds of the baseline, two cores, one core and two fits at once."""
    old, new, one_core = measure_fits(baseline, 2, table), measure_fits(ROOT, 2, table), measure_fits(ROOT, 1, table)
    pair = measure_fits(ROOT, 2, table, fit_count=2)
    seconds = np.array([result["fit_s"] for result in (old, new, one_core, pair)])
    print(f"{table}: {format_fit_times(*seconds)}")
    print(f"  RMSE {new['score']:.6g}; the baseline's is {old['score']:.6g}")
    print(f"  busy cores: {new['cpu_s'] / new['fit_s']:.2f}; the baseline's {old['cpu_s'] / old['fit_s']:.2f}")
    print(f"  critical path: {one_core['path_s'] / one_core['work_s']:.2f} of the work")
    print(f"  scoring the test rows: {old['rows_per_s'] / new['rows_per_s']:.2f} of the baseline's time", flush=True)
    return seconds


def format_fit_times(baseline: float, two_cores: float, one_core: float, pair: float) -> str:
    return (
        f"{two_cores:.1f} s on two cores, {two_cores / baseline:.2f} of the baseline's time; "
        f"{one_core / two_cores:.2f}x as fast as on one; two fits at once take {pair / two_cores:.2f}x"
    )


def compare_abalone_runs(baseline: Path) -> None:
    """Alternate the checkouts, since a shared machine's speed drifts. The first run of each creates its stores."""
    seconds: dict[Path, list[float]] = {baseline: [], ROOT: []}
    with create_temporary_home() as directory:
        for _, (index, checkout) in product(range(ABALONE_RUN_COUNT + 1), enumerate(seconds)):
            os.environ["PIPELINE_HOME"] = str(directory / f"home-{index}")
            seconds[checkout].append(measure_training(checkout, "--config", checkout / "flows/abalone.toml")[0])
    for checkout, durations in seconds.items():
        print(f"{checkout}: abalone, median {np.median(durations[1:]):.1f} s of {np.round(durations[1:])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the root of the baseline checkout")
    parser.add_argument("tables", nargs="*", metavar="FILE:TARGET")
    parser.add_argument("--abalone", action="store_true", help="time `pipeline train` on abalone, with warm stores")
    parser.add_argument("--rows", type=int, help="measure `pipeline train` on this many rows by 30 columns")
    args = parser.parse_args()
    if seconds := [compare_fits(args.baseline, table) for table in args.tables]:
        print(f"In total: {format_fit_times(*np.sum(seconds, axis=0))}", flush=True)
    if args.abalone:
        compare_abalone_runs(args.baseline)
    for checkout in (args.baseline, ROOT) if args.rows else ():
        with create_temporary_home() as directory:
            table = write_table(directory / "table.csv", args.rows, 30)
            duration, peak_gb = measure_training(checkout, table, "--target", "y", samples_memory=True)
            print(f"{checkout}: {args.rows:,} rows {duration:.0f} s, {peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
