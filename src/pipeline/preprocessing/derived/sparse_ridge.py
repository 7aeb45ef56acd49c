"""Ridge regression on one sparse matrix, for many sets of rows at once.

Cross-fitting takes about thirty fits. scikit-learn would read the matrix for each; this conjugate gradient
solver reads it once per step for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from pipeline.metrics.definitions import take_weights
from pipeline.preprocessing.derived.cross_fitting import get_encoding_target
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.parallel.jobs import run_jobs

_TOLERANCE = 5e-3  # relative to the initial gradient; a feature needs no exact solution
_MAX_STEPS = 100
_MIN_FITS_PER_JOB = 8  # Fewer would not fill the SIMD registers.


@dataclass(frozen=True, repr=False)
class RidgeFits:
    coefficients: list[np.ndarray]  # for each block, (its columns, fits)
    intercepts: np.ndarray
    outputs: np.ndarray  # (all rows, fits)


class SparseRidge:
    """Ridge regression of the target of `prepared` on the concatenated `blocks` of columns."""

    def __init__(self, blocks: Sequence[sparse.csr_array], prepared: Prepared) -> None:
        self.matrix = sparse.hstack(blocks, format="csr", dtype=np.float32)
        self.ends = np.cumsum([block.shape[1] for block in blocks])
        self.y, self.weights, self.folds = get_encoding_target(prepared), prepared.examples.weights, prepared.folds

    def fit(self, rows: Sequence[np.ndarray], penalties: float | Sequence[float]) -> RidgeFits:
        """Fit one model for each set of row indices in `rows`."""
        weights = np.zeros((len(rows), len(self.y)))
        for fit_weights, fit_rows in zip(weights, rows, strict=True):
            fit_weights[fit_rows] = 1 if self.weights is None else self.weights[fit_rows]
        fit_penalties = np.broadcast_to(penalties, len(rows))
        batches = np.array_split(np.arange(len(rows)), max(len(rows) // _MIN_FITS_PER_JOB, 1))
        solutions = run_jobs(
            [partial(solve_ridge, self.matrix, self.y, weights[batch], fit_penalties[batch]) for batch in batches]
        )
        coefficients = np.hstack(solutions)
        sums = self.matrix @ coefficients
        intercepts = np.average(self.y - sums.T, axis=1, weights=weights)
        return RidgeFits(np.split(coefficients, self.ends[:-1]), intercepts, sums + intercepts)

    def select_penalty(self, penalties: Sequence[float]) -> float:
        """Return the one of `penalties` with the lowest squared error on the first fold."""
        fit, validation = self.folds.get_splits()[0]
        errors = self.fit([fit] * len(penalties), penalties).outputs[validation] - self.y[validation, None]
        return penalties[int(np.average(errors**2, axis=0, weights=take_weights(self.weights, validation)).argmin())]


def solve_ridge(matrix: sparse.csr_array, y: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return (columns, fits) coefficients of independent fits with free intercepts. `weights` is (fits, rows)."""
    deviations = weights * (y - np.einsum("fr,r->f", weights, y)[:, None] / weights.sum(axis=1, keepdims=True))
    units = np.abs(deviations).max(axis=1, keepdims=True).clip(min=1e-300)  # so that float32 holds any target
    weights, deviations = (np.ascontiguousarray(array.T, np.float32) for array in (weights, deviations / units))
    penalties, totals = penalties.astype(np.float32), weights.sum(axis=0)
    # The square root of the Jacobi preconditioner: the full one spends the first steps mostly on rare columns.
    preconditioner = 1 / np.sqrt(matrix.power(2).T @ weights + penalties)
    gradient = matrix.T @ deviations
    solution, direction = np.zeros_like(gradient), gradient * preconditioner
    norm = _dot_columns(gradient, direction)
    max_norm = _TOLERANCE**2 * norm
    for _ in range(_MAX_STEPS):
        if not (is_active := norm > max_norm).any():
            break
        outputs = matrix @ direction
        outputs -= _dot_columns(weights, outputs) / totals
        curvature = matrix.T @ np.multiply(outputs, weights, out=outputs) + penalties * direction
        step = np.divide(norm, _dot_columns(direction, curvature), out=np.zeros_like(norm), where=is_active)
        solution += step * direction
        gradient -= step * curvature
        preconditioned = gradient * preconditioner
        previous_norm, norm = norm, _dot_columns(gradient, preconditioned)
        beta = np.divide(norm, previous_norm, out=np.zeros_like(norm), where=is_active)
        direction = preconditioned + beta * direction
    return solution * units.T


def _dot_columns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("rf,rf->f", a, b)
