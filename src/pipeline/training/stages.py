"""The modeling stages, as functions of immutable values, for the flow's tasks and the estimator.

Each stage is allocated a fraction of the remaining time.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.config.presets import NAIVE_FAMILIES
from pipeline.data.training_set import TrainingSet
from pipeline.errors import EstimatorError, InputError
from pipeline.estimators import base
from pipeline.estimators.base import Candidate, CrossValidation, Family, load_family
from pipeline.estimators.boosting import PLAIN_BOOSTING
from pipeline.estimators.custom import CustomFamily
from pipeline.estimators.proxy_models import compute_importances, predict_with_proxy_models
from pipeline.preprocessing.cleaning import reapply_transform, transform_target
from pipeline.preprocessing.derived.lags import attach_plain_history, derive_lags, may_read_history, refit_lags
from pipeline.preprocessing.derived.selection import derive_features, refit_derived_features
from pipeline.preprocessing.feature_selection import find_noise_columns
from pipeline.preprocessing.outliers import reapply_filters, remove_outliers
from pipeline.preprocessing.prepared import Prepared, encode_training_set
from pipeline.preprocessing.proxy_cv import ProxyCrossValidation
from pipeline.training import ensemble_selection
from pipeline.training.candidates import (
    REFERENCE_BASELINES,
    Candidates,
    TrainedCandidates,
    get_reference_baselines,
    is_storable,
)
from pipeline.utils.execution import Executor, Resources, track_job_progress
from pipeline.utils.parallel.jobs import is_worker_process, start_job


def start_time_limit(settings: ModelSettings, executor: Executor | None = None) -> Resources:
    """Return the resources of a run. The import of torch does not count toward `settings.time_limit`."""
    if settings.time_limit and _needs_networks(settings):
        load_family("torch")
    return Resources.from_time_limit(settings.time_limit, executor)


def transform_target_and_features(prepared: Prepared, resources: Resources) -> Prepared:
    """Transform the target, find the noise columns, and add derived features."""
    settings, proxy = prepared.settings, ProxyCrossValidation.from_prepared(prepared, predict_with_proxy_models)
    prepared = transform_target(prepared, proxy, resources.allocate_fraction(0.1).deadline)
    uses_embeddings = _needs_networks(settings) and any(settings.search.embedding)
    if uses_embeddings and resources.deadline.remaining_seconds:
        prepared = find_noise_columns(prepared, compute_importances)
    # The reference baselines and networks without embeddings use only the base features.
    if not (uses_embeddings or settings.estimators or set(_get_baseline_names(prepared)) - set(REFERENCE_BASELINES)):
        return attach_plain_history(prepared)
    prepared = derive_lags(prepared, predict_with_proxy_models, compute_importances)
    return derive_features(prepared, proxy, compute_importances, resources.allocate_fraction(0.15).deadline)


def fit_baselines(prepared: Prepared, custom_families: Sequence[CustomFamily], resources: Resources) -> Candidates:
    """Cross-validate the baselines and `custom_families`. The best baseline becomes the candidate `sklearn`.

    In a worker, this stage overlaps the network search, and so gets more of the time limit.
    """
    settings, baseline_names = prepared.settings, _get_baseline_names(prepared)
    reference_names = get_reference_baselines(prepared)
    families: dict[str, Family[Any]] = {name: load_family(name) for name in (*reference_names, *baseline_names)}
    families |= {family.name: family for family in custom_families}
    resources = resources.allocate_fraction(
        (0.6 if is_worker_process() else 0.3) if _needs_networks(settings) else 0.95
    )
    with track_job_progress(f"Cross-validating {len(families)} baselines"):
        candidates: Candidates = _map_families(
            lambda name, budget: base.cross_validate_family(name, families[name], prepared, budget),
            families,
            resources.allocate_fraction(0.75),
        )
    # Otherwise these would be fitted after the networks, with the other workers idle.
    likely_names = ensemble_selection.LIKELY_BLEND_MEMBERS if "blend" in settings.families else ()
    candidates = _fit_candidates(candidates, [*reference_names, *likely_names], prepared, resources)
    if "sklearn" not in settings.families:
        return candidates
    members = [candidates[name] for name in baseline_names]
    selection = ensemble_selection.choose_best_candidate(members, prepared.out_of_fold.targets)
    return _add_ensemble("sklearn", selection, members, candidates, prepared, resources)


def should_overlap_branches(settings: ModelSettings, has_custom_families: bool, resources: Resources) -> bool:
    """Return whether `fit_baselines` should run in a worker, while the main process trains the networks."""
    return _needs_networks(settings) and not has_custom_families and resources.executor is None


def search_networks(prepared: Prepared, resources: Resources) -> Candidate | None:
    """Run the random search. Return None if no family needs networks."""
    if not _needs_networks(prepared.settings):
        return None
    return base.cross_validate_family("torch", load_family("torch"), prepared, resources.allocate_fraction(0.7))


def fit_networks(prepared: Prepared, searched: Candidate | None, resources: Resources) -> Candidate | None:
    """Train the networks that `searched` selected. Return None if there was no search."""
    return searched and base.fit_candidate(searched, prepared, resources.allocate_fraction(0.7))


def blend_candidates(
    prepared: Prepared, baselines: Candidates, networks: Candidate | None, resources: Resources
) -> TrainedCandidates:
    """Fit the custom estimators, blend `baselines` and `networks` if requested, and return all that did not fail."""
    settings = prepared.settings
    failures = tuple(f"{each.cv.failure} It is left out." for each in baselines.values() if each.cv.failure)
    baselines = {name: candidate for name, candidate in baselines.items() if not candidate.cv.failure}
    candidates: Candidates = {**baselines, "torch": networks} if networks else baselines
    custom_names = [name for name, candidate in baselines.items() if isinstance(candidate.family, CustomFamily)]
    candidates = _fit_candidates(candidates, custom_names, prepared, resources.allocate_fraction(0.5))
    if "blend" in settings.families:
        names = [*_get_baseline_names(prepared), "torch", *custom_names]
        members = [candidates[name] for name in names if is_storable(candidates[name], prepared)]
        selection = ensemble_selection.choose_blend(members, prepared.out_of_fold)
        candidates = _add_ensemble("blend", selection, members, candidates, prepared, resources.allocate_fraction(0.9))
    requested = {*settings.families, *custom_names}
    families = tuple(name for name in ("sklearn", "torch", *custom_names, "blend") if name in requested)
    if not (trained := TrainedCandidates(prepared, candidates, families, failures)).storable:
        causes = " ".join([*failures, *trained.describe_unstorable()]) or "`families` and `estimators` are empty."
        raise InputError(f"No model remains. {causes}")
    return trained


def exclude_failing_estimators[Result](stage: Callable[[Candidates], Result], baselines: Candidates) -> Result:
    """Return `stage(baselines)`. If a custom estimator fails in it, mark that one as failed and run `stage` again."""
    try:
        return stage(baselines)
    except EstimatorError as error:
        failed = replace(baselines[error.name], cv=replace(baselines[error.name].cv, failure=str(error)))
    return exclude_failing_estimators(stage, {**baselines, failed.name: failed})


def train(
    training_set: TrainingSet, settings: ModelSettings, custom_families: Sequence[CustomFamily] = ()
) -> TrainedCandidates:
    """Run all modeling stages on `training_set`, with no orchestrator."""
    resources = Resources.from_time_limit(settings.time_limit)
    prepared = remove_outliers(encode_training_set(training_set, settings), predict_with_proxy_models, resources)
    prepared = transform_target_and_features(prepared, resources)
    overlaps = should_overlap_branches(settings, bool(custom_families), resources)
    with start_job(partial(fit_baselines, prepared, custom_families, resources), pinned=not overlaps) as baselines:
        networks = fit_networks(prepared, search_networks(prepared, resources), resources)
    blend = partial(blend_candidates, prepared, networks=networks, resources=resources)
    return exclude_failing_estimators(blend, baselines.result())


def prepare_refit(training_set: TrainingSet, original: Prepared) -> Prepared:
    """Preprocess `training_set` with the choices that `original` made on other rows."""
    prepared = encode_training_set(training_set, original.settings, original.data.features)
    original_groups = original.data.training_set.groups
    has_fold_rows = len(training_set) >= len(original_groups) and np.isin(original_groups, training_set.groups).all()
    can_warm_start = bool(has_fold_rows) and _get_categories(prepared) == _get_categories(original)
    prepared = replace(prepared, choices=original.choices, is_refit=True, can_warm_start=can_warm_start)
    return refit_derived_features(refit_lags(reapply_transform(reapply_filters(prepared))))


def refit_candidates(
    trained: TrainedCandidates, training_set: TrainingSet, names: Collection[str], resources: Resources
) -> tuple[Prepared, Candidates]:
    """Fit the candidates in `names` on `training_set`, with the choices and hyperparameters of `trained`."""
    prepared = prepare_refit(training_set, trained.prepared)
    candidates: Candidates = {name: replace(candidate, parts=[]) for name, candidate in trained.candidates.items()}
    compositions = {name: candidates[name].cv.composition for name in names if candidates[name].family is None}
    members = [member for composition in compositions.values() for member in composition]
    candidates = _fit_candidates(candidates, [*names, *members], prepared, resources)
    ensembles = {
        name: replace(candidates[name], parts=ensemble_selection.weight_components(composition, candidates))
        for name, composition in compositions.items()
    }
    return prepared, {**candidates, **ensembles}


def _get_categories(prepared: Prepared) -> dict[str, list[str | None]]:
    """Return the frequent categories of each column, in the order of their codes."""
    return {name: levels.frequent for name, levels in prepared.data.features.levels.items()}


def _get_baseline_names(prepared: Prepared) -> tuple[str, ...]:
    """Return the baselines that may become `sklearn` or enter the blend."""
    settings = prepared.settings
    if not {"sklearn", "blend"} & set(settings.families):
        return ()
    redundant = "plain_boosting" if PLAIN_BOOSTING.is_redundant(prepared) else None
    names = settings.baselines or tuple(name for name in settings.budget.baselines if name != redundant)
    return (*names, *NAIVE_FAMILIES) if may_read_history(prepared) else names


def _needs_networks(settings: ModelSettings) -> bool:
    return bool({"torch", "blend"} & set(settings.families))


def _fit_candidates(
    candidates: Candidates, names: Collection[str], prepared: Prepared, resources: Resources
) -> Candidates:
    """Return `candidates`, with those in `names` fitted unless they already are."""
    families = {
        name: candidate.family
        for name, candidate in candidates.items()
        if name in names and candidate.family and not candidate.parts
    }
    if not families:
        return candidates
    with track_job_progress(f"Fitting {', '.join(families)} on {len(prepared.data.kept):,} rows"):
        fitted = _map_families(
            lambda name, budget: base.fit_candidate(candidates[name], prepared, budget), families, resources
        )
    return {**candidates, **fitted}


def _map_families(
    function: Callable[[str, Resources], Candidate], families: Mapping[str, Family[Any]], resources: Resources
) -> Candidates:
    """Return `function(name, resources)` for each of `families`, in parallel. The pinned ones start first."""
    names = sorted(families, key=lambda name: not families[name].is_pinned)
    pinned = range(sum(family.is_pinned for family in families.values()))
    results = resources.map(function, names, [families[name].cost for name in names], pinned)
    return {name: results[names.index(name)] for name in families}


def _add_ensemble(
    name: str,
    selection: CrossValidation[None],
    members: Sequence[Candidate],
    candidates: Candidates,
    prepared: Prepared,
    resources: Resources,
) -> Candidates:
    """Add the ensemble `selection` as `name`. Its time is that of all `members`, since the selection needed all."""
    candidates = _fit_candidates(candidates, selection.composition, prepared, resources)
    seconds = sum(candidates[member.name].seconds for member in members)
    parts = ensemble_selection.weight_components(selection.composition, candidates)
    return {**candidates, name: Candidate(name, None, selection, seconds, parts)}
