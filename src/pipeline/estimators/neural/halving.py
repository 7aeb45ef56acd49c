"""Successive halving: which trials continue after a checkpoint."""

import math
from collections.abc import Collection, Mapping

_MIN_IMPROVEMENT = 0.004  # the relative decrease in validation loss that counts as progress
_WARMUP_CHECKPOINTS = 3  # The improvement rate is ignored until then, since some trials start slowly.
_BEST_LOSS_TOLERANCE = 0.05  # A trial this close to the best validation loss may still enter the ensemble.
_EARLY_STOPPING_CHECKPOINTS = 2
_MIN_RELIABLE_RANKING_ROWS = 5_000  # validation rows, over all folds


def select_surviving_trials(
    curves: Mapping[int, list[float]],
    active: Collection[int],
    without_derived: Collection[int],
    checkpoints: tuple[int, ...],
    step: int,
    validation_row_count: int,
) -> set[int]:
    """Return the `active` trials that still improve and rank high enough to continue after `step`.

    `curves` holds the validation loss of every trial, stopped or not, at each of the `checkpoints` that it reached.
    """
    best_loss = min((loss for curve in curves.values() for loss in curve if math.isfinite(loss)), default=math.inf)
    remaining_checkpoints = sum(checkpoint_step > step for checkpoint_step in checkpoints)
    improving = [trial for trial in active if _should_continue_trial(curves[trial], best_loss, remaining_checkpoints)]
    # The trial count halves when the steps double, so every stage costs about the same.
    pruning_rate = 5.0 if validation_row_count >= _MIN_RELIABLE_RANKING_ROWS else 2.5
    quota = math.ceil(len(curves) * min(checkpoints[-1] / len(curves) / pruning_rate / step, 1))
    ranked = sorted(improving, key=lambda trial: min(curves[trial]))
    # Trials with derived features converge sooner, so the best trial without them always continues.
    return {*ranked[:quota], *[trial for trial in ranked if trial in without_derived][:1]}


def _should_continue_trial(losses: list[float], best_loss: float, remaining_checkpoints: int) -> bool:
    """Return whether `losses` still decrease fast enough to approach `best_loss` in `remaining_checkpoints`."""
    earlier_min = min(losses[:-_EARLY_STOPPING_CHECKPOINTS], default=math.inf)
    is_stalled = min(losses[-_EARLY_STOPPING_CHECKPOINTS:]) > earlier_min * (1 - _MIN_IMPROVEMENT)
    is_overfitting = losses[-1] > min(losses) * (1 + 2 * _MIN_IMPROVEMENT)
    loss_ratio = min(losses[-1] / losses[-2], 1.0) if len(losses) > _WARMUP_CHECKPOINTS and losses[-2] > 0 else 0.0
    projected_loss = losses[-1] * loss_ratio**remaining_checkpoints
    return not (is_stalled or is_overfitting or projected_loss > best_loss * (1 + _BEST_LOSS_TOLERANCE))
