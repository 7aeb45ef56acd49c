"""Forecast accuracy on dated tables, through `pipeline.train` given only the target and the horizon.

python benchmarks/forecasts.py DIRECTORY [TABLE ...] [--preset fast] [--windows 1]

DIRECTORY has TABLE.csv, whose first column is the time and last the target, and peers.csv with the columns `table`,
`horizon` and `windows` ("cutoff/end;cutoff/end"). A model is trained up to each cutoff, and predicts the rows up to
the end. Each further column of peers.csv is a forecaster's pooled RMSE. With --lag-boosting, that one is run here.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from harness import create_temporary_home


def evaluate_window(frame, table, horizon, cutoff, end, arguments):
    """Return a row of errors for each row of `frame` in the window after `cutoff`."""
    import pipeline

    time_column, target = frame.columns[[0, -1]]
    name, is_train = f"{table}-{cutoff:%Y%m%d}", frame[time_column] <= cutoff
    frame = frame[frame[time_column] <= end]
    is_train = is_train[frame.index]
    test, start = frame[~is_train], time.monotonic()
    settings = {"target": target, "horizon": horizon, "preset": arguments.preset, "workers": arguments.workers}
    result = pipeline.train(frame[is_train], name=name, report=False, **settings)
    seconds = time.monotonic() - start
    loaded = pipeline.load(f"{name}@{result.challenger}")
    output = loaded.predict(test.drop(columns=target))
    is_covered = test[target].between(output["lower"], output["upper"])
    is_early = test[time_column] <= cutoff + (end - cutoff) / 2
    errors = {
        "rmse": (output["prediction"] - test[target]) ** 2,
        "coverage_early": is_covered.astype(float).where(is_early),
        "coverage_late": is_covered.astype(float).where(~is_early),
        "seconds": seconds,
        "promoted": float(result.promoted),
    }
    if arguments.lag_boosting:
        errors["lag_boosting"] = (predict_lag_boosting(frame, is_train, loaded) - test[target]) ** 2
    print(f"  {name}: {errors['rmse'].mean() ** 0.5:.5g}. {result.reason}", flush=True)
    return pd.DataFrame(errors)


def predict_lag_boosting(frame, is_train, loaded):
    import lag_boosting

    schema = loaded.members[0].model.features.series.index.series_schema
    (time_column, target), frequency = frame.columns[[0, -1]], schema.frequency
    steps, is_train = frequency.to_steps(frame[time_column].to_numpy()), is_train.to_numpy()
    periods, origins = [*frequency.short_periods, frequency.year_steps], np.full(sum(~is_train), steps[is_train].max())
    keys = list(schema.key_columns)
    return lag_boosting.forecast(
        frame, time_column, target, keys, steps, periods, schema.horizon_steps, is_train, origins
    )


def evaluate_table(peer, arguments):
    frame = pd.read_csv(arguments.directory / f"{peer.name}.csv", parse_dates=[0])
    windows = [[pd.Timestamp(text) for text in window.split("/")] for window in peer["windows"].split(";")]
    by_window = [
        evaluate_window(frame, peer.name, peer["horizon"], *window, arguments)
        for window in windows[: arguments.windows]
    ]
    means = pd.concat(by_window).mean()
    squared = means.index.intersection(["rmse", "lag_boosting"])
    means[squared] **= 0.5
    return means.combine_first(peer.drop(["horizon", "windows"])).astype(float)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--windows", type=int, help="Use only this many windows of each table.")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--lag-boosting", action="store_true")
    arguments = parser.parse_args()
    peers, results = pd.read_csv(arguments.directory / "peers.csv", index_col="table"), {}
    with create_temporary_home():
        for table in arguments.tables or peers.index:
            results[table] = evaluate_table(peers.loc[table], arguments)
            print(table, results[table].round(3).to_dict(), flush=True)
    scores = pd.DataFrame(results).T
    rivals = scores.drop(columns=["rmse", "coverage_early", "coverage_late", "seconds", "promoted"])
    print("RMSE ratios, geometric mean:", np.exp(np.log(rivals.rdiv(scores["rmse"], axis=0)).mean()).round(3).to_dict())
    print("Coverage:", scores[["coverage_early", "coverage_late"]].mean().round(3).to_dict())


if __name__ == "__main__":
    main()
