"""Fitting of the `TargetScale`: the transform's power, and the center and scale of the transformed target."""

import numpy as np
lazy from scipy import stats  # Slow to import, and only the power transforms need it.

from pipeline.config.types import Transform
from pipeline.model.target_scale import TargetScale


def fit_target_scale(y: np.ndarray, transform: Transform, standardize: bool = True) -> TargetScale:
    """Return the scale of `transform` for `y`, with the maximum-likelihood power."""
    unit, power = 1.0, 0.0
    if transform == "box-cox":
        unit = float(np.median(y))
        power = stats.boxcox_normmax(y / unit, method="mle")
    elif transform == "yeo-johnson":
        power = stats.yeojohnson_normmax(y)
    power = float(np.clip(power, 0, 2))  # Outside this range, the inverse has a pole.
    scale = TargetScale(transform=transform, power=power, unit=unit, lowest=y.min(), highest=y.max())
    return standardize_scale(scale, scale.forward(y)) if standardize else scale


def standardize_scale(scale: TargetScale, transformed: np.ndarray) -> TargetScale:
    """Return `scale` with the mean and standard deviation of the `transformed` target."""
    return scale.model_copy(update={"centre": float(transformed.mean()), "spread": float(transformed.std()) or 1.0})


def fit_log_link(y: np.ndarray) -> TargetScale:
    """Return the scale for the Poisson loss, on which an output is log(prediction / mean of `y`)."""
    return TargetScale(transform="log", centre=float(np.log(y.mean() or 1.0)), lowest=y.min(), highest=y.max())


def is_outside_domain(y: np.ndarray, transform: Transform) -> np.ndarray:
    return y <= {"log": 0.0, "box-cox": 0.0, "log1p": -1.0}.get(transform, -np.inf)


def compute_skewness(y: np.ndarray) -> float:
    return float(np.mean(((y - y.mean()) / (y.std() or 1.0)) ** 3))
