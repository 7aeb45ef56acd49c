"""Time and peak memory of each command, on small and large tables, with default settings."""

import argparse
import json
import sqlite3
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from harness import PIPELINE, create_temporary_home, time_command


def write_table(path: Path, rows: int, columns: int) -> Path:
    """Write a CSV file of Friedman's first function, a categorical column and noise columns, and return `path`."""
    random = np.random.default_rng(rows)
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            x = random.random((min(100_000, rows - start), columns - 1)).round(4)
            kind = random.integers(5, size=len(x))
            y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4] + kind
            frame = (
                pd.DataFrame(x).add_prefix("x").assign(kind=np.array(list("abcde"))[kind], y=random.normal(y).round(4))
            )
            pyarrow.csv.write_csv(pa.Table.from_pandas(frame), file, pyarrow.csv.WriteOptions(include_header=not start))
    return path


def read_stage_seconds(directory: Path) -> dict[str, float]:
    """Return the duration of each task of the latest flow run, from Prefect's database."""
    with sqlite3.connect(directory / "prefect" / "prefect.db") as database:
        tasks = database.execute("select name, start_time, end_time from task_run order by start_time").fetchall()
    return {
        name: (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
        for name, start, end in tasks
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs="*", default=["1000x30", "5000x1000", "100000x30", "1000000x30"])
    parser.add_argument("--predict", nargs="*", type=int, default=[1_000, 1_000_000, 10_000_000])
    args = parser.parse_args()
    with create_temporary_home() as directory:
        small = write_table(directory / "small.csv", 2_000, 10)
        time_command(PIPELINE, "train", small, "--target", "y")
        for shape in args.train:
            table = write_table(directory / "table.csv", *map(int, shape.split("x")))
            print(f"{shape}: inspect {time_command(PIPELINE, 'inspect', table, '--target', 'y')}", flush=True)
            result = time_command(PIPELINE, "train", table, "--target", "y", "--name", shape, "--json")
            stages, outcome = read_stage_seconds(directory), json.loads(result.output)
            report = stages["explore"] + stages["report"]
            errors = {family: round(metrics["test_rmse"], 3) for family, metrics in outcome["models"].items()}
            print(f"  train {result}; explore and report add {report / (result.seconds - report):.1%}; {errors}")
            print("  " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in list(stages.items())[:12]))
            print(f"  monitor {time_command(PIPELINE, 'monitor', shape, table)}", flush=True)
        for rows in args.predict:
            table = write_table(directory / "new.csv", rows, 10)
            result = time_command(PIPELINE, "predict", "small", table, "--output", directory / "out.csv")
            print(f"{rows}x10: predict {result}", flush=True)


if __name__ == "__main__":
    main()
