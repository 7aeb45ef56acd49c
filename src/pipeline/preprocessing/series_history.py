"""Fitting of the series index and of the stored history, and the origins from which training rows see it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pipeline.data.row_hashing import splitmix64
from pipeline.data.series import SeriesSchema
from pipeline.data.spelling_variants import find_canonical_spellings
from pipeline.data.training_set import TrainingSet
from pipeline.model.features import Features
from pipeline.model.history.lags import LagFeatures
from pipeline.model.history.observations import Observations, encode_conditions
from pipeline.model.history.series_encoder import SeriesEncoder
from pipeline.model.history.series_index import Positions, SeriesIndex, encode_keys, hash_keys
from pipeline.model.levels import Levels
from pipeline.preprocessing.history_rows import select_history_rows
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.rules import mask_rule_violations

FAR_HORIZONS = 8
# A fraction of the training rows lies up to `FAR_HORIZONS` ahead, so that a stale model degrades smoothly. A horizon of
# few steps needs more of them: its own rows show no effect of the distance, and one held run already exceeds it.
_MIN_FAR_FRACTION, _ONE_STEP_FAR_FRACTION = 1 / 32, 1 / 2
_MAX_CONDITION_VALUES = 8


@dataclass(frozen=True)
class HistorySpec:
    """The choices for a history. They refer to base features by name, so a refit applies them to other rows."""

    lags: LagFeatures | None = None
    pooling_key: int | None = None
    covariates: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()


def attach_history(prepared: Prepared, spec: HistorySpec) -> Prepared:
    """Return `prepared`, which has only base features, with the history of its kept rows and the lags of `spec`."""
    data, training_set = prepared.data, prepared.data.training_set
    features, encoded = data.features, data.encoded
    if spec.lags:
        features, encoded = features.drop_trends(encoded, _get_schema(training_set).time_columns)
    encoder = fit_series_encoder(training_set.take(data.kept), features, spec)
    positions = _assign_origins(encoder, prepared)
    data = replace(
        data,
        features=features.model_copy(update={"series": encoder}),
        encoded=encoder.extend_rows(encoded, features.get_base_columns(encoded), positions),
    )
    return replace(prepared, data=data).with_choices(history=spec)


def replace_history(prepared: Prepared, rows: TrainingSet) -> Features:
    """Return the features of `prepared` with the history of those `rows` that satisfy the rules."""
    assert prepared.choices.history is not None
    for rule in prepared.settings.rules:
        rows = rows.take(np.flatnonzero(~mask_rule_violations(rule, rows)))
    encoder = fit_series_encoder(rows, prepared.data.features, prepared.choices.history)
    return prepared.data.features.model_copy(update={"series": encoder})


def fit_series_encoder(rows: TrainingSet, features: Features, spec: HistorySpec) -> SeriesEncoder:
    """Return an encoder that holds the history of `rows`, whose base features `features` computes."""
    schema = _get_schema(rows)
    rows = select_history_rows(rows, schema)
    levels = [_fit_key_levels(features.levels[name], rows.values[name]) for name in schema.key_columns]
    hashes, series = np.unique(hash_keys(encode_keys(schema, levels, rows.values)), return_inverse=True)
    last_steps = pd.Series(schema.get_steps(rows.values)).groupby(series).max().to_numpy(np.int32)
    index = SeriesIndex(series_schema=schema, levels=levels, hashes=hashes, last_steps=last_steps)
    positions = index.locate_rows(rows.values)
    encoded = features.encode_base(rows.values)
    columns = features.get_base_columns(encoded)
    if encoded.exposure is not None:
        rows = replace(rows, values={**rows.values, rows.target.name: rows.y / encoded.exposure})
    encoder = SeriesEncoder(
        index=index,
        observations=_fit_observations(rows, positions, columns, spec),
        lags=spec.lags,
        names=[],
        default_target=float(np.median(rows.y[positions.steps == positions.steps.min()])),
    )
    _, features_by_name = encoder.derive({name: cells[:1] for name, cells in columns.items()}, positions.take([0]))
    return encoder.model_copy(update={"names": [f"history ({name})" for name in features_by_name]})


def _get_schema(rows: TrainingSet) -> SeriesSchema:
    assert rows.series is not None
    return rows.series


def _fit_key_levels(levels: Levels, categories: np.ndarray) -> Levels:
    """Return `levels` with a code for each of `categories` that is rare or unseen too, since each is a series."""
    canonical = find_canonical_spellings(pd.Series(categories[levels.encode(categories) <= 0], dtype=object))
    frequent = [*levels.frequent, *dict.fromkeys(canonical.values())]
    codes = {category: code for code, category in enumerate(frequent, start=1)}
    variants = {category: code for category, code in levels.others.items() if code}
    variants |= {category: codes[first] for category, first in canonical.items() if category != first}
    return Levels(frequent=frequent, others=variants, matching=levels.matching)


def _fit_observations(
    rows: TrainingSet, positions: Positions, columns: Mapping[str, np.ndarray], spec: HistorySpec
) -> Observations:
    covariates = {name: columns[name] for name in spec.covariates if name in columns}
    for name in spec.lags.past_covariates if spec.lags else ():
        order = np.argsort(positions.steps, kind="stable")
        filled = pd.Series(rows.values[name][order], order).groupby(positions.series[order]).ffill()
        covariates[name] = filled.fillna(filled.dropna().iloc[0] if filled.count() else 0).sort_index().to_numpy()
    distinct = {name: np.unique(columns[name]) for name in spec.conditions if name in columns}
    condition_values = {name: values[:_MAX_CONDITION_VALUES] for name, values in distinct.items()}
    numbers = pd.DataFrame(np.array([rows.y, *covariates.values()]).T)
    series_count = int(positions.series.max()) + 1
    row_conditions = pd.Series(encode_conditions(condition_values, columns) + np.zeros(len(rows), np.int64))
    pools = [0 * positions.series] if positions.key_codes.size else []
    pools += [] if spec.pooling_key is None else [positions.key_codes[:, spec.pooling_key].clip(1)]
    # The rows of one series and step are merged, so that neither their order nor their count affects a window.
    groupings = [positions.series, *(series_count + codes for codes in pools)]
    means = pd.concat([numbers.groupby([series, positions.steps]).mean() for series in groupings])
    targets, *covariate_values = means.to_numpy().T
    own_conditions = row_conditions.groupby([positions.series, positions.steps]).max()
    conditions = np.zeros(len(targets), np.int16)
    conditions[: len(own_conditions)] = own_conditions
    return Observations(
        series_count=series_count,
        pooling_key=spec.pooling_key,
        series=means.index.get_level_values(0).to_numpy(np.int32),
        steps=means.index.get_level_values(1).to_numpy(np.int32),
        targets=targets.copy(),
        covariates={name: cells.astype(np.float32) for name, cells in zip(covariates, covariate_values, strict=True)},
        conditions=conditions,
        condition_values=condition_values,
    )


def _assign_origins(encoder: SeriesEncoder, prepared: Prepared) -> Positions:
    """Return the positions of the training rows, each with an origin at a pseudorandom distance."""
    rows = prepared.data.training_set
    assert rows.times is not None
    positions = encoder.index.locate_rows(rows.values)
    horizon, steps = encoder.index.series_schema.horizon_steps, positions.steps
    seeds = splitmix64(hash_keys(positions.key_codes) + np.uint64(prepared.settings.seed)) + steps.astype(np.uint64)
    far_fraction = max(_ONE_STEP_FAR_FRACTION / horizon**2, _MIN_FAR_FRACTION)
    uniform, is_far = splitmix64(seeds) / 2.0**64, splitmix64(~seeds) / 2.0**64 < far_fraction
    if not prepared.is_refit:
        is_far[prepared.all_folds.scored] = False
    distances = (horizon * np.where(is_far, FAR_HORIZONS**uniform, uniform)).astype(np.int64) + 1
    first_steps = pd.Series(steps).groupby(positions.series).transform("min").to_numpy()
    origins = np.minimum(np.maximum(steps - distances, first_steps), steps - 1)
    # A row with no valid time is fitted in every fold, so it must not see the targets that the folds validate.
    has_valid_time = _get_schema(rows).mask_valid_times(rows.values, rows.times)
    return replace(positions, origins=np.where(has_valid_time, origins, steps.min() - 1))
