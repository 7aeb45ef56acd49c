"""Reader of JSON Lines files, optionally compressed, with one object for each row."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError
from pipeline.io import limits
from pipeline.io.arrow import build_typed_frame
from pipeline.io.readers.text import open_text
from pipeline.io.table import FormatHints, Table

_CHUNK_CHARACTERS = 2**25


def read_json_lines(
    path: Path, read_options: ReadOptions, _expected_names: Collection[str], chunk_cells: int
) -> Iterator[Table]:
    """Yield chunks that have a column for each key so far. A key that a row omits is a missing value."""
    names: dict[str, None] = {}
    format_hints = FormatHints(read_options)
    with open_text(path, read_options.encoding) as text:
        for records in _read_record_chunks(text, path.name, chunk_cells):
            names |= dict.fromkeys(chain.from_iterable(records.values()))
            limits.check_shape(path.name, len(records), len(names))
            columns = [[record.get(name) for record in records.values()] for name in names]
            frame = build_typed_frame(list(names), columns).set_axis(list(records))
            yield Table(frame, path.name, format_hints, "Read as JSON Lines.")
    if not names:
        raise InputError(f"{path.name} is empty: no line contains a JSON object with a key.")


def _read_record_chunks(text: IO[str], label: str, chunk_cells: int) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield the non-empty objects of `text` by line number, in chunks of about `chunk_cells` values."""
    records: dict[int, dict[str, Any]] = {}
    cell_count = character_count = 0
    for line_number, line in enumerate(iter(lambda: text.readline(limits.MAX_LINE_BYTES + 1), ""), start=1):
        limits.check_limit(label, len(line), limits.MAX_LINE_BYTES, "characters in a line")
        if line.strip() and (record := _parse_record(line, line_number, label)):
            records[line_number] = record
            cell_count, character_count = cell_count + len(record), character_count + len(line)
        if cell_count >= chunk_cells or character_count >= _CHUNK_CHARACTERS:
            yield records
            records, cell_count, character_count = {}, 0, 0
    if records:
        yield records


def _parse_record(line: str, line_number: int, label: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise InputError(
        f"Line {line_number} of {label} is not a valid JSON object. JSON Lines requires one object per line."
    )
