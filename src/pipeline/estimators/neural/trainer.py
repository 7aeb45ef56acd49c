"""The training loop for a pack of networks, each with its own initial weights, rows, settings and last step."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.estimators.neural.devices import select_device, translate_gpu_errors, use_one_thread
from pipeline.estimators.neural.losses import compute_residuals, compute_row_losses, get_derivative_bounds, restore_mean
from pipeline.estimators.neural.monotone import build_weight_bounds, reflect_weights
from pipeline.estimators.neural.network import (
    Inputs,
    NamedTensors,
    backward,
    copy_all,
    forward,
    initialize_weights,
    predict,
    zero_derived_weights,
)
from pipeline.estimators.neural.optimizers import PackOptimizer
from pipeline.estimators.neural.trials import Trial
from pipeline.metrics.definitions import SQUARED, Loss
from pipeline.model.network_shape import Shape, apply_gains
from pipeline.utils.execution import job_progress

_PREFETCH_STEPS = 64
_EXTRA_MASK_ROWS, _MASK_STRIDE = 509, 97  # primes, so that the window visits every offset


@dataclass(frozen=True, repr=False)
class Tensors:
    """The tensors of all rows. Each member trains on a subset."""

    inputs: Inputs
    target: Tensor  # (rows,)
    weights: Tensor | None = None  # (rows,), with a mean of 1
    loss: Loss = SQUARED

    def to_precision(self, precision: str) -> Tensors:
        return replace(self, inputs=self.inputs._replace(dense=self.inputs.dense.to(getattr(torch, precision))))


@dataclass(frozen=True, repr=False)
class MemberState:
    """What a member needs to resume training, in any pack and any process. Its batches follow from its seed."""

    step: int
    weights: np.ndarray
    average: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray


@dataclass(frozen=True)
class Member:
    """One network of a pack."""

    trial: Trial
    seed: int
    rows: Tensor  # the training row indices
    validation: Tensor
    last_step: int | None = None
    start: Tensor | None = None  # initial weights for a warm start
    state: MemberState | None = None  # from an earlier pack


@dataclass(frozen=True)
class Checkpoint:
    step: int
    weights: Tensor  # a copy, which later steps cannot change
    train_loss: float  # of the batches since the last checkpoint
    validation_loss: float
    predictions: Tensor  # for the member's validation rows


@dataclass
class History:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    diverged: bool = False
    state: MemberState | None = None  # after the last checkpoint of a resumable pack


@dataclass(frozen=True)
class Pack:
    """Members that share a shape, an optimizer, a schedule and a batch size."""

    shape: Shape
    members: list[Member]
    tensors: Tensors
    steps: int  # of the learning-rate schedule
    checkpoints: tuple[int, ...]  # Training ends at the last of these steps.
    precision: str = "float32"
    first_step: int = 0  # of the schedule; if it is not 0, each member has a `state`
    is_resumable: bool = False

    @property
    def batch_size(self) -> int:
        return self.members[0].trial.batch_size

    @property
    def cost(self) -> float:
        return len(self.members) * (self.checkpoints[-1] - self.first_step) * self.batch_size * sum(self.shape.sizes)

    def __call__(self, seconds: float = math.inf) -> list[History]:
        return train_pack(self, seconds)


@translate_gpu_errors()
@torch.inference_mode()
@use_one_thread()
def train_pack(pack: Pack, seconds: float = math.inf) -> list[History]:
    """Return the history of each member of `pack`. To meet the `seconds` limit, the schedule is compressed."""
    state, start = _TrainingState(pack), time.monotonic()
    histories = [History() for _ in pack.members]
    progress, decay = float(pack.first_step), pack.members[0].trial.decay
    step, step_count = 0, pack.checkpoints[-1] - pack.first_step
    for checkpoint_step in pack.checkpoints:
        while progress < checkpoint_step or not state.steps_since_checkpoint:
            state.run_step(1 - min(progress / pack.steps, 1) if decay == "linear" else 1.0)
            step += 1
            completed_steps = max(step, step_count * (time.monotonic() - start) / max(seconds, 1e-9))
            progress = pack.first_step + completed_steps
            job_progress.get()(min(completed_steps / step_count, 0.99))
        for index, checkpoint in zip(state.active, state.create_checkpoints(), strict=True):
            if checkpoint.weights.isfinite().all() and math.isfinite(checkpoint.train_loss):
                histories[index].checkpoints.append(checkpoint)
            else:
                histories[index].diverged = True
        members = {index: pack.members[index] for index in state.active if not histories[index].diverged}
        continuing = [index for index, member in members.items() if (member.last_step or math.inf) > checkpoint_step]
        if not continuing or progress >= pack.checkpoints[-1]:
            break
        state.retain_members(continuing)
    if pack.is_resumable:
        for index, member_state in zip(state.active, state.export_members(), strict=True):
            histories[index].state = member_state
    return histories


def iterate_batches(member: Member, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield (steps, `size`) blocks of the row indices of `member` indefinitely, reshuffled for each epoch."""
    block_size, pending = _PREFETCH_STEPS * size, member.rows[:0]
    while True:
        epochs = range(math.ceil((block_size - len(pending)) / len(member.rows)))
        if shuffled := [member.rows[torch.randperm(len(member.rows), generator=generator)] for _ in epochs]:
            pending = torch.cat([pending, *shuffled])
        yield pending[:block_size].view(-1, size)
        pending = pending[block_size:]


def _get_initial_weights(member: Member, shape: Shape, generator: torch.Generator) -> Tensor:
    if member.start is not None:
        return member.start
    weights = initialize_weights(shape, member.trial.embedding_gain, generator)
    if not member.trial.derived:
        zero_derived_weights(shape, weights)
    return weights


class _TrainingState:
    """The tensors of the members that are still training, each with members on the first axis."""

    def __init__(self, pack: Pack) -> None:
        self.pack, self.active, device = pack, list(range(len(pack.members))), select_device()
        self.dtype = getattr(torch, pack.precision)
        dense, ranks, codes = (part.to(device) for part in pack.tensors.inputs)
        self.inputs, self.target = Inputs(dense.to(self.dtype), ranks, codes), pack.tensors.target.to(device)
        self.row_weights = None if pack.tensors.weights is None else pack.tensors.weights.to(device)
        trials = [member.trial for member in pack.members]
        generators = [torch.Generator().manual_seed(member.seed) for member in pack.members]
        starts = [
            _get_initial_weights(member, pack.shape, generator)
            for member, generator in zip(pack.members, generators, strict=True)
        ]
        self.weights = torch.stack(starts).to(device)
        self.bounds = (
            [bound.to(device) for bound in build_weight_bounds(pack.shape)] if pack.shape.dense_directions else []
        )
        if self.bounds:
            self.weights = reflect_weights(self.weights, *self.bounds)
            self.is_trainable = (self.bounds[0] < self.bounds[1]).float()
        self.optimizer = PackOptimizer(pack.shape, trials, self.weights, self.dtype)
        self.average = self.weights.clone() if any(trial.averaging for trial in trials) else None
        self.settings = self.weights.new_tensor(
            [(*get_derivative_bounds(trial.loss, pack.tensors.loss), trial.averaging) for trial in trials]
        )
        self.batch_iterators = [
            iterate_batches(member, pack.batch_size, generator)
            for member, generator in zip(pack.members, generators, strict=True)
        ]
        self.prefetched_batches = torch.empty(len(trials), 0, pack.batch_size, dtype=torch.long)
        self.masks = self._draw_dropout_masks(device) if any(trial.dropout for trial in trials) else []
        self.loss_sum, self.steps_since_checkpoint = self.weights.new_zeros(len(trials)), 0
        if states := [member.state for member in pack.members if member.state]:
            self._restore_members(states)
        self._make_views()

    def _get_state_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a `MemberState` holds a row of, by field name."""
        return {
            "average": self.weights if self.average is None else self.average,
            "weights": self.weights,
            "first_moment": self.optimizer.first_moment,
            "second_moment": self.optimizer.second_moment,
        }

    def export_members(self) -> Iterator[MemberState]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._get_state_tensors().items()}
        for index in range(len(self.active)):
            yield MemberState(self.optimizer.steps, **{name: array[index] for name, array in arrays.items()})

    def _restore_members(self, states: list[MemberState]) -> None:
        for name, tensor in self._get_state_tensors().items():
            tensor.copy_(torch.from_numpy(np.stack([getattr(state, name) for state in states])))
        self.optimizer.steps = min(state.step for state in states)  # They differ only under a time limit.
        block_count, offset = divmod(self.optimizer.steps, _PREFETCH_STEPS)
        self._prefetch_batches(skipped_blocks=block_count)
        self.prefetched_batches = self.prefetched_batches[:, offset:]

    def _prefetch_batches(self, skipped_blocks: int = 0) -> None:
        blocks = [next(islice(self.batch_iterators[index], skipped_blocks, None)) for index in self.active]
        self.prefetched_batches = torch.stack(blocks).to(self.weights.device)

    def _make_views(self) -> None:
        """Cache the tensor views, because slicing costs as much as a small operation."""
        views = self.pack.shape.unpack(self.weights)
        self.weight_views = list(views.values())
        self.gradient_views = list(self.pack.shape.unpack(self.optimizer.gradient).values())
        self.compute_weights = {name: view.new_empty(view.shape, dtype=self.dtype) for name, view in views.items()}
        self.slope, self.low, self.high, self.averaging = self.settings.split(1, dim=1)

    def _draw_dropout_masks(self, device: torch.device) -> list[Tensor]:
        # Random numbers cost more than a layer's product, so each step reads a window of fixed masks.
        rows, masks = self.pack.batch_size + _EXTRA_MASK_ROWS, []
        for layer, width in enumerate(self.pack.shape.hidden):
            member_masks = []
            for member in self.pack.members:
                generator = torch.Generator().manual_seed(member.seed + layer + 1)
                keep_probability = 1 - member.trial.dropout
                member_masks.append(
                    (torch.rand(rows, width, generator=generator) < keep_probability) / keep_probability
                )
            masks.append(torch.stack(member_masks).to(device, self.dtype))
        return masks

    def run_step(self, rate_factor: float) -> None:
        shape, size = self.pack.shape, self.pack.batch_size
        if not self.prefetched_batches.shape[1]:
            self._prefetch_batches()
        rows, self.prefetched_batches = self.prefetched_batches[:, 0], self.prefetched_batches[:, 1:]
        copy_all(list(self.compute_weights.values()), self.weight_views)
        window = self.optimizer.steps * _MASK_STRIDE % _EXTRA_MASK_ROWS
        masks = [mask[:, window : window + size] for mask in self.masks]
        tape: NamedTensors = {}
        outputs = forward(shape, apply_gains(shape, self.compute_weights), self.inputs.take(rows), masks, tape)
        target, loss = self.target.take(rows), self.pack.tensors.loss
        row_weights = None if self.row_weights is None else self.row_weights.take(rows)
        unclipped = compute_residuals(outputs, target, loss) * self.slope
        derivative = unclipped.clamp(self.low, self.high)
        derivative = (restore_mean(derivative, unclipped, row_weights) if loss.is_robust else derivative).div_(size)
        losses = compute_row_losses(outputs, target, loss)
        if row_weights is not None:
            derivative, losses = derivative * row_weights, losses * row_weights
        gradients = backward(shape, self.compute_weights, masks, tape, derivative)
        copy_all(self.gradient_views, [gradients[name] for name in shape.layout])
        if self.bounds:  # Muon mixes a matrix's gradients, so those of weights that are fixed at 0 must be excluded.
            self.optimizer.gradient.mul_(self.is_trainable)
        self.optimizer.step(rate_factor)
        if self.bounds:
            self.weights.clamp_(*self.bounds)
        if self.average is not None:
            self.average.lerp_(self.weights, (self.averaging * self.optimizer.steps).clamp_(min=1).reciprocal_())
        self.loss_sum += losses.mean(dim=1)
        self.steps_since_checkpoint += 1

    def create_checkpoints(self) -> Iterator[Checkpoint]:
        tensors, weights = self.pack.tensors, self.weights if self.average is None else self.average
        validation_rows = [self.pack.members[index].validation for index in self.active]
        rows = pad_sequence(validation_rows, batch_first=True).to(weights.device)
        outputs = (
            predict(self.pack.shape, weights.to(self.dtype), self.inputs, rows).cpu() if rows.numel() else rows.cpu()
        )
        train_losses = (self.loss_sum / self.steps_since_checkpoint).tolist()
        self.loss_sum, self.steps_since_checkpoint = torch.zeros_like(self.loss_sum), 0
        for member_weights, output, validation, train_loss in zip(
            weights, outputs, validation_rows, train_losses, strict=True
        ):
            predictions = output[: len(validation)].clone()  # A view would be pickled with all members' outputs.
            losses = compute_row_losses(predictions, tensors.target[validation], tensors.loss)
            loss = float((losses if tensors.weights is None else losses * tensors.weights[validation]).mean())
            yield Checkpoint(self.optimizer.steps, member_weights.to("cpu", copy=True), train_loss, loss, predictions)

    def retain_members(self, members: list[int]) -> None:
        """Drop the state of all but `members`, so that finished members cost no computation."""
        if members == self.active:
            return
        kept = torch.tensor([self.active.index(member) for member in members], device=self.weights.device)
        self.active = members
        self.weights, self.settings = self.weights[kept], self.settings[kept]
        self.prefetched_batches, self.loss_sum = self.prefetched_batches[kept], self.loss_sum[kept]
        self.masks = [mask[kept] for mask in self.masks]
        self.average = None if self.average is None else self.average[kept]
        self.optimizer.retain_members(kept, self.weights)
        self._make_views()
