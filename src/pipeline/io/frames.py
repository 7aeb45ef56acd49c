"""Conversion of in-memory frames (pandas, Polars, Arrow) to `Table`."""

from typing import Any

import pandas as pd
import pyarrow as pa

from pipeline.io.arrow import from_arrow
from pipeline.io.table import FormatHints, Table
from pipeline.parsing.strings import to_category


def is_frame(X: Any) -> bool:
    """Return whether `X` is a pandas or Polars frame, or a table that implements Arrow's stream interface."""
    return (
        isinstance(X, pd.DataFrame) or _is_lazy_frame(X) or (hasattr(X, "__arrow_c_stream__") and hasattr(X, "schema"))
    )


def to_table(
    X: Any, label: str = "the input", format_hints: FormatHints | None = None, include_index: bool = True
) -> Table:
    """Return `X` as a table with string column names that do not depend on the column order.

    A pandas index is kept. With `include_index`, each named index level is also added as a column, unless a column has
    its name.
    """
    frame = X if isinstance(X, pd.DataFrame) else from_arrow(pa.table(X.collect() if _is_lazy_frame(X) else X))
    names = frame.columns.tolist()
    if not all(isinstance(name, str) for name in names):
        frame = frame.set_axis([_format_column_name(name) for name in names], axis=1)
    for level, name in enumerate(frame.index.names if include_index else ()):
        if name is not None and _format_column_name(name) not in frame.columns:
            frame = frame.copy(deep=False)
            frame[_format_column_name(name)] = frame.index.get_level_values(level)
    return Table(frame, label, format_hints)


def _is_lazy_frame(X: Any) -> bool:
    return type(X).__name__ == "LazyFrame"  # Compared by name, since Polars is an optional dependency.


def _format_column_name(name: Any) -> str:
    """Return `name` as a string: "2021" for 2021, and "price mean" for ("price", "mean")."""
    return " ".join(filter(None, map(to_category, name))) if isinstance(name, tuple) else to_category(name)
