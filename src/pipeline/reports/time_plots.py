"""Time series plots: the test period, and the run history of a registered model."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pipeline.data.split import Split
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.reports import plotting
from pipeline.reports.plotting import BLUE, GRAY, GREEN, ORANGE, RED, PlotCollection, create_axes

_MAX_POINTS = 120  # More points would overlap on a phone screen.
_DATE_TICK_COUNT = 3


@dataclass(frozen=True)
class PastRun:
    started: datetime
    challenger_score: float | None  # on its test rows; None if it was evaluated with another metric
    champion_score: float | None  # on the rows that the gate compared
    promoted: bool
    held: bool
    has_manual_champion_change: bool  # whether the champion was changed manually between this run and the next


def aggregate_by_time(times: np.ndarray, held_out: HeldOutRows) -> pd.DataFrame:
    """Return the weighted means of `actual`, `prediction`, `lower` and `upper`, and the `rows`, per bin of `times`."""
    distinct, time_index = np.unique(times, return_inverse=True)
    bin_index = time_index // -(-len(distinct) // _MAX_POINTS)
    weights = np.ones(len(times)) if held_out.targets.weights is None else held_out.targets.weights
    columns = {
        "actual": held_out.targets.y,
        "prediction": held_out.predictions,
        "lower": held_out.lower,
        "upper": held_out.upper,
        "time": times,
    }
    means = {
        name: np.bincount(bin_index, weights * values) / np.bincount(bin_index, weights)
        for name, values in columns.items()
    }
    return pd.DataFrame({**means, "rows": np.bincount(bin_index)}).set_index("time")


def draw_test_period(plots: PlotCollection, held_out: HeldOutRows, split: Split) -> None:
    """Add plots of the actual and predicted values over time, if the test rows follow the training rows."""
    if held_out.side != "test" or split.method not in {"time", "order"}:
        return
    time_axis, target = split.time_axis, split.all_data.target.name
    times = (time_axis.times if time_axis else split.all_data.row_numbers.astype(float))[held_out.rows]
    axis = (time_axis.column, time_axis.is_date) if time_axis else ("row", False)
    starts = [times[split.test_period_indices == period].min() for period in range(1, len(split.test_periods))]
    series = aggregate_by_time(times, held_out)
    refit_note = " From each dotted line on, predictions used all earlier rows." if starts else ""
    caption = f"Actual and predicted values over the test period. {_describe_points(series)}{refit_note}"
    plots.add("time", caption, _draw_time_series, series, target, *axis, starts, key="test_period")
    if len(distinct := np.unique(times)) > 2 * _MAX_POINTS:
        latest = times >= distinct[-_MAX_POINTS]
        latest_series = aggregate_by_time(times[latest], held_out.take(latest))
        plots.add(
            "time",
            f"The end of the test period, in full. {_describe_points(latest_series)}",
            _draw_time_series,
            latest_series,
            target,
            *axis,
            [],
        )


def draw_history(plots: PlotCollection, runs: Sequence[PastRun], metric_label: str) -> None:
    if len(runs) > 1:
        has_manual_change = any(run.has_manual_champion_change for run in runs)
        manual_note = " A dotted line is a manual promotion or rollback." if has_manual_change else ""
        caption = (
            f"The last {len(runs)} runs: each challenger's test {metric_label}, and the gate's decision. "
            f"A dash is the champion at that time, on the test rows that the gate could compare.{manual_note}"
        )
        plots.add("history", caption, _draw_run_scores, runs, metric_label, key="history")


def _describe_points(series: pd.DataFrame) -> str:
    if series["rows"].max() == 1:
        return "The band is the 90% interval."
    return f"A point is the mean of about {series['rows'].mean():,.0f} rows, whose errors partly cancel."


def _draw_time_series(series: pd.DataFrame, target: str, name: str, is_date: bool, starts: list[float]) -> Figure:
    figure, axes = create_axes(name, target, top=0.3)
    if series["rows"].max() == 1:
        axes.fill_between(series.index, series["lower"], series["upper"], color=ORANGE, alpha=0.2, linewidth=0)
    marker = "." if len(series) < _MAX_POINTS / 3 else ""
    axes.plot(series["actual"], color=BLUE, linewidth=1.3, marker=marker, label="actual")
    axes.plot(series["prediction"], color=RED, linewidth=1.3, linestyle="--", label="predicted")
    _draw_dotted_lines(axes, starts)
    if is_date:
        first, last = series.index[[0, -1]]
        positions = np.unique(series.index[(np.linspace(0.1, 0.85, _DATE_TICK_COUNT) * len(series)).astype(int)])
        date_format = "%Y-%m-%d" if last - first >= 2 * _DATE_TICK_COUNT else "%b %d %H:%M"
        axes.set_xticks(positions, pd.to_datetime(positions, unit="D").round("min").strftime(date_format))
    plotting.add_legend(axes)
    return figure


def _draw_run_scores(runs: Sequence[PastRun], metric_label: str) -> Figure:
    figure, axes = create_axes("start of the run (UTC)", f"test {metric_label}", 3.1, bottom=0.7, top=0.5)
    scores = np.array([run.challenger_score for run in runs], float)
    decisions = np.array(["held" if run.held else "promoted" if run.promoted else "not promoted" for run in runs])
    axes.plot(scores, color="#bbbbbb", linewidth=1)
    # A run that was evaluated with another metric still shows its decision, at a score of zero.
    heights = np.nan_to_num(scores)
    for decision, color, marker in (("promoted", GREEN, "^"), ("not promoted", BLUE, "o"), ("held", RED, "X")):
        if len(positions := np.flatnonzero(decisions == decision)):
            axes.plot(positions, heights[positions], marker, color=color, markersize=6, label=decision, clip_on=False)
    if np.isfinite(champions := np.array([run.champion_score for run in runs], float)).any():
        axes.plot(champions, "_", color="black", markersize=9, label="champion")
    _draw_dotted_lines(axes, [index + 0.5 for index, run in enumerate(runs) if run.has_manual_champion_change])
    ticks = [
        int(index) for index in MaxNLocator(3, integer=True).tick_values(0, len(runs) - 1) if 0 <= index < len(runs)
    ]
    axes.set_xticks(ticks, [runs[index].started.strftime("%b %d\n%H:%M") for index in ticks])
    axes.set(xlim=(-0.5, len(runs) - 0.4), ylim=(0, 1.08 * axes.dataLim.ymax))
    plotting.add_legend(axes, column_count=2, marker_scale=1)
    return figure


def _draw_dotted_lines(axes: Axes, positions: list[float]) -> None:
    axes.vlines(positions, 0, 1, transform=axes.get_xaxis_transform(), color=GRAY, linewidth=0.8, linestyle=":")
