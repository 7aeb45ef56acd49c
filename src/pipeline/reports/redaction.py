"""Removal of individual rows from the summaries of a report, for `report_rows = false`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline.evaluation.run_result import RunResult
from pipeline.reports.data_summary import MIN_DISCLOSED_ROWS, DataSummary, redact_warnings
from pipeline.reports.diagnostics import Diagnostics
from pipeline.reports.model_overview import ModelOverview
from pipeline.reports.model_summary import ModelSummary


def redact_run_result(result: RunResult) -> RunResult:
    """Return `result` without its warnings, or the reason for a hold: both may quote rows and cells."""
    reason = "Held for manual review." if result.held else result.reason
    warnings = redact_warnings(result.warnings)
    return result.model_copy(update={"warnings": warnings, "reason": reason, "test_predictions": None})


def redact_model_summary(models: ModelSummary, summary: DataSummary) -> ModelSummary:
    """Return `models` without explained rows, worst rows, small segments and the names of rare categories."""

    def mask_disclosable(column: str, values: pd.Index) -> np.ndarray:
        cells = summary.frame.get(column, pd.Series(dtype=object))
        if cells.dtype.kind != "O":
            return np.ones(len(values), bool)
        return cells.value_counts().reindex(values, fill_value=0).to_numpy() >= MIN_DISCLOSED_ROWS

    dependence = {
        name: curve
        for name, curve in models.interpretation.dependence.items()
        if mask_disclosable(name, curve.index).all()
    }
    linear_columns = [
        column
        if mask_disclosable(column.name, pd.Index([term for term, _ in column.terms])).all()
        else replace(column, terms=[])
        for column in models.linear_columns
    ]
    challenger = _redact_overview(models.challenger)
    assert challenger.diagnostics is not None
    return replace(
        models,
        serving=challenger if models.serving is models.challenger else _redact_overview(models.serving),
        challenger=challenger,
        diagnostics=challenger.diagnostics,
        interpretation=replace(models.interpretation, dependence=dependence, explained_rows=[]),
        linear_columns=linear_columns,
    )


def _redact_overview(overview: ModelOverview) -> ModelOverview:
    """Return `overview` redacted. The segments of a run that included rows are labeled with rows' extreme values."""
    diagnostics = overview.diagnostics
    return replace(
        overview,
        run_result=redact_run_result(overview.run_result) if overview.run_result else None,
        diagnostics=_redact_diagnostics(diagnostics) if diagnostics and not diagnostics.includes_rows else None,
    )


def _redact_diagnostics(diagnostics: Diagnostics) -> Diagnostics:
    redacted = diagnostics.model_copy(update={"worst_rows": []}, deep=True)
    tables: list[list[Any]] = [*redacted.segments.values(), redacted.by_prediction]
    if redacted.totals:
        tables += [*redacted.totals.by_segment.values(), redacted.totals.by_decile]
    for table in tables:
        table[:] = [segment for segment in table if segment.rows >= MIN_DISCLOSED_ROWS]
    return redacted
