"""Completion of a model of time series: its forecast plan, its intervals for a new series, and the history it keeps."""

from dataclasses import replace

import numpy as np

from pipeline.data.schema import take_rows
from pipeline.data.training_set import TrainingSet
from pipeline.model.history.series_index import UNKNOWN_SERIES
from pipeline.model.intervals import Intervals
from pipeline.model.model import Model
from pipeline.model.predictors import NaiveForecast
from pipeline.training.forecast_plan import plan_forecast
from pipeline.training.intervals import fit_intervals

_NEW_SERIES_ROWS = 2_000  # the latest ones


def add_forecasting(model: Model, training_set: TrainingSet) -> Model:
    """Return `model`, which was fitted on `training_set`, ready to forecast. Without series, it is unchanged."""
    if (encoder := model.features.series) is None:
        return model
    changes: dict[str, object] = {"forecast_plan": plan_forecast(training_set, encoder.index)}
    if not (encoder.lags or any(isinstance(part.predictor, NaiveForecast) for part in model.parts)):
        encoder = encoder.model_copy(update={"observations": None})
        changes["features"] = model.features.model_copy(update={"series": encoder})
    elif encoder.index.series_schema.key_columns:
        changes["intervals"] = model.intervals.model_copy(
            update={"new_series": _calibrate_new_series(model, training_set)}
        )
    return model.model_copy(update=changes)


def _calibrate_new_series(model: Model, training_set: TrainingSet) -> Intervals:
    """Return intervals from the errors on the latest rows when they are scored as rows of unknown series."""
    assert model.features.series is not None and training_set.times is not None
    rows = np.argsort(training_set.times, kind="stable")[-_NEW_SERIES_ROWS:]
    values = take_rows(training_set.values, rows)
    positions = replace(model.features.series.index.locate_rows(values), series=np.full(len(rows), UNKNOWN_SERIES))
    return fit_intervals(model.predict_values(values, positions), training_set.y[rows], group_count=1)
