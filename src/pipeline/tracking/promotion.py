"""Applying the gate's decision to the registry, and logging it."""

from dataclasses import asdict

from pipeline.promotion.decision import Decision
from pipeline.tracking.registry import CHALLENGER
from pipeline.tracking.runs import MAX_VALUE_LENGTH, TrainingRun


def apply_decision(run: TrainingRun, decision: Decision, challenger: int, champion: int | None) -> Decision:
    """Set the aliases, and return `decision` after manual overrides. `champion` is the version the gate compared."""
    run.registry.set_alias(CHALLENGER, challenger)
    with run.registry.acquire_lock():
        decision = _apply_manual_overrides(run, decision, champion)
        if decision.promoted:
            run.registry.set_champion(challenger, "gate")
        run.record_gate_result(challenger if decision.promoted else champion)
    _log_decision(run, decision, challenger)
    return decision


def _apply_manual_overrides(run: TrainingRun, decision: Decision, compared_champion: int | None) -> Decision:
    registry = run.registry
    registry.record_manual_changes()
    if registry.is_pinned():
        return decision.block_promotion(
            f"The champion is pinned until `pipeline unpin {registry.name}`; only `challenger` is set."
        )
    if run.settings.promotion.promote == "manual":
        return decision.block_promotion('With promote = "manual", only `challenger` is set.')
    if registry.get_champion() != compared_champion:
        return decision.block_promotion("The champion changed during the comparison.")
    return decision


def _log_decision(run: TrainingRun, decision: Decision, challenger: int) -> None:
    metrics = {
        "rows": decision.rows,
        f"challenger_{run.settings.modeling.metric}": decision.challenger_score,
        f"champion_{run.settings.modeling.metric}": decision.champion_score,
        **({f"gain_{name}": value for name, value in asdict(decision.gain).items()} if decision.gain else {}),
    }
    tags = {"promoted": str(decision.promoted).lower(), "held": str(decision.held).lower(), "reason": decision.reason}
    run.log({f"gate_{name}": value for name, value in metrics.items() if value is not None}, tags=tags)
    run.client.set_model_version_tag(run.registry.name, str(challenger), "decision", decision.reason[:MAX_VALUE_LENGTH])
