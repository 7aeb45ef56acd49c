"""Summary statistics of the training rows. Test rows are excluded from exploratory analysis."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.schema import Column, take_rows
from pipeline.data.split import Split
from pipeline.data.training_set import subsample
from pipeline.reports.data_diagnostics import diagnose_data
from pipeline.utils.formatting import format_number, get_thousands_separator

SUMMARY_ROWS = 20_000
MIN_DISCLOSED_ROWS = 10  # A report without rows omits smaller segments and categories.
_SUMMARY_CELLS = 1_000_000
MAX_CORRELATED_COLUMNS = 12
_MAX_CATEGORY_LEVELS = 6
_SPLIT_PURPOSES = {
    "hash": "The test rows are a random sample, and each row keeps its assignment from run to run.",
    "group": "Whole groups are held out, since the model will be used on new ones.",
    "time": "The latest rows are held out, since the model will be used on later ones.",
    "test_source": "The registered model is not fitted on them.",
    "order": "The last rows are held out, since the model will be used on later ones.",
}


@dataclass(frozen=True)
class ColumnSummary:
    name: str
    role: str
    note: str
    missing: float | None = None
    distinct: int | None = None
    statistics: str = ""


@dataclass(frozen=True, repr=False)
class DataSummary:
    name: str
    origin: str
    target: str
    train_rows: int
    test_rows: int
    split: str
    split_purpose: str
    frame: pd.DataFrame  # a sample of the training rows, indexed by position in the training set
    columns: list[ColumnSummary]
    numeric_columns: list[str]  # by descending absolute rank correlation with the target
    category: str | None  # the low-cardinality column that explains the most variance of the target
    correlations: pd.DataFrame
    findings: list[str]
    includes_rows: bool = True  # whether a page may show individual rows and their values


def summarize_data(data: Dataset, split: Split, includes_rows: bool = True) -> DataSummary:
    training_set, target = split.train, data.target.name
    sample_size = int(np.clip(_SUMMARY_CELLS // len(training_set.values), 1_000, SUMMARY_ROWS))
    rows = subsample(sample_size, np.arange(len(training_set.y)))
    frame = pd.DataFrame(take_rows(training_set.values, rows), index=rows)
    numeric_names = [
        column.name for column in training_set.features if column.role == "number" and frame[column.name].nunique() > 1
    ]
    rank_correlations = frame[numeric_names].rank().corrwith(frame[target].rank()).abs()
    numeric_columns = rank_correlations.sort_values(ascending=False, kind="stable").index.tolist()
    categorical_names = [
        column.name
        for column in training_set.features
        if column.role == "category" and frame[column.name].count() > 0.9 * len(frame)
    ]
    low_cardinality_names = [name for name in categorical_names if 1 < frame[name].nunique() <= _MAX_CATEGORY_LEVELS]
    return DataSummary(
        name=data.name,
        # Reports are shared, so they must not contain local paths.
        origin=data.table.label if data.origin.startswith("file") else data.origin,
        target=target,
        train_rows=len(training_set.y),
        test_rows=len(split.test_rows),
        split=split.reason,
        split_purpose=_SPLIT_PURPOSES[split.method] if len(split.test_rows) else "",
        frame=frame,
        columns=[
            _summarize_column(column, frame, column is data.target, includes_rows)
            for column in (data.target, *data.columns)
        ],
        numeric_columns=numeric_columns,
        category=max(
            low_cardinality_names, key=lambda name: frame.groupby(name)[target].transform("mean").var(), default=None
        ),
        correlations=frame[[target, *numeric_columns[: MAX_CORRELATED_COLUMNS - 1]]].corr(),
        findings=diagnose_data(training_set, frame, numeric_columns, includes_rows),
        includes_rows=includes_rows,
    )


def redact_warnings(warnings: list[str]) -> list[str]:
    """Return a note that replaces `warnings`, which may quote rows and cells."""
    note = f"Warnings are omitted, since they may quote rows: {len(warnings)} in total. The command's output has them."
    return [note] if warnings else []


def _summarize_column(column: Column, frame: pd.DataFrame, is_target: bool, includes_rows: bool) -> ColumnSummary:
    reason = column.reason if includes_rows else ""  # It may quote a cell.
    if column.role == "unused":
        return ColumnSummary(column.name, column.role, reason)
    values = frame[column.name].dropna()
    if values.empty:
        statistics = ""
    elif column.role == "number":
        separator = get_thousands_separator(values.to_numpy())
        minimum, median, maximum, mean = (
            format_number(value, separator=separator) for value in (*np.quantile(values, [0, 0.5, 1]), values.mean())
        )
        quantiles = f"{minimum} to {maximum}; median {median}, " if includes_rows else ""
        statistics = f"{quantiles}mean {mean}, SD {format_number(values.std())}"
    elif column.role == "date":
        date_format = "%Y-%m-%d" if includes_rows else "%Y"
        statistics = f"{values.min():{date_format}} to {values.max():{date_format}}"
    else:
        frequencies = values.value_counts(normalize=True).head(3 if column.role == "category" else 1)
        frequencies = frequencies if includes_rows else frequencies[frequencies >= MIN_DISCLOSED_ROWS / len(values)]
        statistics = ", ".join(f"{value[:40]} ({fraction:.0%})" for value, fraction in frequencies.items())
    role, note = ("target", "") if is_target else (column.role, reason)
    return ColumnSummary(column.name, role, note, 1 - len(values) / len(frame), values.nunique(), statistics)
