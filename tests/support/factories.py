"""Synthetic tables, and a pipeline run without Prefect or MLflow."""

import json
import re
from functools import cached_property

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from pipeline.config.settings import Settings
from pipeline.data.dataset import load_dataset
from pipeline.data.external_test import append_test_source
from pipeline.data.split import split_rows
from pipeline.utils.execution import Resources

QUICK = {"families": ["sklearn"], "baselines": ["linear"], "outliers": "none", "report": False}
ALL_FAMILIES = {"families": ["sklearn", "torch", "blend"], "baselines": None, "preset": "fast"}


def make_linear_frame(rows=300, seed=0, slope=3.0):
    """Return `rows` rows of y = `slope` * size, plus 5 for kind B, with noise of standard deviation 0.5."""
    rng = np.random.default_rng(seed)
    size, kind = rng.uniform(1, 10, rows).round(4), rng.choice(["A", "B"], rows)
    y = slope * size + 5 * (kind == "B") + rng.normal(0, 0.5, rows)
    return pd.DataFrame({"size": size, "kind": kind, "y": y.round(4)})


def make_nonlinear_frame(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, (2, rows))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) + a * b + rng.normal(0, 0.1, rows)})


def make_daily_frame(days=200, shops=20, seed=0, start=0):
    """Return a row per shop and day: y = 50 + 10 * price + shop index, with noise of standard deviation 2."""
    rng = np.random.default_rng([seed, start])
    day, shop = np.divmod(np.arange(days * shops), shops)
    price = rng.uniform(1, 5, len(day)).round(3)
    y = 50 + 10 * price + shop + rng.normal(0, 2, len(day))
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(start + day, "D")
    return pd.DataFrame({"day": dates, "shop": [f"s{s}" for s in shop], "price": price, "y": y.round(3)})


def make_sales_frame(days=140, stores=6, seed=0):
    """Return daily sales by store: a size, times a drifting level, a weekly cycle and a promotion effect."""
    rng = np.random.default_rng(seed)
    day, store = np.divmod(np.arange(days * stores), stores)
    level = np.exp(rng.normal(0, 0.04, (days, stores)).cumsum(axis=0)).ravel()
    promotion = rng.integers(0, 2, len(day))
    y = 100 * (1 + store) * level * (1 + 0.3 * (day % 7 >= 5)) * (1 + 0.2 * promotion) * rng.normal(1, 0.02, len(day))
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"day": dates, "store": store + 1, "promotion": promotion, "y": y.round(2)})


def load_table(directory, content, name="table.csv", **settings):
    """Write `content` (a frame, text or bytes) to the file `name`, and return its dataset and settings."""
    path = directory / name
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, index=False)
    elif content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = Settings(**{"source": str(path), "target": "y", **settings})
    return load_dataset(settings), settings


class PipelineRun:
    """The training stages on `frame` without Prefect or MLflow. `champion` supplies the row key and time column."""

    def __init__(self, directory, frame, champion=None, last_run=None, **settings):
        from pipeline.estimators.custom import build_custom_families
        from pipeline.evaluation.results import evaluate_candidates
        from pipeline.training.extreme_rows import exclude_extreme_rows
        from pipeline.training.stages import train

        self.champion, self.last_run = champion, last_run
        self.data, self.settings = load_table(directory, frame, **{**QUICK, **settings})
        snapshot = champion and champion.record.snapshot
        keys = [champion.record.key] if champion else []
        self.split = split_rows(self.data, self.settings, keys, snapshot and snapshot.time_column)
        self.split = exclude_extreme_rows(self.split, self.settings.modeling)
        self.split = append_test_source(self.split, self.settings)
        self.data = self.split.data
        self.trained = train(self.split.train, self.settings.modeling, build_custom_families(self.settings.modeling))
        self.evaluation = evaluate_candidates(self.trained, self.data, self.split, Resources())
        self.metrics, self.prepared = self.evaluation.metrics, self.trained.prepared

    @cached_property
    def served(self):
        from pipeline.evaluation.refit import refit_on_all_rows

        return refit_on_all_rows(self.evaluation, self.split, Resources())

    @cached_property
    def saved(self):
        from pipeline.evaluation.records import build_saved_models

        return build_saved_models(self.served, self.evaluation, self.split, self.settings.data.weight)[
            self.trained.best
        ]

    @cached_property
    def decision(self):
        from pipeline.promotion.gate import decide_promotion

        last_run = self.last_run and self.last_run.record
        challenger = self.served[self.trained.best].model
        return decide_promotion(
            self.evaluation, challenger, self.data, self.split, self.settings.promotion.gate, self.champion, last_run
        )


class NearestNeighborRegressor(BaseEstimator):
    """A regressor that belongs to no installed package."""

    def fit(self, x, y):
        self.x_, self.y_ = x, y
        return self

    def predict(self, x):
        return self.y_[np.square(x[:, None] - self.x_).sum(axis=2).argmin(axis=1)]


def train_saved_model(directory, frame, **settings):
    return PipelineRun(directory, frame, **settings).saved


def serialize_fit(model):
    """Return all of `model` but the magnitudes that resolve ambiguous numbers, which are read before the split."""
    arrays = {}
    description = re.sub(r'"scale": \{"median"[^}]*\}', "", json.dumps(model.model_dump(context=arrays)))
    return description, [array.tobytes() for array in arrays.values()]
