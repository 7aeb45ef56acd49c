"""Time whole commands against their conventional equivalents, with warm stores, and measure HTTP latency."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx

from harness import PIPELINE, create_temporary_home, time_command, time_fastest_run
from pipeline.flows import ABALONE
from pipeline.services.ports import find_free_port, is_responding
from scale import read_stage_seconds

BENCHMARK_DIRECTORY = Path(__file__).parent
MODELING_STAGES = (
    "remove outliers",
    "transform",
    "sklearn baseline",
    "torch random search",
    "torch final training",
    "evaluate",
)


def record_abalone_workload() -> dict:
    """Return every network that the abalone flow trains, with its actual number of steps."""
    from pipeline.config.loading import load_settings
    from pipeline.data.dataset import load_dataset
    from pipeline.data.split import split_rows
    from pipeline.estimators.neural import trainer
    from pipeline.training.stages import train

    workload: dict = {"search": [], "final": []}
    original = trainer.train_pack

    def train_and_record(pack: trainer.Pack, seconds: float) -> list[trainer.History]:
        histories = original(pack, seconds)
        for member, history in zip(pack.members, histories, strict=True):
            entry = {
                "hidden": member.trial.hidden,
                "batch_size": pack.batch_size,
                "steps": history.checkpoints[-1].step,
            }
            workload["search" if len(member.validation) else "final"].append(entry)
        return histories

    settings = load_settings(ABALONE)
    split = split_rows(load_dataset(settings), settings)
    with mock.patch.object(trainer, "train_pack", train_and_record):
        trained = train(split.train, settings.modeling)
    folds = len(trained.prepared.folds)
    return {"folds": folds, "search": workload["search"][::folds], "final": workload["final"]}


def measure_http_milliseconds(row_count: int) -> float:
    import pandas as pd

    table = pd.read_parquet(BENCHMARK_DIRECTORY.parent / "src/pipeline/io/readers/bundled/1.parquet").head(row_count)
    port, times = find_free_port(), []
    with subprocess.Popen([PIPELINE, "serve", "abalone", "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        while not is_responding(port, "/ping") and server.poll() is None:
            time.sleep(0.1)
        with httpx.Client() as client:
            body = {"dataframe_split": table.to_dict("split")}
            for _ in range(31):
                times.append(client.post(f"http://127.0.0.1:{port}/invocations", json=body).raise_for_status().elapsed)
        server.terminate()
    return statistics.median(times).total_seconds() * 1000


def main() -> None:
    with create_temporary_home() as directory:
        (directory / "workload.json").write_text(json.dumps(record_abalone_workload()))
        flow, baseline = (
            (sys.executable, BENCHMARK_DIRECTORY.parent / "flows/abalone.py"),
            (sys.executable, BENCHMARK_DIRECTORY / "baseline_flow.py"),
        )
        print(f"abalone flow, fresh stores: {time_command(*flow)}")
        runs = [(time_command(*flow), read_stage_seconds(directory)) for _ in range(2)]
        ours, stages = min(runs, key=lambda run: run[0].seconds)
        no_report = time_fastest_run(2, *flow, "--set", "report=false")
        time_command(*baseline, "empty")
        empty, full = (
            time_fastest_run(2, *baseline, "empty"),
            time_command(*baseline, "full", directory / "workload.json"),
        )
        overhead = ours.seconds - sum(stages[name] for name in (*MODELING_STAGES, "explore", "report"))
        print(", ".join(f"{name} {seconds:.2f}" for name, seconds in stages.items()))
        print(f"abalone flow {ours}; baseline script {full}: {ours.seconds / full.seconds:.2f}")
        print(f"outside modeling and the report {overhead:.2f} s; empty flow {empty}: {overhead / empty.seconds:.2f}")
        print(f"without the report {no_report}: it adds {ours.seconds / no_report.seconds - 1:.1%}")
        help_seconds = time_fastest_run(10, PIPELINE, "--help").seconds
        import_seconds = time_fastest_run(10, sys.executable, "-c", "import click").seconds
        print(f"--help {help_seconds:.3f} s; import click {import_seconds:.3f} s: {help_seconds / import_seconds:.2f}")
        for row_count in (1, 1_000):
            print(f"HTTP, {row_count:,} rows: {measure_http_milliseconds(row_count):.1f} ms")


if __name__ == "__main__":
    main()
