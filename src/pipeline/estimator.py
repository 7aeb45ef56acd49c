"""The pipeline's modeling as a scikit-learn estimator."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from pipeline.config.base import ComposedSettings
from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.config.loading import validate_section
from pipeline.config.model_settings import ModelSettings
from pipeline.config.settings import ParallelSettings, ReadOptions, Settings
from pipeline.data.dataset import Dataset, check_weights
from pipeline.data.entities import find_entity_column
from pipeline.data.quality_checks import check_data_quality
from pipeline.data.row_hashing import hash_rows
from pipeline.data.row_keys import build_training_set, choose_row_key
from pipeline.data.schema import Column
from pipeline.data.series_inference import apply_series_settings
from pipeline.data.time_axis import find_time_axis
from pipeline.data.training_set import TrainingSet
from pipeline.data.type_inference import infer_columns
from pipeline.errors import InputError
from pipeline.estimators.custom import CustomFamily, build_custom_families
from pipeline.evaluation.unseen_entities import cross_validate_entities
from pipeline.io.frames import is_frame, to_table
from pipeline.io.limits import check_shape
from pipeline.io.table import FormatHints, Table
from pipeline.metrics.definitions import RMSE
from pipeline.parsing.strings import make_unique_names
from pipeline.training.extreme_rows import find_extreme_rows
from pipeline.training.stages import train
from pipeline.utils.autologging import suspend_autologging
from pipeline.utils.execution import Resources
from pipeline.utils.parallel.jobs import use_workers
from pipeline.utils.parallel.worker_count import choose_worker_count

_MIN_ROWS = 4
_SELECTION_FRACTION = 0.6  # of `time_limit`, if the folds of a repeated entity follow


class DataWarning(UserWarning):
    """A potential problem with the data passed to `fit`."""


class TabularRegressor(RegressorMixin, BaseEstimator):
    """Regression on a raw table. No rows are held out: choices are made by cross-validation.

    Parameters
    ----------
    family : "best", "sklearn", "torch", "blend", or the name of one of `estimators`
        "best" trains them all, and keeps the blend unless another is significantly better in cross-validation.
    preset : "fast", "default" or "best"
    random_state : int, RandomState or None
    time_limit : seconds that `fit` may take, or None
    settings : further reading and modeling settings and `workers`, as in a config file, or None
    metric : "rmse", "mae", "mape", "rmsle", "poisson", "tweedie" or "quantile"
    estimators : your own regressors by name, to compare and blend with the built-in ones, or None
    time : the column of each row's time, or None. If set, cross-validation runs forward in time.
    series : the column or columns that identify a time series; with `time`, they are inferred if None
    horizon : how far ahead the model will predict, such as "14d"; with `time`, it is inferred if None
    past_covariates : columns that are not known in advance, and are used only as history

    Attributes
    ----------
    model_ : the fitted model
    family_ : its family
    cv_scores_ : each family's and baseline's cross-validated score, by the metric
    cv_rmse_ : the same by RMSE
    roles_ : each column's role
    warnings_ : the potential problems that `fit` found in the data; each is also issued as a DataWarning
    """

    def __init__(
        self,
        family: str = "best",
        preset: str = "default",
        random_state: Any = 0,
        time_limit: float | None = None,
        settings: dict[str, Any] | None = None,
        metric: str = "rmse",
        estimators: dict[str, Any] | None = None,
        time: str | None = None,
        series: str | Sequence[str] | None = None,
        horizon: str | None = None,
        past_covariates: str | Sequence[str] = (),
    ) -> None:
        self.family = family
        self.preset = preset
        self.random_state = random_state
        self.time_limit = time_limit
        self.settings = settings
        self.metric = metric
        self.estimators = estimators
        self.time = time
        self.series = series
        self.horizon = horizon
        self.past_covariates = past_covariates

    @suspend_autologging()
    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit on `X` and `y`. Rows with equal `groups` share a fold. A row whose `sample_weight` is 0 is excluded."""
        settings, custom_families = self._resolve_settings()
        data = self._build_dataset(X, y, sample_weight, settings)
        check_consistent_length(y, groups)
        with use_workers(settings.parallelism.workers or choose_worker_count(data.table.frame.size)):
            self._fit_model(data, groups, settings, custom_families)
        return self

    def _fit_model(self, data: Dataset, groups: Any, settings: _Settings, custom_families: list[CustomFamily]) -> None:
        hashes = None if groups is None else hash_rows({"group": np.asarray(groups).astype(str).astype(object)})
        hashes = None if hashes is None else hashes[data.table.frame.index - 1]
        data, training_set = self._build_training_set(data, hashes, settings.reading)
        is_extreme, extreme_warnings = find_extreme_rows(training_set, settings.modeling)
        training_set = training_set.take(np.flatnonzero(~is_extreme)) if extreme_warnings else training_set
        self.warnings_: list[str] = []
        self._add_warnings([*data.warnings, *extreme_warnings, *check_data_quality(training_set)])

        entity_column = find_entity_column(training_set) if groups is None else None
        resources = Resources.from_time_limit(settings.modeling.time_limit)
        if entity_column and settings.modeling.time_limit:
            settings = settings.with_values(time_limit=_SELECTION_FRACTION * settings.modeling.time_limit)
        trained = train(training_set, settings.modeling, custom_families)
        self._add_warnings(list(trained.failures))
        targets = trained.prepared.out_of_fold.targets
        self.family_ = trained.best if self.family == "best" else self.family
        self.model_ = trained.build_model(self.family_)
        if entity_column:
            unseen = cross_validate_entities(trained, entity_column, [self.family_], resources)
            intervals = unseen.add_intervals(self.model_.intervals, self.family_, training_set.values[entity_column])
            self.model_ = self.model_.model_copy(update={"intervals": intervals})
            self._add_warnings(unseen.get_warnings(trained, self.family_, f"`groups=X[{entity_column!r}]`"))
        self.cv_scores_ = {name: trained.get_cv_score(name) for name in trained.candidates}
        self.cv_rmse_ = {
            name: RMSE.score(targets.y, trained.get_cv_predictions(name), targets.weights)
            for name in trained.candidates
        }
        self.roles_ = {column.name: column.role for column in data.columns}

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_values(self.model_.read_values(self._build_table(X)))

    def predict_frame(self, X: Any, level: float = DEFAULT_LEVEL, explain: bool = False) -> pd.DataFrame:
        """Return the columns `prediction`, `lower`, `upper` and `warnings`; with `explain`, the Shapley values too."""
        check_is_fitted(self)
        return self.model_.predict(self._build_table(X), level, explain)

    def forecast(self, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Return the series and time columns and the columns of `predict_frame` for the horizon after `fit`'s rows."""
        check_is_fitted(self)
        return self.model_.forecast(level)

    def explain(self, X: Any) -> pd.DataFrame:
        """Return `base` and an `effect_COLUMN` for each column in use: Shapley values that sum to the prediction."""
        check_is_fitted(self)
        return self.model_.explain(self._build_table(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _add_warnings(self, messages: list[str]) -> None:
        self.warnings_ += messages
        for message in messages:
            warnings.warn(message, DataWarning, stacklevel=4)

    def _resolve_settings(self) -> tuple[_Settings, list[CustomFamily]]:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        values = {"preset": self.preset, "seed": int(seed), "time_limit": self.time_limit, "metric": self.metric}
        settings = validate_section(_Settings, {**values, **(self.settings or {})})
        estimators = self.estimators or {}
        custom_families = [
            *build_custom_families(settings.modeling, will_be_stored=False),
            *(CustomFamily(name, estimator, will_be_stored=False) for name, estimator in estimators.items()),
        ]
        custom_names = [family.name for family in custom_families]
        valid_names = ["best", "sklearn", "torch", "blend", *custom_names]
        if self.family not in valid_names:
            raise InputError(f"`family` must be one of {', '.join(valid_names)}, not {self.family!r}.")
        if self.family in custom_names and settings.modeling.monotone:
            raise InputError(
                f"The estimator {self.family!r} cannot guarantee `monotone`. Set `family` to a built-in one."
            )
        if self.family == "best":
            return settings, custom_families
        modeling = settings.modeling.model_copy(
            update={"families": () if self.family in custom_names else (self.family,)}
        )
        required = [family for family in custom_families if self.family in (family.name, "blend")]
        return settings.model_copy(update={"modeling": modeling}), required

    def _build_dataset(self, X: Any, y: Any, weights: Any, settings: _Settings) -> Dataset:
        """Return the rows of `X` with nonzero weight, numbered from 1 by their position."""
        if y is None:
            raise InputError("TabularRegressor requires y to be passed, but the target y is None.")
        self._named = is_frame(X)
        if not self._named:
            X = pd.DataFrame(validate_data(self, X, dtype=None, ensure_all_finite=False)).infer_objects()
        frame = to_table(X, include_index=False).frame
        if self._named:
            validate_data(self, frame, skip_check_array=True)
        table = Table(frame.set_axis(range(1, len(frame) + 1)), "X", FormatHints(settings.reading))
        name = make_unique_names([*frame.columns, getattr(y, "name", None) or "target"])[-1]
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=float, input_name="y"), warn=True)
        check_consistent_length(frame, y)
        check_shape("X", *frame.shape)
        if weights is not None:
            weights = _validate_weights(weights, table)
            nonzero_rows = np.flatnonzero(weights)
            table, y, weights = table.take(nonzero_rows), y[nonzero_rows], weights[nonzero_rows]
        if len(y) < _MIN_ROWS:
            raise InputError(f"Cross-validation needs at least {_MIN_ROWS} rows, and X has {len(y)} sample(s).")
        columns, values, messages = infer_columns(
            table, settings.modeling, settings.reading.missing, time_column=self.time and table.find_column(self.time)
        )
        target = Column(name=name, role="number")
        return Dataset("X", "memory", table, target, columns, {**values, name: y}, None, messages, weights)

    def _build_training_set(
        self, data: Dataset, groups: np.ndarray | None, reading: ReadOptions
    ) -> tuple[Dataset, TrainingSet]:
        """Return `data` as modeled, and its training set, which has a time axis only if `time` is set."""
        values = {name: getattr(self, name) for name in ("time", "series", "horizon", "past_covariates")}
        settings = validate_section(Settings, {"source": "X", "missing": reading.missing, **values})
        if self.time is None:
            if settings.data.series or settings.data.horizon or settings.data.past_covariates:
                raise InputError("`series`, `horizon` and `past_covariates` require `time`.")
            return data, build_training_set(data, groups)
        time_axis = find_time_axis(data, settings)
        assert time_axis is not None
        row_groups = choose_row_key(data)[1] if groups is None else groups
        data, series = apply_series_settings(data, time_axis, settings)
        training_set = replace(
            build_training_set(data, row_groups),
            times=time_axis.times,
            horizon=series.axis_horizon if series else time_axis.horizon,
            separates_groups=groups is not None,
            series=series,
        )
        return data, training_set

    def _build_table(self, X: Any) -> Table:
        """Return `X` as a table, matched by name if both it and the input of `fit` are frames, else by position."""
        if self._named and is_frame(X):
            return to_table(X, "X")
        array = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
        return Table(pd.DataFrame(array, columns=list(self.roles_)).infer_objects(), "X")


def _validate_weights(sample_weight: Any, table: Table) -> np.ndarray:
    weights = np.asarray(sample_weight, float)
    if weights.shape != (len(table),):
        raise InputError(f"`sample_weight` must have shape ({len(table)},) to match X, not {weights.shape}.")
    return check_weights(weights, "`sample_weight`", table)


class _Settings(ComposedSettings):
    reading: ReadOptions
    modeling: ModelSettings
    parallelism: ParallelSettings
