"""Test error and fit time of this package and its peers, on a directory of CSV tables.

  python benchmarks/accuracy.py DIRECTORY                               everything, which takes hours
  python benchmarks/accuracy.py DIRECTORY --contenders default fast --stored peers.csv
  python benchmarks/accuracy.py DIRECTORY --contenders default catboost --metric mae --tables ames laptops
  python benchmarks/accuracy.py DIRECTORY --contenders                  only show what has been measured

Results are stored in --results; a peer's are reused, since AutoGluon is slow, and ours are measured again.

A table's ratio is our error over the peer's, on the splits that both have. The score is the geometric mean of those
ratios, each clipped to 0.8-1.25 so that no one table dominates it. Times are compared only where both were timed.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from contender import CONTENDERS, METRICS, read_table

BENCHMARK_DIRECTORY = Path(__file__).parent
PEERS = ("autogluon", "autogluon_best", "catboost", "realmlp")
# Each of our contenders, and the peer that it is compared with.
PAIRS = (
    ("default", "autogluon"),
    ("default", "catboost"),
    ("torch", "realmlp"),
    ("fast", "catboost"),
    ("best", "autogluon"),
    ("best", "autogluon_best"),
    ("float32", "autogluon"),
)
RATIO_BOUNDS = (0.8, 1.25)
SMALL_TABLE_ROWS = 2_000  # On a smaller table, the error of one split has a high variance.
CASE_COLUMNS = ["contender", "table", "split_seed"]
MEASUREMENTS = ["score", "fit_s", "cpu_s", "one_row_ms", "rows_per_s", "coverage", "stored_kb"]


def ensure_peer_environment(directory: Path, base_python: str) -> Path:
    """Return the interpreter of the peers' virtual environment, which needs pandas 2 and an older Python."""
    pip = [directory / "bin" / "python", "-m", "pip"]
    if not (directory / "ready").exists():
        subprocess.run([base_python, "-m", "venv", directory], check=True)
        subprocess.run([*pip, "install", "-q", "-r", BENCHMARK_DIRECTORY / "peers.txt"], check=True)
        # torchvision does not load beside the CPU build of torch, and xgboost overwrites xgboost-cpu.
        subprocess.run([*pip, "uninstall", "-q", "-y", "torchvision", "xgboost", "xgboost-cpu"], check=True)
        subprocess.run([*pip, "install", "-q", "xgboost-cpu==3.2.0"], check=True)
        (directory / "ready").touch()
    return directory / "bin" / "python"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("directory", type=Path, help="holds TABLE.csv for each table")
    add_argument("--targets", type=Path, help="a CSV with the columns table and target; default: DIRECTORY/targets.csv")
    add_argument("--tables", nargs="+", help="run only these tables")
    add_argument(
        "--contenders", nargs="*", choices=CONTENDERS, default=["autogluon", "catboost", "default", "fast", "best"]
    )
    add_argument(
        "--metric", choices=METRICS, default="rmse", help="the metric for fitting and scoring; the quantile is 0.9"
    )
    add_argument(
        "--stored", type=Path, help="peers' RMSEs: a CSV with the columns table, peer, rmse and optionally split_seed"
    )
    add_argument("--split-seed", type=int, default=0, help="the seed of the first split")
    add_argument(
        "--splits",
        type=int,
        default=3,
        help=f"splits per table with under {SMALL_TABLE_ROWS:,} rows; larger ones get one",
    )
    add_argument("--results", type=Path, default=BENCHMARK_DIRECTORY / "results" / "accuracy.jsonl")
    add_argument(
        "--peers",
        type=Path,
        default=BENCHMARK_DIRECTORY / "results" / "peers",
        help="the peers' virtual environment; created if missing",
    )
    add_argument("--peers-python", default="python3.13", help="its interpreter; AutoGluon supports no newer one")
    return parser.parse_args()


def run_contenders(args: argparse.Namespace) -> pd.DataFrame:
    """Run the contenders, and return the latest result of each on each requested split."""
    targets = pd.read_csv(args.targets or args.directory / "targets.csv").groupby("table", sort=False)["target"].first()
    splits = [
        (table, args.split_seed + index)
        for table in args.tables or targets.index
        for index in range(
            args.splits if len(read_table(args.directory / f"{table}.csv", targets[table])) < SMALL_TABLE_ROWS else 1
        )
    ]
    args.results.parent.mkdir(exist_ok=True)
    args.results.touch()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    # Contenders are interleaved on each split, since a shared machine's speed drifts.
    for (table, seed), name in itertools.product(splits, args.contenders):
        case = {"contender": name, "table": table, "split_seed": seed, "metric": args.metric}
        if name in PEERS and any(case.items() <= result.items() for result in results):
            continue
        python = ensure_peer_environment(args.peers, args.peers_python) if name in PEERS else sys.executable
        command = [python, BENCHMARK_DIRECTORY / "contender.py", name, args.directory / f"{table}.csv", targets[table]]
        output = subprocess.check_output([*command, "--split-seed", str(seed), "--metric", args.metric], text=True)
        results.append(case | json.loads(output.splitlines()[-1]))
        with args.results.open("a") as file:
            print(json.dumps(results[-1]), file=file)
    all_results = [*(read_stored_results(args.stored) if args.stored else ()), *results]
    selected = [
        result
        for result in all_results
        if result.get("metric") == args.metric and (result["table"], result["split_seed"]) in splits
    ]
    return (
        pd.DataFrame(selected, columns=[*CASE_COLUMNS, *MEASUREMENTS])
        .drop_duplicates(CASE_COLUMNS, keep="last")
        .set_index(CASE_COLUMNS)
    )


def read_stored_results(file: Path) -> list[dict[str, Any]]:
    """Return the RMSEs in `file`, without its machine-specific times. `autogluon_240s` counts as `autogluon`."""
    return [
        {
            "contender": re.sub(r"_\d+s$", "", row["peer"]),
            "table": row["table"],
            "split_seed": row.get("split_seed", 0),
            "metric": "rmse",
            "score": row["rmse"],
        }
        for row in pd.read_csv(file).to_dict("records")
    ]


def print_results(results: pd.DataFrame) -> None:
    for measurement in MEASUREMENTS:
        if len(values := results[measurement].dropna()):
            print(f"\n{measurement}\n{values.unstack('contender').to_string(float_format='{:.5g}'.format, na_rep='')}")
    for ours, peer in PAIRS:
        if {ours, peer} <= set(results.index.unique("contender")):
            print(f"\n{ours} / {peer}: {format_comparison(results.loc[ours], results.loc[peer])}")


def format_comparison(ours: pd.DataFrame, peer: pd.DataFrame) -> str:
    """Return the error and time ratios of `ours` to `peer`, which each have one row per table and split."""
    log_ratios = np.log((ours / peer).astype(float))
    ratios = np.exp(log_ratios["score"].dropna().groupby("table").mean()).sort_values()
    lines = [
        f"score {np.exp(np.log(ratios.clip(*RATIO_BOUNDS)).mean()):.3f}; median {ratios.median():.3f}; "
        f"{(ratios < 1).sum()} wins on {len(ratios)} tables",
        ", ".join(f"{table} {ratio:.3f}" for table, ratio in ratios.items()),
    ]
    if len(timed_index := log_ratios["fit_s"].dropna().index):
        for measurement, label in (("fit_s", "fit time"), ("cpu_s", "CPU time")):
            our_seconds, peer_seconds = ours[measurement][timed_index].sum(), peer[measurement][timed_index].sum()
            lines.append(
                f"{label} on {len(timed_index)} splits: "
                f"{our_seconds:.1f} s / {peer_seconds:.1f} s = 1/{peer_seconds / our_seconds:.1f}"
            )
        lines.append(f"time for one row: {np.exp(log_ratios['one_row_ms'].mean()):.2f} of the peer's")
    return "\n  ".join(lines)


if __name__ == "__main__":
    print_results(run_contenders(parse_arguments()))
