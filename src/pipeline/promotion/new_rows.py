"""The rows that arrived since the champion was trained, and the windows of them that validation checks."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.schema import Values
from pipeline.data.split import Split
from pipeline.model.model import Model
from pipeline.model.serialization import SavedModel
from pipeline.promotion.row_matching import MatchedRows, look_up_values

_MAX_ROWS = 20_000
_MAX_BLOCKS = 32
_SMALL_BATCH_ROWS, _CONTEXT_ROWS = 12, 2  # A small batch is validated together with the newest known rows.


@dataclass(frozen=True, repr=False)
class NewRows:
    champion: SavedModel
    data: Dataset
    split: Split
    known: np.ndarray  # indices of the rows that the champion's table had, oldest first
    new: np.ndarray  # indices of the other valid rows, oldest first
    extreme: np.ndarray  # indices of the new rows that the split excludes
    predictions: np.ndarray  # the champion's, by row of the table; NaN except at `new`
    noise: float  # the standard deviation of the champion's test errors

    @classmethod
    def from_champion(cls, champion: SavedModel, known: MatchedRows, data: Dataset, split: Split) -> Self:
        in_order, record = sort_rows_by_arrival(split), champion.record
        is_known = known.in_table[in_order]
        is_context = np.zeros(len(data.y), bool)
        if split.time_axis and 0 < np.count_nonzero(~is_known) < _SMALL_BATCH_ROWS:
            # Otherwise a fault that arrives one row at a time would never fill a window.
            is_context[in_order[is_known][-_CONTEXT_ROWS:]] = True
            is_known &= ~is_context[in_order]
        is_valid = np.isin(in_order, split.get_fit_rows(len(split.test_periods)))
        new = in_order[is_valid & ~is_known][-_MAX_ROWS:]
        predictions = np.full(len(data.y), np.nan)
        predictions[new] = _predict_from_earlier_history(champion.model, data, new, is_context[new])
        # The champion may have been trained on the context rows. With lags, their stored predictions followed them.
        if record.held_out and not champion.model.reads_history:
            stored = look_up_values(known.ids[new], record.held_out.ids, record.held_out.predictions)
            predictions[new] = np.where(np.isnan(stored), predictions[new], stored)
        noise = record.held_out.noise if record.held_out else record.metrics.get("test_rmse", record.metrics["cv_rmse"])
        noise = max(noise, 1e-3 * float(split.train.y.std()))
        extreme = in_order[~is_valid & ~is_known]
        return cls(champion, data, split, in_order[is_valid & is_known], new, extreme, predictions, noise)

    def read_values(self, rows: np.ndarray) -> Values:
        """Return the champion's features in `rows`."""
        return self.champion.model.read_values_leniently(self.data.table.take(rows))


def _predict_from_earlier_history(model: Model, data: Dataset, rows: np.ndarray, is_context: np.ndarray) -> np.ndarray:
    """Return the predictions of `model` for `rows`, from its history before those in the mask `is_context`."""
    values = model.read_values_leniently(data.table.take(rows))
    if not (model.features.series and len(rows)):
        return model.predict_values(values)
    positions = model.features.series.index.locate_rows(values)
    context_steps = pd.Series(np.where(is_context, positions.steps, positions.steps.max()))
    first_steps = context_steps.groupby(positions.series).transform("min").to_numpy()
    return model.predict_values(values, replace(positions, origins=np.minimum(first_steps, positions.steps) - 1))


def sort_rows_by_arrival(split: Split) -> np.ndarray:
    """Return the row indices oldest first: by time, or else in table order."""
    return np.argsort(split.time_axis.times, kind="stable") if split.time_axis else np.arange(len(split.all_data))


def get_trailing_windows(rows: np.ndarray, min_rows: int) -> list[np.ndarray]:
    """Return all `rows`, then ever shorter runs of the last ones, so that valid rows cannot dilute a corrupt batch."""
    sizes = np.unique((len(rows) * 0.7 ** np.arange(30)).astype(int).clip(min_rows))[::-1]
    return [rows[-size:] for size in sizes if size <= len(rows)]


def get_all_windows(rows: np.ndarray, min_rows: int) -> list[np.ndarray]:
    """Return the trailing windows and overlapping blocks, so that a corrupt batch is found after valid rows follow."""
    windows, size = get_trailing_windows(rows, min_rows), len(rows)
    while (size := size * 2 // 3) >= max(min_rows, len(rows) // _MAX_BLOCKS, 1):
        windows += [rows[start : start + size] for start in range(0, len(rows) - size, max(size // 2, 1))]
    return windows
