"""The built-in model families, and the compute budget of each preset."""

from dataclasses import dataclass
from typing import Literal, get_args

# The built-in families, by import path so that reading the settings imports no modelling library. All but torch
# are baselines: the best of them is registered as `sklearn`, and any of them may enter the blend.
FAMILIES = {
    "mean": "pipeline.estimators.constant:MEAN",
    "linear": "pipeline.estimators.linear:LEAST_SQUARES",
    "ridge": "pipeline.estimators.linear:RIDGE",
    "forest_linear": "pipeline.estimators.forest:FOREST_AND_RIDGE",
    "boosting": "pipeline.estimators.boosting:BOOSTING",
    "plain_boosting": "pipeline.estimators.boosting:PLAIN_BOOSTING",
    "torch": "pipeline.estimators.neural.family:NETWORKS",
}
# The trivial forecasts, which are baselines of every run on regular time series.
NAIVE_FAMILIES = {
    "naive": "pipeline.estimators.naive:NAIVE",
    "seasonal_naive": "pipeline.estimators.naive:SEASONAL_NAIVE",
}
BASELINES = tuple(name for name in FAMILIES if name != "torch")

PresetName = Literal["fast", "default", "best"]
FeatureKind = Literal["lags", "string_numbers", "ratios", "components", "ngrams", "neighbours", "coordinates"]


@dataclass(frozen=True)
class Preset:
    """A compute budget, counted in steps and trees rather than seconds so that results are reproducible."""

    folds: int
    baselines: tuple[str, ...]
    evaluates_lof: bool  # the slower of the two outlier filters
    feature_kinds: tuple[FeatureKind, ...]  # evaluated unless `derived_features` disables them
    distance_steps: int  # gradient steps of metric learning for the neighbor features
    boosting_rate: float
    forest_trees: int
    trials: int
    small_shapes: tuple[tuple[int, ...], ...]  # the hidden layers to try, under 5,000 rows
    large_shapes: tuple[tuple[int, ...], ...]
    max_steps: int  # per trial
    ensemble_size: int
    final_networks: int  # fitted on all training rows
    error_tails: bool  # whether the error model may fit the lower and upper tails separately


PRESETS: dict[PresetName, Preset] = {
    "fast": Preset(
        folds=3,
        baselines=("mean", "linear", "ridge", "boosting"),
        evaluates_lof=False,
        feature_kinds=("lags", "string_numbers", "ratios", "ngrams", "neighbours", "coordinates"),
        distance_steps=60,
        boosting_rate=0.3,
        forest_trees=16,
        trials=2,
        small_shapes=((64, 64),),
        large_shapes=((64, 64),),
        max_steps=300,
        ensemble_size=3,
        final_networks=0,
        error_tails=False,
    ),
    "default": Preset(
        folds=4,
        baselines=BASELINES,
        evaluates_lof=True,
        feature_kinds=get_args(FeatureKind),
        distance_steps=400,
        boosting_rate=0.1,
        forest_trees=24,
        trials=4,
        small_shapes=((64, 64, 64),),
        large_shapes=((96, 96),),
        max_steps=1600,
        ensemble_size=6,
        final_networks=5,
        error_tails=True,
    ),
    "best": Preset(
        folds=8,
        baselines=BASELINES,
        evaluates_lof=True,
        feature_kinds=get_args(FeatureKind),
        distance_steps=800,
        boosting_rate=0.05,
        forest_trees=64,
        trials=6,
        small_shapes=((96, 96, 96),),
        large_shapes=((128, 128, 128),),
        max_steps=3600,
        ensemble_size=12,
        final_networks=12,
        error_tails=True,
    ),
}
