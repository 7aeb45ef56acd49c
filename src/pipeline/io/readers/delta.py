"""Delta tables, through the optional `deltalake` package."""

import re
from collections.abc import Iterator

import pyarrow as pa

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, TransientError
from pipeline.io.readers.columnar import convert_batches
from pipeline.io.table import Table
from pipeline.utils.uris import is_url, redact_error, resolve_credentials

_CHUNK_BYTES = 2**24


def read_delta(uri: str, label: str, read_options: ReadOptions) -> Iterator[Table]:
    """Yield the live rows of the latest version of the table at `uri`, in at least one chunk."""
    try:
        import deltalake
    except ImportError:
        raise InputError(
            f'{label} is a Delta table, which requires the deltalake package: pip install ".[delta]"'
        ) from None
    try:
        table = deltalake.DeltaTable(resolve_credentials(uri) if is_url(uri) else uri)
        # With several partitions, DataFusion interleaves the files' rows in a different order each time.
        stream = table.scan(session_config={"datafusion.execution.target_partitions": "1"})
        batches = _merge_batches(pa.RecordBatchReader.from_stream(stream))
        yield from convert_batches(batches, label, read_options, f"Read version {table.version()} of a Delta table.")
    except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError) as error:
        cause = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())  # Its messages are colored and multi-line.
        error_class = TransientError if isinstance(error, OSError) and is_url(uri) else InputError
        raise error_class(f"Cannot read the Delta table {label}: {redact_error(cause, uri)}") from None


def _merge_batches(reader: pa.RecordBatchReader) -> Iterator[pa.Table]:
    batches: list[pa.RecordBatch] = []
    byte_count = 0
    for batch in reader:
        if byte_count > _CHUNK_BYTES:
            yield pa.Table.from_batches(batches)
            batches, byte_count = [], 0
        batches.append(batch)
        byte_count += batch.nbytes
    yield pa.Table.from_batches(batches, reader.schema)
