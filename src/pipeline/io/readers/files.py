"""Dispatch of a file to the reader for its extension, and removal of unit rows, totals and footnotes."""

import csv
import lzma
import operator
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path, PurePath
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, find_closest_name, format_list
from pipeline.io.readers.columnar import read_feather, read_parquet
from pipeline.io.readers.delimited import read_delimited
from pipeline.io.readers.header_detection import HEAD_ROWS, get_rows
from pipeline.io.readers.json_lines import read_json_lines
from pipeline.io.readers.non_data_rows import find_footnotes, has_units_row
from pipeline.io.readers.text import DECOMPRESSORS, count_lines
from pipeline.io.readers.totals import TAIL_ROWS, TotalRowDetector
from pipeline.io.readers.workbooks import read_workbook
from pipeline.io.table import FormatHints, Table

_CHUNK_CELLS = 2_000_000  # Amortizes the overhead per chunk, in well under 100 MB.
_TEXT_EXTENSIONS = {"", ".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"}  # Unknown extensions are text too.
_JSON_LINES_EXTENSIONS = {".jsonl", ".ndjson"}
_Reader = Callable[[Path, ReadOptions, Collection[str], int], Iterator[Table]]
_READERS: dict[str, _Reader] = {
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".feather", ".arrow"), read_feather),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
}
_READ_ERRORS = (OSError, EOFError, LookupError, ParseError, csv.Error, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


def has_table_extension(path: PurePath) -> bool:
    """Return whether the extension of `path` is that of a supported table format."""
    return path.suffix.lower() in {*_TEXT_EXTENSIONS, *_JSON_LINES_EXTENSIONS, *DECOMPRESSORS, *_READERS}


def get_stem(path: PurePath) -> str:
    """Return the name of `path` without its format and compression extensions: "sales" for sales.csv.gz."""
    return Path(path.stem).stem if path.suffix.lower() in DECOMPRESSORS else path.stem


def is_json_lines(path: PurePath) -> bool:
    decompressed_path = PurePath(path.stem) if path.suffix.lower() in DECOMPRESSORS else path
    return decompressed_path.suffix.lower() in {*_JSON_LINES_EXTENSIONS, ".json"}


def read_chunks(path: Path, read_options: ReadOptions, expected_names: Collection[str]) -> Iterator[Table]:
    """Yield at least one chunk of `path`, for `concatenate_chunks` to type. `expected_names` locate the header."""
    _check_path(path)
    read_file = partial(_get_reader(path), path, read_options, expected_names, _CHUNK_CELLS)
    with _translate_errors(path):
        for chunk_index, (table, is_last) in enumerate(_flag_last_chunk(read_file())):
            frame = table.frame
            tail = get_rows(frame if len(frame) <= HEAD_ROWS else frame.iloc[-(HEAD_ROWS if is_last else TAIL_ROWS) :])
            if chunk_index == 0:
                head = tail if len(frame) <= HEAD_ROWS else get_rows(frame.iloc[:HEAD_ROWS])
                detector = TotalRowDetector(read_file, head)
            total_rows, unverified_rows = detector.find_totals(table, tail, chunk_index == 0, is_last)
            unit_rows = [0] if chunk_index == 0 and has_units_row(head) else []
            other_rows = [row for row in range(len(frame) - len(tail), len(frame)) if row not in total_rows]
            footnotes = find_footnotes(head, tail[[row - len(frame) for row in other_rows]]) if is_last else []
            footnote_rows = [other_rows[index] for index in footnotes]
            notes = list(table.read_warnings)
            for rows, reason in (
                (unit_rows, "units row"),
                (total_rows, "total of other rows"),
                (footnote_rows, "footnote"),
            ):
                notes += [f"Dropped row {format_list(frame.index[rows])} of {path.name}: {reason}."] if rows else []
            if unverified_rows := [frame.index[row] for row in unverified_rows if row not in footnote_rows]:
                notes.append(
                    f"Kept row {format_list(unverified_rows)} of {path.name}: labeled as a total, but not the sum of "
                    "other rows."
                )
            if dropped_rows := [*unit_rows, *total_rows, *footnote_rows]:
                frame = frame.drop(index=frame.index[dropped_rows])
            # The dtype of a workbook column can be inferred only after the non-data rows are dropped.
            frame = frame.infer_objects() if _get_reader(path) is read_workbook else frame
            yield replace(table, frame=frame, read_warnings=tuple(notes))


def get_row_bounds(path: Path) -> tuple[int, int]:
    """Return the minimum and maximum row count of a text or Parquet file without parsing it; zeros for other paths."""
    if not path.is_file() or (reader := _get_reader(path)) in (read_feather, read_workbook):
        return 0, 0
    with _translate_errors(path):
        return (count := pq.read_metadata(path).num_rows, count) if reader is read_parquet else (0, count_lines(path))


def concatenate_chunks(chunks: Sequence[Table], columns: pd.Index) -> Table:
    """Return `chunks` as one table of `columns`, with the last one's notes and the first text chunk's separator."""
    last_chunk, frames = chunks[-1], [chunk.frame for chunk in chunks if len(chunk)] or [chunks[0].frame]
    text_hints = [chunk.format_hints for chunk in chunks if chunk.format_hints and chunk.format_hints.separator]
    if len(text_hints) == len(chunks):
        frame = pd.concat(frames).astype("str")
    else:  # A chunk in which a column is entirely missing must not affect that column's dtype.
        frame = pd.concat(
            frame.drop(columns=names) if (names := _find_untyped_columns(frame)) else frame for frame in frames
        )
    format_hints = next(iter(text_hints), last_chunk.format_hints)
    if format_hints and format_hints is not last_chunk.format_hints:  # Pool the format evidence of all files.
        format_hints = FormatHints(format_hints.reading, format_hints.separator)
    declared_types = dict(reduce(operator.and_, (chunk.declared_types.items() for chunk in chunks)))
    return replace(
        last_chunk, frame=frame.reindex(columns=columns), format_hints=format_hints, declared_types=declared_types
    )


def _find_untyped_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name, dtype in frame.dtypes.items() if dtype is np.dtype(object) and frame[name].isna().all()]


def _check_path(path: Path) -> None:
    if not path.is_file():
        siblings = [sibling for sibling in path.parent.iterdir() if sibling.is_file()] if path.parent.is_dir() else []
        data_files = sorted(sibling.name for sibling in siblings if has_table_extension(sibling))
        same_stem = (name for name in data_files if get_stem(Path(name)).casefold() == get_stem(path).casefold())
        suggestion = next(same_stem, None) or find_closest_name(path.name, data_files)
        raise InputError(f"File not found: {path}." + (f" Did you mean {suggestion!r}?" if suggestion else ""))
    if path.suffix.lower() == ".toml":
        raise InputError(f"{path.name} is a configuration file, not a data file. Pass it with --config.")


def _flag_last_chunk(chunks: Iterator[Table]) -> Iterator[tuple[Table, bool]]:
    """Yield each of `chunks` and whether it is the last.

    A short chunk is merged into the previous one, so that the last rows are compared with the rows above them.
    """
    pending, is_merged = next(chunks), False
    for chunk in chunks:
        if not len(pending) or not len(chunk) or (len(chunk) < HEAD_ROWS and not is_merged):
            frame = pd.concat([pending.frame, chunk.frame])
            pending = replace(pending, frame=frame, read_warnings=(*pending.read_warnings, *chunk.read_warnings))
            is_merged = True
        else:
            yield pending, False
            pending, is_merged = chunk, False
    yield pending, True


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"Cannot decode {path.name} ({error}). Set `encoding`.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path.name}: out of memory. Use a sample or a subset of the data.") from None
    except (*_READ_ERRORS, pa.ArrowException, CalamineError) as error:
        raise InputError(f"Cannot read {path.name}: {error}") from None


def _get_reader(path: PurePath) -> _Reader:
    return read_json_lines if is_json_lines(path) else _READERS.get(path.suffix.lower(), read_delimited)
