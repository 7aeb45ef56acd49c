"""Plots of the training rows."""

from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from pipeline.data.training_set import subsample
from pipeline.model.target_scale import TargetScale
from pipeline.reports import plotting
from pipeline.reports.data_summary import MAX_CORRELATED_COLUMNS, DataSummary
from pipeline.reports.plotting import PlotCollection, create_axes, draw_scatter, truncate_text

_BIN_COUNT = 30
_PAIR_PLOT_COLUMNS = 4
_PAIR_PLOT_ROWS = 300
_MAX_MISSING_BARS = 15
_MAX_SCATTER_PLOTS = 3
_MIN_CURVE_ROWS = 10


def draw_data(
    plots: PlotCollection, summary: DataSummary, scale: TargetScale | None = None, removed: pd.DataFrame | None = None
) -> None:
    """Add the plots of the training rows to `plots`. `removed` holds the outlier rows, indexed like `summary.frame`."""
    frame, target = summary.frame, summary.target
    plots.add("data", "The target's distribution.", _draw_histogram, frame[target], target, key="target")
    if scale and scale.transform != "none":
        y = frame[target].to_numpy().clip(scale.lowest, scale.highest)
        transformed = scale.forward(y) * scale.spread + scale.centre
        plots.add(
            "data", "The target after its transform.", _draw_histogram, transformed, f"{scale.transform} of {target}"
        )
    missing = pd.Series({c.name: 100 * c.missing for c in summary.columns if c.missing}).sort_values(ascending=False)
    if len(missing := missing.head(_MAX_MISSING_BARS)):
        caption = f"Missing values, in at most {_MAX_MISSING_BARS} columns."
        plots.add("data", caption, plotting.draw_bars, missing.index, missing, "missing (% of rows)", "column")
    if not summary.numeric_columns:
        return
    caption = (
        f"Correlations of the target and its most correlated columns (at most {MAX_CORRELATED_COLUMNS}), in percent."
    )
    plots.add("data", caption, _draw_correlations, summary.correlations)
    if not summary.includes_rows:  # Each point of a scatter plot is a row.
        return
    names, no_rows = _select_pair_columns(summary, removed), frame.iloc[:0]
    kept = frame if removed is None else frame.drop(index=removed.index, errors="ignore")
    sampling_note = f"At most {_PAIR_PLOT_ROWS} sampled rows, and each column's extremes."
    if removed is None or removed.empty:
        plots.add("data", f"Pairs of columns. {sampling_note}", _draw_pair_plot, kept[names], no_rows[names])
    else:
        caption = f"Pairs of columns before cleaning; crosses mark removed rows. {sampling_note}"
        plots.add("data", caption, _draw_pair_plot, kept[names], removed[names])
        plots.add("data", "The same pairs after cleaning.", _draw_pair_plot, kept[names], no_rows[names])
    for name in summary.numeric_columns[:_MAX_SCATTER_PLOTS]:
        grouping = f" per {summary.category}" if summary.category else ""
        caption = (
            f"The target against {name}{grouping}, with quadratic fits. At most {plotting.MAX_POINTS} sampled rows."
        )
        plots.add("data", caption, _draw_target_scatter, kept, name, summary)


def _draw_histogram(values: np.ndarray | pd.Series, name: str) -> Figure:
    figure, axes = create_axes(name, "rows")
    distinct = np.unique(values)
    if 1 < len(distinct) <= 2 * _BIN_COUNT:  # Equal bins would leave gaps between integers.
        midpoints = (distinct[1:] + distinct[:-1]) / 2
        edges = np.r_[2 * distinct[0] - midpoints[0], midpoints, 2 * distinct[-1] - midpoints[-1]]
    else:
        edges = np.histogram_bin_edges(values, _BIN_COUNT)
    axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=plotting.BLUE)
    return figure


def _draw_correlations(correlations: pd.DataFrame) -> Figure:
    count, names = len(correlations), [truncate_text(name, 16) for name in correlations]
    margin = plotting.compute_margin(names) - 0.35
    figure, axes = create_axes("", "", 4.2, left=margin, bottom=margin)
    axes.pcolormesh(correlations.to_numpy(), cmap=colormaps["RdBu"], vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(correlations.to_numpy()):
        if np.isfinite(value):
            color = "white" if abs(value) > 0.6 else "black"
            axes.text(column + 0.5, row + 0.5, f"{100 * value:z.0f}", ha="center", va="center", color=color, size=8)
    axes.set_xticks(np.arange(count) + 0.5, names, rotation=90, size=9)
    axes.set_yticks(np.arange(count) + 0.5, names, size=9)
    axes.invert_yaxis()
    return figure


def _select_pair_columns(summary: DataSummary, removed: pd.DataFrame | None) -> list[str]:
    """Return the most correlated columns, the one in which the `removed` rows deviate most, and the target."""
    names = summary.numeric_columns
    if removed is not None and len(removed):
        numbers = summary.frame[names]
        max_z_scores = ((removed[names] - numbers.mean()).abs() / numbers.std()).max().fillna(0)
        names = [names[0], max_z_scores.idxmax(), *names]
    return [*list(dict.fromkeys(names))[: _PAIR_PLOT_COLUMNS - 1], summary.target]


def _draw_pair_plot(kept: pd.DataFrame, removed: pd.DataFrame) -> Figure:
    """Return a scatter matrix of `kept` and `removed`, drawn on one `Axes`, which is much faster than a grid."""
    figure, axes = create_axes("", "", 4.2, left=0.75, bottom=0.55)
    all_rows, panel_count = pd.concat([kept, removed]), kept.shape[1] - 1
    minimum, span = all_rows.min(), (all_rows.max() - all_rows.min()).replace(0, 1)
    # (x column, y column, x offset, y offset) of each panel
    pairs = [(x, y, x, panel_count - y) for x, y in combinations(range(panel_count + 1), 2)]
    max_removed_points = max(round(_PAIR_PLOT_ROWS * len(removed) / len(all_rows)), 20)
    for rows, max_points, style in (
        (kept, _PAIR_PLOT_ROWS, {}),
        (removed, max_removed_points, {"marker": "x", "markeredgewidth": 1, "alpha": 1}),
    ):
        if len(rows):
            values = (0.06 + 0.82 * (rows - minimum) / span).to_numpy()
            imputed = np.nan_to_num(values, nan=0.5)
            sampled_rows = subsample(max_points, np.arange(len(rows)))
            points = values[np.unique(np.r_[sampled_rows, imputed.argmin(0), imputed.argmax(0)])]
            xs, ys = (np.concatenate([points[:, pair[i]] + pair[i + 2] for pair in pairs]) for i in (0, 1))
            color, size = (plotting.RED, 3.5) if style else (plotting.BLUE, 2.2)
            draw_scatter(axes, xs, ys, color, len(xs), markersize=size, **style)
    borders = [np.array([(0, 0), (0.94, 0), (0.94, 0.94), (0, 0.94)]) + pair[2:] for pair in pairs]
    axes.add_collection(PolyCollection(borders, facecolors="none", edgecolors="#bbbbbb", linewidths=0.6))
    for axis, names in ((axes.xaxis, kept.columns[:-1]), (axes.yaxis, kept.columns[:0:-1])):
        positions, labels = [], []
        for index, name in enumerate(names):
            positions += [index + 0.06 + 0.82 * fraction for fraction in (0.15, 0.85)]
            tick_values = [float(minimum[name] + fraction * span[name]) for fraction in (0.15, 0.85)]
            labels += plotting.format_tick_labels(tick_values, 2)
            is_x = axis is axes.xaxis
            x, y = (index + 0.47, -0.1 * panel_count) if is_x else (-0.17 * panel_count, index + 0.47)
            title = truncate_text(name, 42 // panel_count)
            axes.text(x, y, title, ha="center", va="center", size=9, rotation=0 if is_x else 90)
        axis.set_ticks(positions, labels, size=8)
    axes.set(xlim=(0, panel_count), ylim=(0, panel_count))
    axes.spines[:].set_visible(False)
    return figure


def _draw_target_scatter(frame: pd.DataFrame, name: str, summary: DataSummary) -> Figure:
    figure, axes = create_axes(name, summary.target, 3.1, top=0.45 if summary.category else 0.15)
    frame = frame.dropna(subset=[name])
    for index, (category, rows) in enumerate(frame.groupby(summary.category) if summary.category else [("", frame)]):
        x, y, color = rows[name], rows[summary.target], plotting.COLORS[index]
        max_points = max(plotting.MAX_POINTS * len(rows) // len(frame), 10)
        draw_scatter(
            axes, x, y, color, max_points, marker=plotting.MARKERS[index], label=f" {truncate_text(category, 12)}"
        )
        if x.nunique() > 1 and len(x) >= _MIN_CURVE_ROWS:
            curve = np.polynomial.Polynomial.fit(x, y, min(x.nunique() - 1, 2))
            grid = np.linspace(x.quantile(0.01), x.quantile(0.99), 30)
            axes.plot(grid, curve(grid), color=color, linewidth=2, zorder=3)
    if summary.category:
        plotting.add_legend(axes)
    return figure
