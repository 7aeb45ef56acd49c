"""Shapley values of a model that reads history, with the whole history of a row as one more player."""

from collections.abc import Callable

import numpy as np

from pipeline.data.schema import Values
from pipeline.model.explanations import compute_shapley_values
from pipeline.model.history.series_index import Positions, SeriesIndex

_REFERENCE = "\0"  # names the pseudo-column that holds the index of the row whose history is read


def explain_with_history(
    predict: Callable[[Values, Positions], np.ndarray], index: SeriesIndex, rows: Values, background: Values
) -> tuple[float, np.ndarray]:
    """Return the base value and the (rows, columns + 1) effects of `rows`. The last effect is that of the history."""
    positions = index.locate_rows({name: np.concatenate([rows[name], background[name]]) for name in rows})
    references = np.split(np.arange(len(positions.steps)), [len(next(iter(rows.values())))])
    return compute_shapley_values(
        lambda values: predict(values, positions.take(values[_REFERENCE])),
        {**rows, _REFERENCE: references[0]},
        {**background, _REFERENCE: references[1]},
    )
