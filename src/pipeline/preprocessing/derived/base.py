"""The protocol of a kind of derived feature, the record of its trial, and the ranking that it is chosen from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Protocol

import numpy as np

from pipeline.config.presets import FeatureKind
from pipeline.data.training_set import subsample
from pipeline.model.derived.arithmetic import Standardizer
from pipeline.model.features import Features, FeatureTransformer
from pipeline.preprocessing.monotone import mask_constrained_features

if TYPE_CHECKING:
    from pipeline.preprocessing.prepared import Examples, Prepared

# Maps examples and a seed to each numeric, then each categorical, feature's fraction of the gain of boosted trees.
Importances = Callable[["Examples", int], np.ndarray]

_RANKING_ROWS = 5_000  # enough to rank columns
_MIN_DISTINCT_VALUES = 5  # Arithmetic on a feature with fewer adds nothing to two tree splits.


@dataclass(frozen=True)
class FeatureTrial:
    """A kind of derived feature, and the proxy score without and with it."""

    name: FeatureKind
    kept: bool
    forced: bool
    features: tuple[str, ...]  # named after the user's columns
    score_without: float
    score_with: float


@dataclass(frozen=True, repr=False)
class FittedTransformer:
    transformer: FeatureTransformer
    columns: np.ndarray  # (rows, features), for the final fit
    by_fold: np.ndarray | None = None  # (folds, rows, features), if the features use the target


class FeatureSpec(Protocol):
    """The choices of one kind. It refers to inputs by name, since their indices differ between training sets."""

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        """Fit the transformer on `prepared`. Return None if its inputs are absent."""


@dataclass(frozen=True, repr=False)
class FeatureRanking:
    """A sample of the training rows and its feature importances, from which feature specs are chosen."""

    prepared: Prepared
    compute_importances: Importances

    @cached_property
    def rows(self) -> np.ndarray:
        """The sampled row indices. With forward folds, they precede every validation row."""
        prepared = self.prepared
        rows = prepared.folds.fit[0] if prepared.folds.forward else prepared.data.kept
        return subsample(_RANKING_ROWS, rows, prepared.settings.seed)

    @cached_property
    def examples(self) -> Examples:
        return self.prepared.examples.take(self.rows).winsorize_target(self.prepared.loss)

    @cached_property
    def importances(self) -> dict[str, float]:
        """The importance of each feature, in descending order."""
        features = self.prepared.data.features
        fractions = self.compute_importances(self.examples, self.prepared.settings.seed)
        by_name = dict(zip([*features.all_names, *features.levels], fractions.tolist(), strict=True))
        return {name: by_name[name] for name in sorted(by_name, key=lambda name: -by_name[name])}

    @cached_property
    def constrained_names(self) -> set[str]:
        """The features that read a column with a monotone constraint. No derived feature may read them."""
        features = self.prepared.data.features
        return set(compress(features.all_names, mask_constrained_features(features)))

    def get_top_numeric_features(self, count: int, include_constrained: bool = False) -> list[str]:
        """Return the names of the `count` most important numeric features."""
        excluded = {*self.prepared.data.features.levels, *(() if include_constrained else self.constrained_names)}
        return [name for name in self.importances if name not in excluded][:count]

    def get_top_continuous_features(self, count: int) -> list[str]:
        """Return the names of the `count` most important continuous features, except date parts and text topics."""
        features, columns = self.prepared.data.features, self.prepared.data.training_set.values
        eligible = {*columns, *features.trends, *features.all_names[len(features.names) :]}
        names = (
            name for name in self.get_top_numeric_features(4 * count) if name in eligible and self.importances[name] > 0
        )
        return [name for name in names if len(np.unique(self.get_column(name))) >= _MIN_DISTINCT_VALUES][:count]

    def get_column(self, name: str) -> np.ndarray:
        return self.examples.x.numbers[:, self.prepared.data.features.all_names.index(name)]


def get_feature_indices(names: Sequence[str], features: Features) -> np.ndarray:
    """Return the index of each of `names` among the numeric `features`, skipping those that are absent."""
    all_names = features.all_names
    return np.array([all_names.index(name) for name in names if name in all_names], int)


def fit_standardizer(numbers: np.ndarray, columns: np.ndarray) -> Standardizer:
    """Return a `Standardizer` with a robust center and scale for the `columns` of `numbers`."""
    selected = numbers[:, columns]
    low, center, high = np.quantile(selected, [0.1, 0.5, 0.9], axis=0)
    scale = np.where(high > low, high - low, np.ptp(selected, axis=0)) / 2.5  # about 1 SD of a normal column
    return Standardizer(columns=columns, centre=center, spread=np.where(scale > 0, scale, 1.0))
