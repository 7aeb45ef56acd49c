"""Bounds on a network's weights under which it is monotone in its constrained inputs, for any input.

Each hidden unit has a direction: it rises with the constrained inputs, falls with them, or does not read them. A weight
between two units with directions has the sign of their product, so every path to the output has the required sign.
The activation must be monotone. Rising ReLU units give convex terms and falling ones give concave terms.
"""

import math

import torch
from torch import Tensor

from pipeline.config.types import Activation
from pipeline.model.network_shape import Shape

MONOTONE_ACTIVATION: Activation = "relu"
_UNIT_DIRECTIONS = (1, -1, 0, 0)  # repeated across a layer


def build_weight_bounds(shape: Shape) -> tuple[Tensor, Tensor]:
    """Return the (weights,) lower and upper bounds of a flat network of `shape`. Each is 0 or infinite."""
    lower, upper = (torch.full((1, sum(shape.sizes)), bound) for bound in (-math.inf, math.inf))
    lower_views, upper_views = shape.unpack(lower), shape.unpack(upper)
    pattern = torch.tensor(_UNIT_DIRECTIONS)
    layers = [*(pattern[torch.arange(width) % len(pattern)] for width in shape.hidden), torch.ones(1)]
    inputs = {
        "of_dense": torch.tensor([*shape.dense_directions, *[0] * (shape.dense - len(shape.dense_directions))]),
        "of_ramps": torch.tensor(shape.rank_directions).repeat_interleave(shape.ramps),
    }
    matrices = {name: (directions, layers[0]) for name, directions in inputs.items() if name in shape.layout}
    matrices |= {f"weight{index}": (layers[index - 1], layers[index]) for index in range(1, len(layers))}
    for name, (input_directions, output_directions) in matrices.items():
        signs, is_constrained = input_directions[:, None] * output_directions, input_directions[:, None] != 0
        lower_views[name][0].masked_fill_(is_constrained & (signs >= 0), 0)
        upper_views[name][0].masked_fill_(is_constrained & (signs <= 0), 0)
        if name in shape.gated_matrices:
            lower_views[f"gain_{name}"][0].masked_fill_(is_constrained, 0)
    return lower[0], upper[0]


def reflect_weights(weights: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return `weights` with each one that is out of bounds negated, or set to 0 if that is its only allowed value."""
    return torch.where((weights < lower) | (weights > upper), -weights, weights).clamp_(lower, upper)
