"""A network's architecture, and the layout of its tensors in a flat row of weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from pipeline.config.types import Activation

LEVEL_WIDTH = 8  # the embedding dimension of a high-cardinality category
GAIN_UNIT = 4.0  # Gains are stored divided by this, so that Adam moves them that much faster.

NamedArrays = dict[str, Any]  # torch tensors in training, NumPy arrays at inference


@dataclass(frozen=True)
class Shape:
    dense: int
    numbers: int
    ramps: int  # piecewise linear bins per numeric feature
    categories: int
    levels: int
    hidden: tuple[int, ...]
    activation: Activation
    derived: int = 0  # the number of trailing dense inputs that are derived features
    # The monotone constraint, 1, -1 or 0, of the leading dense inputs and of each rank; empty without constraints.
    dense_directions: tuple[int, ...] = ()
    rank_directions: tuple[int, ...] = ()

    @cached_property
    def input_widths(self) -> dict[str, int]:
        """The input width of each first-layer matrix. One matrix per input kind avoids concatenating the inputs."""
        embedded = {"of_ramps": self.numbers * self.ramps, "of_levels": self.categories * LEVEL_WIDTH}
        return {"of_dense": self.dense} | {name: width for name, width in embedded.items() if width}

    @cached_property
    def gated_matrices(self) -> tuple[str, ...]:
        """The names of the matrices whose inputs have learned gains. A standard MLP, with `ramps` = 0, has none."""
        return ("of_dense", "of_ramps") if "of_ramps" in self.input_widths else ()

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape, in the order of the flat row. The hidden-layer matrices come first, for Muon."""
        widths = [*self.hidden, 1]
        return {
            **{f"weight{i}": (widths[i - 1], widths[i]) for i in range(1, len(widths))},
            **{name: (width, widths[0]) for name, width in self.input_widths.items()},
            **{f"bias{i}": (1, width) for i, width in enumerate(widths)},
            **{f"gain_{name}": (self.input_widths[name], 1) for name in self.gated_matrices},
            **({"levels": (self.levels, LEVEL_WIDTH)} if self.categories else {}),
        }

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.layout.values()]

    def unpack(self, flat: Any) -> NamedArrays:
        """Return a (members, ...) view of each named tensor in the (members, weights) tensor or array `flat`."""
        parts = zip(self.layout.items(), self.sizes, accumulate(self.sizes), strict=True)
        return {name: flat[:, end - size : end].reshape(len(flat), *shape) for (name, shape), size, end in parts}


def apply_gains(shape: Shape, weights: NamedArrays) -> NamedArrays:
    """Return `weights` multiplied by their gains. Scaling a matrix's rows is cheaper than scaling a batch."""
    return weights | {name: weights[name] * (GAIN_UNIT * weights[f"gain_{name}"]) for name in shape.gated_matrices}
