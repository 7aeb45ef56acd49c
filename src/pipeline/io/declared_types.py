"""Conversion of input columns to the types that their source declares, before they are copied to an output."""

from collections.abc import Mapping
from contextlib import suppress

import pandas as pd
import pyarrow as pa

# The key in `DataFrame.attrs` and in Arrow field metadata for the source database's own type names, as "numeric(12,2)".
SQL_TYPE_KEY = "sql_type"
FLOAT_DIGITS = 15  # A double preserves every decimal number with this many significant digits.
_VIEW_TYPES = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


def wrap_array(array: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Return `array` as a series that keeps its Arrow type, even if every value is null."""
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def apply_declared_types(frame: pd.DataFrame, declared_types: Mapping[str, pa.DataType]) -> pd.DataFrame:
    """Cast columns of `frame` to their `declared_types`. A column whose values would change is left as it is."""
    result = frame.copy(deep=False)
    for name, declared_type in declared_types.items():
        if name in frame and (array := _cast_cells_losslessly(frame[name], declared_type)) is not None:
            result[name] = wrap_array(array).array
    return result


def restore_decimal_digits(frame: pd.DataFrame, exact_frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the float columns of `frame` that were rounded from long decimals with the text of `exact_frame`."""
    result = frame.copy(deep=False)
    for name, dtype in exact_frame.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and frame[name].dtype.kind == "f":
            arrow_type = dtype.pyarrow_dtype
            if pa.types.is_large_string(arrow_type) or getattr(arrow_type, "precision", 0) > FLOAT_DIGITS:
                result[name] = pd.array(pa.array(exact_frame[name]).cast(pa.large_string()), "str")
    return result


def _cast_cells_losslessly(cells: pd.Series, declared_type: pa.DataType) -> pa.Array | None:
    if pa.types.is_dictionary(declared_type):
        declared_type = declared_type.value_type
    declared_type = _VIEW_TYPES.get(str(declared_type), declared_type)
    is_uuid = declared_type == pa.uuid()
    if pa.types.is_nested(declared_type) or (isinstance(declared_type, pa.BaseExtensionType) and not is_uuid):
        return None
    if cells.isna().all():
        return pa.nulls(len(cells), declared_type)
    if is_uuid:
        return pa.array(cells, declared_type, from_pandas=True)
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(cells, from_pandas=True)
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if (cast_array := array.cast(declared_type)).cast(array.type).equals(array):
            return cast_array
    return None
