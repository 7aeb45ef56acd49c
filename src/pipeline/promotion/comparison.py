"""The paired comparison of the challenger with the champion, on rows that are new to both."""

from dataclasses import replace

import numpy as np

from pipeline.config.settings import GateSettings
from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.data.time_axis import get_trimmed_range
from pipeline.errors import format_list
from pipeline.metrics.uncertainty import MIN_GROUPS, ScoringSet
from pipeline.model.serialization import Record, SavedModel
from pipeline.promotion.decision import Decision
from pipeline.promotion.row_matching import MatchedRows, look_up_values
from pipeline.utils.formatting import format_number

# Two fits of one table differ by chance. So the smaller the relative loss, the more test periods must show it.
_MIN_FRACTIONS_LOST = ((0.25, 0.0), (0.1, 0.5), (-np.inf, 1.0))
_MAX_RELATIVE_LOSS = 0.5  # A newer challenger that loses by more is rejected, however few the rows.
_MIN_COMPARED_ROWS, _MAX_DOMINANT_ROWS = 10, 3


def find_dominant_rows(
    targets: ScoringSet, champion_predictions: np.ndarray, challenger_predictions: np.ndarray
) -> np.ndarray:
    """Return a mask of the few rows whose loss under either model exceeds that of all other rows together."""
    mask = np.zeros(len(targets), bool)
    if len(targets) <= _MIN_COMPARED_ROWS:
        return mask
    weights = np.ones(len(targets)) if targets.weights is None else targets.weights
    for predictions in (champion_predictions, challenger_predictions):
        losses: np.ndarray = weights * targets.metric.compute_losses(targets.y, predictions)
        order: np.ndarray = np.argsort(losses)
        smaller_sums: np.ndarray = np.cumsum(losses[order])
        for rank in range(len(order) - _MAX_DOMINANT_ROWS, len(order)):
            if losses[order[rank]] > smaller_sums[rank - 1]:
                mask[order[rank:]] = True
    return mask


def compare_with_champion(
    test: ScoringSet,
    challenger_predictions: np.ndarray,
    champion: SavedModel,
    matched: MatchedRows,
    data: Dataset,
    split: Split,
    gate: GateSettings,
) -> Decision:
    champion_predictions = _get_champion_predictions(champion, matched, data, split)
    comparable = np.flatnonzero(~np.isnan(champion_predictions))
    is_dominant = find_dominant_rows(
        test.take(comparable), champion_predictions[comparable], challenger_predictions[comparable]
    )
    dominant_rows = split.test_rows[comparable][is_dominant]
    dominant = split.all_data.row_numbers[dominant_rows]
    comparable = comparable[~is_dominant]
    tie_break_reason = _get_tie_break_reason(champion.record, matched, split)
    periods = split.test_period_indices[comparable]
    decision = compare_predictions(
        test.take(comparable),
        champion_predictions[comparable],
        challenger_predictions[comparable],
        periods,
        tie_break_reason,
        gate,
    )
    warning = f"The gate leaves out rows {format_list(dominant)}, whose errors alone would decide the comparison."
    return replace(decision, warnings=(warning,)) if len(dominant) else decision


def compare_predictions(
    test: ScoringSet,
    champion_predictions: np.ndarray,
    challenger_predictions: np.ndarray,
    periods: np.ndarray,
    tie_break_reason: str,
    gate: GateSettings,
) -> Decision:
    """Decide between both models' predictions of `test`. With a `tie_break_reason`, the challenger wins a tie."""
    rows = len(test)
    if rows >= _MIN_COMPARED_ROWS and test.score(challenger_predictions) > (1 + _MAX_RELATIVE_LOSS) * test.score(
        champion_predictions
    ):
        tie_break_reason = ""
    if rows < gate.min_rows or test.group_count < MIN_GROUPS:
        count_text = f"{rows} test rows are" if rows < gate.min_rows else f"only {test.group_count} groups are"
        shortfall = f"{count_text} new to both models, and the gate needs {gate.min_rows} rows in {MIN_GROUPS} groups"
        if tie_break_reason:
            return Decision(
                True, f"The challenger {tie_break_reason}, and nothing shows it to be worse: {shortfall}.", rows
            )
        return Decision(
            False, f"Too few comparable rows: {shortfall}. To promote manually, use `pipeline promote`.", rows
        )
    gain, scores = (
        test.compute_gain(champion_predictions, challenger_predictions, gate.confidence),
        (test.score(challenger_predictions), test.score(champion_predictions)),
    )
    challenger_text, champion_text = map(format_number, scores)
    summary = f"{test.metric.label} {challenger_text} against the champion's {champion_text} on {rows:,} rows"
    summary += f", a gain of {gain}"
    # The errors of a period all come from one fit, whose variance no resampling of its rows can show.
    min_fraction_lost = next(fraction for loss, fraction in _MIN_FRACTIONS_LOST if -gain.value > loss)
    is_worse = (
        gain.high < -gate.min_gain
        and _get_fraction_lost(test, champion_predictions, challenger_predictions, periods) >= min_fraction_lost
    )
    if gain.value >= gate.min_gain and gain.low > 0:
        promoted, reason = True, f"The challenger is better: {summary}."
    elif tie_break_reason and not is_worse:
        promoted, reason = True, f"The challenger {tie_break_reason}, and is not significantly worse: {summary}."
    elif gain.high < 0 or gain.value < -_MAX_RELATIVE_LOSS:
        promoted, reason = False, f"The champion is better: {summary}."
    else:
        verdict = "The gain is too small" if gain.low > 0 else "The two are not distinguishable"
        promoted, reason = False, f"{verdict}: {summary}; the gate needs {gate.min_gain:.1%} and an interval above 0."
    return Decision(promoted, reason, rows, *scores, gain)


def _get_fraction_lost(
    test: ScoringSet, champion_predictions: np.ndarray, challenger_predictions: np.ndarray, periods: np.ndarray
) -> float:
    """Return the fraction of the test `periods` in which the challenger scores worse than the champion."""
    masks = [periods == period for period in np.unique(periods)]
    return float(
        np.mean(
            [
                test.take(mask).score(challenger_predictions[mask]) > test.take(mask).score(champion_predictions[mask])
                for mask in masks
            ]
        )
    )


def _get_tie_break_reason(champion: Record, matched: MatchedRows, split: Split) -> str:
    """Return why the challenger wins a tie, or an empty string. Without a time axis it never does."""
    if not split.time_axis:
        return ""
    if not matched.in_table[: len((split.without_test_source or split).all_data)].all():
        return "was trained on newer rows"
    return "" if champion.held_out and champion.held_out.forward else "was tested forward in time"


def _get_champion_predictions(champion: SavedModel, matched: MatchedRows, data: Dataset, split: Split) -> np.ndarray:
    """Return the champion's out-of-sample predictions of the test rows, with NaN where it has none.

    On a time axis it must not have been trained on later rows either, since it would only interpolate.
    """
    rows, held_out, time_axis = split.test_rows, champion.record.held_out, split.time_axis
    predictions = np.full(len(rows), np.nan)
    if held_out and (held_out.forward or not time_axis):
        predictions = look_up_values(matched.ids[rows], held_out.ids, held_out.predictions)
        if not (time_axis and len(champion.record.footprints) > 1):  # That champion's own split separated the groups.
            predictions[split.find_related_test_rows(matched.in_table & ~np.isin(matched.ids, held_out.ids))] = np.nan
    unseen = np.isnan(predictions) & ~split.find_related_test_rows(matched.trained_on)
    if time_axis and matched.trained_on.any() and not split.without_test_source:
        unseen &= time_axis.times[rows] > get_trimmed_range(time_axis.times[matched.trained_on])[1]
    # Read even if there are none: a champion that cannot read the current columns must raise.
    values = champion.model.read_values_leniently(data.table.take(rows[unseen]))
    predictions[unseen] = champion.model.predict_values(values)
    return predictions
