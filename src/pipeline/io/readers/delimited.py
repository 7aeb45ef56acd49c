"""Reader of delimited text, which Arrow parses in blocks of complete records."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, format_list
from pipeline.io import limits
from pipeline.io.readers.header_detection import (
    HEAD_ROWS,
    Rows,
    count_matching_names,
    find_layout,
    get_rows,
    normalize_names,
)
from pipeline.io.readers.non_data_rows import is_comment, is_numeric_column
from pipeline.io.readers.text import open_text, read_block
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.numbers import is_missing
from pipeline.parsing.strings import to_category
from pipeline.parsing.units import parse_quantity

_MAX_HEAD_LINES = 20_000  # empty lines and comments included
_SEPARATORS = "\t;|, "  # In order of priority: a comma may be a decimal separator, and a space part of a value.
_QUOTED_CELL = r'"[^"]*+(?:""[^"]*+)*+"?'
_ASCII_SEPARATOR = "\x1f"  # substitutes for a non-ASCII separator, which Arrow rejects


def read_delimited(
    path: Path, read_options: ReadOptions, expected_names: Collection[str], chunk_cells: int
) -> Iterator[Table]:
    """Yield the rows below the header, as text, in at least one chunk."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHUNK_BYTES))
    label, keys = path.name, normalize_names(() if read_options.column_names else expected_names)
    with open_text(path, read_options.encoding) as text:
        head, _ = read_block(text, label, _MAX_HEAD_LINES)
        dialect = _detect_dialect(head, read_options.separator or _SEPARATORS, keys)
        rows = _parse_head(_split_lines(dialect.normalize(head)[0]), dialect.separator)
        layout = find_layout([list(map(to_category, row)) for row in rows], label, read_options, expected_names)
        encoding = text.encoding.lower()
        read_summary = (
            f"Read as {encoding} text, delimited by {dialect.separator!r}, with data from row {layout.skip_rows + 1}."
        )
        format_hints, empty_row_count = FormatHints(read_options, dialect.separator), 0
        text.seek(0)
        chunk_rows = max(chunk_cells // dialect.width, HEAD_ROWS)
        for cells, comments in _read_records(text, label, dialect, chunk_rows, max(layout.names) + 1):
            cells = cells.iloc[max(layout.skip_rows + 1 - cells.index[0], 0) :]
            frame = layout.clean_rows(cells, label)
            empty_row_count += len(cells) - len(frame)
            limits.check_limit(label, empty_row_count, limits.MAX_EMPTY_ROWS, "empty rows")
            comments = [line for line in comments if line > layout.skip_rows]
            notes = (f"Dropped line {format_list(comments)} of {label}: comment.",) if comments else ()
            yield Table(frame, label, format_hints, read_summary, notes)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    width: int  # the most common cell count of a row
    keys: set[str]  # of the expected columns, from `normalize_names`

    def normalize(self, block: str) -> tuple[str, list[int]]:
        """Return `block` without comments and cell padding, which Arrow lacks, and the comments' line numbers."""
        boundary, comments = f"[{re.escape(self.separator)}\n]", []
        if "#" in block and "\n#" in (text := "\n" + block):
            pattern = re.compile(rf"{boundary} *{_QUOTED_CELL}|\n(?=(#.*))")
            pieces, copied_until, index, line_number = [], 0, 0, 0
            while match := pattern.search(text, index):
                index = match.end()
                if match[1] and (length := self._measure_comment(match[1])):
                    pieces.append(text[copied_until:index])
                    line_number += pieces[-1].count("\n")
                    comments.append(line_number)
                    copied_until = index = index + length
            block = "".join([*pieces, text[copied_until:]])[1:]
        if " " in block and (self.separator == " " or f"{self.separator} " in block or "\n " in "\n" + block):
            trailing = r" +(?=\n)|" if self.separator == " " else ""
            block = re.sub(rf"{trailing}({boundary})(?: *({_QUOTED_CELL})| +)", r"\1\2", "\n" + block)[1:]
        return block, comments

    def _measure_comment(self, line: str) -> int:
        """Return the length of the comment that starts `line`; 0 if it is a row."""
        (cells,) = _parse_head([line], self.separator)
        if not is_comment(cells, self.width, self.separator):
            return 0
        is_numpy_header = (
            self.separator == " " and len(cells) == self.width + 1 and count_matching_names(cells[1:], self.keys)
        )
        return len(cells[0]) if is_numpy_header else len(line)


def _detect_dialect(head: str, separators: str, keys: set[str]) -> _Dialect:
    """Return the dialect that gives the most expected names, and then the most rows of one width."""

    def score_separator(separator: str) -> tuple[int, float, int]:
        rows = list(filter(any, _parse_head((line for line in _split_lines(head) if line[0] != "#"), separator)))
        rows = rows if len(rows) > 1 else list(filter(any, _parse_head(_split_lines(head), separator)))
        width, row_count = max(Counter(map(len, rows)).items(), key=itemgetter(1), default=(1, 0))
        name_count = max((count_matching_names(row, keys) for row in rows[:50]), default=0)
        consistency = row_count / max(len(rows), 1) / (2 if separator == " " else 1)
        return name_count, consistency if width > 1 or name_count == 1 else 0.0, width

    absent_separators = [separator for separator in separators if separator not in head]  # All give a single column.
    scores = {
        separator: score_separator(separator) for separator in separators if separator not in absent_separators[1:]
    }
    separator = max(scores, key=lambda separator: scores[separator][:2])
    return _Dialect(separator, scores[separator][2], keys)


def _split_lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n", text))


def _parse_head(lines: Iterable[str], separator: str) -> Rows:
    """Return the rows of `lines`, of any width, up to `HEAD_ROWS` non-empty ones."""
    reader = csv.reader((line.rstrip(" \n") + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, non_empty_count = [], 0
    for row in reader:
        rows.append(row)
        if (non_empty_count := non_empty_count + any(row)) == HEAD_ROWS:
            break
    return rows


def _read_records(
    text: IO[str], label: str, dialect: _Dialect, chunk_rows: int, max_width: int
) -> Iterator[tuple[pd.DataFrame, list[int]]]:
    """Yield each block's cells, indexed by row number, and the line numbers of its comments."""
    pending, lines_read, rows_read = "", 0, 0  # `pending` is a record whose quoted cell continues in the next block.
    while True:
        pending_lines = pending.count("\n")
        block, line_count = read_block(text, label, max(chunk_rows, pending_lines))
        if pending and (not block or len(pending) > limits.MAX_CHUNK_BYTES):
            raise InputError(f"Unterminated quote in row {rows_read + 1} of {label}. Close or remove the quote.")
        if not block:
            return
        block, line_count = pending + block, pending_lines + line_count
        if "\0" in block:
            line = lines_read + block.count("\n", 0, block.index("\0")) + 1
            raise InputError(
                f"Line {line} of {label} contains a NUL character, which is invalid in delimited text. "
                "Remove it, correct the file extension, or set `encoding`."
            )
        block, comments = dialect.normalize(block)
        cells, open_line_count = _parse_block(block, dialect, max_width, not lines_read and line_count < HEAD_ROWS)
        pending = "\n".join(block.rsplit("\n", open_line_count + 1)[-open_line_count - 1 :]) if open_line_count else ""
        cells.index = pd.RangeIndex(rows_read + 1, rows_read + 1 + len(cells))
        if len(cells) < line_count - open_line_count:
            _check_quotes(cells, label, dialect.separator, dialect.width)
        if len(cells):
            yield cells, [lines_read + line for line in comments]
        lines_read, rows_read = lines_read + line_count - open_line_count, rows_read + len(cells)


def _parse_block(block: str, dialect: _Dialect, max_width: int, is_small: bool) -> tuple[pd.DataFrame, int]:
    """Return the complete records of `block`, and the line count of a last record that ends inside a quoted cell."""
    separator, names = dialect.separator, list(map(str, range(dialect.width)))
    delimiter = separator if separator.isascii() else _ASCII_SEPARATOR
    # The appended row is always the last record, alone or within an open quoted cell.
    data = f"{block}{separator * (dialect.width - 1)}end".replace(separator, delimiter).encode()
    ragged_rows: dict[int, list[str]] = {}

    def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        (cells,) = csv.reader([row.text.replace(delimiter, separator)], delimiter=separator)
        ragged_rows[row.number - 1] = [*cells[:max_width], "".join(cells[max_width:])]
        return "skip"

    def parse_csv(use_threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=use_threads, block_size=None if use_threads else len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=not use_threads,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else collect_ragged_row,
            ),
            _make_convert_options(*names),
        )

    try:
        table = parse_csv(use_threads=not is_small)
    except pa.ArrowInvalid:  # A ragged row, which Arrow numbers only on one thread, or a split multi-line cell.
        table = parse_csv(use_threads=False)
    if delimiter != separator:
        table = pa.table([pc.replace_substring(column, delimiter, separator) for column in table.columns], names)
    if is_small:  # One object block costs pandas the same for any number of columns.
        cells = pd.DataFrame(np.array([column.to_pylist() for column in table.columns], object).T, dtype=object)
    else:
        cells = table.to_pandas(use_threads=False).set_axis(range(dialect.width), axis=1)
    if ragged_rows:
        cells.index = np.delete(np.arange(len(cells) + len(ragged_rows)), list(ragged_rows))
        width = max(map(len, ragged_rows.values()))
        rows = [[cell or None for cell in row] + [None] * (width - len(row)) for row in ragged_rows.values()]
        cells = pd.concat(
            [cells, pd.DataFrame(rows, list(ragged_rows), dtype=object if is_small else "str")]
        ).sort_index()
    last_row = cells.to_numpy()[-1] if is_small else cells.iloc[-1]
    return cells.iloc[:-1], sum(cell.count("\n") for cell in last_row if isinstance(cell, str))


@lru_cache(maxsize=8)
def _make_convert_options(*names: str) -> pyarrow.csv.ConvertOptions:
    return pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.large_string()),
        null_values=[""],
        strings_can_be_null=True,
        true_values=[],
        false_values=[],
        check_utf8=False,
    )


def _check_quotes(cells: pd.DataFrame, label: str, separator: str, width: int) -> None:
    """Raise if two unescaped quotes have merged the rows between them into one of `cells`."""
    numeric_indices = {
        index for index, sample in enumerate(get_rows(cells.head(HEAD_ROWS)).T) if is_numeric_column(sample)
    }
    for column_index, column in cells.astype("str").items():
        for row, cell in column[column.str.contains("\n", regex=False)].items():
            if _contains_rows(f"{separator * column_index}{cell}", separator, width, numeric_indices):
                raise InputError(
                    f"Unescaped quote in row {row} of {label} merges the following rows into one cell. "
                    "Remove it, or double it inside a quoted cell."
                )


def _contains_rows(text: str, separator: str, width: int, numeric_indices: Collection[int]) -> bool:
    """Return whether the lines of `text` have `width` cells, with numbers at `numeric_indices`.

    The last line may be shorter.
    """
    *complete_rows, last_row = [line.split(separator) for line in text.split("\n")]
    complete_rows = [row for row in complete_rows if row != [""]]
    if any(len(row) != width for row in complete_rows) or len(last_row) > width:
        return False
    numeric_cells = [
        cell
        for row in (*complete_rows, last_row)
        for index, cell in enumerate(row)
        if index in numeric_indices and not is_missing(cell)
    ]
    return all(map(parse_quantity, numeric_cells)) if numeric_cells else len(complete_rows) > 1
