"""The promotion gate, which decides whether the challenger replaces the champion."""

from dataclasses import replace

from pipeline.config.settings import GateSettings
from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.errors import InputError, format_list
from pipeline.evaluation.lookahead import Lookahead
from pipeline.evaluation.results import Evaluation
from pipeline.model.model import Model
from pipeline.model.serialization import Record, SavedModel
from pipeline.promotion.comparison import (
    compare_with_champion,
)
from pipeline.promotion.data_validation import find_dropped_columns, validate_data, validate_without_champion
from pipeline.promotion.decision import Decision
from pipeline.promotion.requirements import describe_unmet_requirements
from pipeline.promotion.row_matching import match_rows
from pipeline.promotion.skill import evaluate_skill


def decide_promotion(
    evaluation: Evaluation,
    challenger: Model,
    data: Dataset,
    split: Split,
    gate: GateSettings,
    champion: SavedModel | None,
    last_run: Record | None = None,
) -> Decision:
    """Judge the run's best family, whose registered model is `challenger`.

    `last_run` is the record of the previous challenger, whose rows can confirm a level shift.
    """
    unmet = describe_unmet_requirements(champion.model.features, challenger.features) if champion else ""
    decision = _judge_challenger(evaluation, challenger, data, split, gate, champion, last_run, unmet)
    if unmet and not decision.promoted:
        return replace(decision, warnings=(*decision.warnings, f"The champion, which is still served, {unmet}."))
    return decision


def _judge_challenger(
    evaluation: Evaluation,
    challenger: Model,
    data: Dataset,
    split: Split,
    gate: GateSettings,
    champion: SavedModel | None,
    last_run: Record | None,
    unmet_requirements: str,
) -> Decision:
    """Return the decision. A champion with `unmet_requirements` only serves to validate the data."""
    if not len(split.test_rows):
        return Decision(False, "There are no test rows to judge a model on.")
    predictions = evaluation.test_predictions[evaluation.trained.best]
    has_skill, skill_message = evaluate_skill(evaluation, split, gate)
    try:
        dropped = find_dropped_columns(champion.model, data) if champion else []
        opponent = None if dropped or unmet_requirements else champion
        faults: list[str] = []
        decision = Decision(has_skill, "", len(predictions), evaluation.test.score(predictions))
        if champion:
            matched = match_rows(champion.record, data)
            training_data, training_split = data.without_test_source or data, split.without_test_source or split
            training_matched = matched.take_first(len(training_data.y))
            faults += validate_data(champion, training_matched, training_data, training_split, last_run)
            if opponent:
                decision = compare_with_champion(evaluation.test, predictions, opponent, matched, data, split, gate)
            decision = replace(decision, warnings=(*matched.warnings, *decision.warnings))
        if not opponent:
            faults += validate_without_champion(evaluation, split)
            columns = format_list(map(repr, dropped))
            premise = f"The champion uses {columns}, now dropped" if dropped else "There was no champion"
            premise = f"The champion {unmet_requirements}" if unmet_requirements else premise
            decision = replace(decision, reason=f"{premise}, and the challenger {skill_message}.")
        if split.time_axis and not faults:
            lookahead = Lookahead.from_split(split, evaluation)
            faults = lookahead.check_challenger(challenger, opponent.model if opponent else None, data)
    except InputError as error:
        return Decision(False, "").hold_for_review(f"The champion cannot be scored on these rows, so it stays. {error}")
    if faults:
        return decision.hold_for_review(" ".join(faults if has_skill else [*faults, skill_message]))
    # On a time axis, a real shift degrades all test metrics temporarily, and the new rows have passed validation.
    if split.time_axis and decision.gain:
        return decision
    if not has_skill:
        return replace(decision, promoted=False, reason=skill_message)
    if (
        opponent
        and decision.promoted
        and not split.time_axis
        and (fault := _check_r2_collapse(evaluation, opponent.record, gate))
    ):
        return decision.hold_for_review(fault)
    return decision


def _check_r2_collapse(evaluation: Evaluation, champion: Record, gate: GateSettings) -> str:
    """Return a message if the test R² has collapsed. On corrupt targets, a constant beats a good champion."""
    metric = evaluation.test.metric.name
    if metric != champion.metric or metric == "quantile":  # R² says little of a model that predicts a quantile.
        return ""
    challenger_r2, champion_r2 = (
        evaluation.metrics[evaluation.trained.best].get("test_r2", 0.0),
        champion.metrics.get("test_r2", 0.0),
    )
    if champion_r2 > 0 and challenger_r2 < gate.min_r2_share * champion_r2:
        return f"The challenger's R² is {challenger_r2:.2f}, and the champion's was {champion_r2:.2f}."
    return ""
