"""Plots of the monotone constraints, and of actual against expected totals."""

import numpy as np
from matplotlib.figure import Figure

from pipeline.evaluation.totals import TotalsSummary
from pipeline.reports import plotting
from pipeline.reports.model_plots import draw_numeric_dependence
from pipeline.reports.model_summary import ModelSummary
from pipeline.reports.plotting import BLUE, GRAY, RED, PlotCollection, create_axes


def draw_constraints(plots: PlotCollection, models: ModelSummary, target: str) -> None:
    for name, curve in models.constraint_curves.items():
        direction = models.constrained.model.features.monotone[name]
        caption = f"Partial dependence on {name}, which is constrained to be {direction}."
        plots.add("constraints", caption, draw_numeric_dependence, curve, name, target)


def draw_totals(plots: PlotCollection, models: ModelSummary) -> None:
    """Add the lift and Lorenz curves of the champion and of the challenger, each to the section `totals-VERSION`."""
    for version, overview in {overview.version: overview for overview in (models.serving, models.challenger)}.items():
        if overview.diagnostics and (totals := overview.diagnostics.totals):
            target, exposure = overview.model.target.name, overview.model.features.exposure
            caption = f"Lift: rows ranked by their predicted rate, in deciles of equal {exposure or 'size'}."
            plots.add(f"totals-{version}", caption, _draw_lift, totals, f"{target} per {exposure or 'row'}")
            caption = f"Lorenz curve of the same ranking. Gini index: {totals.gini:z.3f}; a random ranking has 0."
            plots.add(f"totals-{version}", caption, _draw_lorenz_curve, totals, exposure or "rows", target)


def _draw_lift(totals: TotalsSummary, y_label: str) -> Figure:
    figure, axes = create_axes("decile of the prediction", y_label, top=0.3)
    deciles = [int(decile.label) for decile in totals.by_decile]
    actual, expected = np.array([(d.actual / d.exposure, d.expected / d.exposure) for d in totals.by_decile]).T
    axes.plot(deciles, actual, color=BLUE, marker="o", markersize=3, label="actual")
    axes.plot(deciles, expected, color=RED, linestyle="--", marker="s", markersize=3, label="expected")
    axes.set_xticks(np.arange(1.0, 11))
    plotting.add_legend(axes, marker_scale=1)
    return figure


def _draw_lorenz_curve(totals: TotalsSummary, exposure: str, target: str) -> Figure:
    figure, axes = create_axes(f"cumulative % of {exposure}", f"cumulative % of {target}")
    axes.plot(np.linspace(0, 100, len(totals.lorenz_curve)), 100 * np.array(totals.lorenz_curve), color=BLUE)
    axes.plot([0, 100], [0, 100], color=GRAY, linewidth=1)
    return figure
