"""Readers of the typed columnar formats Parquet and Feather."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config.settings import ReadOptions
from pipeline.io import limits
from pipeline.io.arrow import from_arrow
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.strings import make_unique_names


def read_parquet(
    path: Path, read_options: ReadOptions, _expected_names: Collection[str], chunk_cells: int
) -> Iterator[Table]:
    _register_period_type()
    with pq.ParquetFile(path, pre_buffer=False) as file:
        schema, names = file.schema_arrow, _select_column_names(file.schema_arrow)
        limits.check_shape(path.name, 1, len(schema))
        batches = file.iter_batches(max(chunk_cells // max(len(names), 1), 1), columns=names)
        chunks = batches if file.metadata.num_rows else [schema.empty_table().select(names)]
        yield from convert_batches(chunks, path.name, read_options, "Read as Parquet.")


def read_feather(
    path: Path, read_options: ReadOptions, _expected_names: Collection[str], chunk_cells: int
) -> Iterator[Table]:
    """Yield chunks of about `chunk_cells` cells from the Feather 2 (Arrow IPC) file at `path`."""
    _register_period_type()
    with pa.OSFile(str(path)) as source:
        file = pa.ipc.open_file(source)
        limits.check_shape(path.name, 1, len(file.schema))
        names = _select_column_names(file.schema)
        chunk_rows = max(chunk_cells // max(len(names), 1), 1)
        batches = (
            batch.slice(start, chunk_rows)
            for batch in map(file.get_batch, range(file.num_record_batches))
            for start in range(0, len(batch) or 1, chunk_rows)
        )
        chunks = batches if file.num_record_batches else [file.schema.empty_table()]
        yield from convert_batches(
            (batch.select(names) for batch in chunks), path.name, read_options, "Read as Feather."
        )


def convert_batches(
    batches: Iterable[pa.RecordBatch], label: str, read_options: ReadOptions, read_summary: str
) -> Iterator[Table]:
    """Yield each of `batches` as a table, with rows numbered from 1."""
    format_hints, first_row = FormatHints(read_options), 1
    for batch in batches:
        names = make_unique_names(batch.column_names)
        frame = from_arrow(batch).set_axis(names, axis=1).set_axis(range(first_row, first_row + len(batch)))
        yield Table(
            frame, label, format_hints, read_summary, declared_types=dict(zip(names, batch.schema.types, strict=True))
        )
        first_row += len(frame)


def _register_period_type() -> None:
    pa.array(pd.array([], "period[M]"))  # Registers pandas' extension type; otherwise Arrow reads periods as integers.


def _select_column_names(schema: pa.Schema) -> list[str]:
    """Return the names in `schema`, omitting an unnamed pandas index unless it is temporal."""
    return [
        field.name
        for field in schema
        if not field.name.startswith("__index_level_")
        or pa.types.is_temporal(field.type)
        or getattr(field.type, "extension_name", "") == "pandas.period"
    ]
