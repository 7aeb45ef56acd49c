"""Reader of Excel and OpenDocument workbooks, which selects the visible sheet with the expected columns."""

import datetime
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, suggest_name
from pipeline.io import limits
from pipeline.io.readers.header_detection import HEAD_ROWS, Rows, count_matching_names, find_layout, normalize_names
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.strings import normalize_name, to_category

_BLOCK_BYTES = 2**22
_NON_EMPTY_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>""")
_FORMULA_CELL = re.compile(
    _NON_EMPTY_CELL.pattern + rb"\s*<(?:\w+:)?f\b[^>]*(?:/>|>[^<]*</[^>]*>)\s*(?:<(?:\w+:)?v>([^<]*))?"
)
_RECALCULATE_HINT = "Recalculate the workbook in a spreadsheet program, and save it."
_TEXT_DATE = re.compile(r"\s*(\d\d?)[./-](\d\d?)[./-]\d\d")
_MIN_SWAPPED_DATES = 12  # So many distinct dates all have a day up to 12 by chance about once in 70,000 columns.
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Extent(NamedTuple):
    """The last row and column of a sheet that have a value, and the number of non-empty cells."""

    row_count: int
    column_count: int
    cell_count: int


def read_workbook(
    path: Path, read_options: ReadOptions, expected_names: Collection[str], _chunk_cells: int
) -> Iterator[Table]:
    """Yield the rows below the header of one sheet of `path`, as a single chunk."""
    _check_archive(path)
    with CalamineWorkbook.from_path(path) as workbook:
        sheet, head = _select_sheet(path, workbook, read_options, expected_names)
    layout = find_layout(head, path.name, read_options, expected_names)
    rows = {row_number: row for row_number, row in _iterate_non_empty_rows(sheet) if row_number > layout.skip_rows}
    cells = pd.DataFrame(list(rows.values()), list(rows), range(max(map(len, head))), dtype=object)
    for (top, left), (bottom, _) in () if _is_open_document(path) else sheet.merged_cell_ranges:
        if top + 1 in rows and left < cells.shape[1]:  # A vertically merged cell applies to each of its rows.
            cells.loc[top + 1 : bottom + 1, left] = cells.at[top + 1, left]
    frame, notes = layout.clean_rows(cells.mask(cells == ""), path.name), []
    uncalculated = _find_uncalculated_cells(path, sheet.name) if _is_excel_archive(path) else {}
    for column_index, name in layout.names.items():
        column = f"Column {name!r} of {path.name}"
        if len(row_numbers := frame.index.intersection(uncalculated.get(column_index, []))):
            notes.append(f"{column} has {len(row_numbers):,} formulas that were never calculated. {_RECALCULATE_HINT}")
            if 2 * len(row_numbers) > len(frame) and normalize_name(name) in map(normalize_name, expected_names):
                raise InputError(notes[-1])
            notes[-1] += " Their cells count as missing."
            frame.loc[row_numbers, name] = None
        notes += _restore_swapped_dates(frame, name, column)
    read_summary = f"Read sheet {sheet.name!r}, with data from row {layout.skip_rows + 1}."
    yield Table(frame, path.name, FormatHints(read_options), read_summary, tuple(notes))


def _restore_swapped_dates(frame: pd.DataFrame, name: str, label: str) -> list[str]:
    """Return a note if column `name` looks half converted, and correct it in place if that cannot be chance.

    A spreadsheet in another locale converts 02/01/2023 in the wrong order, and leaves 13/01/2023 as text.
    """
    dates = {row: cell for row, cell in frame[name].items() if isinstance(cell, datetime.date)}
    texts = [match for cell in (frame[name] if dates else ()) if (match := _TEXT_DATE.match(str(cell)))]
    days = {date.day for date in dates.values()}
    if not texts or max(days) > 12 or any(max(map(int, text.groups())) <= 12 for text in texts):
        return []
    note = f"{label} may have day and month swapped: days above 12 occur in all text dates and no date cells."
    if len(days) == 1 or min(len(set(dates.values())), len(texts)) < _MIN_SWAPPED_DATES:
        return [f"{note} Its date cells were not changed; verify them."]
    frame.loc[list(dates), name] = [date.replace(month=date.day, day=date.month) for date in dates.values()]
    return [f"{note} Its {len(dates):,} date cells were swapped back."]


def _find_uncalculated_cells(path: Path, sheet: str) -> dict[int, list[int]]:
    """Return the row numbers of the formulas in each column, by position, where all hold only a placeholder."""
    rows, calculated = defaultdict(list), set()
    with zipfile.ZipFile(path) as archive:
        # A library that writes formulas stores 0 or nothing for them, and sets this flag.
        is_flagged = re.search(rb"""fullCalcOnLoad=["'](1|true)""", archive.read("xl/workbook.xml"))
    for block in _read_sheet_blocks(path, sheet) if is_flagged else ():
        for letters, row_number, value in _FORMULA_CELL.findall(block):
            rows[letters].append(int(row_number))
            calculated.update([letters] if value not in (b"", b"0") else [])
    return {
        _parse_column_letters(letters) - 1: row_numbers
        for letters, row_numbers in rows.items()
        if letters not in calculated
    }


def _select_sheet(
    path: Path, workbook: CalamineWorkbook, read_options: ReadOptions, expected_names: Collection[str]
) -> tuple[CalamineSheet, Rows]:
    """Return the first sheet with the most `expected_names`, and its first rows. Only `sheet` selects a hidden one."""
    if read_options.sheet is not None and read_options.sheet not in workbook.sheet_names:
        raise InputError(
            f"{path.name} has no sheet {read_options.sheet!r}. {suggest_name(read_options.sheet, workbook.sheet_names)}"
        )
    visible = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
    ]
    keys, best = normalize_names(expected_names), None
    for name in [read_options.sheet] if read_options.sheet else visible:
        if _is_excel_archive(path):
            _check_extent(path.name, name, _measure_excel_extent(path, name))
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=not _is_open_document(path))
        first_rows = dict(islice(_iterate_non_empty_rows(sheet), HEAD_ROWS))
        head = [
            [to_category(cell) for cell in first_rows.get(row + 1, ())] for row in range(max(first_rows, default=0))
        ]
        name_count = max((count_matching_names(row, keys) for row in head), default=-1)
        if best is None or name_count > best[0]:
            best = name_count, sheet, head
        if name_count == len(keys):
            break
    if best is None:
        raise InputError(f"{path.name} has no visible sheet. Set `sheet` to the name of a hidden sheet.")
    return best[1:]


def _is_open_document(path: Path) -> bool:
    return path.suffix.lower() == ".ods"


def _is_excel_archive(path: Path) -> bool:
    return not _is_open_document(path) and zipfile.is_zipfile(path)


def _iterate_non_empty_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Yield the row number and the cells, from column A, of each non-empty row of `sheet`."""
    if sheet.start is not None:
        padding = [""] * sheet.start[1]  # calamine pads the rows above the first cell, but not the columns before it.
        for row_number, row in enumerate(sheet.iter_rows(), start=1):
            if row.count("") < len(row):
                yield row_number, padding + row


def _check_archive(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(item.file_size for item in archive.infolist())
        limits.check_limit(path.name, size, limits.MAX_WORKBOOK_BYTES, "bytes when decompressed")
        if _is_open_document(path):  # All of its sheets are loaded when it is opened.
            with archive.open("content.xml") as content:
                for name, extent in _measure_ods_extents(content):
                    _check_extent(path.name, name, extent)


def _check_extent(label: str, sheet: str, extent: _Extent) -> None:
    """Raise if `extent` has too many empty cells: calamine allocates every cell up to the last non-empty one."""
    if extent.row_count * extent.column_count > extent.cell_count + limits.MAX_EMPTY_CELLS:
        raise InputError(
            f"Sheet {sheet!r} of {label} extends to row {extent.row_count:,} and column {extent.column_count:,}, "
            f"which exceeds the limit of {limits.MAX_EMPTY_CELLS:,} empty cells. Delete the cells outside the table."
        )


def _measure_excel_extent(path: Path, name: str) -> _Extent:
    """Measure sheet `name` from its cells, since its declared extent includes empty cells and may be wrong."""
    row_count, cell_count, letters = 0, 0, {b""}
    for block in _read_sheet_blocks(path, name):
        if matches := _NON_EMPTY_CELL.findall(block):
            columns, row_numbers = zip(*matches, strict=True)
            letters.update(columns)
            row_count, cell_count = max(row_count, *map(int, set(row_numbers))), cell_count + len(matches)
    return _Extent(row_count, max(map(_parse_column_letters, letters)), cell_count)


def _parse_column_letters(letters: bytes) -> int:
    return reduce(lambda count, letter: 26 * count + letter - ord("A") + 1, letters, 0)


def _read_sheet_blocks(path: Path, name: str) -> Iterator[bytes]:
    """Yield the XML of a sheet in blocks that end with a row."""
    rest = b""
    with zipfile.ZipFile(path) as archive, archive.open(_get_sheet_member(archive, name)) as part:
        while block := part.read(_BLOCK_BYTES):
            rows, _, rest = (rest + block).rpartition(b"row>")
            yield rows + rest[:-_BLOCK_BYTES]
            rest = rest[-_BLOCK_BYTES:]
    yield rest


def _get_sheet_member(archive: zipfile.ZipFile, name: str) -> str:
    """Return the path within `archive` of the XML for sheet `name`."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    sheet_element = {sheet.get("name"): sheet for sheet in sheets}[name]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    target = targets[{key.rpartition("}")[2]: value for key, value in sheet_element.items()}["id"]]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _measure_ods_extents(content: IO[bytes]) -> Iterator[tuple[str, _Extent]]:
    """Yield the name and extent of each sheet in `content`, where one element may encode repeated rows or cells."""
    row, extent = 0, _Extent(0, 0, 0)
    for _, element in ElementTree.iterparse(content):
        if element.tag == f"{_ODS_NAMESPACE}table-row":
            row, column = row + int(element.get(f"{_ODS_NAMESPACE}number-rows-repeated", 1)), 0
            for cell in element:
                column += int(cell.get(f"{_ODS_NAMESPACE}number-columns-repeated", 1))
                if len(cell) or any(key.endswith("value-type") for key in cell.attrib):
                    extent = _Extent(row, max(extent.column_count, column), extent.cell_count + 1)
            element.clear()
        elif element.tag == f"{_ODS_NAMESPACE}table":
            yield element.get(f"{_ODS_NAMESPACE}name", ""), extent
            row, extent = 0, _Extent(0, 0, 0)
