"""Time reading from each kind of source against pandas, and the time and memory of scoring to each kind of output.

The reading time is that of all of `pipeline inspect`. Its baseline is pandas' reader plus `inspect` of Parquet.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import sqlalchemy as sa

from harness import PIPELINE, create_temporary_home, time_command
from pipeline.io.writers.database import write_table as write_to_database
from scale import write_table

PANDAS_SCRIPT = """
import glob, sys, time, pandas as pd, sqlalchemy
source, start = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - start)
"""
LINEAR_FLAGS = ("--set", "families=sklearn", "--set", "baselines=linear", "--set", "derived_features=none")
READ_SQL = "pd.read_sql('SELECT * FROM bench_rows', sqlalchemy.create_engine(source))"
READ_DIRECTORY = "pd.concat(map(pd.read_csv, sorted(glob.glob(source + '/*.csv'))))"


def drop_tables(url: str, *names: str) -> None:
    with sa.create_engine(url).begin() as connection:
        for name in names:
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {name}")


def load_csv_into_table(url: str, name: str, csv: Path) -> None:
    batches = pyarrow.csv.open_csv(csv)
    write_to_database(url, name, "fail", batches.schema, (pyarrow.table(batch) for batch in batches))


def write_sources(directory: Path, url: str, rows: int, file_counts: list[int]) -> None:
    csv = write_table(directory / "rows.csv", rows, 30)
    table = pyarrow.csv.read_csv(csv)
    pq.write_table(table, directory / "rows.parquet")
    frame = table.to_pandas()
    frame.to_feather(directory / "rows.feather")
    frame.to_json(directory / "rows.jsonl", orient="records", lines=True)
    for count in file_counts:
        (directory / f"files-{count}").mkdir()
        for index, part in enumerate(np.array_split(np.arange(rows), count)):
            pyarrow.csv.write_csv(table.slice(part[0], len(part)), directory / f"files-{count}" / f"{index:04}.csv")
    drop_tables(url, "bench_rows")
    load_csv_into_table(url, "bench_rows", csv)


def time_reading(directory: Path, url: str, rows: int, file_counts: list[int], baseline: Path) -> None:
    # This runs in a subprocess, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_sources, directory, url, rows, file_counts).result()
    parquet = time_command(baseline, "inspect", directory / "rows.parquet", "--target", "y")
    print(f"{rows:,} x 30; the baseline's inspect of Parquet: {parquet}", flush=True)
    for name, source, call in (
        ("PostgreSQL", (url, "--table", "bench_rows"), READ_SQL),
        *((f"{count} CSV files", (directory / f"files-{count}",), READ_DIRECTORY) for count in file_counts),
        ("CSV", (directory / "rows.csv",), "pd.read_csv(source)"),
        ("JSON Lines", (directory / "rows.jsonl",), "pd.read_json(source, lines=True)"),
        ("Feather", (directory / "rows.feather",), "pd.read_feather(source)"),
    ):
        result = time_command(PIPELINE, "inspect", *source, "--target", "y")
        pandas_seconds = float(time_command(sys.executable, "-c", PANDAS_SCRIPT.format(call), source[0]).output)
        ratio = result.seconds / (pandas_seconds + parquet.seconds)
        print(f"  {name}: {result}; pandas {pandas_seconds:.2f} s; ratio {ratio:.2f}", flush=True)
    drop_tables(url, "bench_rows")


def time_scoring(directory: Path, url: str, row_counts: list[int]) -> None:
    """Time `predict` with a linear model, so that input and output dominate the time."""
    time_command(PIPELINE, "train", write_table(directory / "small.csv", 2_000, 10), "--target", "y", *LINEAR_FLAGS)
    for rows in row_counts:
        drop_tables(url, "bench_new", "bench_scores")
        load_csv_into_table(url, "bench_new", csv := write_table(directory / "new.csv", rows, 10))
        scenarios = {
            "PostgreSQL to PostgreSQL": (url, "--table", "bench_new", "-o", url, "--output-table", "bench_scores")
        }
        if rows <= 1_000_000:
            scenarios["CSV to CSV"] = (csv, "-o", directory / "out.csv")
            scenarios["CSV to Parquet"] = (csv, "-o", directory / "out.parquet")
            scenarios["CSV to SQLite"] = (csv, "-o", f"sqlite:///{directory}/{rows}.db", "--output-table", "scores")
        for name, arguments in scenarios.items():
            print(f"{rows:,} x 10, {name}: {time_command(PIPELINE, 'predict', 'small', *arguments)}", flush=True)
    drop_tables(url, "bench_new", "bench_scores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "url", help="A PostgreSQL database. Its tables bench_rows, bench_new and bench_scores are dropped."
    )
    parser.add_argument("--read", nargs="*", type=int, default=[1_000, 1_000_000])
    parser.add_argument("--files", nargs="*", type=int, default=[10, 365])
    parser.add_argument("--score", nargs="*", type=int, default=[1_000, 1_000_000, 10_000_000])
    parser.add_argument("--baseline", type=Path, default=PIPELINE, help="Another release's `pipeline`, for Parquet.")
    args = parser.parse_args()
    for rows in args.read:
        with create_temporary_home() as directory:
            time_reading(directory, args.url, rows, args.files, args.baseline)
    if args.score:
        with create_temporary_home() as directory:
            time_scoring(directory, args.url, args.score)


if __name__ == "__main__":
    main()
