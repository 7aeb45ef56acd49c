"""Validation of the exposure column, in training and in scoring."""

import numpy as np

from pipeline.errors import InputError, format_list
from pipeline.io.table import Table


def check_exposure(values: np.ndarray, name: str, table: Table) -> None:
    """Raise `InputError` with the rows of `table` in which `values`, the exposure column `name`, is not positive."""
    if (is_invalid := ~(np.isfinite(values) & (values > 0))).any():
        raise InputError(
            f"The exposure {name!r} is missing, zero, negative or infinite in rows "
            f"{format_list(table.frame.index[is_invalid])} of {table.label}. "
            "Give each row a positive exposure, or remove those rows."
        )
