"""The fitted model, which maps raw rows to predictions in the target's units, intervals, warnings and explanations."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.data.exposure import check_exposure
from pipeline.data.schema import Column, Values, take_rows
from pipeline.errors import InputError
from pipeline.io.frames import to_table
from pipeline.io.table import Table
from pipeline.model.error_model import PointPredictions, compute_disagreement
from pipeline.model.explanations import Background, compute_shapley_values
from pipeline.model.features import Encoded, Features
from pipeline.model.history.effects import explain_with_history
from pipeline.model.history.forecast_plan import ForecastPlan, restore_cells
from pipeline.model.history.series_index import Positions
from pipeline.model.intervals import Intervals, clip_to_bounds
from pipeline.model.predictors import Networks, Predictor
from pipeline.model.scored_table import resolve_input_columns
from pipeline.model.target_scale import TargetScale
from pipeline.model.value_blocks import map_value_blocks
from pipeline.parsing.strings import make_unique_names
from pipeline.utils.serialization import Array, Stored

_BLOCK_CELLS = 500_000  # per prediction block, so that the block fits in the CPU's cache
_MAX_INVALID_VALUES = 2
Bounds = tuple[float | None, float | None]


class EnsembleComponent(Stored):
    """A predictor, with its target scale and its weights in the ensemble."""

    predictor: Predictor
    scale: TargetScale
    weights: Array  # of each of the predictor's outputs
    factors: Array  # the bias correction factor of each output

    def with_weight(self, weight: float) -> EnsembleComponent:
        return self.model_copy(update={"weights": self.weights * weight})

    def predict(self, rows: Encoded) -> np.ndarray:
        restored = self.scale.apply_bias_correction(
            self.scale.inverse(self.predictor.predict(rows)), self.factors[:, None]
        )
        predictions = (self.weights[:, None] * self.scale.to_target_units(restored, rows.series)).sum(axis=0)
        return predictions if rows.exposure is None else predictions * rows.exposure


def predict_components(components: Sequence[EnsembleComponent], rows: Encoded) -> np.ndarray:
    """Return the sum of the predictions of `components`, in the target's units and not clipped to the bounds."""
    predictions = np.zeros(len(rows))
    block_size = max(_BLOCK_CELLS // (rows.numbers.shape[1] + 8 * len(rows.levels) + 16), 1)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        for component in components:
            predictions[block] += component.predict(rows.take(block))
    return predictions


class Model(Stored):
    target: Column
    features: Features
    parts: list[EnsembleComponent]
    intervals: Intervals
    background: Background | None  # None in a model of format 1, and in an export without explanations
    bounds: Bounds  # of predictions and intervals
    calibrated_until: dict[str, str]  # by date column, the last time that the intervals were measured for
    forecast_plan: ForecastPlan | None = None  # set for regular time series

    @property
    def reads_history(self) -> bool:
        return bool(self.features.series and self.features.series.observations)

    @property
    def effect_names(self) -> list[str]:
        """The name of each effect of an explanation: the feature columns, then the history if the model reads it."""
        names = [column.name for column in self.features.columns]
        return [*names, make_unique_names([*names, "history"])[-1]] if self.reads_history else names

    def predict(self, rows: Any, level: float = DEFAULT_LEVEL, explain: bool = False) -> pd.DataFrame:
        """Return `prediction`, `lower`, `upper` and `warnings` for `rows`; with `explain`, also the effects."""
        self.check_options(level, explain)
        table = rows if isinstance(rows, Table) else to_table(rows)
        return self._build_output(self.read_values(table), table.frame.index, level, explain)

    def forecast(self, level: float = DEFAULT_LEVEL, explain: bool = False) -> pd.DataFrame:
        """Return the key and time columns and the outputs of `predict`, for the next horizon of each active series."""
        self.check_options(level, explain)
        if not (self.forecast_plan and self.features.series):
            raise InputError(
                "The model was not trained on regular time series, so it cannot list the rows to forecast. Score a "
                "file with `pipeline predict`, or retrain with `time` and `series` set."
            )
        values, schema = self.forecast_plan.build_values(), self.features.series.index.series_schema
        columns = {column.name: column for column in self.features.columns}
        rows = pd.DataFrame({name: restore_cells(columns[name], values[name]) for name in schema.identifying_columns})
        if (is_skipped := rows.duplicated(keep="last").to_numpy()).any():  # clock times that a time zone skips
            rows, values = rows[~is_skipped].reset_index(drop=True), take_rows(values, ~is_skipped)
        output = self._build_output(values, rows.index, level, explain)
        return pd.concat(
            [rows.set_axis(make_unique_names([*output, *rows])[output.shape[1] :], axis=1), output], axis=1
        )

    def _build_output(self, values: Values, index: pd.Index, level: float, explain: bool) -> pd.DataFrame:
        outputs = map_value_blocks(partial(self._compute_outputs, level=level), values)
        columns = {name: outputs[name] for name in ("prediction", "lower", "upper")}
        columns["warnings"] = pd.array(outputs["warnings"], "str")
        if explain:
            base, effects = self.explain_values(values)
            columns["base"] = np.full(len(index), base)
            columns |= {f"effect_{name}": sizes for name, sizes in zip(self.effect_names, effects.T, strict=True)}
        return pd.DataFrame(columns, index=index)

    def explain(self, rows: Any) -> pd.DataFrame:
        """Return `base` and an `effect_COLUMN` for each feature column: Shapley values that sum to the prediction."""
        return self.predict(rows, explain=True).loc[:, "base":]

    def check_options(self, level: float, explain: bool) -> None:
        """Raise InputError if this model does not support `level` or `explain`. No rows need to be read first."""
        self.intervals.check_level(level)
        if explain and self.background is None:
            raise InputError(
                "`explain` needs background rows, which this model lacks. Export it without --no-explanations, or "
                "retrain it if it has format 1."
            )

    def read_values(self, table: Table) -> Values:
        columns = self.features.columns
        table = resolve_input_columns(table, [column.name for column in columns])
        return self._check_exposure({column.name: column.read(table) for column in columns}, table)

    def read_values_leniently(self, table: Table) -> Values:
        """Return `read_values` of `table`, with a few distinct invalid cells as missing values, as in training."""
        values = {}
        for column in self.features.columns:
            values[column.name], invalid_values = column.parse(table)
            column.reject_invalid_cells(invalid_values[_MAX_INVALID_VALUES:], table)
        return self._check_exposure(values, table)

    def predict_values(self, values: Values, positions: Positions | None = None) -> np.ndarray:
        def predict_block(block: Values) -> np.ndarray:
            return np.clip(predict_components(self.parts, self.features.encode(block, positions)), *self.bounds)

        return map_value_blocks(predict_block, values) if positions is None else predict_block(values)

    def predict_interval(self, values: Values, level: float = DEFAULT_LEVEL) -> np.ndarray:
        """Return (3, rows): the prediction for `values`, and the two endpoints of its interval at `level`."""
        return self._predict_with_interval(values, self.features.encode(values), level)[1:]

    def explain_values(self, values: Values) -> tuple[float, np.ndarray]:
        """Return the base value, and the (rows, columns) effects in the order of `effect_names`."""
        assert self.background is not None
        feature_values = {column.name: values[column.name] for column in self.features.columns}
        if self.features.series and self.reads_history:
            index = self.features.series.index
            return explain_with_history(self.predict_values, index, feature_values, self.background.values)
        return compute_shapley_values(self.predict_values, feature_values, self.background.values)

    def _check_exposure(self, values: Values, table: Table) -> Values:
        """Return `values`, which were read from `table`, unless the model has an exposure that is invalid in them."""
        if (name := self.features.exposure) is not None:
            check_exposure(values[name], name, table)
        return values

    def _compute_outputs(self, values: Values, level: float) -> np.ndarray:
        """Return a record of `prediction`, `lower`, `upper` and `warnings` for each row of `values`."""
        encoded, feature_warnings = self.features.encode_with_warnings(values)
        unbounded, prediction, lower, upper = self._predict_with_interval(values, encoded, level)
        warnings = np.full(len(encoded), "", object)
        row_warnings = (*feature_warnings, *self._find_uncalibrated_dates(values), *self._find_clipped_rows(unbounded))
        for mask, message in row_warnings:
            warnings[mask] += np.where(warnings[mask] == "", message, f"; {message}").astype(object)
        return np.rec.fromarrays([prediction, lower, upper, warnings], names="prediction,lower,upper,warnings")

    def _predict_with_interval(self, values: Values, encoded: Encoded, level: float) -> np.ndarray:
        """Return (4, rows): the prediction before and after `bounds`, and the lower and upper ends of its interval."""
        component_predictions = [predict_components([part], encoded) for part in self.parts]
        total = sum(component_predictions, np.zeros(len(encoded)))
        network_weights = {
            index: part.weights.sum() for index, part in enumerate(self.parts) if isinstance(part.predictor, Networks)
        }
        disagreement = compute_disagreement(total, component_predictions, network_weights)
        points = PointPredictions(values, np.clip(total, *self.bounds), disagreement, encoded.series)
        endpoints = clip_to_bounds(self.intervals.compute_endpoints(points, level), self.bounds)
        return np.vstack([total, points.predictions, endpoints])

    def _find_clipped_rows(self, unbounded: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
        """Yield a mask and a warning for each bound that moves a prediction in `unbounded`."""
        lower, upper = self.bounds
        if lower is not None and (is_below := unbounded < lower).any():
            yield is_below, f"prediction raised to the lower bound {lower:g}"
        if upper is not None and (is_above := unbounded > upper).any():
            yield is_above, f"prediction lowered to the upper bound {upper:g}"

    def _find_uncalibrated_dates(self, values: Values) -> Iterator[tuple[np.ndarray, str]]:
        for name, last_time in self.calibrated_until.items():
            if (is_later := values[name] > np.datetime64(last_time)).any():
                yield is_later, f"{name} is after {last_time[:10]}, so the interval may be too narrow"
