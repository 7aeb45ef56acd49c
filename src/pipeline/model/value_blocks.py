"""Scoring a batch in blocks of rows on several threads. NumPy, SciPy and Arrow release the GIL."""

from collections.abc import Callable

import numpy as np

from pipeline.data.schema import Values
from pipeline.utils.threads import get_cpu_count, map_in_threads

_MIN_BLOCK_ROWS = 500  # In a smaller block, the Python overhead outweighs the gain of a thread.
_MAX_BLOCK_ROWS = 16_384  # A larger block repeats less work for each distinct category and word, but takes more memory.


def map_value_blocks(function: Callable[[Values], np.ndarray], values: Values) -> np.ndarray:
    """Return `function(values)`, computed in parallel blocks. Its result has one independent entry for each row."""
    row_count = len(next(iter(values.values())))
    if row_count < 2 * _MIN_BLOCK_ROWS:
        return function(values)
    thread_count = min(get_cpu_count(), row_count // _MIN_BLOCK_ROWS)
    block_count = thread_count * -(-row_count // (thread_count * _MAX_BLOCK_ROWS))
    splits = {name: np.array_split(column, block_count) for name, column in values.items()}
    blocks = [{name: parts[index] for name, parts in splits.items()} for index in range(block_count)]
    return np.concatenate(map_in_threads(function, blocks))
