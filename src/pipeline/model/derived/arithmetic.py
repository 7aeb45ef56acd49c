"""Transformers of numeric columns: arithmetic combinations and principal components."""

from typing import Literal

import numpy as np

from pipeline.data.schema import Values
from pipeline.model.encoded import Encoded
from pipeline.model.scaling import apply_soft_clip, standardize_values
from pipeline.utils.serialization import Array, Stored

Operation = Literal["ratio", "product", "difference", "distance"]


class Standardizer(Stored):
    """A robust center and scale for the numeric columns at the indices `columns`."""

    columns: Array
    centre: Array
    spread: Array

    def transform_linear(self, numbers: np.ndarray) -> np.ndarray:
        """Return the centered and scaled `columns` of `numbers`, which preserves their linear relations."""
        return standardize_values(numbers[:, self.columns], self.centre, self.spread)

    def transform_clipped(self, numbers: np.ndarray) -> np.ndarray:
        """Return the standardized `columns` of `numbers`, soft-clipped so that no outlier dominates."""
        return apply_soft_clip(self.transform_linear(numbers))


def apply_operation(operation: Operation, operands: np.ndarray) -> np.ndarray:
    """Return the (rows,) result of `operation` on `operands`.

    `operands` is (2, rows), or (4, rows) for a distance: the latitude and longitude of each of two points.
    """
    with np.errstate(all="ignore"):
        if operation == "distance":  # in degrees of latitude, by the equirectangular approximation
            north, east = operands[0] - operands[2], (operands[1] - operands[3] + 180) % 360 - 180
            return np.nan_to_num(np.hypot(north, east * np.cos(np.radians(operands[0]))))
        function = {"ratio": np.divide, "product": np.multiply, "difference": np.subtract}[operation]
        return np.nan_to_num(function(operands[0], operands[1] + 0.0))  # The sum turns -0.0 into 0.0.


class Combination(Stored):
    operation: Operation
    operands: list[int]  # indices of numeric columns
    lowest: float  # Results are clipped, since a small denominator gives an extreme ratio.
    highest: float


class Combinations(Stored):
    kind: Literal["combinations"] = "combinations"
    names: list[str]
    combinations: list[Combination]

    def derive(self, values: Values, rows: Encoded) -> np.ndarray:
        columns = [
            apply_operation(item.operation, rows.numbers.T[item.operands]).clip(item.lowest, item.highest)
            for item in self.combinations
        ]
        return np.array(columns).T


class Components(Stored):
    """Principal components. Trees split on one axis at a time, and networks converge slowly on collinear inputs."""

    kind: Literal["components"] = "components"
    names: list[str]
    standardiser: Standardizer
    axes: Array  # (numbers, components), scaled so that each component has unit variance
    lowest: Array
    highest: Array

    def derive(self, values: Values, rows: Encoded) -> np.ndarray:
        return project_points(self.standardiser.transform_linear(rows.numbers), self.axes).clip(
            self.lowest, self.highest
        )


def project_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `points @ matrix` without BLAS, whose summation order depends on the row count."""
    return np.einsum("ri,oi->ro", np.ascontiguousarray(points), np.ascontiguousarray(matrix.T))
