"""Registering, promoting and pruning model versions."""

import logging
from dataclasses import replace

from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.errors import InputError, PipelineError
from pipeline.evaluation.records import build_saved_models
from pipeline.evaluation.refit import RefitResult
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.run_result import MultiTargetResult, RunResult
from pipeline.promotion.decision import Decision
from pipeline.promotion.gate import decide_promotion
from pipeline.tasks.stage import declare_task
from pipeline.tracking.promotion import apply_decision
from pipeline.tracking.pruning import prune_runs
from pipeline.tracking.registry import CHALLENGER, Registry
from pipeline.tracking.results import register_versions
from pipeline.tracking.runs import TrainingRun
from pipeline.tracking.store import open_store, translate_errors

log = logging.getLogger("pipeline")


@declare_task("register")
def register_models(
    run: TrainingRun, split: Split, evaluation: Evaluation, refits: dict[str, RefitResult]
) -> dict[str, int]:
    """Register the refitted model of each family, and return the version numbers by family."""
    saved_models = build_saved_models(refits, evaluation, split, run.settings.data.weight)
    return register_versions(run, saved_models, evaluation)


@declare_task("promote")
def promote_challenger(
    run: TrainingRun, data: Dataset, split: Split, evaluation: Evaluation, versions: dict[str, int]
) -> Decision:
    """Compare the best family's version with the champion, and move the aliases as the gate decides."""
    registry, challenger_version = run.registry, versions[evaluation.trained.best]
    challenger = registry.load(challenger_version).saved.model  # The gate judges the model as it was stored.
    champion_version = registry.get_champion()
    try:
        champion = registry.load(champion_version).saved if champion_version else None
    except PipelineError as error:
        decision = Decision(False, "").hold_for_review(
            f"The champion cannot be scored on these rows, so it stays. {error}"
        )
    else:
        has_rejected_challenger = champion and registry.get_aliases().get(CHALLENGER) != champion_version
        rejected = registry.find_saved_model(CHALLENGER) if has_rejected_challenger else None
        gate, rejected_record = run.settings.promotion.gate, rejected.record if rejected else None
        decision = decide_promotion(evaluation, challenger, data, split, gate, champion, rejected_record)
    if decision.held:
        commands = f"`pipeline promote {registry.name} {challenger_version}`, then `pipeline unpin {registry.name}`"
        decision = replace(decision, reason=f"{decision.reason} If the data is right, run {commands}.")
    return apply_decision(run, decision, challenger_version, champion_version)


def check_target_count(name: str, target_count: int) -> None:
    """Raise InputError if the model `name` has one target and gets several, or the reverse."""
    with translate_errors():
        registry = Registry(open_store(), name)
        if target_count > 1 and registry.get_aliases():
            raise InputError(f"The model {name!r} has one target. Set --name to another name for these targets.")
        if target_count == 1:
            registry.require_single_target()


@declare_task("register targets")
def register_common_name(name: str, results: dict[str, RunResult]) -> MultiTargetResult:
    """Make `name` refer to the models of `results`, which are by target."""
    with translate_errors():
        Registry(open_store(), name).set_members({target: result.name for target, result in results.items()})
    return MultiTargetResult(name=name, targets=results)


@declare_task("prune")
def prune_old_runs[R: (RunResult, MultiTargetResult)](result: R, keep: int) -> R:
    """Keep the latest `keep` runs. The training run has already finished, so a failure only adds a warning."""
    try:
        with translate_errors():
            pruned = prune_runs(Registry(open_store(), result.name), keep)
    except (PipelineError, OSError) as error:
        return result.model_copy(update={"warnings": [*result.warnings, f"Older runs were not removed: {error}"]})
    if pruned.runs or pruned.versions:
        log.info("Removed %s.", pruned)
    return result
