"""Self-contained HTML pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pipeline.data.schema import take_rows
from pipeline.data.split import Split
from pipeline.data.training_set import subsample
from pipeline.reports.data_plots import draw_data
from pipeline.reports.data_summary import SUMMARY_ROWS, DataSummary, redact_warnings
from pipeline.reports.plotting import PlotCollection
from pipeline.reports.rendering import render_page

if TYPE_CHECKING:
    from pipeline.evaluation.results import Evaluation
    from pipeline.evaluation.run_result import RunResult
    from pipeline.monitoring.drift import Drift
    from pipeline.reports.model_summary import ModelSummary
    from pipeline.reports.time_plots import PastRun

Images = dict[str, bytes]


def write_data_page(path: Path, summary: DataSummary, warnings: list[str]) -> Images:
    plots = PlotCollection()
    draw_data(plots, summary)
    warnings = warnings if summary.includes_rows else redact_warnings(warnings)
    return _render_page(path, "inspect.html", plots, summary=summary, warnings=warnings)


def write_run_page(
    path: Path,
    summary: DataSummary,
    models: ModelSummary,
    split: Split,
    evaluation: Evaluation,
    run_result: RunResult,
    runs: Sequence[PastRun],
    confidence: float,
) -> Images:
    """Write the report of a training run to `path`, set `models.diagnostics.pictures`, and return the PNG images.

    `runs` are the latest runs of the registered model, and `confidence` is the gate's confidence level.
    """
    # `inspect` must not import torch.
    from pipeline.reports.forecast_plots import draw_forecasts
    from pipeline.reports.model_diagnostics import diagnose_segment
    from pipeline.reports.model_plots import draw_held_out_plots, draw_interpretation, draw_search
    from pipeline.reports.pricing_plots import draw_constraints, draw_totals
    from pipeline.reports.redaction import redact_run_result
    from pipeline.reports.time_plots import draw_history, draw_test_period

    plots, trained = PlotCollection(), evaluation.trained
    prepared = trained.prepared
    removed = subsample(SUMMARY_ROWS, prepared.data.removed.nonzero()[0])
    draw_data(
        plots,
        summary,
        prepared.scale if prepared.choices.transform != "none" else None,
        pd.DataFrame(take_rows(prepared.data.training_set.values, removed), index=removed),
    )
    if trained.search:
        draw_search(plots, trained.search, prepared.metric.label)
    draw_forecasts(plots, evaluation, split, models.challenger.model, summary.includes_rows)
    draw_interpretation(plots, models.interpretation, summary.target)
    draw_constraints(plots, models, summary.target)
    draw_totals(plots, models)
    if summary.includes_rows:
        draw_test_period(plots, models.held_out, split)
        draw_held_out_plots(plots, models, summary)
    else:
        run_result = redact_run_result(run_result)
    draw_history(plots, runs, prepared.metric.label)
    sections, images = plots.render()
    if summary.includes_rows:
        models.diagnostics.pictures = [*sections.get("time", []), *sections["held out"]]
    render_page(
        path,
        "run.html",
        plots=sections,
        run_result=run_result,
        warnings=run_result.warnings,
        summary=summary,
        models=models,
        prepared=prepared,
        search=trained.search,
        schema=split.all_data.series,
        plan=models.challenger.model.forecast_plan,
        metric=prepared.metric,
        confidence=confidence,
        diagnose_segment=diagnose_segment,
    )
    return images


def write_drift_page(path: Path, name: str, version: int, drift: Drift) -> Images:
    from pipeline.reports.drift_plots import draw_drift

    plots = PlotCollection()
    draw_drift(plots, drift)
    return _render_page(path, "monitor.html", plots, name=name, version=version, drift=drift)


def _render_page(path: Path, template: str, plots: PlotCollection, **context: Any) -> Images:
    sections, images = plots.render()
    render_page(path, template, plots=sections, **context)
    return images
