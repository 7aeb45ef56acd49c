"""Error, bias and coverage within the groups of rows that a column defines."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.config.settings import Settings
from pipeline.config.types import Role
from pipeline.data.dataset import Dataset
from pipeline.data.schema import Values
from pipeline.data.type_inference import read_typed_column
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.run_result import Segment
from pipeline.metrics.definitions import compute_coverage
from pipeline.metrics.uncertainty import estimate_mean, estimate_score
from pipeline.utils.formatting import format_cell, format_distinct_numbers

_MAX_CATEGORIES = 60
_MAX_UNBINNED_VALUES = 12  # A number or date with more is binned into ranges,
_MIN_ROWS_PER_CODE = 15  # unless it is an integer code, such as a store number, with this many rows per value.
_RANGE_COUNT = 5
_GROUPS_PER_SQUARED_SKEWNESS = 25  # Cochran's rule: with this many, a sample's own standard error is reliable.
_MIN_RELATIVE_WIDTH = 0.1  # of the mean interval width; a bound can reduce a row's width to zero


class SegmentEstimate(Segment):
    """A segment with the sample size of its standard errors."""

    group_count: int


def read_segment_columns(data: Dataset, settings: Settings) -> Values:
    """Return the columns in `segments` and `bands` for all rows of `data`. They need not be features."""
    parsed_values = {data.table.find_column(name): values for name, values in data.values.items()}
    edges = {data.table.require_column(name, "named in `bands`"): edges for name, edges in settings.data.bands.items()}
    names = [data.table.require_column(name, "named in `segments`") for name in settings.data.segments]
    columns = {}
    for name in dict.fromkeys([*names, *edges]):
        values = parsed_values.get(name)
        if values is None or (name in edges and values.dtype.kind != "f"):
            role: Role | None = "number" if name in edges else None
            values = read_typed_column(data.table, name, role, settings.reading.missing)[1]
        columns[str(name)] = assign_bands(values, edges[name]) if name in edges else values
    return columns


def assign_bands(numbers: np.ndarray, edges: Sequence[float]) -> Any:
    """Return the band of each of `numbers` as an ordered `pd.Categorical`. A band includes its lower edge."""
    starts = np.unique(edges)
    texts = format_distinct_numbers(starts)
    labels = [
        f"under {texts[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(texts)),
        f"{texts[-1]} and over",
    ]
    return pd.cut(numbers, [-np.inf, *starts, np.inf], right=False, labels=labels)


def coarsen_values(cells: np.ndarray) -> Any:
    """Return numbers or dates in bands with rounded edges, so that no segment's label is the value of one row."""
    if cells.dtype.kind == "M":
        cells = pd.DatetimeIndex(cells).year.to_numpy(float)
    if cells.dtype.kind != "f" or pd.Series(cells).nunique() <= _MAX_UNBINNED_VALUES:
        return cells
    quantiles = np.nanquantile(cells, np.arange(1, _RANGE_COUNT) / _RANGE_COUNT)
    step = 10 ** np.floor(np.log10(np.ptp(quantiles) / _RANGE_COUNT or np.nanstd(cells)))
    return assign_bands(cells, [float(f"{edge:.12g}") for edge in np.round(quantiles / step) * step])


def compute_segments(cells: np.ndarray, held_out: HeldOutRows) -> list[SegmentEstimate]:
    """Return the metrics of `held_out` per segment of `cells`, a column's values for all rows of the dataset."""
    return compute_masked_segments(iterate_segment_masks(cells[held_out.rows]), held_out)


def compute_masked_segments(masks: Iterable[tuple[str, np.ndarray]], held_out: HeldOutRows) -> list[SegmentEstimate]:
    """Return the metrics of each labeled mask over `held_out` that is not empty."""
    subsets = [(label, held_out.take(rows)) for label, rows in masks if rows.any()]
    segments = [compute_segment(label, subset) for label, subset in subsets]
    return _pool_bias_errors(segments, [subset for _, subset in subsets], np.mean(held_out.upper - held_out.lower))


def compute_segment(label: str, held_out: HeldOutRows) -> SegmentEstimate:
    targets, lower, upper = held_out.targets, held_out.lower, held_out.upper
    error = estimate_score(held_out.predictions, targets)
    bias = estimate_mean(held_out.predictions - targets.y, targets)
    coverage_se = estimate_mean((lower <= targets.y) & (targets.y <= upper), targets).standard_error
    binomial_se = (
        DEFAULT_LEVEL * (1 - DEFAULT_LEVEL) / len(targets)
    ) ** 0.5  # `coverage_se` is 0 if every row is covered.
    return SegmentEstimate(
        label=label,
        group_count=targets.group_count,
        rows=len(targets),
        error=error.value,
        error_se=error.standard_error,
        bias=bias.value,
        bias_se=bias.standard_error,
        coverage=compute_coverage(targets.y, lower, upper, targets.weights),
        coverage_se=None if coverage_se is None else max(coverage_se, binomial_se),
    )


def _pool_bias_errors(
    segments: list[SegmentEstimate], subsets: list[HeldOutRows], mean_width: float
) -> list[SegmentEstimate]:
    """Raise each `bias_se` toward the value that the residuals of all segments imply, as far as they are skewed.

    A small sample of skewed residuals often has no value from the tail. Its mean is then far from zero and its own
    standard error is too small. Interval widths scale the residuals, since segments differ in noise.
    """
    min_width = _MIN_RELATIVE_WIDTH * mean_width or 1.0
    sums = [_sum_by_group(subset, segment.bias, min_width) for segment, subset in zip(segments, subsets, strict=True)]
    terms = [residuals / scales for residuals, scales in sums if len(scales) > 1]
    standardized: np.ndarray = np.concatenate(terms) if terms else np.zeros(1)
    if not (variance := float(np.mean(standardized**2))):
        return segments
    min_group_count = _GROUPS_PER_SQUARED_SKEWNESS * float(np.mean((standardized / variance**0.5) ** 3)) ** 2
    for segment, (_, scales) in zip(segments, sums, strict=True):
        if segment.bias_se is not None:
            missing_variance = max(variance * float(np.sum(scales**2)) - segment.bias_se**2, 0)
            pooled_fraction = min(min_group_count / segment.group_count, 1)
            segment.bias_se = float(np.sqrt(segment.bias_se**2 + pooled_fraction * missing_variance))
    return segments


def _sum_by_group(subset: HeldOutRows, bias: float, min_width: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's term in the weighted mean of the centered residuals, and the scale of that term."""
    targets = subset.targets
    weights = np.ones(len(targets)) if targets.weights is None else targets.weights
    weights, group_index = weights / weights.sum(), np.unique(targets.groups, return_inverse=True)[1]
    scales = weights * np.maximum(subset.upper - subset.lower, min_width)
    residuals = weights * (subset.predictions - targets.y - bias)
    return np.bincount(group_index, residuals), np.sqrt(np.bincount(group_index, scales**2))


def iterate_segment_masks(cells: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the label and the row mask of each segment of `cells`."""
    is_missing = pd.isna(cells)
    if isinstance(cells, pd.Categorical):
        yield from ((band, cells.codes == code) for code, band in enumerate(cells.categories))
    elif cells.dtype.kind == "O":
        codes, categories = pd.factorize(cells)
        frequent_codes = np.argsort(-np.bincount(codes[~is_missing]), kind="stable")[:_MAX_CATEGORIES]
        yield from ((categories[code], codes == code) for code in frequent_codes)
        yield "(other)", ~is_missing & ~np.isin(codes, frequent_codes)
    elif not is_missing.all():
        yield from _iterate_range_masks(cells, np.sort(cells[~is_missing]))
    yield "(blank)", is_missing


def _iterate_range_masks(cells: np.ndarray, sorted_values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    distinct = np.unique(sorted_values)
    is_integer = cells.dtype.kind == "f" and (distinct % 1 == 0).all()
    if len(distinct) <= _MAX_UNBINNED_VALUES or (
        is_integer and len(distinct) <= min(_MAX_CATEGORIES, len(sorted_values) / _MIN_ROWS_PER_CODE)
    ):
        lows = highs = distinct
    else:
        highs = np.unique(sorted_values[np.arange(1, _RANGE_COUNT + 1) * len(sorted_values) // _RANGE_COUNT - 1])
        lows = distinct[np.r_[0, np.searchsorted(distinct, highs[:-1], "right")]]
    edges = np.unique(np.r_[lows, highs])
    texts = dict(
        zip(edges, format_distinct_numbers(edges) if cells.dtype.kind == "f" else map(format_cell, edges), strict=True)
    )
    for low, high in zip(lows, highs, strict=True):
        yield texts[low] if low == high else f"{texts[low]} to {texts[high]}", (low <= cells) & (cells <= high)
