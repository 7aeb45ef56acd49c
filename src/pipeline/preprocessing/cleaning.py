"""The target transform, and the trial that it shares with the outlier filters."""

from dataclasses import replace

import numpy as np

from pipeline.config.types import Transform
from pipeline.data.training_set import subsample
from pipeline.errors import InputError, format_list
from pipeline.preprocessing.prepared import CleaningStep, EncodedData, Prepared
from pipeline.preprocessing.proxy_cv import MIN_FIT_ROWS, PROXY_ROWS, ProxyCrossValidation, RequiredGain
from pipeline.preprocessing.target_scale import compute_skewness, is_outside_domain
from pipeline.utils.execution import Deadline

_MIN_SKEWNESS = 0.75  # Below this, a transform changes too little to be worth a trial.
_REQUIRED_GAIN = RequiredGain(gain=0.01, standard_errors=1.0)


def transform_target(prepared: Prepared, proxy: ProxyCrossValidation, deadline: Deadline) -> Prepared:
    """Apply `target_transform`; on "auto", the transform that suits the target, if it improves the proxy score."""
    requested, data = prepared.settings.target_transform, prepared.data
    if requested == "auto":
        is_logarithmic = prepared.metric.name in {"rmsle", "poisson", "tweedie"}
        skips_trial = is_logarithmic or not deadline.remaining_seconds
        transform = "none" if skips_trial else _propose_transform(data.y[data.kept])
    else:
        transform = requested
        _check_domain(data, transform)
    if transform == "none":
        return prepared
    step = CleaningStep(transform, kept=False, forced=requested != "auto")
    return try_step(prepared, prepared.with_choices(transform=transform), step, proxy, _REQUIRED_GAIN, deadline)


def reapply_transform(prepared: Prepared) -> Prepared:
    """Check that the transform in `prepared.choices`, chosen on other rows, accepts the targets of `prepared.data`."""
    data, transform = prepared.data, prepared.choices.transform
    if prepared.settings.target_transform != "auto":
        _check_domain(data, transform)
    elif is_outside_domain(data.y[data.kept], transform).any():
        return prepared.with_choices(transform="yeo-johnson")  # It accepts zero and negative targets.
    return prepared


def try_step(
    before: Prepared,
    after: Prepared,
    step: CleaningStep,
    proxy: ProxyCrossValidation,
    required_gain: RequiredGain,
    deadline: Deadline,
) -> Prepared:
    """Return `after` if `step` is forced or meets `required_gain`, else `before`; both with `step` recorded."""
    if not deadline.remaining_seconds or len(after.data.kept) < MIN_FIT_ROWS:
        step = replace(step, kept=step.forced)
    else:
        losses_without, losses_with, metric = proxy.compute_losses(before), proxy.compute_losses(after), before.metric
        step = replace(
            step,
            kept=step.forced or required_gain.is_met(losses_without, losses_with, metric),
            score_without=float(metric.aggregate_loss(losses_without.mean())),
            score_with=float(metric.aggregate_loss(losses_with.mean())),
        )
    return (after if step.kept else before).with_step(step)


def _check_domain(data: EncodedData, transform: Transform) -> None:
    training_set = data.training_set
    y = data.y[data.kept]
    if (outside := is_outside_domain(y, transform)).any():
        raise InputError(
            f"The target {training_set.target.name!r} is outside the domain of the {transform} transform in rows "
            f"{format_list(training_set.row_numbers[data.kept[outside]])}: its minimum is {y.min():g}. "
            'Set target_transform = "auto" or "yeo-johnson".'
        )


def _propose_transform(y: np.ndarray) -> Transform:
    """Return the transform that suits the skewness and sign of `y`, or "none" if `y` is nearly symmetric."""
    y = y[subsample(5 * PROXY_ROWS, np.arange(len(y)))] if y.min() > 0 else y
    if abs(compute_skewness(y)) < _MIN_SKEWNESS:
        return "none"
    if y.min() < 0:
        return "yeo-johnson"
    if compute_skewness(y) < 0:
        return "box-cox" if y.min() > 0 else "yeo-johnson"
    return "log" if y.min() > 0 else "log1p"
