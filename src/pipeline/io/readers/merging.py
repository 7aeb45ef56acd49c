"""Concatenation of one or more files by column name, with small files merged into larger chunks."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

import numpy as np
import pandas as pd

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, format_list
from pipeline.io import limits
from pipeline.io.readers.directory import PARTITION_NAME
from pipeline.io.readers.files import concatenate_chunks, get_row_bounds, is_json_lines, read_chunks
from pipeline.io.readers.header_detection import HEAD_ROWS, get_rows
from pipeline.io.readers.non_data_rows import is_numeric_column
from pipeline.io.table import Table
from pipeline.parsing.numbers import DecimalSeparator, infer_decimal_separator
from pipeline.parsing.strings import normalize_name

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BATCH_BYTES = 2**22  # Consecutive files up to this total size on disk form one chunk.
_MAX_NOTES = 10


def read_local_files(
    files: Sequence[tuple[str, Path]],
    root: PurePath,
    label: str,
    read_options: ReadOptions,
    expected_names: Collection[str],
    for_training: bool,
    notes: Sequence[str] = (),
) -> Iterator[Table]:
    """Yield the chunks of `read_files`. If `for_training`, reject an oversized table before it is loaded."""
    min_rows, max_rows = np.sum([get_row_bounds(path) if for_training else (0, 0) for _, path in files], axis=0)
    for index, chunk in enumerate(read_files(files, root, label, read_options, expected_names, for_training, notes)):
        limits.check_shape(label, int(min_rows), width := chunk.frame.shape[1])
        if index == 0 and (max_rows > limits.MAX_ROWS or max_rows * width > limits.MAX_CELLS):
            # Not every line is a row, so count the rows without holding them.
            for row_count in accumulate(
                map(len, read_files(files, root, label, read_options, expected_names, for_training))
            ):
                limits.check_shape(label, row_count, width)
        yield chunk


def read_files(
    files: Iterable[tuple[str, Path]],
    root: PurePath,
    label: str,
    read_options: ReadOptions,
    expected_names: Collection[str],
    for_training: bool,
    notes: Sequence[str] = (),
) -> Iterator[Table]:
    """Yield the rows of `files`, each named relative to `root`. `Table.describe_row` maps a row number to its file.

    The first file sets the columns. JSON Lines add keys to them until the first chunk is yielded, or if `for_training`.
    """
    keys = set(map(normalize_name, expected_names))
    inherited = {key: value for key, value in _parse_partitions(root).items() if normalize_name(key) in keys}
    batch: list[Table] = []
    file_offsets: list[tuple[int, str]] = []
    column_formats: dict[str, tuple[DecimalSeparator, str | None]] = {}
    columns, read_summary, last_row, batch_bytes, accepts_keys = pd.Index([]), "", 0, 0, True

    def merge_batch() -> Table:
        prefix = f"Joined {len(file_offsets):,} files by column name. " if len(file_offsets) > 1 else ""
        return replace(
            concatenate_chunks(batch, columns),
            label=label,
            read_summary=prefix + read_summary,
            read_warnings=tuple(notes),
            files=tuple(file_offsets),
        )

    for name, path in files:
        offset, has_keys = last_row, is_json_lines(path)
        partitions = inherited | _parse_partitions(PurePosixPath(name).parent)
        for chunk_index, chunk in enumerate(_read_file_chunks(name, path, read_options, expected_names)):
            size = path.stat().st_size
            if batch and (batch_bytes + size > _BATCH_BYTES or _get_separator(chunk) != _get_separator(batch[0])):
                yield merge_batch()
                batch, batch_bytes, accepts_keys = [], 0, accepts_keys and for_training
            partition_columns = {key: value for key, value in partitions.items() if chunk.find_column(key) is None}
            frame = chunk.frame.assign(**partition_columns) if partition_columns else chunk.frame
            if chunk_index == 0:
                columns, read_summary = (columns, read_summary) if file_offsets else (frame.columns, chunk.read_summary)
                file_offsets.append((offset, name))
                _check_decimal_separators(chunk, name, column_formats)
            if not frame.columns.equals(columns):
                frame, extra_columns = _match_columns(frame, columns, name, file_offsets[0][1], has_keys)
                if accepts_keys:
                    columns = columns.append(pd.Index(extra_columns, dtype=columns.dtype))
                elif extra_columns:
                    frame, cause = frame[frame.columns.drop(extra_columns)], f"missing from {file_offsets[0][1]}"
                    cause = "missing from the first chunk" if has_keys else cause
                    notes = [*notes, f"Dropped column {format_list(map(repr, extra_columns))} of {name}: {cause}."]
            accepts_keys = accepts_keys and has_keys
            notes = [*dict.fromkeys([*notes, *chunk.read_warnings])][:_MAX_NOTES]
            frame.index = frame.index + offset
            last_row = int(frame.index[-1]) if len(frame) else last_row
            batch.append(replace(chunk, frame=frame))
            batch_bytes += size
    yield merge_batch()


def _read_file_chunks(
    name: str, path: Path, read_options: ReadOptions, expected_names: Collection[str]
) -> Iterator[Table]:
    """Yield the chunks of `path`. Errors include the relative path `name`, since base names may repeat."""
    try:
        yield from read_chunks(path, read_options, expected_names)
    except InputError as error:
        raise (error if name == path.name or name in str(error) else InputError(f"In {name}: {error}")) from None


def _get_separator(chunk: Table) -> str | None:
    return chunk.format_hints.separator if chunk.format_hints else None


def _parse_partitions(directory: PurePath) -> dict[str, str | None]:
    """Return the column values that a partitioned data set keeps only in directory names, as in year=2024/."""
    matches = filter(None, map(PARTITION_NAME.fullmatch, directory.parts))
    return {unquote(part[1]): None if part[2] == _NULL_PARTITION else unquote(part[2]) for part in matches}


def _match_columns(
    frame: pd.DataFrame, columns: pd.Index, name: str, first_name: str, may_omit: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Return `frame` with its names spelled as in `columns`, and its other names."""
    expected_columns, present = columns.tolist(), set(frame.columns.tolist())
    missing_columns = {normalize_name(column): column for column in expected_columns if column not in present}
    names = [
        column if column in expected_columns else missing_columns.pop(normalize_name(column), column)
        for column in frame.columns.tolist()
    ]
    if missing_columns and (not may_omit or len(missing_columns) == len(expected_columns)):
        raise InputError(
            f"Schema mismatch in {name}: missing column {format_list(map(repr, missing_columns.values()))}, which "
            f"{first_name} has. Add the column, or exclude the file with a glob."
        )
    return frame.set_axis(names, axis=1), [column for column in names if column not in expected_columns]


def _check_decimal_separators(
    chunk: Table, name: str, column_formats: dict[str, tuple[DecimalSeparator, str | None]]
) -> None:
    """Record each column's decimal separator and delimiter in `column_formats`.

    Raise on a conflict, since a concatenated column is parsed with a single decimal separator.
    """
    if separator := _get_separator(chunk):
        head = get_rows(chunk.frame if len(chunk) <= HEAD_ROWS else chunk.frame.iloc[:HEAD_ROWS])
        for column, cells in zip(chunk.frame.columns.tolist(), head.T.tolist(), strict=True):
            key, decimal = normalize_name(column), infer_decimal_separator(cells)
            if not decimal or column_formats.get(key) == (decimal, separator) or not is_numeric_column(cells):
                continue
            other_decimals = {other for other, dialect in column_formats.values() if dialect != separator}
            first_decimal, _ = column_formats.setdefault(key, (decimal, separator))
            if first_decimal != decimal or other_decimals == {".", ","} - {decimal}:
                raise InputError(
                    f"The decimal separator {decimal!r} in column {column!r} of {name} differs from that of earlier "
                    "files. Save all files with the same decimal separator."
                )
