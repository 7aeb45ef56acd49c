"""Time `pipeline runs` and `pipeline compare` on a name with 2 runs and with 500: `python benchmarks/run_history.py`.

Two runs are trained. The others are copies of the second in the SQLite store, each with its child runs.
"""

import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from harness import PIPELINE, create_temporary_home, time_fastest_run

RUN_COUNT = 500
RUN_TABLES = ("runs", "params", "tags", "metrics", "latest_metrics")


def copy_runs(store: Path, run_id: str, copy_count: int) -> None:
    with closing(sqlite3.connect(store)) as database, database:
        children = database.execute(
            "SELECT run_uuid FROM tags WHERE key = 'mlflow.parentRunId' AND value = ?", [run_id]
        )
        original_ids = [run_id, *(row[0] for row in children)]
        rows = {
            table: [
                row
                for each in original_ids
                for row in database.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [each])
            ]
            for table in RUN_TABLES
        }
        for _ in range(copy_count):
            new_ids = {each: uuid.uuid4().hex for each in original_ids}
            for table, originals in rows.items():
                copies = [[new_ids.get(cell, cell) for cell in row] for row in originals]
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(copies[0]))})", copies)


def time_commands(name: str, run_ids: list[str]) -> None:
    for command in (["--version"], ["models", name], ["runs", name], ["compare", *run_ids]):
        result = time_fastest_run(3, PIPELINE, *command)
        print(f"  {command[0]}: {result.seconds:.2f} s, {len(result.output.splitlines())} lines", flush=True)


def main() -> None:
    with create_temporary_home() as directory:
        import pipeline

        base = pipeline.train("uci:1", preset="fast", report=False)
        run_ids = [base.run_id, pipeline.train(from_run=base.run_id, seed=1).run_id]
        print("2 runs")
        time_commands(base.name, run_ids)
        copy_runs(directory / "home" / "mlflow.db", run_ids[1], RUN_COUNT - 2)
        print(f"{RUN_COUNT} runs")
        time_commands(base.name, run_ids)


if __name__ == "__main__":
    main()
