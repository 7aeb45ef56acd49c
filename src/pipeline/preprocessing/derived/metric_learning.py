"""Learning of each input's weight in the distance between rows: neighborhood components analysis for regression.

scikit-learn's supports only classification. This one learns one weight for each input, too few to overfit.
"""

import numpy as np

from pipeline.metrics.definitions import Weights

_QUERY_ROWS, _REFERENCE_ROWS = 48, 3_000  # per step
_LEARNING_RATE = 2.0  # of the log weights; divided by sqrt(steps), so that the accumulated noise is constant
_MOMENTUM = 0.9
_SCALE_STEPS = 50  # over which the squared gradient is averaged
_MAX_WEIGHT = 1e4  # keeps real distances below that of an excluded pair
_MAX_EXPONENT = 30.0  # Here a row's weight is negligible, but not a subnormal number, which is slow.


def learn_weights(
    inputs: np.ndarray,
    y: np.ndarray,
    row_weights: Weights,
    groups_and_periods: np.ndarray,
    initial_weights: np.ndarray,
    steps: int,
    seed: int,
) -> np.ndarray:
    """Return the input weights under which the exp(-distance)-weighted mean of other rows' targets best predicts `y`.

    `groups_and_periods` holds (rows, 2) integers. A row may be the neighbor of a query row if it has another group,
    and its period is not later.
    """
    random = np.random.default_rng(seed)
    inputs, y = inputs.astype(np.float32), y.astype(np.float32)
    groups, periods = groups_and_periods.T.astype(np.int32, order="C")
    log_weights, velocity, mean_square = np.log(initial_weights), np.zeros(len(initial_weights)), 0.0
    for step in range(1, steps + 1):
        rows = random.choice(len(y), min(len(y), _REFERENCE_ROWS), replace=False)
        queries = rows[:_QUERY_ROWS]
        excluded = groups[rows] == groups[queries, None]
        if periods.any():
            excluded |= periods[rows] > periods[queries, None]
        points = inputs[rows] * np.exp(log_weights).astype(np.float32)
        gradient = _compute_gradient(points, y[rows], excluded, None if row_weights is None else row_weights[queries])
        # Adam, with one scale for all weights, so that the weight of an irrelevant input does not drift.
        velocity += (1 - _MOMENTUM) * (gradient - velocity)
        mean_square += (np.mean(gradient**2) - mean_square) / min(step, _SCALE_STEPS)
        rate = _LEARNING_RATE / steps**0.5 * (1 - step / (steps + 1)) / (1 - _MOMENTUM**step)
        log_weights = np.minimum(log_weights - rate * velocity / (mean_square**0.5 + 1e-30), np.log(_MAX_WEIGHT))
    return np.exp(log_weights)


def _compute_gradient(points: np.ndarray, y: np.ndarray, excluded: np.ndarray, row_weights: Weights) -> np.ndarray:
    """Return the gradient of the query rows' squared error with respect to the log scale of each dimension.

    The query rows are the first rows of `points`, and `excluded` is a (query rows, rows) mask.
    """
    queries = points[: len(excluded)]
    squared_norms = np.square(points).sum(axis=1)
    # The arrays of all pairs are updated in place: allocating new ones would take as long as the arithmetic.
    distances = -2 * queries @ points.T
    distances += squared_norms
    distances += squared_norms[: len(queries), None]
    np.sqrt(np.maximum(distances, 1e-4, out=distances), out=distances)
    distances[excluded] = 1e6
    kernel = distances.min(axis=1, keepdims=True) - distances
    np.exp(np.maximum(kernel, -_MAX_EXPONENT, out=kernel), out=kernel)
    totals = kernel.sum(axis=1)
    predictions = kernel @ y / totals
    errors = (predictions - y[: len(queries)]) * (1 if row_weights is None else row_weights.astype(np.float32))
    errors[excluded.all(axis=1)] = 0  # Such a row has no neighbor, as in the first period.
    pair_gradients = np.divide(kernel, distances, out=kernel)  # with respect to each pair's squared distance
    pair_gradients *= np.subtract(predictions[:, None], y, out=distances)
    pair_gradients *= (errors / totals)[:, None]
    square_terms = pair_gradients.sum(axis=1) @ np.square(queries) + pair_gradients.sum(axis=0) @ np.square(points)
    return square_terms - 2 * (queries * (pair_gradients @ points)).sum(axis=0)
