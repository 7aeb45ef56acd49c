"""The output of `pipeline inspect`: how a table was parsed, and how each column will be preprocessed."""

from typing import Any

import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.schema import Column
from pipeline.data.split import Split
from pipeline.data.type_inference import EXPOSURE_REASON
from pipeline.evaluation.run_result import SeriesSummary
from pipeline.utils.formatting import format_number, format_table, get_thousands_separator

_PREPROCESSING_BY_ROLE = {
    "number": "scaled; median imputation",
    "category": "encoded; rare categories are pooled",
    "date": "trend and calendar features",
    "text": "length and word topics",
    "unused": "ignored",
}


def build_inspection_json(data: Dataset, split: Split, warnings: list[str]) -> dict[str, Any]:
    return {
        "rows": len(data.y),
        "target": {"name": data.target.name, "mean": float(data.y.mean())},
        "columns": {column.name: column.role for column in data.columns},
        "split": split.method,
        "split_reason": split.reason,
        "series": series.model_dump() if (series := summarize_series(split)) else None,
        "warnings": warnings,
    }


def summarize_series(split: Split) -> SeriesSummary | None:
    if not ((schema := split.all_data.series) and split.time_axis):
        return None
    return SeriesSummary(
        columns=list(schema.key_columns),
        count=schema.series_count,
        time=split.time_axis.column,
        frequency=schema.frequency.text,
        horizon_steps=schema.horizon_steps,
    )


def format_inspection(data: Dataset, split: Split) -> str:
    table = [
        ("column", "role", "missing", "values", "preprocessing"),
        *(_format_column_row(column, data) for column in data.columns),
    ]
    return "\n".join(
        [
            *filter(None, [data.table.read_summary]),
            f"{len(data.y):,} rows; target {data.target.name!r}, mean {data.y.mean():,.7g}.",
            split.reason,
            f"{len(split.train_rows):,} training rows, {len(split.test_rows):,} test rows.",
            "",
            format_table(table),
        ]
    )


def _format_column_row(column: Column, data: Dataset) -> tuple[str, ...]:
    preprocessing = _PREPROCESSING_BY_ROLE[column.role] + (f" ({column.reason})" if column.reason else "")
    if column.reason == EXPOSURE_REASON:
        preprocessing = "the exposure; it multiplies the fitted rate"
    if column.role == "unused":
        return column.name, column.role, "", "", preprocessing
    values = pd.Series(data.values[column.name])
    if column.role == "number":
        separator = get_thousands_separator(data.values[column.name])
        value_summary = " to ".join(format_number(value, separator=separator) for value in (values.min(), values.max()))
    elif column.role == "date":
        value_summary = f"{str(values.min())[:10]} to {str(values.max())[:10]}"
    else:
        value_summary = f"{values.nunique():,} distinct"
    return column.name, column.role, f"{values.isna().sum():,}", value_summary, preprocessing
