"""Replay a dated table through the training flow, period by period, and score each champion on the period after.

python benchmarks/replay.py FILE TARGET DATE_COLUMN DAYS [--periods 8] [--set KEY=VALUE ...]

The flow receives only the target. DATE_COLUMN and DAYS are used only to slice the file.
"""

import argparse

import numpy as np
import pandas as pd

from harness import create_temporary_home
from pipeline.services.session import open_prefect_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("target")
    parser.add_argument("date")
    parser.add_argument("days", type=int)
    parser.add_argument("--periods", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    args = parser.parse_args()

    with create_temporary_home() as directory, open_prefect_session() as wait_for_server:
        from pipeline import TabularRegressor
        from pipeline.config.loading import load_settings
        from pipeline.data.dataset import load_dataset
        from pipeline.flows.train import train
        from pipeline.tracking.registry import load_version

        wait_for_server()
        settings = load_settings(None, ["report=false", *args.assignments], source=args.file, target=args.target)
        table = pd.DataFrame(load_dataset(settings).values)
        dates, period, results = table[args.date], pd.Timedelta(days=args.days), []
        for remaining_periods in range(args.periods, 0, -1):
            origin = dates.max() - remaining_periods * period
            past, next_period = table[dates <= origin], table[(dates > origin) & (dates <= origin + period)]
            past.to_csv(directory / "replay.csv", index=False)
            outcome = train(settings.with_values(source=str(directory / "replay.csv")))
            champion, y = load_version("replay").saved, next_period[args.target]
            scored = champion.model.predict(next_period)
            refitted = TabularRegressor(preset=settings.modeling.preset).fit(
                past.drop(columns=args.target), past[args.target]
            )
            results.append(
                {
                    "rows": len(y),
                    "actual": np.mean((scored.prediction - y) ** 2),
                    "reported": champion.record.metrics["test_rmse"] ** 2,
                    "always refitted": np.mean((refitted.predict(next_period) - y) ** 2),
                    "covered": y.between(scored.lower, scored.upper).mean(),
                }
            )
            print(f"{origin:%Y-%m-%d} ({outcome.split}): {outcome.headline} {outcome.reason[:100]}", flush=True)
    summary = pd.DataFrame(results)
    means = summary.mul(summary.rows, axis=0).sum() / summary.rows.sum()
    actual, reported, refitted = np.sqrt(means[["actual", "reported", "always refitted"]])
    print(
        f"Actual RMSE {actual:.5g}: {actual / refitted:.3f} of the estimator refitted each period ({refitted:.5g}). "
        f"Reported {reported:.5g}: {reported / actual:.2f} of the actual RMSE. 90% intervals cover {means.covered:.1%}."
    )


if __name__ == "__main__":
    main()
