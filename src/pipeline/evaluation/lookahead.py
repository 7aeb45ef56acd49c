"""Checks of the refit's predictions just after the newest date, where it will be used but no test rows exist."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.schema import Values, take_rows
from pipeline.data.split import Split
from pipeline.data.training_set import subsample
from pipeline.estimators.base import Candidate
from pipeline.evaluation.results import Evaluation
from pipeline.metrics.definitions import RMSE
from pipeline.model.model import Model, predict_components
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.formatting import format_number

_MAX_ROWS = 2_000
_NEWEST_ROWS = 5  # used to estimate the current level of the target
_MAX_SUSPECTS = 3
# In multiples of the typical test error:
_SUSPECT_ERROR = 5.0  # of one row
_MATERIAL_SHIFT = 0.5  # of all predictions, which raises the RMSE by 12%
_MAX_DEVIATION = 3.0  # from every reference


def measure_typical_error(evaluation: Evaluation, split: Split) -> float:
    """Return the median RMSE of the folds and test periods, which corrupt rows in one of them do not move."""
    trained = evaluation.trained
    out_of_fold = trained.prepared.out_of_fold
    squared_errors = np.r_[
        RMSE.compute_losses(out_of_fold.targets.y, trained.get_cv_predictions(trained.best)),
        RMSE.compute_losses(evaluation.test.y, evaluation.test_predictions[trained.best]),
    ]
    period = np.unique(np.r_[-1 - out_of_fold.fold_indices, split.test_period_indices], return_inverse=True)[1]
    median_rmse = np.sqrt(np.median(np.bincount(period, squared_errors) / np.bincount(period)))
    return max(float(median_rmse), 1e-3 * float(split.train.y.std()))


def _predict_values(prepared: Prepared, candidate: Candidate, values: Values) -> np.ndarray:
    return np.clip(predict_components(candidate.parts, prepared.data.features.encode(values)), *prepared.bounds)


@dataclass(frozen=True, repr=False)
class Lookahead:
    """The rows of the last test period, moved forward in time to follow the newest row."""

    split: Split
    evaluation: Evaluation
    rows: np.ndarray
    offset: float  # in the unit of the time axis
    typical_error: float

    @classmethod
    def from_split(cls, split: Split, evaluation: Evaluation) -> Self:
        assert split.time_axis is not None
        times = np.unique(split.time_axis.times[split.test_periods[-1]])
        offset = np.ptp(times) + np.diff(times).min(initial=split.time_axis.horizon)
        if split.time_axis.is_date and offset >= 1:  # Whole days keep the hour, and whole weeks the weekday.
            offset = 7 * np.ceil(offset / 7 - 1e-6) if offset > 3 else np.ceil(offset - 1e-6)
        rows = subsample(_MAX_ROWS, split.test_periods[-1])
        return cls(split, evaluation, rows, float(offset), measure_typical_error(evaluation, split))

    def predict_candidate(self, prepared: Prepared, candidate: Candidate) -> np.ndarray:
        values = self._shift_time_column(take_rows(self.split.all_data.values, self.rows))
        return _predict_values(prepared, candidate, values)

    def find_suspect_rows(self, refit_predictions: np.ndarray) -> np.ndarray:
        """Return the few test rows with extreme errors, if `refit_predictions` deviate from the evaluated model."""
        if RMSE.score(self._predict_with_evaluated_model(), refit_predictions) < _MATERIAL_SHIFT * self.typical_error:
            return np.empty(0, int)
        errors = np.abs(self._get_test_errors())
        largest = np.argsort(-errors)[: _MAX_SUSPECTS + 1]
        # More than `_MAX_SUSPECTS` rows with such errors indicate a level shift.
        threshold = max(_SUSPECT_ERROR * self.typical_error, 1.5 * errors[largest[-1]])
        return self.split.test_rows[largest[errors[largest] > threshold]]

    def is_corrected(self, with_suspects: np.ndarray, without_suspects: np.ndarray) -> bool:
        """Return whether excluding the suspect rows moves the predictions materially toward the evaluated ones."""
        evaluated = self._predict_with_evaluated_model()
        is_closer = RMSE.score(evaluated, without_suspects) < RMSE.score(evaluated, with_suspects)
        return is_closer and RMSE.score(without_suspects, with_suspects) > _MATERIAL_SHIFT * self.typical_error

    def check_challenger(self, challenger: Model, champion: Model | None, data: Dataset) -> list[str]:
        """Return a sentence if `challenger` is far from the evaluated model, `champion` and the latest targets."""
        assert self.split.time_axis is not None
        table, errors = data.table.take(self.rows), self._get_test_errors()
        predictions = challenger.predict_values(self._shift_time_column(challenger.read_values(table)))
        newest = np.argsort(self.split.time_axis.times[self.split.test_rows], kind="stable")[-_NEWEST_ROWS:]
        evaluated = self._predict_with_evaluated_model()
        references = [evaluated, evaluated + np.median(errors[newest]), data.y[self.rows]]
        trained = self.evaluation.trained
        if trained.prepared.choices.history:  # The test errors omit the drift since the evaluated model's history.
            values = take_rows(self.split.all_data.values, self.split.test_rows[newest])
            stale = _predict_values(trained.prepared, trained.candidates[trained.best], values)
            references.append(evaluated + np.median(self.evaluation.test.y[newest] - stale))
        if champion:
            references.append(champion.predict_values(self._shift_time_column(champion.read_values_leniently(table))))
        deviation = RMSE.score(predictions.clip(np.min(references, axis=0), np.max(references, axis=0)), predictions)
        if deviation <= max(_MAX_DEVIATION * self.typical_error, float(self.split.train.y.std()) / 2):
            return []
        return [
            f"Just after the newest date, the refitted model differs by an RMSE of {format_number(deviation)} from the "
            f"evaluated model{', the champion' if champion else ''} and the latest targets; "
            f"the typical test error is {format_number(self.typical_error)}."
        ]

    def _predict_with_evaluated_model(self) -> np.ndarray:
        trained = self.evaluation.trained
        return self.predict_candidate(trained.prepared, trained.candidates[trained.best])

    def _get_test_errors(self) -> np.ndarray:
        return self.evaluation.test.y - self.evaluation.test_predictions[self.evaluation.trained.best]

    def _shift_time_column(self, values: Values) -> Values:
        assert self.split.time_axis is not None
        name = self.split.time_axis.column
        if name not in values or values[name].dtype.kind not in "Mf":
            return values
        offset = np.timedelta64(round(self.offset * 86_400), "s") if values[name].dtype.kind == "M" else self.offset
        return values | {name: values[name] + offset}
