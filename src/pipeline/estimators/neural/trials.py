"""A trial's hyperparameters, and their sampling from the search space."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from pipeline.config.base import Section
from pipeline.config.loading import validate_section
from pipeline.config.model_settings import SearchSettings
from pipeline.config.types import Activation, Count, Decay, Fraction, NonNegative, Optimizer, Positive, TrialLoss

_LEARNING_RATES = {"sgd": (1e-3, 1e-1), "adam": (1e-3, 1e-2), "adamw": (1e-3, 1e-2), "muon": (0.018, 0.04)}
_CHOICES = ("optimizer", "loss", "hidden", "activation", "embedding", "decay")
_RANGES = ("learning_rate", "momentum", "weight_decay", "dropout", "embedding_gain", "averaging")
_LOG_UNIFORM = {"learning_rate", "weight_decay", "embedding_gain"}


class Trial(Section):
    optimizer: Optimizer
    loss: TrialLoss
    hidden: tuple[Count, ...]
    activation: Activation
    embedding: NonNegativeInt
    decay: Decay
    learning_rate: Positive
    momentum: Fraction
    weight_decay: NonNegative
    dropout: Fraction
    embedding_gain: Positive
    averaging: Fraction
    batch_size: Count
    derived: bool = True
    steps: Count | None = None
    """A fixed step count, which exempts the trial from successive halving."""


def draw_trials(space: SearchSettings, count: int, row_count: int, seed: int) -> list[Trial]:
    """Return the trials in `space.include`, then `count` random ones.

    Ranges are sampled by strata and choices assigned round-robin, so that a few trials still cover the space.
    """
    random = np.random.default_rng(seed)
    options = {**dict(space), "hidden": space.hidden or ((),), "loss": space.loss or ("mse",)}
    choices = list(itertools.product(*(options[name] for name in _CHOICES)))
    order = random.permutation(len(choices))
    quantiles = {name: (random.permutation(count) + random.uniform(0.25, 0.75, count)) / count for name in _RANGES}

    batch_size = space.batch_size or int(np.clip(2 ** round(math.log2(3 * row_count**0.5)), 64, 1024))

    def build_trial(combination: tuple[Any, ...], quantile: Mapping[str, float], overrides: dict[str, Any]) -> Trial:
        values = dict(zip(_CHOICES, combination, strict=True))
        optimizer = overrides.get("optimizer", values["optimizer"])
        ranges = {**options, "learning_rate": space.learning_rate or _LEARNING_RATES.get(optimizer, (1.0,))}
        values |= {name: _interpolate_range(ranges[name], quantile[name], name in _LOG_UNIFORM) for name in _RANGES}
        return validate_section(Trial, {**values, "batch_size": batch_size, **overrides})

    trials = [build_trial(choices[0], dict.fromkeys(_RANGES, 0.5), overrides) for overrides in space.include]
    # `derived` cycles in the order of `embedding_gain`, so that each value covers smooth and rough functions.
    derived_options, gain_ranks = space.derived or (True,), quantiles["embedding_gain"].argsort().argsort()
    for index in range(count):
        quantile = {name: quantiles[name][index] for name in _RANGES}
        derived = derived_options[gain_ranks[index] % len(derived_options)]
        trials.append(build_trial(choices[order[index % len(choices)]], quantile, {"derived": derived}))
    return trials


def _interpolate_range(bounds: tuple[float, ...], quantile: float, is_log_uniform: bool) -> float:
    low, high = min(bounds), max(bounds)
    value = low * (high / low) ** quantile if is_log_uniform and low > 0 else low + (high - low) * quantile
    return float(f"{value:.4g}")
