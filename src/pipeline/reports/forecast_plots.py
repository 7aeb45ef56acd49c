"""Plots of a model of time series: its error by distance, and the history and forecast of a few series."""

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from pipeline.data.schema import Values, take_rows
from pipeline.data.series import read_times
from pipeline.data.split import Split
from pipeline.evaluation.results import Evaluation
from pipeline.model.explanations import Background
from pipeline.model.model import Model
from pipeline.reports import plotting
from pipeline.reports.plotting import BLUE, GRAY, ORANGE, RED, PlotCollection, create_axes

_MAX_DISTANCE_BINS = 8
_MAX_FORECAST_SERIES = 101  # the percentiles by size, of which a few are plotted
_SIZE_QUANTILES = {"The largest series": 1.0, "A typical series": 0.5, "A small series": 0.1}
_PLOTTED_HORIZONS, _MIN_PLOTTED_STEPS = 4, 36


def draw_forecasts(
    plots: PlotCollection, evaluation: Evaluation, split: Split, model: Model, includes_rows: bool
) -> None:
    """Add the plots of `model`, the challenger, to the section "forecast". Series are shown only if `includes_rows`."""
    if (schema := split.all_data.series) is None:
        return
    if schema.horizon_steps > 1:
        label = evaluation.test.metric.label
        caption = f"{label} by the distance from the last known row, on the validation and test rows."
        errors = compute_errors_by_distance(evaluation, schema.horizon_steps)
        plots.add("forecast", caption, _draw_errors, errors, f"steps of {schema.frequency.text} ahead", label)
    assert model.forecast_plan is not None
    if includes_rows and not model.forecast_plan.required_columns:
        values = _build_sampled_horizon(model)
        _add_series_plots(plots, split, model, values, model.predict_interval(values), "the next horizon")
    elif includes_rows and len(rows := split.test_periods[-1]):
        best = evaluation.trained.best
        outputs = np.vstack([evaluation.test_predictions[best], *evaluation.calibrations[best].test_interval])
        values = split.all_data.take(rows).values
        _add_series_plots(plots, split, model, values, outputs[:, -len(rows) :], "the last test period")


def compute_errors_by_distance(evaluation: Evaluation, horizon_steps: int) -> pd.DataFrame:
    """Return the metric of the best model and of the trivial baseline on the held-out rows, by binned distance."""
    trained, series = evaluation.trained, evaluation.trained.prepared.out_of_fold.series
    assert series is not None and evaluation.test_series is not None
    targets = trained.prepared.out_of_fold.targets.concatenate(evaluation.test)
    distances = np.r_[series.distances, evaluation.test_series.distances]
    bins = np.where(distances <= horizon_steps, (distances - 1) * _MAX_DISTANCE_BINS // horizon_steps, -1)
    masks = [bins == index for index in np.unique(bins[bins >= 0])]
    scores = {}
    for name in (trained.best, trained.trivial_baseline):
        predictions = np.r_[trained.get_cv_predictions(name), evaluation.test_predictions[name]]
        scores[name.replace("_", " ")] = [targets.take(mask).score(predictions[mask]) for mask in masks]
    return pd.DataFrame(scores, [distances[mask].mean() for mask in masks])


def _build_sampled_horizon(model: Model) -> Values:
    """Return the next horizon of at most `_MAX_FORECAST_SERIES` series, evenly spaced by their first prediction."""
    plan = model.forecast_plan
    assert plan is not None
    first_step = Background.from_values(take_rows(plan.step_values.values, np.arange(1)))
    by_size = np.argsort(model.predict_values(plan.model_copy(update={"step_values": first_step}).build_values()))
    indices = by_size[np.unique(np.linspace(0, len(by_size) - 1, _MAX_FORECAST_SERIES).round().astype(int))]
    series_values = Background.from_values(take_rows(plan.series_values.values, indices))
    return plan.model_copy(update={"series_values": series_values}).build_values()


def _add_series_plots(
    plots: PlotCollection, split: Split, model: Model, values: Values, outputs: np.ndarray, period_name: str
) -> None:
    """Add a few of the series in `values`, whose (3, rows) `outputs` are the predictions and their intervals."""
    assert model.features.series is not None
    index, table = model.features.series.index, split.all_data
    schema = index.series_schema
    table_series, series = index.locate_rows(table.values).series, index.locate_rows(values).series
    actual = pd.Series(table.y, read_times(schema.time_columns, table.values))
    forecast = pd.DataFrame(outputs.T, read_times(schema.time_columns, values), ["prediction", "lower", "upper"])
    by_size = forecast["prediction"].groupby(series).mean().sort_values().index
    titles = {by_size[round(level * (len(by_size) - 1))]: title for title, level in reversed(_SIZE_QUANTILES.items())}
    for series_index, title in sorted(titles.items(), key=lambda item: -_SIZE_QUANTILES[item[1]]):
        rows = series == series_index
        keys = ", ".join(f"{name} = {values[name][rows][0]}" for name in schema.key_columns)
        history = actual[table_series == series_index].sort_index()
        history = history.tail(max(_PLOTTED_HORIZONS * schema.horizon_steps, _MIN_PLOTTED_STEPS))
        caption = f"{title} ({keys})" if keys else "The series"
        caption += f": its history, and the forecast of {period_name} with its 90% interval."
        plots.add("forecast", caption, _draw_series, history, forecast[rows].sort_index(), table.target.name)


def _draw_errors(errors: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    figure, axes = create_axes(x_label, y_label, top=0.3)
    for (name, scores), color in zip(errors.items(), (RED, GRAY), strict=True):
        axes.plot(scores, color=color, linewidth=1.3, marker=".", label=name)
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    plotting.add_legend(axes)
    return figure


def _draw_series(history: pd.Series, forecast: pd.DataFrame, target: str) -> Figure:
    figure, axes = create_axes("", target, top=0.3)
    if len(forecast) > 1:
        axes.fill_between(forecast.index, forecast["lower"], forecast["upper"], color=ORANGE, alpha=0.25, linewidth=0)
    else:
        axes.vlines(forecast.index, forecast["lower"], forecast["upper"], color=ORANGE, linewidth=4)
    axes.plot(history, color=BLUE, linewidth=1.1, label="actual")
    axes.plot(forecast["prediction"], color=RED, linewidth=1.1, marker="." * (len(forecast) < 15), label="forecast")
    if history.index.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    plotting.add_legend(axes)
    return figure
