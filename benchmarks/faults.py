"""Replay consecutive scheduled runs on a dated table: with valid data, and with each kind of fault at a random run.

python benchmarks/faults.py FILE --step 1D [--runs 15] [--max-rows 15000] [--seed 0] [--set KEY=VALUE ...]

The file's first column is the time and its last the target. After each run, the champion is scored on the valid rows
of the next step. One corrupt row stays in the table for good. Any other fault corrupts the new rows of three runs,
stays in the table for one more run, and is then repaired.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.loading import load_settings
from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset, load_dataset
from pipeline.data.split import Split, split_rows
from pipeline.evaluation.records import build_saved_models
from pipeline.evaluation.refit import refit_on_all_rows
from pipeline.evaluation.results import Evaluation, evaluate_candidates
from pipeline.model.serialization import SavedModel
from pipeline.promotion.decision import Decision
from pipeline.promotion.gate import decide_promotion
from pipeline.training.extreme_rows import exclude_extreme_rows
from pipeline.training.stages import train
from pipeline.utils.execution import Resources

FAULTY_RUNS, UNREPAIRED_RUNS = 3, 1


@dataclass(frozen=True)
class TrainedRun:
    """A run up to the gate. It depends on the champion only through the split key, which stays the same here."""

    settings: Settings
    data: Dataset
    split: Split
    evaluation: Evaluation
    challenger: SavedModel

    def run_gate(self, champion: SavedModel | None, last: SavedModel | None) -> Decision:
        arguments = (self.evaluation, self.challenger.model, self.data, self.split, self.settings.promotion.gate)
        return decide_promotion(*arguments, champion, last and last.record)


def train_run(table: pd.DataFrame, assignments: list[str], champion: SavedModel | None) -> TrainedRun:
    """Train as a scheduled run does, without MLflow and Prefect."""
    with tempfile.TemporaryDirectory() as directory:
        table.to_parquet(path := Path(directory, "table.parquet"), index=False)
        settings = load_settings(None, assignments, source=str(path))
        data = load_dataset(settings)
    record = champion and champion.record
    split = split_rows(data, settings, [record.key] if record else [], record and record.snapshot.time_column)
    data = split.data
    split = exclude_extreme_rows(split, settings.modeling)
    trained = train(split.train, settings.modeling)
    evaluation = evaluate_candidates(trained, data, split, Resources())
    challenger = build_saved_models(refit_on_all_rows(evaluation, split, Resources()), evaluation, split)[trained.best]
    return TrainedRun(settings, data, split, evaluation, challenger)


def inject_faults(
    table: pd.DataFrame, batch: np.ndarray, random: np.random.Generator
) -> dict[str, tuple[pd.DataFrame, range]]:
    """Return each fault's corrupt table and the runs that read it. `batch` is the run in which each row arrives."""
    target, run_count = table.columns[-1], batch.max()
    numbers = [name for name in table.columns[1:-1] if table[name].dtype.kind in "fi"]
    measures = [name for name in numbers if table[name].dtype.kind == "f" and table[name].nunique() > 100]
    faults = {}

    def inject(label: str, corrupt: Callable[[pd.DataFrame], pd.DataFrame]) -> None:
        start = random.integers(2, run_count - FAULTY_RUNS - UNREPAIRED_RUNS)
        is_corrupt = (batch >= start) & (batch < start + FAULTY_RUNS)
        corrupt_table = pd.concat([table[~is_corrupt], corrupt(table[is_corrupt])]).sort_index()
        faults[label] = corrupt_table, range(start, start + FAULTY_RUNS + UNREPAIRED_RUNS)

    for label, start in (("one target x100", random.integers(1, run_count - 3)), ("the same in a first run", 0)):
        arrived = table[(batch <= start) & (table[target] > 0)]
        newest = arrived.index[arrived.iloc[:, 0].dt.floor("D") == arrived.iloc[:, 0].max().floor("D")]
        scaled = table[target].mask(table.index == random.choice(newest), table[target] * 100)
        faults[label] = table.assign(**{target: scaled}), range(start, run_count)
    inject("targets x100", lambda rows: rows.assign(**{target: rows[target] * 100}))
    inject("targets /10", lambda rows: rows.assign(**{target: rows[target] / 10}))
    if measures:
        name = random.choice(measures)
        inject(f"{name} x100", lambda rows: rows.assign(**{name: rows[name] * 100}))
    labels = [name for name in table.columns[1:-1] if table[name].dtype.kind == "O"]
    if len(names := max(numbers, labels, key=len)) > 1:
        first, second = random.choice(names, 2, replace=False)
        inject(f"{first} and {second} swapped", lambda rows: rows.assign(**{first: rows[second], second: rows[first]}))
    start = random.integers(2, run_count - FAULTY_RUNS)
    leak = table[target] * random.normal(1.19, 0.01, len(table))
    faults["a leak"] = table.assign(gross=leak), range(start, start + FAULTY_RUNS)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--step", type=pd.Timedelta, required=True, help="between runs")
    parser.add_argument("--end", type=pd.Timestamp, help="of the replay; by default that of the table")
    parser.add_argument("--query", help="selects rows, in pandas' syntax")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--max-rows", type=int, default=15_000, help="Older rows are left out.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clean-only", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    args = parser.parse_args()

    table = pd.read_csv(args.file, parse_dates=[0])
    table = table.query(args.query) if args.query else table
    time, target = table.columns[0], table.columns[-1]
    table = table[table[time] <= (args.end or table[time].max())].tail(args.max_rows).reset_index(drop=True)
    batch = (args.runs - (table[time].max() - table[time]) // args.step).clip(lower=0).to_numpy()
    assignments = [f"target={target}", "preset=fast", "families=sklearn", *args.assignments]
    clean_runs: dict[int, TrainedRun] = {}

    def replay(corrupt_table: pd.DataFrame, faulty_runs: range) -> tuple[np.ndarray, list[Decision]]:
        champion, last, errors, decisions = None, None, [], []
        for index in range(args.runs):
            if index in faulty_runs:
                run = train_run(corrupt_table[batch <= index], assignments, champion)
            else:
                run = clean_runs.get(index) or train_run(table[batch <= index], assignments, champion)
                clean_runs[index] = run
            decisions.append(run.run_gate(champion, last))
            last = run.challenger
            champion = last if decisions[-1].promoted else champion
            rows = table[batch == index + 1]
            predictions = champion.model.predict(rows).prediction if champion else np.inf
            errors.append(np.mean((predictions - rows[target]) ** 2))
            if decisions[-1].held and index not in faulty_runs:
                print(f"  valid run {index}: {decisions[-1].reason}")
        return np.sqrt(errors), decisions

    clean, decisions = replay(table, range(0))
    held, promoted = (sum(getattr(decision, name) for decision in decisions) for name in ("held", "promoted"))
    print(f"{Path(args.file).stem}: of {args.runs} valid runs, {promoted} promoted and {held} held", flush=True)
    faults = {} if args.clean_only else inject_faults(table, batch, np.random.default_rng(args.seed))
    for label, (corrupt_table, faulty_runs) in faults.items():
        errors, decisions = replay(corrupt_table, faulty_runs)
        states = "".join("H" if each.held else "P" if each.promoted else "k" for each in decisions)
        pooled = np.linalg.norm(errors[faulty_runs]) / np.linalg.norm(clean[faulty_runs])
        worst = np.max(errors / np.maximum(clean, np.median(clean)))  # On a day of closure, the error is near zero.
        print(
            f"  {label:40} from run {faulty_runs.start:2}  {states}  RMSE / clean: {pooled:.2f} while faulty, "
            f"worst period {worst:.2f}  {decisions[faulty_runs.start].reason[:110]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
