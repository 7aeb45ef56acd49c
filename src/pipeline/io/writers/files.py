"""Writing scored rows as CSV, Parquet or xlsx, chunk by chunk."""

import datetime
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
lazy import xlsxwriter

from pipeline.errors import InputError
from pipeline.io.declared_types import SQL_TYPE_KEY
from pipeline.parsing.numbers import parse_by_separator
from pipeline.utils.files import write_atomically

_MAX_EXACT_INTEGER = 2**53  # in a double

_MAX_SHEET_ROWS = 1_048_576
_MAX_CELL_CHARACTERS = 32_767
_MIN_SHEET_MONTH = (1900, 3)  # Spreadsheet programs interpret earlier dates inconsistently.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NUMBER_PATTERN = r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?"
Chunks = Iterator[pd.DataFrame]


def check_extension(path: PurePath) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"The output {path.name} must end in one of {', '.join(_WRITERS)}.")


def check_output(path: Path, source: Path) -> None:
    """Raise if `path` has an unsupported extension, is a directory, or is the same file as `source`."""
    check_extension(path)
    if path.is_dir():
        raise InputError(f"The output {path} is a directory. Specify a file path.")
    if path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"The output {path} is the input file. Specify a different path.")


def write_chunks(path: Path, chunks: Chunks) -> None:
    """Write `chunks` to `path` atomically, in the format of its extension."""
    with write_atomically(path) as temporary_path:
        _WRITERS[path.suffix.lower()](temporary_path, chunks)


@contextmanager
def convert_to_arrow_tables(chunks: Chunks) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
    """Yield a common schema and `chunks` as Arrow tables. Field metadata holds the declared SQL types."""
    first_chunk = next(chunks)
    sql_types = first_chunk.attrs.get(SQL_TYPE_KEY, {})
    with spool_tables(map(_convert_to_arrow, chain([first_chunk], chunks))) as (schema, tables):
        fields = [
            field.with_metadata({SQL_TYPE_KEY: sql_types[field.name]}) if field.name in sql_types else field
            for field in schema
        ]
        yield pa.schema(fields), tables


def _convert_to_arrow(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame` to Arrow. Arrow types are kept; objects other than booleans and dates become strings."""

    def convert_series(cells: pd.Series) -> pa.Array:
        if cells.dtype == object and pd.api.types.infer_dtype(cells) in {"boolean", "date"}:
            return pa.array(cells, from_pandas=True)
        if isinstance(cells.dtype, pd.ArrowDtype):
            return pa.array(cells)
        needs_string_cast = cells.dtype in ("object", "category") or cells.dtype.kind == "m"
        return pa.array(_convert_to_strings(cells) if needs_string_cast else cells, from_pandas=True)

    return pa.table({name: convert_series(cells) for name, cells in frame.items()})


def _convert_to_strings(cells: pd.Series) -> pd.Series:
    try:
        return cells.astype("str")
    except UnicodeDecodeError:
        return cells.astype(object).map(_format_value, na_action="ignore").astype("str")


def _format_value(value: Any) -> str:
    """Return `value` as a string, in hexadecimal for bytes that are not valid UTF-8."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"0x{value.hex()}"


def _write_parquet(path: Path, chunks: Chunks) -> None:
    with convert_to_arrow_tables(chunks) as (schema, tables), pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_delimited(path: Path, chunks: Chunks, separator: str) -> None:
    with path.open("wb") as file:
        for chunk_index, frame in enumerate(chunks):
            options = pyarrow.csv.WriteOptions(include_header=not chunk_index, delimiter=separator)
            pyarrow.csv.write_csv(_convert_to_arrow(_escape_frame_formulas(frame)), file, options)


def _escape_frame_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    columns = {name: _escape_formulas(cells) if cells.dtype.kind == "O" else cells for name, cells in frame.items()}
    return pd.DataFrame(columns).set_axis(_escape_formulas(frame.columns.to_series()).tolist(), axis=1)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Prefix with an apostrophe those `cells` that a spreadsheet would evaluate as formulas."""
    texts = _convert_to_strings(cells)
    is_formula = texts.str.startswith(_FORMULA_PREFIXES) & ~texts.str.fullmatch(_NUMBER_PATTERN)
    if not is_formula.any():
        return texts
    literals = [text for text in texts[is_formula].unique() if len(text) == 1 or parse_by_separator(text)]
    return texts.mask(is_formula & ~texts.isin(literals), "'" + texts)


def _write_workbook(path: Path, chunks: Chunks) -> None:
    options = {
        "constant_memory": True,
        "nan_inf_to_errors": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as workbook:
        sheet, row_index = workbook.add_worksheet("predictions"), 0
        default_format = workbook.add_format()

        def write_text(sheet: Any, row: int, column: int, text: str, *_: Any) -> int:
            """Write `text` literally: XlsxWriter would interpret formulas, URLs and "<r>…</r>" (raw XML)."""
            if len(text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARACTERS:
                raise InputError(
                    f"Column {frame.columns[column][:60]!r} has a text of more than {_MAX_CELL_CHARACTERS:,} "
                    "characters, the limit for an xlsx cell. Write CSV or Parquet."
                )
            if text.startswith("<r>"):
                return sheet.write_rich_string(row, column, text[0], default_format, text[1:])
            return sheet.write_string(row, column, text)

        sheet.add_write_handler(str, write_text)
        for frame in chunks:
            for row in chain([] if row_index else [frame.columns], frame.itertuples(index=False)):
                if row_index == _MAX_SHEET_ROWS:
                    raise InputError(
                        f"The output exceeds the xlsx limit of {_MAX_SHEET_ROWS:,} rows. Write CSV or Parquet."
                    )
                sheet.write_row(row_index, 0, [_convert_cell_value(value) for value in row])
                row_index += 1


def _convert_cell_value(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    if pd.isna(value) is True:
        return None
    if isinstance(value, int) and abs(value) >= 10**15:  # A cell keeps 15 digits.
        return str(value)
    if isinstance(value, datetime.date) and (value.year, value.month) < _MIN_SHEET_MONTH:
        return value.isoformat()
    return value if isinstance(value, int | float | datetime.date | datetime.time) else _format_value(value)


_WRITERS: dict[str, Callable[[Path, Chunks], None]] = {
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}


@contextmanager
def spool_tables(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
    """Spool `tables` to a temporary file, and yield a common schema and the tables cast to it.

    A column may be null in one chunk, integer in the next and float in a third.
    """
    first_types: dict[str, pa.DataType] = {}
    non_null_types: dict[str, set[pa.DataType]] = {}  # each column's types, in the chunks where it has a value
    has_long_integers: set[str] = set()  # the columns that a cast to another numeric type could change
    sizes = []
    with tempfile.TemporaryFile() as file:  # Unlinked, so it is removed even if the process is killed.
        for table in tables:
            for name, column in zip(table.column_names, table.columns, strict=True):
                first_types.setdefault(name, column.type)
                non_null_types.setdefault(name, set()).update([column.type] if column.null_count < len(column) else [])
                if pa.types.is_integer(column.type) and (pc.max(pc.abs(column)).as_py() or 0) > _MAX_EXACT_INTEGER:
                    has_long_integers.add(name)
            sizes.append(file.write(_serialize_table(table)))
        schema = pa.schema(
            (name, _find_common_type(non_null_types[name] or {arrow_type}, name in has_long_integers))
            for name, arrow_type in first_types.items()
        )
        file.seek(0)
        yield schema, (_cast_to_schema(schema, pa.ipc.open_stream(file.read(size)).read_all()) for size in sizes)


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _find_common_type(arrow_types: set[pa.DataType], has_long_integers: bool) -> pa.DataType:
    """Return the type that represents the values of all `arrow_types`, or string if there is none."""
    if has_long_integers and len(arrow_types) > 1 and not all(map(pa.types.is_signed_integer, arrow_types)):
        return pa.large_string()
    try:
        schemas = [pa.schema([("column", arrow_type)]) for arrow_type in arrow_types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowTypeError:
        return pa.large_string()


def _cast_to_schema(schema: pa.Schema, table: pa.Table) -> pa.Table:
    columns = [
        pa.nulls(len(column), field.type) if column.null_count == len(column) else column.cast(field.type, safe=False)
        for field, column in zip(schema, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)
