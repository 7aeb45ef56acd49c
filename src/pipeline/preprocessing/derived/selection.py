"""Selection of the kinds of derived feature. A kind is kept if it is forced or improves the proxy score."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pipeline.config.presets import FeatureKind
from pipeline.preprocessing.derived.arithmetic import choose_combinations, choose_components
from pipeline.preprocessing.derived.base import (
    FeatureRanking,
    FeatureSpec,
    FeatureTrial,
    FittedTransformer,
    Importances,
)
from pipeline.preprocessing.derived.neighbors import choose_coordinates, choose_neighbors
from pipeline.preprocessing.derived.recent_means import choose_recent_means
from pipeline.preprocessing.derived.strings import choose_ngrams, choose_string_numbers
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.proxy_cv import ProxyCrossValidation, RequiredGain
from pipeline.utils.execution import Deadline
from pipeline.utils.parallel.jobs import map_jobs

_MIN_ROWS = 200  # On fewer, a gain cannot be distinguished from noise.
_MAX_CROSS_FITTED_ROWS = 100_000  # Every fold needs its own copy of the features, and neighbors store every row.
_MAX_ROWS = 300_000  # On more, the models learn these relations themselves, and wider rows only cost time and memory.
_MIN_SKILL = RequiredGain(gain=0.0, standard_errors=2.0)


@dataclass(frozen=True)
class _Kind:
    choose_spec: Callable[[FeatureRanking], FeatureSpec | None]
    required_gain: RequiredGain
    choice_count: int = 0  # Each is made on all folds, which biases the score by about 1 / row count.
    uses_target: bool = False
    complements_lags: bool = False  # Beside lag features, the other kinds only cost time.


# In the order in which they are tried; those that use the target must come last. Neighbors need a larger gain,
# since they make a model larger and slower.
_KINDS: dict[FeatureKind, _Kind] = {
    "string_numbers": _Kind(
        choose_string_numbers, RequiredGain(gain=0.002, standard_errors=0.5), complements_lags=True
    ),
    "ratios": _Kind(choose_combinations, RequiredGain(gain=0.002, standard_errors=1.0), choice_count=25),
    "components": _Kind(choose_components, RequiredGain(gain=0.002, standard_errors=1.0), choice_count=5),
    "lags": _Kind(choose_recent_means, RequiredGain(gain=0.005, standard_errors=1.0)),  # Series have `derive_lags`.
    "ngrams": _Kind(
        choose_ngrams, RequiredGain(gain=0.003, standard_errors=1.0), uses_target=True, complements_lags=True
    ),
    "neighbours": _Kind(
        choose_neighbors, RequiredGain(gain=0.004, standard_errors=0.5), choice_count=15, uses_target=True
    ),
    "coordinates": _Kind(choose_coordinates, RequiredGain(gain=0.01, standard_errors=1.0), uses_target=True),
}


def derive_features(
    prepared: Prepared, proxy: ProxyCrossValidation, importances: Importances, deadline: Deadline
) -> Prepared:
    """Add the kinds that are forced or improve the proxy score, and record a trial for each kind tried."""
    setting, metric, row_count = prepared.settings.derived_features, prepared.metric, len(prepared.data.kept)
    if setting == "none":
        return prepared
    overrides = {} if isinstance(setting, str) else setting
    if not any(overrides.values()) and not (_MIN_ROWS <= row_count <= _MAX_ROWS and deadline.remaining_seconds):
        return prepared
    if prepared.data.features.has_lags and not any(overrides.values()) and not _has_text(prepared):
        return prepared
    # If the target is noise, choices made on all folds would fit it by chance, and show a spurious gain.
    has_skill = _MIN_SKILL.is_met(proxy.compute_constant_losses(prepared), proxy.compute_losses(prepared), metric)
    names: list[FeatureKind] = []
    for name, kind in _KINDS.items():
        max_rows = _MAX_CROSS_FITTED_ROWS if kind.uses_target else _MAX_ROWS
        is_affordable = deadline.remaining_seconds and _MIN_ROWS <= row_count <= max_rows
        is_eligible = name in prepared.settings.budget.feature_kinds and (has_skill or not kind.choice_count)
        is_eligible = is_eligible and (kind.complements_lags or not prepared.data.features.has_lags)
        if overrides.get(name, is_eligible and is_affordable) and (name != "lags" or prepared.all_folds.forward):
            names.append(name)
    # The later kinds may use string numbers as inputs. They do not use each other, so they are fitted in parallel.
    first_count, ranking = names.count("string_numbers"), FeatureRanking(prepared, importances)
    for group in (names[:first_count], names[first_count:]):
        if prepared.data is not ranking.prepared.data:
            ranking = FeatureRanking(prepared, importances)
        if has_skill and len(group) > 1:
            _ = ranking.importances  # Otherwise each worker would compute them.
        for name, candidate in zip(
            group, map_jobs(partial(_fit_kind, ranking, overrides, deadline), group), strict=True
        ):
            prepared = _try_kind(prepared, proxy, name, *candidate, name in overrides) if candidate else prepared
    return prepared


def _fit_kind(
    ranking: FeatureRanking, overrides: Collection[FeatureKind], deadline: Deadline, name: FeatureKind
) -> tuple[FeatureSpec, FittedTransformer] | None:
    """Choose and fit the kind `name`. Return None if it does not apply, or if it is optional and no time is left."""
    spec = _KINDS[name].choose_spec(ranking) if name in overrides or deadline.remaining_seconds else None
    fitted = spec.fit(ranking.prepared) if spec else None
    return (spec, fitted) if spec and fitted else None


def _try_kind(
    prepared: Prepared,
    proxy: ProxyCrossValidation,
    name: FeatureKind,
    spec: FeatureSpec,
    fitted: FittedTransformer,
    forced: bool,
) -> Prepared:
    """Add the features of `fitted` if they are `forced` or improve the proxy score, and record the trial."""
    kind, metric = _KINDS[name], prepared.metric
    extended = _add_features(prepared, fitted).with_choices(feature_specs=(*prepared.choices.feature_specs, spec))
    losses = proxy.compute_losses(prepared), proxy.compute_losses(extended)
    selection_bias = kind.choice_count / len(prepared.data.kept)
    kept = forced or replace(kind.required_gain, gain=kind.required_gain.gain + selection_bias).is_met(*losses, metric)
    score_without, score_with = (float(metric.aggregate_loss(row_losses.mean())) for row_losses in losses)
    trial = FeatureTrial(name, kept, forced, tuple(fitted.transformer.names), score_without, score_with)
    return (extended if kept else prepared).with_choices(feature_trials=(*prepared.choices.feature_trials, trial))


def refit_derived_features(prepared: Prepared) -> Prepared:
    """Fit the feature specs that `prepared.choices` kept on other rows, with no new trial."""
    for spec in prepared.choices.feature_specs:
        fitted = spec.fit(prepared)
        prepared = _add_features(prepared, fitted) if fitted else prepared
    return prepared


def _has_text(prepared: Prepared) -> bool:
    return any(column.role == "text" for column in prepared.data.features.columns)


def _add_features(prepared: Prepared, fitted: FittedTransformer) -> Prepared:
    data = prepared.data
    by_fold = [values for values in (data.derived_by_fold, fitted.by_fold) if values is not None]
    extended = replace(
        data,
        features=data.features.model_copy(update={"blocks": (*data.features.blocks, fitted.transformer)}),
        encoded=data.encoded.with_derived(fitted.columns),
        derived_by_fold=np.concatenate(by_fold, axis=2) if by_fold else None,
    )
    return replace(prepared, data=extended)
