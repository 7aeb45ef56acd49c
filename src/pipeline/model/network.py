"""Inference for networks of one shape, on NumPy. The forward pass of training is in `estimators/neural/network.py`.

Every matrix product is computed row by row. The rounding of a BLAS matrix-matrix product depends on a row's index in
the batch, so a row would otherwise get different outputs alone and in a batch.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy import sparse  # Slow to import, and needed only for the numeric embedding.

from pipeline.model.network_shape import Shape, apply_gains

_MAX_BLOCK_ACTIVATIONS = 2**17  # of one layer; more spill out of the cache, and with fewer, threads wait for the GIL
# The logit of the normal CDF is x times this polynomial in x², highest power first. It is a minimax fit whose error in
# the CDF is 3e-8, below the rounding of float32. SciPy's erf takes several times as long.
_NORMAL_LOGIT_COEFFICIENTS = (
    3.58055575e-09,
    -2.67145155e-07,
    7.96565782e-06,
    -1.1083738e-04,
    -6.45452179e-05,
    7.26653967e-02,
    1.59577017,
)


def _multiply_by_sigmoid(values: np.ndarray, negative_logits: np.ndarray) -> np.ndarray:
    """Return `values * sigmoid(-negative_logits)`, overwriting both arguments."""
    denominators = np.exp(negative_logits, out=negative_logits)
    denominators += 1
    return np.divide(values, denominators, out=values)


def _apply_gelu(values: np.ndarray) -> np.ndarray:
    squares = values * values
    negative_logits = squares * -_NORMAL_LOGIT_COEFFICIENTS[0]
    for coefficient in _NORMAL_LOGIT_COEFFICIENTS[1:-1]:
        negative_logits -= coefficient
        negative_logits *= squares
    negative_logits -= _NORMAL_LOGIT_COEFFICIENTS[-1]
    negative_logits *= values
    return _multiply_by_sigmoid(values, negative_logits)


# Each may overwrite its argument. An intermediate overflow gives the correct limit.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda values: np.maximum(values, 0, out=values),
    "silu": lambda values: _multiply_by_sigmoid(values, -values),
    "gelu": _apply_gelu,
}


class Scorer:
    """Stored networks of one shape, prepared to score the same rows.

    Each feature's piecewise linear embedding is summed in advance at every knot, so that scoring interpolates between
    two rows of a lookup table.
    """

    def __init__(self, shape: Shape, flat: np.ndarray) -> None:
        """`flat` is (members, weights), in the order of `shape.layout`."""
        self.shape, self.member_count = shape, len(flat)
        self.weights = apply_gains(shape, shape.unpack(flat.astype(np.float32)))
        self.knot_table = None  # (numbers * knots, members * width)
        if "of_ramps" in self.weights:
            bin_weights = np.hstack(self.weights.pop("of_ramps")).reshape(shape.numbers, shape.ramps, -1)
            cumulative = np.pad(bin_weights.cumsum(axis=1, dtype=float), ((0, 0), (1, 0), (0, 0)))
            self.knot_table = np.vstack(2 * cumulative - cumulative[:, -1:], dtype=np.float32)

    def predict(self, dense: np.ndarray, ranks: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the (members, rows) outputs for the arrays of `Scaler.build_inputs`."""
        outputs = np.empty((self.member_count, len(dense)), np.float32)
        block_size = max(_MAX_BLOCK_ACTIVATIONS // (self.member_count * max(self.shape.hidden, default=1)), 1)
        with np.errstate(over="ignore", under="ignore"):
            for start in range(0, len(dense), block_size):
                block = slice(start, start + block_size)
                values = self._apply_first_layer(dense[block], ranks[block], codes[block])
                outputs[:, block] = self._apply_hidden_layers(values)[..., 0]
        return outputs

    def _apply_first_layer(self, dense: np.ndarray, ranks: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the (members, rows, width) pre-activations."""
        values = _multiply_rows(dense, self.weights["of_dense"]) + self.weights["bias0"]
        if self.knot_table is not None:
            sums = self._build_interpolation_matrix(ranks) @ self.knot_table
            values += sums.reshape(len(ranks), self.member_count, -1).swapaxes(0, 1)
        if self.shape.categories:
            embeddings = self.weights["levels"].take(codes, axis=1).reshape(self.member_count, len(codes), -1)
            values += _multiply_rows(embeddings, self.weights["of_levels"])
        return values

    def _apply_hidden_layers(self, values: np.ndarray) -> np.ndarray:
        for layer in range(1, len(self.shape.hidden) + 1):
            values = _multiply_rows(ACTIVATIONS[self.shape.activation](values), self.weights[f"weight{layer}"])
            values += self.weights[f"bias{layer}"]
        return values

    def _build_interpolation_matrix(self, ranks: np.ndarray) -> sparse.csr_array:
        """Return the (rows, numbers * knots) weights of the two knots around each of the (rows, numbers) `ranks`."""
        bin_count, feature_count = self.shape.ramps, self.shape.numbers
        if self.shape.dense_directions:  # In float32, rounding makes the interpolation of equal knots non-monotone.
            ranks = ranks.astype(float)
        positions = (ranks + 1) * (bin_count / 2)
        bin_indices = np.floor(positions).clip(0, bin_count - 1)
        fractions = positions - bin_indices
        knot_indices = bin_indices.astype(np.intp) + np.arange(feature_count) * (bin_count + 1)
        return sparse.csr_array(
            (
                np.hstack([1 - fractions, fractions]).ravel(),
                np.hstack([knot_indices, knot_indices + 1]).ravel(),
                np.arange(len(ranks) + 1) * 2 * feature_count,
            ),
            shape=(len(ranks), feature_count * (bin_count + 1)),
        )


def _multiply_rows(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return (..., rows, inputs) `rows` times (..., inputs, outputs) `matrices`, with one BLAS call per row."""
    return (rows[..., None, :] @ matrices[..., None, :, :])[..., 0, :]
