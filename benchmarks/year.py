"""Simulate a year of daily runs on a growing table, with each kind of corrupt data and two distribution shifts.

python benchmarks/year.py [--seed 0] [--window DAYS] [--runs 365]

Corrupt data is repaired before the next run.
"""

import argparse

import numpy as np
import pandas as pd

from faults import train_run

SHOP_COUNT, HISTORY_DAYS = 24, 120
LEVEL_SHIFT, PATTERN_SHIFT = 0.33, 0.66  # as fractions of the year
FAST_SETTINGS = [
    "target=y",
    "preset=default",
    "families=sklearn",
    "baselines=ridge",
    "outliers=none",
    "derived_features=none",
]


def generate_daily_rows(
    day: int, has_level_shift: bool, has_pattern_shift: bool, random: np.random.Generator
) -> pd.DataFrame:
    price, visitors = random.uniform(1, 5, SHOP_COUNT), random.gamma(6, 10, SHOP_COUNT)
    y = (
        100
        + (12 if has_pattern_shift else -12) * (price - 3)
        + 0.4 * visitors
        + np.arange(SHOP_COUNT)
        + 8 * (day % 7 > 4)
    )
    y = (y + random.normal(0, 2) + random.standard_t(5, SHOP_COUNT) * 4) * (1.4 if has_level_shift else 1)
    date = pd.Timestamp("2025-01-01") + pd.Timedelta(days=day)
    shops = [f"shop {number}" for number in range(SHOP_COUNT)]
    return pd.DataFrame({"date": date, "shop": shops, "price": price, "visitors": visitors, "y": y}).round(
        {"price": 2, "visitors": 0, "y": 2}
    )


def replace_newest_rows(table: pd.DataFrame, **columns: object) -> pd.DataFrame:
    return pd.concat([table.iloc[:-SHOP_COUNT], table.iloc[-SHOP_COUNT:].assign(**columns)])


FAULTS = {
    "truncated": lambda table: table.head(int(0.45 * len(table))),
    "missing shop": lambda table: table[table.shop != "shop 7"],
    "missing column": lambda table: table.assign(price=None),
    "new values missing": lambda table: replace_newest_rows(table, visitors=np.nan),
    "all rows duplicated": lambda table: pd.concat([table, table]),
    "new rows duplicated": lambda table: pd.concat([table, table.tail(SHOP_COUNT)]),
    "restated in cents": lambda table: table.assign(y=table.y * 100),
    "new targets shuffled": lambda table: replace_newest_rows(
        table, y=lambda new: new.y.sample(frac=1, random_state=1).to_numpy()
    ),
    "new targets zero": lambda table: replace_newest_rows(table, y=0.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--window", type=int, help="keep only this many days")
    args = parser.parse_args()
    random = np.random.default_rng(args.seed)
    shifts = [round(fraction * args.runs) for fraction in (LEVEL_SHIFT, PATTERN_SHIFT)]
    stable_runs = [run for run in range(2, args.runs) if not any(0 <= run - shift < 10 for shift in shifts)]
    faults = dict(
        zip(random.choice(stable_runs, 3 * len(FAULTS), replace=False).tolist(), 3 * list(FAULTS), strict=True)
    )

    table = pd.concat([generate_daily_rows(day, False, False, random) for day in range(HISTORY_DAYS)])
    champion, last, promoted, held = None, None, [], []
    for run in range(args.runs):
        table = pd.concat([table, generate_daily_rows(HISTORY_DAYS + run, run >= shifts[0], run >= shifts[1], random)])
        table = table.tail(SHOP_COUNT * args.window) if args.window else table
        trained = train_run(FAULTS[faults[run]](table) if run in faults else table, FAST_SETTINGS, champion)
        decision, last = trained.run_gate(champion, last), trained.challenger
        champion = last if decision.promoted else champion
        if decision.promoted:
            promoted.append(run)
        if decision.held:
            held.append(run)
        if run in faults or not decision.promoted:
            print(f"run {run:3} ({faults.get(run, 'valid')}): {decision.reason[:130]}", flush=True)
    delays = [min((run - shift for run in promoted if run >= shift), default=None) for shift in shifts]
    for kind, runs in (("corrupt", set(faults)), ("valid", set(range(args.runs)) - set(faults))):
        print(f"Of {len(runs)} {kind} runs, {len(runs & set(held))} were held, {len(runs & set(promoted))} promoted.")
    print(f"The shifts were served after {delays} runs.")


if __name__ == "__main__":
    main()
