"""Parallel training in rounds. Between rounds, successive halving stops trials, and the rest form new packs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pipeline.estimators.neural.devices import is_using_gpu
from pipeline.estimators.neural.halving import select_surviving_trials
from pipeline.estimators.neural.trainer import History, Pack
from pipeline.utils.execution import Resources, job_progress

# Multiply-adds of one float32 forward pass. With fewer, the overhead of torch's calls is a large part of a step.
_TARGET_PACK_WORK, _MIN_PACK_WORK = 10_000_000, 2_000_000
_BFLOAT16_SPEEDUP = 4


class Bracket:
    """The members of `pack` and their histories. With `successive_halving`, a trial's members are its folds."""

    def __init__(self, pack: Pack, successive_halving: bool = False) -> None:
        self.pack, self.successive_halving = pack, successive_halving
        self.histories = [History() for _ in pack.members]
        self.active, self._step = list(range(len(pack.members))), 0

    def _get_remaining_pack(self) -> Pack:
        members = [replace(self.pack.members[index], state=self.histories[index].state) for index in self.active]
        checkpoints = tuple(step for step in self.pack.checkpoints if step > self._step)
        return replace(self.pack, members=members, first_step=self._step, checkpoints=checkpoints)

    @property
    def remaining_cost(self) -> float:
        """The cost of the active members, if no further one is stopped."""
        return self._get_remaining_pack().cost

    def build_round(self) -> list[Pack]:
        """Return the packs of the next round, which hold the active members in order."""
        pack = self._get_remaining_pack()
        if self.successive_halving:
            pack = replace(pack, checkpoints=pack.checkpoints[:1], is_resumable=len(pack.checkpoints) > 1)
        return split_pack(pack)

    def record_round(self, results: Sequence[History]) -> None:
        """Append the active members' `results` to their histories, and choose the members of the next round."""
        for index, result in zip(self.active, results, strict=True):
            self.histories[index] = replace(result, checkpoints=self.histories[index].checkpoints + result.checkpoints)
        self._step = min(step for step in self.pack.checkpoints if step > self._step)
        is_finished = not self.successive_halving or self._step == self.pack.checkpoints[-1]
        self.active = [] if is_finished else self._select_survivors()

    def _select_survivors(self) -> list[int]:
        members, trials = self.pack.members, defaultdict[int, list[int]](list)
        for index, member in enumerate(members):
            trials[id(member.trial)].append(index)
        curves = {
            key: [
                sum(checkpoint.validation_loss for checkpoint in point)
                for point in zip(*(self.histories[index].checkpoints for index in folds), strict=False)
            ]
            for key, folds in trials.items()
        }
        running = {index for index in self.active if not self.histories[index].diverged}
        survivors = select_surviving_trials(
            curves,
            [key for key, folds in trials.items() if running.issuperset(folds)],
            [key for key, folds in trials.items() if not members[folds[0]].trial.derived],
            self.pack.checkpoints,
            self._step,
            sum(len(member.validation) for member in members) // len(trials),
        )
        return [index for index in self.active if id(members[index].trial) in survivors]


def split_pack(pack: Pack) -> list[Pack]:
    """Split `pack` into jobs. The split ignores the number of workers, so that results do not depend on it."""
    member_count = len(pack.members)
    member_work = pack.batch_size * sum(pack.shape.sizes) / (_BFLOAT16_SPEEDUP if pack.precision == "bfloat16" else 1)
    if is_using_gpu() or member_count * member_work < 2 * _MIN_PACK_WORK:
        return [pack]
    size = min(2 ** max(round(math.log2(_TARGET_PACK_WORK / member_work)), 0), math.ceil(member_count / 2))
    packs = [replace(pack, members=pack.members[start : start + size]) for start in range(0, member_count, size)]
    return [_drop_unused_checkpoints(part) for part in packs]


def train_brackets(brackets: Sequence[Bracket], resources: Resources) -> None:
    """Train `brackets` until none has an active member, or until the deadline of `resources`."""
    report_progress, completed_fraction = job_progress.get(), 0.0
    while active := [bracket for bracket in brackets if bracket.active]:
        packs = [pack for bracket in active for pack in bracket.build_round()]
        fraction = sum(pack.cost for pack in packs) / sum(bracket.remaining_cost for bracket in active)
        order = sorted(range(len(packs)), key=lambda index: -packs[index].cost)  # A long job must not start last.
        round_fraction = fraction * (1 - completed_fraction)
        with job_progress.set(partial(_report_round_progress, report_progress, completed_fraction, round_fraction)):
            results = resources.allocate_fraction(fraction).run([packs[index] for index in order], is_using_gpu())
        histories = (history for index in range(len(packs)) for history in results[order.index(index)])
        for bracket in active:
            bracket.record_round([next(histories) for _ in bracket.active])
        completed_fraction += round_fraction
        if not resources.deadline.remaining_seconds:
            break


def _drop_unused_checkpoints(pack: Pack) -> Pack:
    """Return `pack` without the checkpoints after its members' last steps, so that its cost is accurate."""
    last_step = max(member.last_step or math.inf for member in pack.members)
    return replace(pack, checkpoints=tuple(step for step in pack.checkpoints if step <= last_step))


def _report_round_progress(report: Callable[[float], None], start: float, length: float, fraction: float) -> None:
    report(start + length * fraction)
