"""Plots that compare the distributions of new rows and training rows."""

import numpy as np
from matplotlib.figure import Figure

from pipeline.model.distributions import NEW_CATEGORY
from pipeline.monitoring.drift import DistributionComparison, Drift
from pipeline.reports import plotting
from pipeline.reports.plotting import BLUE, ORANGE, RED, PlotCollection, create_axes, truncate_text
from pipeline.utils.formatting import format_distinct_numbers

_MAX_BARS = 15
_MAX_DISTRIBUTION_PLOTS = 6
_MAX_HIDDEN_FRACTION = 0.005  # of the rows, at each end of the x-axis


def draw_drift(plots: PlotCollection, drift: Drift) -> None:
    if not drift.comparisons:
        return
    largest = dict(list(drift.comparisons.items())[:_MAX_BARS])
    caption = f"The fraction of rows that shifted, in at most {_MAX_BARS} columns. Black lines are the thresholds."
    plots.add("drift", caption, _draw_distances, largest, key="drift")
    for name, comparison in list(largest.items())[:_MAX_DISTRIBUTION_PLOTS]:
        caption = f"{name}, in training and now.{_describe_out_of_range(comparison)}"
        plots.add("drift", caption, _draw_distributions, name, comparison)


def _describe_out_of_range(comparison: DistributionComparison) -> str:
    edges, counts = comparison.training.edges, comparison.counts
    if not (comparison.out_of_range and len(edges)):
        return ""
    minimum, maximum = format_distinct_numbers([comparison.out_of_range[0][0], comparison.out_of_range[-1][0]])
    below = f" Rows below the training range: {counts[0]:,}, down to {minimum}." if counts[0] else ""
    return below + (f" Rows above the training range: {counts[-2]:,}, up to {maximum}." if counts[-2] else "")


def compute_cumulative_fractions(comparison: DistributionComparison) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ascending values that span both samples, and the fractions of training and new rows up to each."""
    edges, counts = comparison.training.edges, comparison.counts
    outside_values, outside_counts = np.reshape(comparison.out_of_range, (-1, 2)).T
    # The rows between two edges are added at the upper edge.
    inside_counts = np.diff((counts.cumsum() - counts[0])[1:-1:2], prepend=0)
    training_fractions = np.diff(comparison.training.shares.cumsum()[1:-1:2], prepend=0)
    values = np.r_[edges, outside_values]
    order = np.argsort(values, kind="stable")
    training = np.r_[training_fractions, np.zeros(len(outside_values))][order].cumsum()
    return values[order], training, np.r_[inside_counts, outside_counts][order].cumsum() / counts.sum()


def _draw_distances(comparisons: dict[str, DistributionComparison]) -> Figure:
    distances = [comparison.distance for comparison in comparisons.values()]
    thresholds = [comparison.threshold for comparison in comparisons.values()]
    colors = [RED if comparison.drifted else BLUE for comparison in comparisons.values()]
    figure = plotting.draw_bars(list(comparisons), distances, "distance from training", "column", color=colors)
    figure.axes[0].plot(thresholds, range(len(thresholds)), "k|", markersize=11)
    return figure


def _draw_distributions(name: str, comparison: DistributionComparison) -> Figure:
    training, current_percentages = comparison.training, 100 * comparison.counts / comparison.counts.sum()
    if training.labels is None and len(training.edges) + len(comparison.out_of_range) <= 1:
        # A date column is compared by its missing values only.
        missing = [100 * training.shares[-1], current_percentages[-1]]
        figure = plotting.draw_bars(["training", "now"], missing, f"{name}: % missing", "", color=[BLUE, ORANGE])
        figure.axes[0].set_xlim(0, 100)
        return figure
    if training.labels is None:
        figure, axes = create_axes(name, "rows up to this value (%)", top=0.3)
        values, training_fractions, current_fractions = compute_cumulative_fractions(comparison)
        # A few extreme values would compress both curves into a vertical line.
        is_shown = (current_fractions >= _MAX_HIDDEN_FRACTION) & (
            np.r_[0, current_fractions[:-1]] <= current_fractions[-1:] - _MAX_HIDDEN_FRACTION
        )
        is_shown |= np.isin(values, training.edges)
        for fractions, color, style, label in (
            (training_fractions, BLUE, "-", "training"),
            (current_fractions, ORANGE, "--", "now"),
        ):
            # Outside the training range the curves are steps, so that they stay flat across a gap between the samples.
            starts = np.where(np.isin(values, training.edges[1:]), fractions, np.r_[0, fractions[:-1]])
            heights = 100 * np.c_[starts, fractions][is_shown].ravel()
            axes.plot(values[is_shown].repeat(2), heights, style, color=color, label=label)
    else:
        labels = [*("(new)" if label == NEW_CATEGORY else label for label in training.labels), "(other)", "(blank)"]
        figure = plotting.draw_bars(
            labels, 100 * training.shares, "rows (%)", truncate_text(name, 16), label="training"
        )
        axes = figure.axes[0]
        axes.plot(current_percentages, range(len(labels)), "D", color=ORANGE, markersize=4, label="now")
        box = axes.get_position()
        axes.set_position((box.x0, box.y0, box.width, box.height - 0.15 / figure.get_figheight()))
    plotting.add_legend(axes)
    return figure
