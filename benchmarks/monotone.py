"""Test RMSE under monotone constraints: this package with and without them, and CatBoost with them.

PEER_PYTHON benchmarks/monotone.py DIRECTORY --contenders catboost    in an environment with CatBoost and scikit-learn
python benchmarks/monotone.py DIRECTORY                               adds ours to --results, and prints the ratios
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from contender import fit_imputer, read_table

# The target, and the sign of each constraint.
TABLES = {
    "concrete": ("strength", {"cement": 1, "age": 1, "water": -1}),
    "insurance": ("charges", {"age": 1, "bmi": 1, "children": 1}),
    "abalone": ("Rings", {"Shell_weight": 1, "Height": 1}),
    "car_claims": ("CLM_AMT", {"MVR_PTS": 1, "CLM_FREQ": 1, "KIDSDRIV": 1, "TRAVTIME": 1}),
    "california": ("median_house_value", {"median_income": 1}),
    "diamonds": ("price", {"carat": 1}),
    "ames": ("SalePrice", {"Gr Liv Area": 1, "Overall Qual": 1, "Overall Cond": 1, "Lot Area": 1}),
    "wine_white": ("quality", {"alcohol": 1, "volatile acidity": -1}),
}


def predict_test_rows(contender: str, train: pd.DataFrame, test: pd.DataFrame, table: str) -> np.ndarray:
    target, signs = TABLES[table]
    x, test_x = train.drop(columns=target), test.drop(columns=target)
    if contender == "catboost":
        from catboost import CatBoostRegressor

        impute, categories = fit_imputer(x)
        model = CatBoostRegressor(
            verbose=0, allow_writing_files=False, cat_features=categories, monotone_constraints=signs, thread_count=1
        )
        return model.fit(impute(x), train[target]).predict(impute(test_x))
    from pipeline import TabularRegressor

    monotone = {name: "increasing" if sign > 0 else "decreasing" for name, sign in signs.items()}
    settings = {"monotone": monotone} if contender == "constrained" else {}
    return TabularRegressor(settings=settings).fit(x, train[target]).predict(test_x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--contenders", nargs="*", default=["constrained", "unconstrained"])
    parser.add_argument("--tables", nargs="*", default=list(TABLES))
    parser.add_argument("--results", type=Path, default=Path("monotone.jsonl"))
    arguments = parser.parse_args()
    for table in arguments.tables:
        target = TABLES[table][0]
        rows = read_table(arguments.directory / f"{table}.csv", target)
        train, test = train_test_split(rows, test_size=0.2, random_state=0)
        for contender in arguments.contenders:
            rmse = np.sqrt(np.mean((predict_test_rows(contender, train, test, table) - test[target]) ** 2))
            with arguments.results.open("a") as results:
                print(json.dumps({"table": table, "contender": contender, "rmse": rmse}), file=results)
    results = pd.read_json(arguments.results, lines=True).groupby(["table", "contender"])["rmse"].last().unstack()
    print(results.to_string())
    if "constrained" in results:
        ratios = results.drop(columns="constrained").rdiv(results["constrained"], axis=0)
        print("Constrained over each, geometric mean:", np.exp(np.log(ratios).mean()).round(3).to_dict())


if __name__ == "__main__":
    main()
