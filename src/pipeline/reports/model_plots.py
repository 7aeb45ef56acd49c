"""Plots of the hyperparameter search, the model interpretation and the held-out errors."""

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from pipeline.data.training_set import subsample
from pipeline.estimators.neural.results import SearchResult, TrialRecord
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.reports import plotting
from pipeline.reports.data_summary import DataSummary
from pipeline.reports.interpretation import MAX_IMPORTANT_COLUMNS, Interpretation
from pipeline.reports.model_summary import ModelSummary
from pipeline.reports.plotting import BLUE, GRAY, ORANGE, RED, PlotCollection, create_axes, draw_scatter, truncate_text

_MAX_LOSS_CURVES = 3


def draw_search(plots: PlotCollection, search: SearchResult, metric_label: str) -> None:
    completed = [record for record in search.trials if record.cv_score is not None]
    selected_numbers = {trial.number for trial in search.selected}
    settings = pd.DataFrame(
        [
            {**record.trial.model_dump(exclude={"hidden", "steps"}), "depth": len(record.trial.hidden)}
            for record in completed
        ]
    )
    if len(varied := settings.columns[settings.nunique() > 1]):
        caption = "Each trial's best score against the settings that varied. Squares are the selected trials."
        plots.add("search", caption, _draw_trial_scores, settings[varied], completed, selected_numbers, metric_label)
    caption = "Loss of the selected trials, averaged over the folds: training dashed, validation solid."
    plots.add(
        "search",
        caption,
        _draw_loss_curves,
        [record for record in completed if record.number in selected_numbers][:_MAX_LOSS_CURVES],
    )


def draw_interpretation(plots: PlotCollection, interpretation: Interpretation, target: str) -> None:
    caption = (
        f"Importance: the standard deviation of a row's prediction as one column alone varies. "
        f"At most {MAX_IMPORTANT_COLUMNS} columns."
    )
    importance, x_label = interpretation.importance, f"change in {target}"
    plots.add(
        "interpretation", caption, plotting.draw_bars, importance.index, importance, x_label, "", key="importance"
    )
    for name, curve in interpretation.dependence.items():
        value_count = interpretation.value_counts[name]
        if len(curve) == value_count:
            note = f"All {value_count} sampled values are shown."
        elif curve.index.dtype.kind == "f":
            note = "The curve runs from the 2nd to the 98th percentile."
        else:
            note = f"The {len(curve) // 2} highest and {len(curve) // 2} lowest of {value_count:,} sampled values."
        caption = f"Partial dependence: the mean prediction with {name} set to one value in every row. {note}"
        plots.add("interpretation", caption, _draw_partial_dependence, curve, name, target)


def draw_held_out_plots(plots: PlotCollection, models: ModelSummary, summary: DataSummary) -> None:
    held_out, target = models.held_out, summary.target
    sampling_note = f" A sample of {plotting.MAX_POINTS} rows." if len(held_out.rows) > plotting.MAX_POINTS else ""
    sample = held_out.take(subsample(plotting.MAX_POINTS, np.arange(len(held_out.rows))))
    if models.fitted_curve:
        plots.add(
            "held out", "Training rows, test rows and the fitted model.", _draw_fitted_curve, models, summary, key="fit"
        )
    plots.add(
        "held out", f"Predicted against actual.{sampling_note}", _draw_predictions, sample, target, key="predicted"
    )
    caption = f"Residuals, inside and outside each row's own 90% interval.{sampling_note}"
    plots.add("held out", caption, _draw_residuals, sample, target, key="residuals")


def _draw_trial_scores(
    settings: pd.DataFrame, completed: list[TrialRecord], selected_numbers: set[int], metric_label: str
) -> Figure:
    """Return a strip plot of the trial scores, with one strip per column of `settings` and its values ascending."""
    setting_count = settings.shape[1]
    figure, axes = create_axes(f"cross-validated {metric_label}", "", 0.8 + 0.55 * setting_count, left=1.6)
    scores, is_selected = (
        np.array([record.cv_score for record in completed], float),
        np.array([record.number in selected_numbers for record in completed]),
    )
    ticks: dict[float, str] = {}
    for index, (name, values) in enumerate(settings[settings.columns[::-1]].items()):
        levels = np.sort(values.unique())
        heights = index + 0.2 + 0.6 * np.searchsorted(levels, values) / (len(levels) - 1)
        draw_scatter(axes, scores[~is_selected], heights[~is_selected], BLUE, markersize=4.5, alpha=0.9)
        draw_scatter(axes, scores[is_selected], heights[is_selected], ORANGE, marker="s", markersize=5, alpha=1)
        texts = [level if isinstance(level, str) else f"{level:.2g}" for level in levels]
        ticks |= {index + 0.2: texts[0], index + 0.5: f"{name}         ", index + 0.8: texts[-1]}
    axes.hlines(range(1, setting_count), 0, 1, transform=axes.get_yaxis_transform(), color="#cccccc", linewidth=0.6)
    axes.set_yticks(list(ticks), list(ticks.values()), size=8)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(0, setting_count)
    axes.locator_params(axis="x", nbins=3, min_n_ticks=2)
    return figure


def _draw_loss_curves(records: list[TrialRecord]) -> Figure:
    figure, axes = create_axes("step", "loss, fitted scale", top=0.3)
    for record, color, marker in zip(records, plotting.COLORS, plotting.MARKERS, strict=False):
        axes.plot(record.steps, record.train_loss, color=color, linestyle="--")
        axes.plot(
            record.steps,
            record.validation_loss,
            color=color,
            marker=marker,
            markersize=3,
            label=f"trial {record.number}",
        )
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 100 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plotting.TickFormatter())
        axes.yaxis.set_minor_locator(NullLocator())
    plotting.add_legend(axes)
    return figure


def _draw_fitted_curve(models: ModelSummary, summary: DataSummary) -> Figure:
    assert models.fitted_curve is not None
    test, curve = models.fitted_curve
    figure, axes = create_axes(str(test.name), summary.target, top=0.3)
    draw_scatter(axes, summary.frame[test.name], summary.frame[summary.target], label="training")
    draw_scatter(axes, test.index, test, ORANGE, marker="s", alpha=0.8, label="test")
    axes.plot(curve, color="black", linewidth=1, label=models.challenger.family)
    plotting.add_legend(axes)
    return figure


def _draw_predictions(sample: HeldOutRows, target: str) -> Figure:
    figure, axes = create_axes(f"actual {target}", f"predicted {target}")
    draw_scatter(axes, sample.targets.y, sample.predictions)
    axes.plot(limits := axes.dataLim.intervalx.copy(), limits, color=GRAY, linewidth=1)
    return figure


def _draw_residuals(sample: HeldOutRows, target: str) -> Figure:
    figure, axes = create_axes(f"predicted {target}", "actual minus predicted", top=0.3)
    x, y = sample.predictions, sample.targets.y
    is_covered = (sample.lower <= y) & (y <= sample.upper)
    draw_scatter(axes, x[is_covered], (y - x)[is_covered], label="inside")
    draw_scatter(
        axes, x[~is_covered], (y - x)[~is_covered], RED, marker="x", markeredgewidth=1, alpha=1, label="outside"
    )
    axes.axhline(0, color=GRAY, linewidth=1)
    plotting.add_legend(axes)
    return figure


def _draw_partial_dependence(curve: pd.Series, name: str, target: str) -> Figure:
    if curve.index.dtype.kind != "f":
        curve = curve.sort_values(ascending=False)
        return plotting.draw_bars(curve.index, curve, f"predicted {target}", truncate_text(name, 14))
    return draw_numeric_dependence(curve, name, target)


def draw_numeric_dependence(curve: pd.Series, name: str, target: str) -> Figure:
    """Return a line plot of `curve`, which is indexed by the numbers or dates of the column `name`."""
    figure, axes = create_axes(name, f"predicted {target}", 2.6)
    if curve.index.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.plot(curve.index, curve.to_numpy(), color=BLUE, marker="o", markersize=3)
    return figure
