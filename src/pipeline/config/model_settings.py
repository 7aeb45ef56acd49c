"""The settings of preprocessing, the model families and the random search."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pipeline.config.base import Section
from pipeline.config.presets import BASELINES, NAIVE_FAMILIES, PRESETS, FeatureKind, Preset, PresetName
from pipeline.config.types import (
    Activation,
    Baseline,
    Count,
    Decay,
    Direction,
    FamilyName,
    Filter,
    Fraction,
    MetricName,
    NonNegative,
    NotEmpty,
    OneOrMore,
    OneOrRange,
    Optimizer,
    Positive,
    Role,
    Scaling,
    Strings,
    Transform,
    TrialLoss,
)
from pipeline.errors import InputError


class SearchSettings(Section):
    """The torch random search. A list is a set of choices; a pair of numbers is a range."""

    trials: Annotated[int, Field(ge=0, le=1024)] | None = None
    """The number of random trials; by default the preset's."""
    include: tuple[dict[str, Any], ...] = ()
    """Custom trials, each a table of single values for the settings below."""
    epochs: Count | None = None
    """Train every trial for this many epochs, with no early stopping."""
    optimizer: Annotated[tuple[Optimizer, ...], OneOrMore, NotEmpty] = ("muon",)
    """Optimizers to try."""
    loss: Annotated[tuple[TrialLoss, ...], OneOrMore, NotEmpty] | None = None
    """Loss functions to try; by default those that match `metric`."""
    hidden: Annotated[tuple[tuple[Count, ...], ...], NotEmpty] | None = None
    """Layer widths to try, such as [[128, 64, 32]]; [[]] is a linear model. By default sized to the table."""
    activation: Annotated[tuple[Activation, ...], OneOrMore, NotEmpty] = ("gelu",)
    """Activation functions to try."""
    embedding: Annotated[tuple[Annotated[int, Field(ge=0)], ...], OneOrMore, NotEmpty] = (32,)
    """Piecewise-linear quantile bins per numeric feature to try; 0 disables them. Wide tables get fewer."""
    derived: Annotated[tuple[bool, ...], OneOrMore, NotEmpty] | None = None
    """Whether trials use derived features, assigned round-robin; by default some do, but none if `embedding` is 0."""
    decay: Annotated[tuple[Decay, ...], OneOrMore, NotEmpty] = ("constant",)
    """Learning-rate schedules to try."""
    learning_rate: Annotated[tuple[Positive, ...], OneOrMore, OneOrRange] | None = None
    """The learning rate, sampled log-uniformly; by default from a range for each optimizer."""
    momentum: Annotated[tuple[Fraction, ...], OneOrMore, OneOrRange] = (0.8, 0.92)
    """The momentum, or Adam's first beta, sampled uniformly."""
    weight_decay: Annotated[tuple[NonNegative, ...], OneOrMore, OneOrRange] = (0.01, 0.1)
    """The weight decay, sampled log-uniformly, or uniformly if the range starts at 0."""
    dropout: Annotated[tuple[Fraction, ...], OneOrMore, OneOrRange] = (0.0,)
    """The dropout probability, sampled uniformly."""
    embedding_gain: Annotated[tuple[Positive, ...], OneOrMore, OneOrRange] = (0.03, 1.0)
    """The numeric embedding's initial gain, sampled log-uniformly: low for smooth functions, high for rough ones."""
    averaging: Annotated[tuple[Fraction, ...], OneOrMore, OneOrRange] = (0.1, 0.2)
    """The fraction of the latest steps over which weights are averaged, sampled uniformly; 0 disables averaging."""
    batch_size: Count | None = None
    """Rows per step; by default sized to the table."""
    scaling: Scaling = "robust"
    """How inputs are scaled; "none" leaves the target unscaled too."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The floating-point type for training; "auto" is bfloat16 where the hardware supports it."""
    ensemble: Count | None = None
    """The maximum number of checkpoints in the greedy ensemble; 1 keeps a single network. By default the preset's."""


class EstimatorSpec(Section):
    """A custom scikit-learn-compatible regressor."""

    path: str = Field(alias="import")
    """The import path of the class, such as "lightgbm.LGBMRegressor"."""
    params: dict[str, Any] = {}
    """The keyword arguments of its constructor."""
    input: Literal["auto", "array", "frame"] = "auto"
    """Whether it gets an array or a DataFrame with column names; with "auto", a frame if it fails on an array."""


def check_family_name(name: str) -> str:
    """Return a custom estimator's `name`, or raise if it cannot be an MLflow alias beside the built-in ones."""
    reserved_names = {
        *BASELINES,
        *NAIVE_FAMILIES,
        "sklearn",
        "torch",
        "blend",
        "best",
        "champion",
        "challenger",
        "latest",
    }
    if name.lower() in reserved_names or not re.fullmatch(r"(?![vV]\d+$)[A-Za-z][A-Za-z0-9_-]{0,39}", name):
        raise InputError(
            f"The estimator name {name!r} is taken or is not a valid MLflow alias. Use letters, digits, - and _"
        )
    return name


def _replace_infinite_bounds(bounds: Any) -> Any:
    """Return `bounds` with None for infinity, which JSON cannot represent."""
    limits = bounds if isinstance(bounds, list | tuple) else ()
    return [None if limit in (float("inf"), float("-inf")) else limit for limit in limits] or bounds


def _validate_bounds(bounds: tuple[float | None, float | None]) -> tuple[float | None, float | None]:
    low, high = bounds
    if low is not None and high is not None and low >= high:
        raise ValueError("the lower bound must be less than the upper bound")
    return bounds


class ModelSettings(Section):
    """Settings for preprocessing and fitting."""

    metric: MetricName = "rmse"
    """The metric to minimize. It is used for fitting, model selection, the gate and monitoring."""
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """The quantile to predict, for the metric "quantile"."""
    tweedie_power: Annotated[float, Field(gt=1, lt=2)] = 1.5
    """The variance power of the metric "tweedie": near 1 for counts, near 2 for amounts that are rarely zero."""
    exposure: str | None = None
    """A positive column over which the target is a total. Each prediction is a fitted rate times this column."""
    monotone: dict[str, Direction] = {}
    """Number and date columns in which predictions must be monotone, such as {points = "increasing"}."""
    bounds: (
        Annotated[
            tuple[float | None, float | None],
            BeforeValidator(_replace_infinite_bounds),
            AfterValidator(_validate_bounds),
        ]
        | None
    ) = None
    """The minimum and maximum prediction, such as [0, inf].

    By default, non-negative targets get a minimum of 0 if they accumulate at 0 or are right-skewed, or if `metric` is
    "rmsle", "poisson" or "tweedie". Targets between 0 and 1 get a maximum of 1 if they accumulate at 1.
    """
    roles: dict[str, Role] = {}
    """Roles that override the inferred ones, by column name."""
    drop: Strings = ()
    """Columns to exclude from the features."""
    squares: Strings = ()
    """Numeric columns whose squares are added as features."""
    derived_features: Literal["auto", "none"] | dict[FeatureKind, bool] = "auto"
    """Feature kinds to enable or disable, such as {neighbours = false}; the rest are kept if they lower the error."""
    holidays: str | None = None
    """The region whose public holidays become features of each date: a country such as "DE", or "US-CA"."""
    drop_collinear: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Drop each numeric column whose correlation with an earlier one exceeds this threshold."""
    rules: Strings = ()
    """Conditions that training rows must satisfy, such as "Height < 0.3"."""
    outliers: (
        Annotated[Literal["auto", "none"], Field(title="automatic or none")]
        | Annotated[tuple[Filter, ...], OneOrMore, Field(title="filters")]
    ) = "auto"
    """Outlier filters to apply; "auto" keeps those that lower the cross-validated error."""
    contamination: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The fraction of rows that Local Outlier Factor flags."""
    iqr_factor: Positive = 3.0
    """Interquartile ranges beyond the quartiles at which a value is an outlier."""
    extreme_rows: Literal["exclude", "keep"] = "exclude"
    """Whether isolated rows with an extreme target or feature value are excluded from fitting and evaluation."""
    target_transform: Literal["auto", Transform] = "auto"
    """The target transform to apply; "auto" keeps one if it lowers the cross-validated error."""
    bias_correction: bool = True
    """Correct the bias that the inverse target transform introduces."""
    families: Annotated[tuple[FamilyName, ...], OneOrMore] = ("sklearn", "torch", "blend")
    """The built-in families to train; with none, only `estimators` are trained."""
    baselines: Annotated[tuple[Baseline, ...], OneOrMore, NotEmpty] | None = None
    """The scikit-learn models to try; by default the preset's."""
    preset: PresetName = "default"
    """The compute budget."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """The number of cross-validation folds; by default the preset's."""
    time_limit: Positive | None = None
    """The time limit for modeling, in seconds. A run that reaches it is not exactly reproducible."""
    refit: bool = True
    """After evaluation, refit each family on all rows, and register the refitted model."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed of the folds and the models. It does not affect the train/test split."""
    search: SearchSettings = SearchSettings()
    estimators: dict[Annotated[str, AfterValidator(check_family_name)], EstimatorSpec] = {}

    @property
    def budget(self) -> Preset:
        return PRESETS[self.preset]

    def get_feature_override(self, kind: FeatureKind) -> bool | None:
        """Return whether `derived_features` enables or disables `kind`, or None if a trial decides."""
        if isinstance(self.derived_features, str):
            return None if self.derived_features == "auto" else False
        return self.derived_features.get(kind)
