"""Monotone constraints: from the `monotone` setting to the direction of each numeric feature."""

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import Direction
from pipeline.data.training_set import TrainingSet
from pipeline.errors import InputError
from pipeline.model.features import Features
from pipeline.model.lineage import get_lineage
from pipeline.preprocessing.rules import get_column

# For each numeric feature: 1 if the prediction must not fall as it rises, -1 if it must not rise, and 0 if it is free.
# None means that no feature is constrained.
type Directions = np.ndarray | None

_SIGNS: dict[Direction, int] = {"increasing": 1, "decreasing": -1}


def resolve_constraints(training_set: TrainingSet, settings: ModelSettings) -> dict[str, Direction]:
    """Return `settings.monotone` by the exact column names of `training_set`. Raise `InputError` if it is invalid."""
    constraints: dict[str, Direction] = {}
    for name, direction in settings.monotone.items():
        column = get_column(name, training_set, "in `monotone`")
        if column is training_set.target:
            raise InputError(f"`monotone` names the target {column.name!r}. It accepts only feature columns.")
        if column.role not in {"number", "date"}:
            raise InputError(
                f"`monotone` accepts only numbers and dates, and {column.name!r} is a {column.role} column. "
                "Replace its values with their ranks, or set its role to number in `roles`."
            )
        if constraints.setdefault(column.name, direction) != direction:
            raise InputError(f"`monotone` sets {column.name!r} to both increasing and decreasing.")
    return constraints


def mask_constrained_features(features: Features) -> np.ndarray:
    """Return a mask of the numeric features that read a constrained column."""
    if not features.monotone:
        return np.zeros(len(features.all_names), bool)
    return np.array([not sources.isdisjoint(features.monotone) for sources in get_lineage(features)], bool)


def get_feature_directions(features: Features) -> Directions:
    """Return the directions in which a predictor of `features` must be monotone to satisfy `features.monotone`."""
    if not (is_constrained := mask_constrained_features(features)).any():
        return None
    assert not is_constrained[len(features.names) :].any(), "A derived feature reads a constrained column."
    directions = np.zeros(len(is_constrained), int)
    for index, (name, sources) in enumerate(zip(features.names, get_lineage(features), strict=False)):
        (column,) = sources
        # A missing-value indicator is constant over all values that have an order.
        if is_constrained[index] and name != f"{column} (blank)":
            directions[index] = _SIGNS[features.monotone[column]]
    return directions
