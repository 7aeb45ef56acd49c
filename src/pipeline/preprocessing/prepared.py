"""The input of the model families: the encoded rows, their folds, and the preprocessing choices."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import Transform
from pipeline.data.folds import Folds, make_folds
from pipeline.data.training_set import TrainingSet
from pipeline.metrics.definitions import Loss, Metric, Weights, get_configured_metric, take_weights
from pipeline.model.encoded import Encoded
from pipeline.model.features import Features
from pipeline.model.history.lags import LevelScaling
from pipeline.model.target_scale import TargetScale
from pipeline.preprocessing.bounds import infer_bounds
from pipeline.preprocessing.features import fit_features
from pipeline.preprocessing.monotone import Directions, get_feature_directions
from pipeline.preprocessing.out_of_fold import OutOfFold
from pipeline.preprocessing.target_scale import fit_log_link, fit_target_scale, standardize_scale
from pipeline.utils.winsorize import winsorize

if TYPE_CHECKING:
    from pipeline.preprocessing.derived.base import FeatureSpec, FeatureTrial
    from pipeline.preprocessing.series_history import HistorySpec

_LARGE_ROW_COUNT = 5_000  # From this size, wide networks beat deep ones, and a few outliers no longer mislead ridge.
_INTERMITTENT_ZERO_FRACTION = 0.25  # a mean interval of 1.33 steps between nonzero targets
_ONE_STEP_FAR_WEIGHT = 1 / 8  # Under a horizon of few steps, many rows lie beyond it, and must not dominate the fit.
_NEW_SERIES_WEIGHT = 1e-6  # not 0, since all rows of a batch may be new


@dataclass(frozen=True, repr=False)
class Examples:
    """The inputs, targets and weights that a model is fitted on."""

    x: Encoded
    y: np.ndarray  # on the fitted scale
    groups: np.ndarray  # as in TrainingSet, like `times`; they determine the inner folds of target encoding
    times: np.ndarray | None = None
    weights: Weights = None
    derived_by_fold: np.ndarray | None = None  # (folds, rows, features): each fold's values of the last columns
    directions: Directions = None  # in which a predictor must be monotone

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray, fold: int | None = None) -> Examples:
        """Return `rows`, with the target-based features of `fold`, or of the final fit if `fold` is None."""
        x = self.x.take(rows)
        if fold is not None and self.derived_by_fold is not None:
            x.numbers[:, -self.derived_by_fold.shape[2] :] = self.derived_by_fold[fold, rows]
        times = None if self.times is None else self.times[rows]
        weights = take_weights(self.weights, rows)
        return Examples(x, self.y[rows], self.groups[rows], times, weights, directions=self.directions)

    def winsorize_target(self, loss: Loss) -> Examples:
        """Winsorize `y` under a pinball `loss`, which tolerates extreme targets that would distort a fitted mean."""
        return replace(self, y=winsorize(self.y)) if loss.kind == "pinball" else self

    def select_base_features(self) -> Examples:
        """Return the examples without the derived features."""
        x = self.x.select_base_features()
        directions = None if self.directions is None else self.directions[: x.numbers.shape[1]]
        return replace(self, x=x, derived_by_fold=None, directions=directions)


@dataclass(frozen=True, repr=False, eq=False)  # Hashed by identity, as the key of cached proxy losses.
class EncodedData:
    """A training set, the features that were fitted on it, and the rows that were removed as outliers."""

    training_set: TrainingSet
    features: Features
    encoded: Encoded  # No row's derived features depend on its own target.
    removed: np.ndarray  # a mask of the rows that no model is fitted on
    derived_by_fold: np.ndarray | None = None  # as in Examples

    @cached_property
    def kept(self) -> np.ndarray:
        """The indices of the rows that final models are fitted on."""
        return np.flatnonzero(~self.removed)

    @cached_property
    def y(self) -> np.ndarray:
        """The target that models fit: with an exposure, the rate."""
        exposure = self.encoded.exposure
        return self.training_set.y if exposure is None else self.training_set.y / exposure

    @cached_property
    def weights(self) -> Weights:
        """The weights of `y`: the sample weights, times the exposure if there is one."""
        weights, exposure = self.training_set.weights, self.encoded.exposure
        if exposure is None:
            return weights
        weights = exposure if weights is None else weights * exposure
        return weights / weights.mean()

    @property
    def is_large(self) -> bool:
        return len(self.kept) >= _LARGE_ROW_COUNT

    @cached_property
    def is_intermittent(self) -> bool:
        """Whether so many targets are zero that the nonzero ones are no outliers, and a recent mean is mostly noise."""
        return bool(np.mean(self.y == 0) > _INTERMITTENT_ZERO_FRACTION)


@dataclass(frozen=True)
class CleaningStep:
    """A rule, filter or target transform, and the proxy score without and with it."""

    name: str
    kept: bool
    forced: bool
    flagged_rows: int = 0
    score_without: float | None = None
    score_with: float | None = None


@dataclass(frozen=True, repr=False)
class Choices:
    """The decisions of preprocessing. They refer to no row, so a refit applies them to another training set."""

    transform: Transform = "none"
    steps: tuple[CleaningStep, ...] = ()
    feature_trials: tuple[FeatureTrial, ...] = ()  # one for each kind of derived feature that was tried
    feature_specs: tuple[FeatureSpec, ...] = ()  # one for each kind that was kept
    noise_columns: frozenset[str] = frozenset()  # excluded from networks and the n-gram model
    history: HistorySpec | None = None  # set for regular time series


@dataclass(frozen=True, repr=False)
class Prepared:
    """Data, folds and choices, and the values that depend on more than one of them."""

    settings: ModelSettings
    data: EncodedData
    all_folds: Folds  # before any row is removed
    choices: Choices
    is_refit: bool = False  # `choices` were made on another training set.
    can_warm_start: bool = True  # whether it has every row of the fold models, and their category codes

    def with_choices(self, **changes: Any) -> Prepared:
        return replace(self, choices=replace(self.choices, **changes))

    def with_step(self, step: CleaningStep) -> Prepared:
        return self.with_choices(steps=(*self.choices.steps, step))

    def exclude_rows(self, mask: np.ndarray) -> Prepared:
        """Return a copy in which the rows of `mask` are removed too, or `self` if they already are."""
        if self.data.removed[mask].all():
            return self
        return replace(self, data=replace(self.data, removed=self.data.removed | mask))

    @cached_property
    def metric(self) -> Metric:
        return get_configured_metric(self.settings)

    @property
    def loss(self) -> Loss:
        """The loss of `metric`, except that transformed counts are no longer Poisson, and series resist outliers."""
        if self.choices.history and self.metric.loss.kind == "squared" and not self.data.is_intermittent:
            return Loss(is_robust=True)
        return Loss() if self.metric.loss.kind == "poisson" and self.choices.transform != "none" else self.metric.loss

    @property
    def level_scaling(self) -> LevelScaling | None:
        """How the target is scaled by its series' level, or None without lag features."""
        history = self.choices.history
        return history.lags.scaling if history and history.lags else None

    @cached_property
    def relative_target(self) -> np.ndarray:
        """The target of each row, relative to its series' level if there are lag features."""
        y, series = self.data.y, self.data.encoded.series
        if not (series and self.level_scaling):
            return y
        relative = (y - series.offsets) / series.units
        # The level of a row with no history is that of other series, so its ratio could be extreme.
        return np.where(series.is_new, np.median(relative), relative)

    @cached_property
    def scale(self) -> TargetScale:
        """The mapping between the target and the models' outputs."""
        return self._fit_scale().model_copy(update={"is_relative": bool(self.level_scaling)})

    def _fit_scale(self) -> TargetScale:
        y = self.relative_target[self.data.kept]
        if self.loss.kind == "poisson":
            return fit_log_link(y)
        standardize = self.settings.search.scaling != "none"
        if self.loss.kind != "pinball" or not standardize:
            return fit_target_scale(y, self.choices.transform, standardize)
        # An extreme target barely affects this loss, but would compress the others below a network's resolution.
        scale = fit_target_scale(y, self.choices.transform, standardize=False)
        return standardize_scale(scale, winsorize(scale.forward(y)))

    @cached_property
    def bounds(self) -> tuple[float | None, float | None]:
        """The bounds of predictions: `settings.bounds`, or else inferred from the targets."""
        return self.settings.bounds or infer_bounds(self.data.training_set.y, self.metric, bool(self.settings.exposure))

    @cached_property
    def examples(self) -> Examples:
        """All rows, with the target on the scale that `loss` expects."""
        training_set, y, scale = self.data.training_set, self.relative_target, self.scale
        # A removed row may lie outside the transform's domain; it only ever counts in validation losses.
        scaled = y / np.exp(scale.centre) if self.loss.kind == "poisson" else scale.forward(scale.clip_to_range(y))
        weights = self.metric.get_fit_weights(training_set.y, self._get_level_weights())
        return Examples(
            self.data.encoded,
            scaled,
            training_set.groups,
            training_set.times,
            weights,
            self.data.derived_by_fold,
            get_feature_directions(self.data.features),
        )

    def _get_level_weights(self) -> Weights:
        """Return the row weights under which the loss of `relative_target` is the loss in the target's units."""
        weights, series = self.data.weights, self.data.encoded.series
        if not (series and self.level_scaling):
            return weights
        power = {"squared": 2.0, "pinball": 1.0, "poisson": 2 - self.loss.power}[self.loss.kind]
        if self.choices.transform != "none":
            power = 0.0 if self.metric.name == "rmsle" else 1.0
        level_weights = (series.units / series.units.max()) ** power * np.where(series.is_new, _NEW_SERIES_WEIGHT, 1)
        assert self.data.features.series is not None
        usual_distance = self.data.features.series.max_usual_distance
        far_weight = min(_ONE_STEP_FAR_WEIGHT * usual_distance**2, 1.0)
        level_weights *= np.where(series.distances > usual_distance, far_weight, 1)
        return level_weights if weights is None else level_weights * weights

    @cached_property
    def folds(self) -> Folds:
        return self.all_folds.exclude_rows(self.data.removed)

    @cached_property
    def out_of_fold(self) -> OutOfFold:
        targets = self.data.training_set.to_scoring_set(self.metric).take(self.all_folds.scored)
        exposure = take_weights(self.data.encoded.exposure, self.all_folds.scored)
        series = self.data.encoded.series and self.data.encoded.series.take(self.all_folds.scored)
        return OutOfFold(targets, self.all_folds.fold_indices, self.settings.bias_correction, exposure, series)

    @property
    def keeps_fold_models(self) -> bool:
        """Whether fold models may join the final ensemble: they must share its encoding and its latest rows."""
        return not (self.is_refit or self.all_folds.forward)

    @property
    def fingerprint(self) -> str:
        """A hash of what out-of-fold predictions depend on: row order, removed rows, scale and features."""
        arrays = (self.data.training_set.groups, self.data.training_set.y, self.data.removed)
        columns = repr((self.data.features.all_names, sorted(self.choices.noise_columns))).encode()
        parts = [*(array.tobytes() for array in arrays), self.scale.to_bytes(), columns]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def encode_training_set(
    training_set: TrainingSet, settings: ModelSettings, earlier: Features | None = None
) -> Prepared:
    """Fit the base features of `training_set`, which use no target, and assign its rows to folds."""
    metric = get_configured_metric(settings)
    metric.check_target(training_set.target.name, training_set.y, training_set.row_numbers)
    features = fit_features(training_set, settings, earlier)
    data = EncodedData(training_set, features, features.encode(training_set.values), np.zeros(len(training_set), bool))
    # A fold of large time series validates many forecast origins, so half as many suffice.
    has_long_folds = training_set.series and data.is_large
    fold_count = settings.folds or (math.ceil(settings.budget.folds / 2) if has_long_folds else settings.budget.folds)
    folds = make_folds(training_set, fold_count, settings.seed)
    uses_log_scale = metric.name == "rmsle" and settings.target_transform == "auto"
    return Prepared(settings, data, folds, Choices(transform="log1p" if uses_log_scale else "none"))
