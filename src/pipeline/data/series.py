"""The time series of a table: the columns that identify each one, their frequency, and the forecast horizon."""

import numpy as np

from pipeline.data.date_parts import combine_date_columns
from pipeline.data.frequency import Frequency
from pipeline.data.schema import Column, Values, to_epoch_days
from pipeline.errors import format_list
from pipeline.utils.serialization import Stored

MIN_SERIES_DENSITY = 0.5  # the fraction of the table's times between a series' start and end at which it has a row
MIN_SERIES_LENGTH = 6
_STEP_TOLERANCE = 0.25


class SeriesSchema(Stored):
    key_columns: tuple[str, ...]  # With the time, they make a row unique. A single series has none.
    time_columns: tuple[str, ...]  # the time column, or the parts of a date such as year and month
    frequency: Frequency
    horizon_steps: int
    series_count: int
    past_covariates: tuple[Column, ...] = ()

    @property
    def identifying_columns(self) -> tuple[str, ...]:
        return (*self.key_columns, *self.time_columns)

    @property
    def axis_horizon(self) -> float:
        """A span of the time axis that holds `horizon_steps` steps, although months and days vary in length."""
        return (self.horizon_steps - _STEP_TOLERANCE) * self.frequency.axis_length

    def get_steps(self, values: Values) -> np.ndarray:
        """Return the step of each row of `values`, with NaN for a missing time."""
        return self.frequency.to_steps(read_times(self.time_columns, values))

    def mask_valid_times(self, values: Values, axis_times: np.ndarray) -> np.ndarray:
        """Return `mask_valid_times` of the rows of `values`."""
        return mask_valid_times(read_times(self.time_columns, values), axis_times)

    def describe(self) -> str:
        """Return a sentence that names the series' columns and their frequency."""
        keys = f" by {format_list(map(repr, self.key_columns))}" if self.key_columns else ""
        return f"The table has {self.series_count:,} series{keys}, with a step of {self.frequency.text}."


def mask_valid_times(times: np.ndarray, axis_times: np.ndarray) -> np.ndarray:
    """Return a mask of the local `times` that the axis did not replace in `axis_times` as missing or implausible."""
    return np.abs(to_epoch_days(times) - axis_times) < 1 if times.dtype.kind == "M" else times == axis_times


def read_times(time_columns: tuple[str, ...], values: Values) -> np.ndarray:
    """Return the local times of `values`: those of the only one of `time_columns`, or the dates that several form."""
    if len(time_columns) == 1:
        return values[time_columns[0]]
    return combine_date_columns({name: values[name] for name in time_columns})
