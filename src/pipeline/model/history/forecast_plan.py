"""The rows of the next horizon, as far as they follow from the training rows."""

import re

import numpy as np
import pandas as pd

from pipeline.data.schema import Column, Values
from pipeline.errors import InputError, format_list
from pipeline.model.explanations import Background
from pipeline.utils.serialization import Stored

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


class ForecastPlan(Stored):
    series_values: Background  # one row for each active series: its keys and constant attributes
    step_values: Background  # one row for each step: its time and calendar columns
    required_columns: list[str]  # features that neither the series nor the time determines

    def build_values(self) -> Values:
        """Return every step of every active series. Raise InputError if a feature's future values are unknown."""
        if self.required_columns:
            raise InputError(
                f"The model needs the future values of {format_list(map(repr, self.required_columns), max_count=12)}. "
                "Score a file that has them with `pipeline predict`, or list them under `past_covariates` and retrain."
            )
        series, steps = self.series_values.values, self.step_values.values
        series_count, step_count = (max(map(len, values.values()), default=1) for values in (series, steps))
        columns = {name: np.repeat(cells, step_count) for name, cells in series.items()}
        return columns | {name: np.tile(cells, series_count) for name, cells in steps.items()}


def restore_cells(column: Column, cells: np.ndarray) -> np.ndarray | pd.DatetimeIndex:
    """Return the `cells` of the key or time `column` with the type and the time zone of the training table."""
    if column.calendar and column.calendar.local_offsets and column.calendar.zone:
        # A repeated clock time gets its first occurrence, and a skipped one the next valid time.
        return pd.DatetimeIndex(cells).tz_localize(column.calendar.zone, np.ones(len(cells), bool), "shift_forward")
    return _restore_integers(cells)


def _restore_integers(cells: np.ndarray) -> np.ndarray:
    """Return the key or time `cells` as integers if all are whole numbers, written with no padding."""
    if cells.dtype.kind == "f":
        return cells if (cells % 1).any() else cells.astype(np.int64)
    is_integer = cells.dtype.kind == "O" and all(_INTEGER.fullmatch(str(cell)) for cell in set(cells))
    return cells.astype(np.int64) if is_integer else cells
