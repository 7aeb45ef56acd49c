"""Generators of synthetic tables, with the true coefficients of the linear ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from sklearn.datasets import make_friedman1, make_regression  # Slow to import.

from pipeline.config.settings import SyntheticSettings
from pipeline.errors import InputError, suggest_name
from pipeline.io.limits import check_shape

TARGET = "y"
SyntheticTable = tuple[np.ndarray, np.ndarray, np.ndarray | None, float]  # features, target, true weights, true bias


@dataclass(frozen=True)
class Truth:
    weights: dict[str, float]
    bias: float


def _build_linear_table(x: np.ndarray, weights: np.ndarray, bias: float, noise: np.ndarray) -> SyntheticTable:
    return x, x @ weights + bias + noise, weights, bias


def _generate_line(row_count: int, feature_count: int, noise: float, seed: int) -> SyntheticTable:
    if feature_count != 1:
        raise InputError(f"synthetic:line requires `synthetic.features` = 1; got {feature_count}. Use synthetic:plane.")
    errors = np.random.default_rng(seed).normal(0, noise, row_count)
    return _build_linear_table(np.arange(row_count)[:, None] / row_count, np.array([0.8]), 0.4, errors)


def _generate_noisy_line(row_count: int, feature_count: int, noise: float, seed: int) -> SyntheticTable:
    x, y, weights = make_regression(row_count, feature_count, noise=noise, bias=10, coef=True, random_state=seed)
    return x, y, np.atleast_1d(weights), 10.0


def _generate_plane(row_count: int, feature_count: int, noise: float, seed: int) -> SyntheticTable:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    return _build_linear_table(x, np.resize([2.0, -3.4], feature_count), 4.2, rng.normal(0, noise, row_count))


def _generate_friedman(row_count: int, feature_count: int, noise: float, seed: int) -> SyntheticTable:
    if feature_count < 5:
        raise InputError(f"synthetic:friedman requires `synthetic.features` of at least 5; got {feature_count}.")
    x, y = make_friedman1(row_count, feature_count, noise=noise, random_state=seed)
    return x, y, None, 0.0


# Each generator, with its default row count, feature count and noise.
_GENERATORS = {
    "line": (_generate_line, 100, 1, 0.0),
    "noisy-line": (_generate_noisy_line, 5_000, 1, 5.0),
    "plane": (_generate_plane, 1_000, 2, 0.01),
    "friedman": (_generate_friedman, 2_000, 10, 1.0),
}


def make_table(name: str, settings: SyntheticSettings) -> tuple[pd.DataFrame, Truth | None]:
    """Generate the synthetic table `name`. Return it with its true coefficients, or None if it is nonlinear."""
    if name not in _GENERATORS:
        raise InputError(f"Unknown synthetic source {name!r}. {suggest_name(name, _GENERATORS)}")
    generate, row_count, feature_count, noise = _GENERATORS[name]
    row_count, feature_count = settings.rows or row_count, settings.features or feature_count
    check_shape(f"synthetic:{name}", row_count, feature_count)
    x, y, weights, bias = generate(
        row_count, feature_count, noise if settings.noise is None else settings.noise, settings.seed
    )
    names = ["x"] if feature_count == 1 else [f"x{index + 1}" for index in range(feature_count)]
    truth = None if weights is None else Truth(dict(zip(names, weights.tolist(), strict=True)), bias)
    return pd.DataFrame(x, columns=names).assign(**{TARGET: y}), truth
