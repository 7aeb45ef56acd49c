"""The abalone job as a conventional Prefect and MLflow script: python baseline_flow.py empty | full WORKLOAD.json.

`full` runs the pipeline's stages with the same trials and epochs; `empty` only registers one model.
"""

import json
import os
import sys
from pathlib import Path

import feature_engine.encoding
import matplotlib.pyplot as plt
import mlflow
import numpy as np
import pandas as pd
import torch
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold, cross_val_score, train_test_split
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale

from baseline_loops import build_network, fit_network

stage = task(cache_policy=NO_CACHE)
ABALONE = Path(__file__).parents[1] / "src/pipeline/io/readers/bundled/1.parquet"


@stage
def explore_data(rows: pd.DataFrame, name: str) -> None:
    pd.plotting.scatter_matrix(rows[["Shell_weight", "Height", "Diameter", "Rings"]])
    mlflow.log_figure(plt.gcf(), f"{name}.png")
    mlflow.log_text(rows.describe().to_html() + rows.corr().to_html(), f"{name}.html")


@stage
def remove_outliers(rows: pd.DataFrame) -> pd.DataFrame:
    is_inlier = LocalOutlierFactor(contamination=0.05).fit_predict(scale(rows.drop(columns="Rings"))) > 0
    return rows[is_inlier & (rows.Height < 0.3) & (rows.Rings > 2)]


@stage
def fit_baselines(x: np.ndarray, y: np.ndarray, folds: KFold) -> object:
    forest = VotingRegressor([("forest", RandomForestRegressor(32, n_jobs=-1)), ("linear", LinearRegression())])
    scores = {}
    for model in (DummyRegressor(), LinearRegression(), forest, HistGradientBoostingRegressor()):
        with mlflow.start_run(nested=True):
            scores[model] = cross_val_score(model, x, y, cv=folds).mean()
            mlflow.log_metric("cv_r2", scores[model])
    return max(scores, key=scores.get).fit(x, y)


def train_network(x: np.ndarray, y: np.ndarray, workload: dict) -> torch.nn.Module:
    model, epochs = (
        build_network(x.shape[1], workload["hidden"]),
        round(workload["steps"] * workload["batch_size"] / len(y)),
    )
    fit_network(
        model,
        torch.optim.AdamW(model.parameters()),
        torch.tensor(x),
        torch.tensor(y),
        workload["batch_size"],
        epochs,
        True,
    )
    return model


@stage
def search_networks(x: np.ndarray, y: np.ndarray, folds: KFold, trials: list[dict]) -> None:
    for trial in trials:
        with mlflow.start_run(nested=True):
            mlflow.log_params(trial)
            for fold, (train, validation) in enumerate(folds.split(x)):
                predictions = train_network(x[train], y[train], trial)(torch.tensor(x[validation])).detach()
                mlflow.log_metric("rmse", root_mean_squared_error(y[validation], predictions), fold)


@stage
def register_model(model: object) -> None:
    logged = mlflow.sklearn.log_model(
        model,
        name="model",
        registered_model_name="plain",
        pip_requirements=["scikit-learn"],
        serialization_format="cloudpickle",
    )
    mlflow.MlflowClient().set_registered_model_alias("plain", "champion", logged.registered_model_version)


@flow
def run_empty_flow() -> None:
    register_model(LinearRegression().fit([[0], [1]], [0, 1]))


@flow
def run_full_flow(workload: dict) -> None:
    rows = feature_engine.encoding.OneHotEncoder().fit_transform(pd.read_parquet(ABALONE))
    train, _ = train_test_split(rows, test_size=0.2, random_state=0)
    explore_data(train, "before")
    train = remove_outliers(train)
    explore_data(train, "after")
    x, y = scale(train.drop(columns="Rings")).astype("float32"), scale(np.log(train.Rings)).astype("float32")
    folds = KFold(workload["folds"], shuffle=True, random_state=0)
    register_model(fit_baselines(x, y, folds))
    search_networks(x, y, folds, workload["search"])
    networks = [stage(train_network)(x, y, trial) for trial in workload["final"]]
    mlflow.pytorch.log_model(
        torch.nn.ModuleList(networks),
        name="torch",
        registered_model_name="plain",
        pip_requirements=["torch"],
        serialization_format="pickle",
    )


if __name__ == "__main__":
    os.chdir(Path(os.environ["PIPELINE_HOME"]).parent)
    mlflow.set_tracking_uri("sqlite:///plain.db")
    with mlflow.start_run():
        run_empty_flow() if sys.argv[1] == "empty" else run_full_flow(json.loads(Path(sys.argv[2]).read_text()))
