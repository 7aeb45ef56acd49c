"""Exploratory data analysis of the training rows."""

from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset
from pipeline.data.quality_checks import check_data_quality
from pipeline.data.split import Split
from pipeline.evaluation.segments import read_segment_columns
from pipeline.reports.data_summary import DataSummary, summarize_data
from pipeline.tasks.report import warn_on_failure
from pipeline.tasks.stage import declare_task


@declare_task("explore")
def explore_data(data: Dataset, split: Split, settings: Settings) -> tuple[DataSummary | None, list[str]]:
    """Return the data summary for the report, if `report` is set, and the data quality warnings."""
    summary, warnings = None, list(check_data_quality(split.train))
    read_segment_columns(data, settings)  # Reject a typo before any fit.
    if settings.operations.report:
        with warn_on_failure("The report", warnings):
            summary = summarize_data(data, split, settings.operations.report_rows)
    return summary, warnings
