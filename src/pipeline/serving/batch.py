"""Batch scoring of a source in chunks, with constant memory use."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import pandas as pd
import pyarrow as pa

from pipeline.config.job_settings import DEFAULT_LEVEL, PredictOptions
from pipeline.config.settings import ReadOptions
from pipeline.data.schema import Column
from pipeline.io.declared_types import SQL_TYPE_KEY, apply_declared_types, restore_decimal_digits
from pipeline.io.sources import read_source
from pipeline.io.table import Table
from pipeline.io.writers.destinations import Destination
from pipeline.model.scored_table import resolve_input_columns, resolve_target_outputs
from pipeline.serving.loaded_model import LoadedModel
from pipeline.utils.execution import track_progress
from pipeline.utils.uris import is_database
lazy from pipeline.io.connections import build_url, get_backend
lazy from pipeline.io.readers.database import read_database_chunks


@dataclass
class ScoringSummary:
    rows: int = 0
    rows_with_warnings: int = 0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([*self.notes, f"Scored {self.rows:,} rows, {self.rows_with_warnings:,} with warnings."])


def score_source(
    model: LoadedModel,
    source: str,
    output: Destination,
    reading: ReadOptions,
    on_chunk: Callable[[Table, pd.DataFrame], None] = lambda *_: None,
    options: PredictOptions = PredictOptions(),
) -> ScoringSummary:
    """Write the columns of `source` and the predictions to `output`. Call `on_chunk(table, predictions)` per chunk."""
    output.check(source, reading)
    model.check_options(options.level, options.explain)
    summary, columns = ScoringSummary(), model.columns
    feature_names, is_case_sensitive = [column.name for column in columns], output.backend in {None, "postgresql"}
    warning_names = [model.get_output_name("warnings", member) for member in model.members]

    def score_chunks() -> Iterator[pd.DataFrame]:
        with track_progress("Scoring", None, "rows") as advance:
            for chunk, inputs in _read_chunks(source, reading, feature_names, output):
                table = resolve_input_columns(resolve_target_outputs(chunk), feature_names)
                predictions = model.predict(table, options.level, options.explain).assign(**model.version_columns)
                if options.level != DEFAULT_LEVEL:  # A reader of the output would otherwise assume 90% intervals.
                    predictions["interval_level"] = options.level
                on_chunk(table, predictions)
                if output.has_types:
                    inputs = _type_undeclared_columns(inputs, table, columns, is_table=bool(output.table))
                yield _join_columns(inputs, predictions, is_case_sensitive)
                summary.rows += len(table)
                summary.rows_with_warnings += int((predictions[warning_names] != "").any(axis=1).sum())
                summary.notes = table.read_warnings
                advance(len(table))

    output.write(score_chunks())
    return summary


def write_forecast(model: LoadedModel, output: Destination, options: PredictOptions) -> ScoringSummary:
    """Write the next horizon of every active series of `model` to `output`."""
    forecast = model.forecast(options.level, options.explain)
    output.check()
    warning_columns = [model.get_output_name("warnings", member) for member in model.members]
    forecast = forecast.assign(**model.version_columns)
    if options.level != DEFAULT_LEVEL:
        forecast["interval_level"] = options.level
    output.write(iter([forecast]))
    return ScoringSummary(len(forecast), int((forecast[warning_columns].fillna("") != "").any(axis=1).sum()))


def _read_chunks(
    source: str, reading: ReadOptions, feature_names: Collection[str], output: Destination
) -> Iterator[tuple[Table, pd.DataFrame]]:
    """Yield each chunk as the model reads it, and its columns as they are copied to `output`."""
    if not is_database(source):
        for table in read_source(source, reading, feature_names):
            yield table, apply_declared_types(table.frame, table.declared_types) if output.has_schema else table.frame
        return
    is_same_backend = output.backend == get_backend(build_url(source))
    for table, build_output in read_database_chunks(source, reading):
        if output.has_schema:
            yield table, build_output(is_same_backend).set_axis(table.frame.index)
        else:
            yield table, table.frame if output.has_types else restore_decimal_digits(table.frame, build_output(False))


def _type_undeclared_columns(
    inputs: pd.DataFrame, table: Table, columns: Sequence[Column], is_table: bool
) -> pd.DataFrame:
    """Parse the numeric features that have no declared type. For a table, choose types that later runs fit too."""
    features = {table.find_column(column.name): column for column in columns if column.role == "number"}
    kinds = {str(name): dtype.kind for name, dtype in inputs.dtypes.items() if not isinstance(dtype, pd.ArrowDtype)}
    inputs, table_types = inputs.copy(deep=False), {}
    for name, kind in kinds.items():
        if name in features and kind == "O":
            inputs[name] = features[name].read(table)
        elif name in features and kind == "i":
            table_types[name] = pa.float64()
        elif name not in features and kind == "f" and inputs[name].isna().all():
            table_types[name] = pa.null()
    return apply_declared_types(inputs, table_types) if is_table else inputs


def _join_columns(inputs: pd.DataFrame, predictions: pd.DataFrame, is_case_sensitive: bool) -> pd.DataFrame:
    """Concatenate `inputs` and `predictions`. An input column whose name collides is renamed to `NAME (N)`."""
    normalize = str if is_case_sensitive else str.lower
    # A stale `interval_level` would describe the new intervals.
    used_keys = {*map(normalize, predictions.columns), "interval_level"}
    input_keys, new_names = set(map(normalize, inputs.columns)), {}
    for name in inputs.columns:
        new_names[name] = name
        if normalize(name) in used_keys:
            candidates = (f"{name} ({number})" for number in count(2))
            new_names[name] = next(
                candidate for candidate in candidates if normalize(candidate) not in used_keys | input_keys
            )
        used_keys.add(normalize(new_names[name]))
    joined = pd.concat([inputs.rename(columns=new_names), predictions], axis=1)
    if sql_types := inputs.attrs.get(SQL_TYPE_KEY):
        joined.attrs[SQL_TYPE_KEY] = {new_names[name]: sql_type for name, sql_type in sql_types.items()}
    return joined
