"""Compare interval score and coverage with those of conformalized quantile boosting.

python benchmarks/intervals.py DIRECTORY [--targets FILE]

The targets file is a CSV with the columns `table` and `target`. Tables with fewer than 500 test rows are skipped.
Results are stored in --results. Those of quantile boosting are reused, and ours are measured again.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

from pipeline import TabularRegressor
from pipeline.metrics.definitions import compute_coverage, compute_interval_losses

LEVELS = (0.8, 0.9, 0.95)
MIN_TEST_ROWS = 500
IntervalBounds = dict[float, np.ndarray]  # by level, (2, test rows)


def read_train_test_split(file: Path, target: str) -> list[pd.DataFrame]:
    return train_test_split(pd.read_csv(file).dropna(subset=[target]).drop_duplicates(), test_size=0.2, random_state=0)


def predict_with_pipeline(x: pd.DataFrame, y: pd.Series, test: pd.DataFrame) -> IntervalBounds:
    model = TabularRegressor().fit(x, y)
    return {level: model.predict_frame(test, level)[["lower", "upper"]].to_numpy().T for level in LEVELS}


def predict_with_quantile_boosting(x: pd.DataFrame, y: pd.Series, test: pd.DataFrame) -> IntervalBounds:
    """Return 90% intervals as in Romano, Patterson and Candès (2019), calibrated on a fifth of the rows."""
    for name in x.select_dtypes(exclude="number"):
        categories = x[name].value_counts().index[:250]  # The booster takes 255 categories at most.
        x, test = (
            rows.assign(**{name: pd.Categorical(rows[name].where(rows[name].isin(categories)), categories)})
            for rows in (x, test)
        )
    x, x_calibration, y, y_calibration = train_test_split(x, y, test_size=0.2, random_state=0)
    low, high = (
        HistGradientBoostingRegressor(
            loss="quantile", quantile=quantile, max_iter=500, early_stopping=True, random_state=0
        ).fit(x, y)
        for quantile in (0.05, 0.95)
    )
    conformity_scores = np.maximum(
        low.predict(x_calibration) - y_calibration, y_calibration - high.predict(x_calibration)
    )
    margin = np.quantile(conformity_scores, 0.9 * (1 + 1 / len(conformity_scores)), method="higher")
    return {0.9: np.array([low.predict(test) - margin, high.predict(test) + margin])}


CONTENDERS: dict[str, Callable[[pd.DataFrame, pd.Series, pd.DataFrame], IntervalBounds]] = {
    "ours": predict_with_pipeline,
    "cqr": predict_with_quantile_boosting,
}


def evaluate_contender(contender: str, file: Path, target: str) -> dict[str, float]:
    """Return the 90% interval score and the coverage at each level, or an empty dict if the table is rejected."""
    train, test = read_train_test_split(file, target)
    try:
        intervals = CONTENDERS[contender](train.drop(columns=target), train[target], test.drop(columns=target))
    except ValueError as error:
        print(f"{contender} on {file.stem}: {error}", file=sys.stderr)
        return {}
    y = test[target].to_numpy()
    coverages = {f"covered {level:.0%}": 100 * compute_coverage(y, *bounds) for level, bounds in intervals.items()}
    return {"score": float(compute_interval_losses(y, *intervals[0.9], 0.9).mean()), **coverages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--targets", type=Path, help="default: DIRECTORY/targets.csv")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "intervals.json")
    args = parser.parse_args()

    targets = pd.read_csv(args.targets or args.directory / "targets.csv").groupby("table")["target"].first()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    args.results.parent.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for table, target in targets.items():
        if len(read_train_test_split(file := args.directory / f"{table}.csv", target)[1]) < MIN_TEST_ROWS:
            continue
        for contender in CONTENDERS:
            if contender == "ours" or contender not in results.get(table, {}):
                results.setdefault(table, {})[contender] = evaluate_contender(contender, file, target)
        args.results.write_text(json.dumps(results))
    summary = pd.DataFrame({table: result["ours"] for table, result in results.items()}).T
    peer_scores = pd.Series({table: result["cqr"].get("score") for table, result in results.items()}, dtype=float)
    summary["score / cqr"] = summary["score"] / peer_scores
    summary = summary.drop(columns="score")
    summary.loc["geometric mean"] = np.exp(np.log(summary).mean())
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
