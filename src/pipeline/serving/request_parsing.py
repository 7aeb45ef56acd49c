"""Parsing of HTTP request bodies in the formats of MLflow's scoring protocol."""

import json
from collections.abc import Sequence
from io import BytesIO
from typing import IO, Any, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import InputError
from pipeline.parsing.strings import normalize_name, to_category

_JSON_KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")
MAX_EXACT_FLOAT_INTEGER = 2**53


class InputColumn(Protocol):
    """A column that the model reads."""

    @property
    def name(self) -> str: ...

    @property
    def role(self) -> str: ...


def parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request body is not valid JSON: {_truncate_error(error)}") from None


def get_request_params(document: Any) -> dict[str, Any]:
    """Return the `params` object of the JSON `document`, or an empty dict."""
    params = document.get("params") if isinstance(document, dict) else None
    if not isinstance(params, dict | None):
        raise InputError('`params` must be a JSON object, such as {"level": 0.8}.')
    return {name.encode(errors="replace").decode(): value for name, value in (params or {}).items()}  # no surrogates


def parse_json_rows(document: Any, columns: Sequence[InputColumn]) -> pd.DataFrame:
    """Return the rows of the JSON `document`. A cell's value does not depend on the other records."""
    keys = [key for key in _JSON_KEYS if isinstance(document, dict) and key in document]
    if len(keys) != 1:
        raise InputError(
            f"The request body must be a JSON object with exactly one of the keys {', '.join(_JSON_KEYS)}; "
            f"got {len(keys)} of them."
        )
    rows = document[keys[0]]
    try:
        if keys[0] == "dataframe_split":
            _check_row_lengths(rows["data"])
            frame = pd.DataFrame(rows["data"], columns=rows.get("columns"), dtype=object)
        else:
            _check_row_lengths(rows)
            is_single_record = isinstance(rows, dict) and not all(isinstance(cells, list) for cells in rows.values())
            frame = pd.DataFrame([rows] if is_single_record else rows, dtype=object)
        return _infer_dtypes(frame, columns)
    except InputError:
        raise
    except Exception as error:  # pandas raises many types for a malformed table.
        raise InputError(f"Cannot parse `{keys[0]}` as a table: {_truncate_error(error)}") from None


def parse_csv_rows(body: bytes | IO[str], columns: Sequence[InputColumn]) -> pd.DataFrame:
    """Return the CSV `body` as strings, so that the category "NA" is not missing and codes keep leading zeros."""
    try:
        source = BytesIO(body) if isinstance(body, bytes) else body
        return pd.read_csv(source, dtype=str, keep_default_na=False, na_values=[""], index_col=False)
    except ValueError as error:
        raise InputError(f"The request body is not valid UTF-8 CSV: {_truncate_error(error)}") from None


def parse_parquet_rows(body: bytes, columns: Sequence[InputColumn]) -> pd.DataFrame:
    try:
        table = pq.read_table(BytesIO(body))
        table.validate(full=True)
        frame = table.to_pandas(integer_object_nulls=True)
    except Exception as error:  # Corrupt pandas metadata raises many types.
        raise InputError(f"The request body is not valid Parquet: {_truncate_error(error)}") from None
    roles = _get_roles(columns)
    for field in table.schema:
        if normalize_name(field.name) in roles and pa.types.is_nested(field.type):
            raise _make_nested_value_error(field.name, 0)
    return frame


def _check_row_lengths(rows: Any) -> None:
    """Raise ValueError if `rows` are lists of different lengths, which pandas would pad with missing values."""
    if isinstance(rows, list) and rows and isinstance(rows[0], list):
        for row_index, row in enumerate(rows):
            if not isinstance(row, list) or len(row) != len(rows[0]):
                raise ValueError(f"row {row_index} is not a list of {len(rows[0])} values, as row 0 is.")


def _infer_dtypes(frame: pd.DataFrame, columns: Sequence[InputColumn]) -> pd.DataFrame:
    """Return `frame` with inferred dtypes for the model's `columns`. Other columns are unchanged."""
    roles, typed_columns = _get_roles(columns), {}
    for column_index, (name, cells) in enumerate(zip(frame.columns, frame.to_numpy().T, strict=True)):
        role = roles.get(normalize_name(name))
        typed_columns[column_index] = (
            _convert_cells(cells.tolist(), name, role) if role else pd.Series(cells, dtype=object)
        )
    names = pd.Index([to_category(name) for name in frame.columns], dtype=str)
    return pd.DataFrame(typed_columns, index=range(len(frame))).set_axis(names, axis=1)


def _convert_cells(cells: list[Any], name: object, role: str) -> list[Any]:
    for row_index, cell in enumerate(cells):
        if isinstance(cell, list | dict):
            raise _make_nested_value_error(name, row_index)
        # In a column with a null, pandas would round it to a float.
        if role != "date" and isinstance(cell, int) and abs(cell) > MAX_EXACT_FLOAT_INTEGER:
            cells[row_index] = str(cell)
    return cells


def _get_roles(columns: Sequence[InputColumn]) -> dict[str, str]:
    return {normalize_name(column.name): column.role for column in columns}


def _make_nested_value_error(name: object, row_index: int) -> InputError:
    return InputError(f"Column {name!r} takes one value in each row, but row {row_index} has a list or an object.")


def _truncate_error(error: Exception) -> str:
    """Return at most 200 characters of `error`, since parsers quote input that a response must not echo in full."""
    return " ".join(str(error)[:200].split())
