"""Weight initialization, and the forward and backward passes of a pack of networks in training."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.model.network_shape import GAIN_UNIT, LEVEL_WIDTH, Shape, apply_gains

NamedTensors = dict[str, Tensor]

_MAX_OUTPUTS_PER_CHUNK = 2048  # rows times members; more would spill out of the CPU's cache
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}

# These are the only uses of torch's private names. It has no public way to copy many tensors in one call, nor to take
# one activation's backward step (from the incoming gradient and the activation's input) without autograd.
copy_all = torch._foreach_copy_
_ACTIVATION_GRADIENTS: dict[str, Callable[..., Tensor]] = {
    "relu": partial(torch.ops.aten.threshold_backward.default, threshold=0),
    "silu": torch.ops.aten.silu_backward.default,
    "gelu": torch.ops.aten.gelu_backward.default,
}


class Inputs(NamedTuple):
    dense: Tensor  # (..., rows, dense): scaled numbers and one-hot columns
    ranks: Tensor  # (..., rows, numbers): each value's quantile rank in the training data, from -1 to 1
    codes: Tensor  # (..., rows, high-cardinality categories): indices into the embedding table

    def take(self, rows: Tensor) -> Inputs:
        """Return the inputs at the (members, batch) indices `rows`."""
        flat = rows.flatten()
        return Inputs(*(part.index_select(0, flat).view(*rows.shape, part.shape[1]) for part in self))


def initialize_weights(shape: Shape, embedding_gain: float, generator: torch.Generator) -> Tensor:
    """Return the initial flat weights of one network of `shape`."""
    flat = torch.empty(1, sum(shape.sizes))
    fan_ins = [sum(shape.input_widths.values()), *shape.hidden]
    for name, tensor in shape.unpack(flat).items():
        if name.startswith("gain"):
            tensor.fill_((embedding_gain if name == "gain_of_ramps" else 1) / GAIN_UNIT)
        elif name == "levels":
            tensor.normal_(0, 0.05, generator=generator)
        else:  # the initialization of torch.nn.Linear
            layer = 0 if name in shape.input_widths else int(name.removeprefix("weight").removeprefix("bias"))
            bound = max(fan_ins[layer], 1) ** -0.5
            tensor.uniform_(-bound, bound, generator=generator)
    return flat[0]


def zero_derived_weights(shape: Shape, flat: Tensor) -> None:
    """Zero the weights and gains of the derived features in `flat`. Each keeps the other's gradient at zero."""
    views = shape.unpack(flat[None])
    for name in ("of_dense", "gain_of_dense") if shape.gated_matrices else ():
        views[name][:, shape.dense - shape.derived :] = 0


def forward(
    shape: Shape, weights: NamedTensors, batch: Inputs, masks: Sequence[Tensor] = (), tape: NamedTensors | None = None
) -> Tensor:
    """Return the (members, batch) outputs. `masks` has a (members, batch, width) dropout mask per hidden layer.

    `tape` receives the activations that `backward` needs: each matrix's input, under the matrix's name.
    """
    tape = {} if tape is None else tape
    tape["of_dense"], dtype = batch.dense, batch.dense.dtype
    if "of_ramps" in weights:
        # Activation i rises from -1 to 1 across a feature's i-th quantile bin. The batch axis is last, so that
        # the broadcast runs along a long, contiguous axis.
        centers = torch.arange(1 - shape.ramps, shape.ramps, 2.0, device=batch.ranks.device)[:, None]
        bin_activations = batch.ranks.mT.contiguous().mul(shape.ramps)[:, :, None] - centers
        tape["of_ramps"] = bin_activations.clamp_(-1, 1).to(dtype).flatten(1, 2).mT
    if "of_levels" in weights:
        tape["codes"] = batch.codes.flatten(1)[..., None].expand(-1, -1, LEVEL_WIDTH)
        tape["of_levels"] = weights["levels"].gather(1, tape["codes"]).view(*batch.codes.shape[:2], -1)
    values = weights["bias0"]
    for name in shape.input_widths:
        values = torch.baddbmm(values, tape[name], weights[name])
    for layer in range(1, len(shape.hidden) + 1):
        tape[f"before{layer}"], values = values, _ACTIVATIONS[shape.activation](values)
        tape[f"weight{layer}"] = values.mul_(masks[layer - 1]) if masks else values
        values = torch.baddbmm(weights[f"bias{layer}"], values, weights[f"weight{layer}"])
    return values[..., 0].float()


def backward(
    shape: Shape, weights: NamedTensors, masks: Sequence[Tensor], tape: NamedTensors, derivative: Tensor
) -> NamedTensors:
    """Return each tensor's gradient, given `weights` without gains and the (members, batch) output `derivative`.

    At these sizes, autograd's overhead and copies would take as long as the arithmetic.
    """
    gradients, upstream = {}, derivative.to(tape["of_dense"].dtype)[..., None]
    for layer in range(len(shape.hidden), 0, -1):
        gradients[f"bias{layer}"] = upstream.sum(dim=1, keepdim=True)
        gradients[f"weight{layer}"] = torch.bmm(tape[f"weight{layer}"].mT, upstream)
        upstream = torch.bmm(upstream, weights[f"weight{layer}"].mT)
        upstream = upstream.mul_(masks[layer - 1]) if masks else upstream
        upstream = _ACTIVATION_GRADIENTS[shape.activation](upstream, tape[f"before{layer}"])
    gradients["bias0"] = upstream.sum(dim=1, keepdim=True)
    gradients |= {name: torch.bmm(tape[name].mT, upstream) for name in shape.input_widths}
    for name in shape.gated_matrices:
        gradients[f"gain_{name}"] = (gradients[name] * weights[name]).sum(dim=2, keepdim=True).mul_(GAIN_UNIT)
        gradients[name].mul_(GAIN_UNIT * weights[f"gain_{name}"])
    if "of_levels" in weights:
        row_gradients = torch.bmm(upstream, weights["of_levels"].mT).view_as(tape["codes"]).float()
        gradients["levels"] = _accumulate_level_gradients(
            row_gradients.new_zeros(weights["levels"].shape), tape["codes"], row_gradients
        )
    return gradients


def _accumulate_level_gradients(sums: Tensor, codes: Tensor, row_gradients: Tensor) -> Tensor:
    """Add `row_gradients` to `sums` at `codes`, deterministically.

    `scatter_add_` is deterministic only on a CPU, and `index_put_` only on a GPU.
    """
    if not sums.is_cuda:
        return sums.scatter_add_(1, codes, row_gradients)
    members = torch.arange(len(sums), device=sums.device)[:, None]
    return sums.index_put_((members, codes[..., 0]), row_gradients, accumulate=True)


@torch.no_grad()
def predict(shape: Shape, flat: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    """Return the (members, rows) outputs at the indices `rows`, in the dtype of the (members, weights) `flat`."""
    weights = {name: view.contiguous() for name, view in apply_gains(shape, shape.unpack(flat)).items()}
    chunks = rows.split(max(_MAX_OUTPUTS_PER_CHUNK // len(flat) // 32, 2) * 32, dim=1)
    return torch.cat([forward(shape, weights, inputs.take(chunk)) for chunk in chunks], dim=1)
