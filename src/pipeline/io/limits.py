"""Size limits on input tables and files."""

from pipeline.errors import InputError

MIN_ROWS = 50
MAX_ROWS = 20_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 200_000_000
MAX_FILE_BYTES = 4 * 2**30  # decompressed
MAX_WORKBOOK_BYTES = 2**30  # decompressed; a sheet is loaded into memory at once
MAX_LINE_BYTES = 2**20
MAX_CHUNK_BYTES = 2**28  # of text that the parser holds at once
MAX_COMPRESSION_RATIO = 200  # Tables compress by about 10:1, and one repeated byte by about 1000:1.
MAX_EMPTY_ROWS = 5_000_000  # several sheets' worth, as a spreadsheet may export them
MAX_EMPTY_CELLS = 20_000_000  # within a sheet's extent; each takes 32 bytes


def check_limit(label: str, count: int, limit: int, unit: str) -> None:
    """Raise `InputError` if `count` exceeds `limit`. `label` names the source and `unit` the quantity."""
    if count > limit:
        raise InputError(f"{label} exceeds the limit of {limit:,} {unit}. Use a sample or a subset of the data.")


def check_shape(label: str, row_count: int, column_count: int) -> None:
    """Raise `InputError` if `row_count`, `column_count` or their product exceeds its limit."""
    check_limit(label, column_count, MAX_COLUMNS, "columns")
    check_limit(label, row_count, MAX_ROWS, "rows")
    check_limit(label, row_count * column_count, MAX_CELLS, "cells")
