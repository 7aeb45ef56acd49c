"""Lag features of irregular events: time-decayed means of earlier targets, overall and by category."""

from functools import cached_property
from typing import Literal

import numpy as np

from pipeline.data.schema import Values, to_epoch_days
from pipeline.model.encoded import Encoded
from pipeline.model.history.sequences import Sequences
from pipeline.utils.serialization import Array, Stored


class RecentMeans(Stored):
    kind: Literal["recent_means"] = "recent_means"
    names: list[str]
    time_column: str
    step_days: float
    half_lives: Array  # in steps
    categories: Array  # indices among the categorical features
    steps: Array  # of each stored row, since 1970
    codes: Array  # (rows, categories)
    targets: Array  # on the fitted scale

    def derive(self, values: Values, rows: Encoded, distances: np.ndarray | int = 1) -> np.ndarray:
        """Return (rows, features), from the stored rows that precede each row by at least `distances` steps."""
        last_step = self.steps.max()
        steps = np.nan_to_num(to_epoch_days(values[self.time_column]) // self.step_days, nan=last_step + 1)
        origins = (steps - distances).clip(self.steps.min() - 1, last_step).astype(np.int64) - last_step
        decays = 2.0 ** (-origins[:, None] / self.half_lives)
        columns, prior = [], np.zeros((len(rows), len(self.half_lives)))
        groupings = [np.zeros(len(rows), np.int64), *rows.codes[:, self.categories].T]
        for index, (groups, sequences) in enumerate(zip(groupings, self._sequences, strict=True)):
            weights, totals = np.hsplit(sequences.select_until(groups, origins).compute_sums(), 2)
            # One more row at the overall mean shrinks a category with little recent data toward it.
            means = (totals * decays + prior) / (weights * decays + 1)
            columns.append(means - prior)
            prior = prior if index else means
        return np.hstack(columns)

    @cached_property
    def _sequences(self) -> list[Sequences]:
        """For all rows and then for each category, the running sums of weights and of weighted targets."""
        steps = self.steps - self.steps.max()
        weights = 2.0 ** (steps[:, None] / self.half_lives)
        values = np.hstack([weights, weights * self.targets[:, None]])
        groupings = [np.zeros(len(steps), np.int64), *self.codes.T]
        return [Sequences.from_observations(groups, steps, values) for groups in groupings]
