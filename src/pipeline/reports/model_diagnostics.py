"""Statistical checks of a run's best model. Each check returns its limitations as sentences for the report."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import special

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.data.split import Split
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.segments import SegmentEstimate, compute_segment
from pipeline.metrics.definitions import Metric, compute_weighted_quantile
from pipeline.metrics.uncertainty import Estimate
from pipeline.utils.formatting import format_cell, format_number

_Z_THRESHOLD = 3.0  # standard errors; with this many comparisons, 2 would give false positives
_MIN_ROWS = 20
_MAX_RELATIVE_STANDARD_ERROR = 0.1
_MIN_TAIL_COVERAGE = 0.8
_MAX_SEGMENTS = 3


def diagnose_model(
    held_out: HeldOutRows, split: Split, cv: Estimate, segments: Mapping[str, list[SegmentEstimate]]
) -> list[str]:
    """Return the limitations that `held_out` and `segments` show. `cv` is the cross-validated score."""
    if np.allclose(held_out.predictions, held_out.targets.y, rtol=1e-9, atol=0):  # Only rounding error is left.
        return [_describe_validity(split)]
    overall, metric = compute_segment("", held_out), held_out.targets.metric
    return [
        *([f"Over all {held_out.side} rows, {finding}."] if (finding := diagnose_segment(overall, metric)) else []),
        *_check_segments(segments, metric),
        *_check_precision(overall, cv, held_out),
        *_check_upper_tail(held_out),
        _describe_validity(split),
    ]


def diagnose_segment(segment: SegmentEstimate, metric: Metric) -> str:
    """Return a description of the significant bias or undercoverage of `segment`, or "" if it has neither."""
    if segment.rows < _MIN_ROWS or segment.bias_se is None or segment.coverage_se is None:
        return ""
    findings = []
    critical_value = special.stdtrit(segment.group_count - 1, special.ndtr(_Z_THRESHOLD))  # Student's t
    if metric.estimates_mean and abs(segment.bias) > critical_value * segment.bias_se > 0:
        direction = "high" if segment.bias > 0 else "low"
        findings.append(f"predictions are too {direction} by {format_number(abs(segment.bias))} on average")
    if segment.coverage < DEFAULT_LEVEL - critical_value * segment.coverage_se:
        findings.append(f"the 90% intervals cover only {segment.coverage:.0%}")
    return " and ".join(findings)


def _check_segments(segments: Mapping[str, list[SegmentEstimate]], metric: Metric) -> Iterator[str]:
    """Yield a sentence for each of the flagged `segments`, by descending error, up to `_MAX_SEGMENTS`."""
    flagged = [
        (column, segment, finding)
        for column, estimates in segments.items()
        for segment in estimates
        if (finding := diagnose_segment(segment, metric))
    ]
    for column, segment, finding in sorted(flagged, key=lambda entry: -entry[1].error)[:_MAX_SEGMENTS]:
        yield f"Where {column!r} is {format_cell(segment.label)!r} ({segment.rows:,} rows), {finding}."
    if len(flagged) > _MAX_SEGMENTS:
        yield f"In all, {len(flagged)} segments have significant bias or low coverage. They are shaded below."


def _check_precision(overall: SegmentEstimate, cv: Estimate, held_out: HeldOutRows) -> Iterator[str]:
    label, standard_error = held_out.targets.metric.label, overall.error_se
    if standard_error is None:
        yield f"The {held_out.side} rows form too few independent groups to estimate standard errors."
        return
    if standard_error > _MAX_RELATIVE_STANDARD_ERROR * overall.error:
        yield (
            f"The {held_out.side} {label} is imprecise: another sample of {overall.rows:,} rows could change it by "
            f"{2 * standard_error / overall.error:.0%}."
        )
    if cv.standard_error and abs(overall.error - cv.value) > 2 * np.hypot(standard_error, cv.standard_error):
        yield (
            f"The cross-validated and test {label} differ significantly: {format_number(cv.value)} against "
            f"{format_number(overall.error)}. Cross-validation trains on fewer rows, and evaluates on different rows."
        )


def _check_upper_tail(held_out: HeldOutRows) -> Iterator[str]:
    targets = held_out.targets
    threshold = compute_weighted_quantile(targets.y, 0.9, targets.weights)
    if (is_tail := targets.y > threshold).sum() >= _MIN_ROWS:
        tail = compute_segment("", held_out.take(is_tail))
        if tail.coverage < _MIN_TAIL_COVERAGE and tail.bias < 0:
            yield (
                f"The highest values are underpredicted: where the actual value was above {format_number(threshold)}, "
                f"predictions were too low by {format_number(-tail.bias)} on average, and the intervals covered "
                f"{tail.coverage:.0%} of the rows."
            )


def _describe_validity(split: Split) -> str:
    if split.time_axis and np.isfinite(split.all_data.horizon):
        horizon = split.time_axis.horizon_text
        return f"The metrics are valid for up to {horizon} after the last row. Retrain at least that often."
    if split.time_axis:
        return "The metrics apply to rows that follow the training rows as closely as the held-out rows do."
    if split.method == "group":
        return "The metrics apply to new groups like those in this table."
    return "The metrics apply to rows like those in this table, and may not apply once the data has drifted."
