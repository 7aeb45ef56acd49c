"""Time the scoring of a registered model: python benchmarks/scoring.py NAME TABLE.csv [--monitor]

It uses only released interfaces, so PYTHONPATH can select another version, with a home that it trained.
"""

import argparse
import tempfile
import timeit
from pathlib import Path

import pandas as pd

import pipeline
from harness import PIPELINE, time_command, time_fastest_run


def time_predictions(name: str, rows: pd.DataFrame) -> None:
    model, first_row = pipeline.load(name), rows.head(1)
    batch_seconds = min(timeit.repeat(lambda: model.predict(rows), number=1, repeat=4))
    row_seconds = min(timeit.repeat(lambda: model.predict(first_row), number=1, repeat=20))
    print(f"in memory: {len(rows) / batch_seconds:,.0f} rows a second; one row in {row_seconds * 1000:.1f} ms")


def time_commands(name: str, rows: pd.DataFrame) -> None:
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "row.csv"), Path(directory, "scored.csv")
        rows.head(1).to_csv(source, index=False)
        print(f"predict, one row: {time_fastest_run(2, PIPELINE, 'predict', name, source, '--output', output)}")
    print(f"models: {time_fastest_run(2, PIPELINE, 'models', name.partition('@')[0])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("table", type=Path)
    parser.add_argument("--monitor", action="store_true", help="also time `pipeline monitor`, which logs a run")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.table)
    time_commands(arguments.name, rows)  # A child's peak memory includes this process's, so this precedes the load.
    if arguments.monitor:
        print(f"monitor: {time_command(PIPELINE, 'monitor', arguments.name, arguments.table, statuses=(0, 3))}")
    time_predictions(arguments.name, rows)


if __name__ == "__main__":
    main()
