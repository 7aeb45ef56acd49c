"""The choice of lag features and of the target's scaling by level, kept where forward validation shows a gain."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd

from pipeline.config.types import Transform
from pipeline.data.series import SeriesSchema
from pipeline.model.history.lags import LagFeatures, LevelScaling
from pipeline.preprocessing.derived.base import FeatureRanking, FeatureTrial, Importances
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.proxy_cv import ProxyCrossValidation, ProxyModels
from pipeline.preprocessing.series_history import FAR_HORIZONS, HistorySpec, attach_history
from pipeline.utils.parallel.jobs import map_jobs

_PROXY_ROWS = 8_000  # The other kinds' sample is too small to learn dozens of lag features from.
_MAX_COVARIATES, _MAX_CONDITIONS, _MAX_CONDITION_VALUES = 6, 3, 4
_NOISE_ROWS = 5  # The best of several scalings wins by chance by about this many rows' part of the score.
_DIFFERENCE_PENALTY = 1.05  # A ratio also gets a booster on its logarithm, which the proxy score does not show.
_MIN_YEARS = 1.25
_MAX_NEGATIVE_FRACTION = 0.01  # A few returns leave sales on a ratio scale.


def derive_lags(prepared: Prepared, proxy_models: ProxyModels, importances: Importances) -> Prepared:
    """Attach the history of the series, and add lag features if they are forced or improve the proxy score."""
    if not (may_read_history(prepared) and (scalings := _list_scalings(prepared))):
        return attach_plain_history(prepared)
    is_forced = bool(prepared.settings.get_feature_override("lags"))
    spec = HistorySpec(pooling_key=_choose_pooling_key(prepared))
    spec = _choose_covariates(spec, FeatureRanking(prepared, importances))
    variants = [
        attach_history(
            _replace_transform(prepared, transform), replace(spec, lags=_build_lags(prepared, scaling, spec))
        )
        for scaling, transform in scalings
    ]
    proxy = ProxyCrossValidation.from_prepared(prepared, proxy_models, _PROXY_ROWS)
    without_lags = attach_plain_history(prepared)
    score_without, *scores = map_jobs(proxy.compute_score, [without_lags, *variants])
    penalties = [_DIFFERENCE_PENALTY if scaling == "difference" else 1.0 for scaling, _ in scalings]
    best_index = int(np.nanargmin(np.multiply(scores, penalties)))
    best = variants[best_index]
    is_kept = is_forced or scores[best_index] < score_without * (1 - _NOISE_ROWS / len(proxy.folds.scored))
    assert best.data.features.series is not None
    names = tuple(best.data.features.series.names)
    trial = FeatureTrial("lags", is_kept, is_forced, names, score_without, scores[best_index])
    chosen = best if is_kept else without_lags
    return chosen.with_choices(feature_trials=(*prepared.choices.feature_trials, trial))


def attach_plain_history(prepared: Prepared) -> Prepared:
    """Attach the history that the naive forecasts need, if the rows are time series."""
    if prepared.data.training_set.series is None:
        return prepared
    return attach_history(prepared, HistorySpec(pooling_key=_choose_pooling_key(prepared)))


def may_read_history(prepared: Prepared) -> bool:
    """Return whether a registered model may store and read the history, which no constraint on time would allow."""
    schema = prepared.data.training_set.series
    is_enabled = prepared.settings.get_feature_override("lags") is not False
    return bool(schema and is_enabled and prepared.data.features.monotone.keys().isdisjoint(schema.time_columns))


def refit_lags(prepared: Prepared) -> Prepared:
    """Attach the history that `prepared.choices` chose on other rows, with no new trial."""
    if prepared.choices.transform == "log1p" and prepared.level_scaling and prepared.data.y.min() < 0:
        prepared = prepared.with_choices(transform="yeo-johnson")  # A ratio may be below -1.
    return attach_history(prepared, spec) if (spec := prepared.choices.history) else prepared


def _list_scalings(prepared: Prepared) -> list[tuple[LevelScaling, Transform]]:
    """Return the scalings, each with the transform that follows it, that suit the settings and the targets' signs."""
    y, requested = prepared.data.y[prepared.data.kept], prepared.settings.target_transform
    if requested not in {"auto", "none"}:
        return [("log_ratio", prepared.choices.transform)] if y.min() >= 0 else []
    if prepared.metric.name == "rmsle":
        return [("log1p_ratio" if requested == "auto" else "ratio", prepared.choices.transform)]
    if prepared.metric.loss.kind == "poisson":
        return [("log_ratio", "none")]
    scalings: list[tuple[LevelScaling, Transform]] = [("difference", "none")]
    if prepared.data.is_intermittent:  # A ratio to so noisy a level would underestimate the total.
        return scalings
    if np.mean(y < 0) <= _MAX_NEGATIVE_FRACTION:
        scalings.append(("ratio", "none"))
    if y.min() >= 0:  # Only the features are logarithms: the bias correction of a log target varies between periods.
        scalings.append(("log_ratio", "none"))
    return scalings


def _replace_transform(prepared: Prepared, transform: Transform) -> Prepared:
    """Return `prepared` with `transform`, and without the record of a trial on the unscaled target."""
    steps = tuple(step for step in prepared.choices.steps if step.forced or step.name not in get_args(Transform))
    return prepared.with_choices(transform=transform, steps=steps)


def _choose_pooling_key(prepared: Prepared) -> int | None:
    """Return the index of the key column, out of several, that explains most of the earliest targets."""
    rows = prepared.data.training_set.take(prepared.folds.fit[0])
    assert rows.series is not None
    if len(rows.series.key_columns) < 2:
        return None
    means = (pd.Series(rows.y).groupby(rows.values[name]).transform("mean") for name in rows.series.key_columns)
    return int(np.argmax([each.var() for each in means]))


def _choose_covariates(spec: HistorySpec, ranking: FeatureRanking) -> HistorySpec:
    """Return `spec` with the most important base features that vary within a series and are no date part."""
    data = ranking.prepared.data
    schema, values = data.training_set.series, data.training_set.values
    assert schema is not None
    columns = pd.DataFrame(data.features.get_base_columns(data.encoded.take(ranking.rows)))
    keys = [values[name][ranking.rows] for name in schema.key_columns] or np.zeros(len(ranking.rows))
    excluded = {*schema.time_columns, *data.features.monotone}
    eligible = {*values, f"{schema.time_columns[0]} (holiday)"} - excluded
    names = [name for name, importance in ranking.importances.items() if importance > 0 and name in eligible]
    names = [name for name in names if columns[name].groupby(keys).nunique().max() > 1]
    conditions = [name for name in names if columns[name].nunique() <= _MAX_CONDITION_VALUES]
    covariates = [name for name in names if name not in data.features.levels]
    return replace(spec, covariates=tuple(covariates[:_MAX_COVARIATES]), conditions=tuple(conditions[:_MAX_CONDITIONS]))


def _build_lags(prepared: Prepared, scaling: LevelScaling, spec: HistorySpec) -> LagFeatures:
    data, schema = prepared.data, prepared.data.training_set.series
    assert schema is not None
    frequency, features = schema.frequency, data.features
    step_count = np.nanmax(steps := schema.get_steps(data.training_set.values)) - np.nanmin(steps)
    short_periods = tuple(period for period in frequency.short_periods if step_count >= 3 * period)
    level_window, windows = _choose_windows(schema, short_periods)
    earliest = data.y[prepared.folds.fit[0]]
    return LagFeatures(
        scaling=scaling,
        level_window=max(windows) if data.is_intermittent else level_window,
        windows=windows,
        short_periods=short_periods,
        year_period=frequency.year_steps if step_count >= _MIN_YEARS * frequency.year_steps else 0,
        default_level=float(earliest.mean() if scaling == "difference" else np.abs(earliest).mean() or 1.0),
        max_distance=FAR_HORIZONS * schema.horizon_steps,
        has_level_feature=schema.series_count > 1,
        ratio_covariates=tuple(name for name in spec.covariates if features.lowest[features.names.index(name)] > 0),
        past_covariates=tuple(column.name for column in schema.past_covariates),
        has_seasonal_forecasts=True,
    )


def _choose_windows(schema: SeriesSchema, short_periods: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return the window of the level and those of the means. They cover whole periods, which cancels the cycle."""
    if short_periods:
        longest = short_periods[-1]
        return longest * (4 if longest < 24 else 1), tuple(sorted({1, 3, *short_periods, 4 * longest, 13 * longest}))
    if schema.frequency.unit == "months":
        return 12, (1, 3, 6, 12, 24)
    return 13, (1, 3, 8, 26, 52)
