"""Random search with successive halving: every trial starts on every fold, and fewer continue at each checkpoint."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pipeline.estimators.neural.brackets import Bracket, train_brackets
from pipeline.estimators.neural.trainer import History, Member, Pack, Tensors
from pipeline.estimators.neural.trials import Trial
from pipeline.model.network_shape import Shape
from pipeline.utils.execution import Resources, track_job_progress

_FIRST_CHECKPOINT = 40  # steps; training on the noisiest tables converges by then
_CHECKPOINT_RATIO = 1.5
_FIXED_RUN_CHECKPOINT_COUNT = 20
_MAX_EMBEDDING_BINS = 320  # over all numeric features; they dominate a step's arithmetic
_BRACKET_BYTES = 2**26  # Large networks compete in several brackets, so more of their trials survive.


@dataclass(frozen=True, repr=False)
class SearchProblem:
    tensors: Tensors
    precision: str
    seed: int
    derived: int = 0  # as in Shape, like the directions
    dense_directions: tuple[int, ...] = ()
    rank_directions: tuple[int, ...] = ()

    def get_shape(self, trial: Trial) -> Shape:
        dense, numbers, categories = (part.shape[1] for part in self.tensors.inputs)
        levels = int(self.tensors.inputs.codes.max()) + 1 if categories else 0
        bin_count = min(trial.embedding, max(_MAX_EMBEDDING_BINS // max(numbers, 1), 1))
        inputs = self.derived, self.dense_directions, self.rank_directions
        return Shape(dense, numbers, bin_count, categories, levels, trial.hidden, trial.activation, *inputs)

    def draw_member_seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence([self.seed, *keys]).generate_state(1)[0])


@dataclass(frozen=True, repr=False)
class TrialResult:
    """One trial, trained on every fold."""

    trial: Trial
    steps: int
    folds: list[History]

    @property
    def checkpoints(self) -> range:
        if any(history.diverged for history in self.folds):
            return range(0)
        return range(min(len(history.checkpoints) for history in self.folds))

    def concatenate_outputs(self, checkpoint: int) -> np.ndarray:
        """Return the out-of-fold outputs at `checkpoint`, concatenated in fold order."""
        return torch.cat([history.checkpoints[checkpoint].predictions for history in self.folds]).numpy()


@dataclass(frozen=True)
class TrainingRequest:
    """Members to train together, for a number of steps."""

    members: list[Member]
    steps: int
    checkpoints: tuple[int, ...]
    successive_halving: bool = False


def run_search(
    problem: SearchProblem,
    trials: Sequence[Trial],
    folds: Sequence[tuple[Tensor, Tensor]],
    steps: int,
    resources: Resources,
) -> list[TrialResult]:
    """Train `trials` on `folds`, each a pair of training and validation rows.

    Trials whose `steps` is None take part in successive halving, for at most `steps` steps.
    """
    count = max(round(math.log(steps / _FIRST_CHECKPOINT, _CHECKPOINT_RATIO)), 0)
    halving_steps = tuple(round(steps / _CHECKPOINT_RATIO**power) for power in range(count, -1, -1))
    requests = []
    for number, trial in enumerate(trials):
        members = [
            Member(trial, problem.draw_member_seed(number, fold), *rows, trial.steps) for fold, rows in enumerate(folds)
        ]
        if trial.steps:
            checkpoint_steps = np.unique(
                np.ceil(np.linspace(0, trial.steps, _FIXED_RUN_CHECKPOINT_COUNT + 1)[1:]).astype(int)
            )
            requests.append(TrainingRequest(members, trial.steps, tuple(checkpoint_steps.tolist())))
        else:
            requests.append(TrainingRequest(members, steps, halving_steps, successive_halving=True))
    histories = train_requests(f"Random search of {len(trials)} trials", problem, requests, resources)
    return [
        TrialResult(trial, request.steps, fold_histories)
        for trial, request, fold_histories in zip(trials, requests, histories, strict=True)
    ]


def train_requests(
    title: str | None, problem: SearchProblem, requests: Sequence[TrainingRequest], resources: Resources
) -> list[list[History]]:
    """Train `requests` in parallel, and return each request's member histories."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        trial = request.members[0].trial
        schedule = (trial.optimizer, trial.decay, trial.batch_size, request.steps, request.successive_halving)
        groups[problem.get_shape(trial), *schedule].append(index)
    brackets, request_indices = [], []
    get_tensors = cache(problem.tensors.to_precision)  # Packs share one copy of the rows.
    for indices in groups.values():
        first = requests[indices[0]]
        shape, batch_size = problem.get_shape(first.members[0].trial), first.members[0].trial.batch_size
        # Six float32 copies of the weights, and three of a batch's activations.
        member_bytes = 24 * sum(shape.sizes) + 12 * batch_size * (sum(shape.input_widths.values()) + sum(shape.hidden))
        total_bytes = member_bytes * sum(len(requests[index].members) for index in indices)
        precision = problem.precision if shape.hidden else "float32"  # A linear model gains no speed.
        for bracket_indices in np.array_split(indices, min(math.ceil(total_bytes / _BRACKET_BYTES), len(indices))):
            members = [member for index in bracket_indices for member in requests[index].members]
            checkpoint_steps = tuple(
                sorted({step for index in bracket_indices for step in requests[index].checkpoints})
            )
            pack = Pack(shape, members, get_tensors(precision), first.steps, checkpoint_steps, precision)
            brackets.append(Bracket(pack, first.successive_halving))
            request_indices += [index for index in bracket_indices for _ in requests[index].members]
    with track_job_progress(title):
        train_brackets(brackets, resources)
    histories: list[list[History]] = [[] for _ in requests]
    trained = (history for bracket in brackets for history in bracket.histories)
    for index, history in zip(request_indices, trained, strict=True):
        histories[index].append(history)
    return histories
