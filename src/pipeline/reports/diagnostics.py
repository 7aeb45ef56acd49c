"""Error diagnostics of a run's best model, stored so that later reports can show them while it is champion."""

from pydantic import BaseModel

from pipeline.evaluation.segments import SegmentEstimate
from pipeline.evaluation.totals import TotalsSummary
from pipeline.reports.plotting import Plot


class WorstRow(BaseModel):
    row_number: str
    actual: float
    prediction: float
    cells: dict[str, str]  # formatted, by column


class Diagnostics(BaseModel):
    """The errors of one version on the held-out rows of its own run."""

    version: int
    side: str  # "test" or "out-of-fold"
    row_count: int
    is_weighted: bool
    median_error: str
    split_purpose: str
    cautions: list[str]
    segments: dict[str, list[SegmentEstimate]]
    by_prediction: list[SegmentEstimate]
    worst_rows: list[WorstRow]
    pictures: list[Plot] = []
    totals: TotalsSummary | None = None
    includes_rows: bool = True  # the run's `report_rows`
