"""Fit one contender on one table and print its measurements as one line of JSON.

`accuracy.py` runs this file in the contender's own environment, so each function imports its own library.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

Predict = Callable[[pd.DataFrame], Any]
Fit = Callable[[pd.DataFrame, pd.Series], Predict]

QUANTILE = 0.9
# Functions of target minus prediction. They are defined here because the peers' environment lacks this package.
METRICS: dict[str, Callable[[np.ndarray], float]] = {
    "rmse": lambda errors: np.sqrt(np.mean(errors**2)),
    "mae": lambda errors: np.mean(np.abs(errors)),
    "quantile": lambda errors: np.mean(np.maximum(QUANTILE * errors, (QUANTILE - 1) * errors)),
}


def read_table(file: str | Path, target: str) -> pd.DataFrame:
    return pd.read_csv(file).dropna(subset=[target]).drop_duplicates()


def fit_imputer(train: pd.DataFrame) -> tuple[Callable[[pd.DataFrame], pd.DataFrame], list[str]]:
    """Return an imputer for peers that reject missing values, and the columns that it makes categorical."""
    medians = train.median(numeric_only=True)
    categorical_columns = [name for name in train if name not in medians.index]
    fill_values = {**medians.to_dict(), **dict.fromkeys(categorical_columns, "missing")}
    dtypes = dict.fromkeys(categorical_columns, "category")
    return (lambda rows: rows.fillna(fill_values).astype(dtypes)), categorical_columns


def load_autogluon(metric: str, **options: Any) -> Fit:
    from autogluon.tabular import TabularPredictor

    objective = {
        "rmse": {"problem_type": "regression"},
        "mae": {"problem_type": "regression", "eval_metric": "mean_absolute_error"},
        "quantile": {"problem_type": "quantile", "quantile_levels": [QUANTILE]},
    }[metric]

    def fit_model(rows: pd.DataFrame, target: pd.Series) -> Predict:
        predictor = TabularPredictor(target.name, path=tempfile.mkdtemp(), verbosity=0, **objective)
        predictor.fit(rows.join(target), **options)
        predictor.persist()  # Otherwise every prediction reloads the models from disk.
        return predictor.predict

    return fit_model


def load_catboost(metric: str) -> Fit:
    from catboost import CatBoostRegressor

    loss = {"rmse": "RMSE", "mae": "MAE", "quantile": f"Quantile:alpha={QUANTILE}"}[metric]

    def fit_model(rows: pd.DataFrame, target: pd.Series) -> Predict:
        impute, categorical_columns = fit_imputer(rows)
        model = CatBoostRegressor(
            loss_function=loss, verbose=0, allow_writing_files=False, cat_features=categorical_columns
        )
        model.fit(impute(rows), target)
        return lambda new_rows: model.predict(impute(new_rows))

    return fit_model


def load_realmlp(metric: str) -> Fit:
    """Return the fit function of RealMLP, which minimizes RMSE regardless of `metric`."""
    from pytabkit import RealMLP_TD_Regressor

    def fit_model(rows: pd.DataFrame, target: pd.Series) -> Predict:
        impute, _ = fit_imputer(rows)
        model = RealMLP_TD_Regressor(random_state=0).fit(impute(rows), target.astype(float))
        return lambda new_rows: model.predict(impute(new_rows))

    return fit_model


def load_pipeline(metric: str, **settings: Any) -> Fit:
    import pipeline.estimators.neural.family
    import pipeline.training.stages  # noqa: F401  (imports are not timed, for any contender)
    from pipeline import TabularRegressor

    return lambda rows, target: TabularRegressor(metric=metric, **settings).fit(rows, target).predict


CONTENDERS: dict[str, Callable[[str], Fit]] = {
    "autogluon": load_autogluon,
    "autogluon_best": partial(load_autogluon, presets="best_quality", time_limit=300),
    "catboost": load_catboost,
    "realmlp": load_realmlp,
    "default": load_pipeline,
    "torch": partial(load_pipeline, family="torch"),
    "sklearn": partial(load_pipeline, family="sklearn"),
    "fast": partial(load_pipeline, preset="fast"),
    "best": partial(load_pipeline, preset="best"),
    "float32": partial(load_pipeline, settings={"search": {"precision": "float32"}}),
}


def measure_median_seconds(action: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def record_job_timing() -> dict[str, float]:
    """Return a dict that receives the total work and the critical path of the pipeline's next fit."""
    timing: dict[str, float] = {}
    log = logging.getLogger("pipeline.utils.parallel.jobs")
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: timing.update(work_s=record.timing.work, path_s=record.timing.critical_path))
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("file")
    parser.add_argument("target")
    parser.add_argument("--split-seed", type=int, default=0)
    parser.add_argument("--metric", choices=METRICS, default="rmse")
    args = parser.parse_args()

    table = read_table(args.file, args.target)
    train, test = train_test_split(table, test_size=0.2, random_state=args.split_seed)
    y_test = test.pop(args.target).to_numpy(float)
    target = train.pop(args.target)
    fit = CONTENDERS[args.contender](args.metric)
    job_timing = record_job_timing()
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    predict = fit(train, target)
    measurements = {
        "fit_s": time.perf_counter() - start,
        "cpu_s": sum(os.times()[:4]) - cpu_start,  # including worker processes
        **job_timing,
        "score": float(METRICS[args.metric](y_test - np.ravel(predict(test)))),
        "one_row_ms": 1000 * measure_median_seconds(lambda: predict(test.iloc[:1]), 21),
        "rows_per_s": len(test) / measure_median_seconds(lambda: predict(test), 3),
        "test_rows": len(test),
    }
    estimator = getattr(predict, "__self__", None)
    if hasattr(estimator, "predict_frame"):
        scored = estimator.predict_frame(test)
        measurements["stored_kb"] = len(estimator.model_.to_bytes()) / 1000
        measurements["coverage"] = float(np.mean((scored["lower"] <= y_test) & (y_test <= scored["upper"])))
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
