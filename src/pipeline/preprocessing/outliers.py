"""Outlier removal: the user's rules, and filters that flag training rows by their features."""

from dataclasses import replace
from typing import get_args

import numpy as np
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler

from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import Filter
from pipeline.data.training_set import subsample
from pipeline.errors import InputError
from pipeline.model.encoded import Encoded
from pipeline.preprocessing.cleaning import try_step
from pipeline.preprocessing.prepared import CleaningStep, Prepared
from pipeline.preprocessing.proxy_cv import MIN_FIT_ROWS, ProxyCrossValidation, ProxyModels, RequiredGain
from pipeline.preprocessing.rules import mask_rule_violations
from pipeline.utils.execution import Deadline, Resources

# The proxy models gain from removed rows more easily than the final models do, so a filter needs a large gain.
_REQUIRED_GAIN = RequiredGain(gain=0.03, standard_errors=2.0)
_LOF_REFERENCE_ROWS = 10_000  # Comparing every row with every other would be quadratic.
_LOF_NEIGHBORS = 20
_BATCH_ROWS = 100_000


def remove_outliers(prepared: Prepared, proxy_models: ProxyModels, resources: Resources) -> Prepared:
    """Apply the rules and the forced filters; on "auto", each filter that improves the score of `proxy_models`.

    No filter is tried on time series, where it would remove holidays and other real events from the history.
    """
    settings, proxy = prepared.settings, ProxyCrossValidation.from_prepared(prepared, proxy_models)
    deadline = resources.allocate_fraction(0.1).deadline
    for rule in settings.rules:
        violations = mask_rule_violations(rule, prepared.data.training_set)
        prepared = _try_filter(prepared, proxy, rule, violations, deadline, forced=True)
    if not isinstance(settings.outliers, str):
        for method in settings.outliers:
            prepared = _try_filter(
                prepared, proxy, method, _flag_outliers_in_all_rows(method, prepared), deadline, forced=True
            )
    elif settings.outliers == "auto" and deadline.remaining_seconds and not prepared.data.training_set.series:
        prepared = _try_optional_filter(prepared, proxy, "iqr", deadline)
        if settings.budget.evaluates_lof:
            prepared = _try_optional_filter(prepared, proxy, "lof", deadline)
    return prepared


def reapply_filters(prepared: Prepared) -> Prepared:
    """Apply the rules and filters that `prepared.choices` kept on other rows, with no new trial."""
    for step in prepared.choices.steps:
        if step.name in prepared.settings.rules:
            prepared = prepared.exclude_rows(mask_rule_violations(step.name, prepared.data.training_set))
        elif step.kept and step.name in get_args(Filter):
            prepared = prepared.exclude_rows(_flag_outliers_in_all_rows(step.name, prepared))  # type: ignore[arg-type]
    return prepared


def flag_outliers(method: Filter, rows: Encoded, settings: ModelSettings) -> np.ndarray:
    """Return a mask of the `rows` that the filter `method` flags."""
    if method == "iqr":
        return _flag_by_iqr(rows.numbers, settings.iqr_factor)
    return _flag_by_lof(rows, settings.contamination)


def _flag_outliers_in_all_rows(method: Filter, prepared: Prepared) -> np.ndarray:
    return flag_outliers(method, prepared.data.encoded, prepared.settings)


def _try_optional_filter(
    prepared: Prepared, proxy: ProxyCrossValidation, method: Filter, deadline: Deadline
) -> Prepared:
    """Try `method` on `proxy.rows`, and apply it to the other rows only if it is kept."""
    flagged = np.zeros_like(prepared.data.removed)
    flagged[proxy.rows] = flag_outliers(method, prepared.data.encoded.take(proxy.rows), prepared.settings)
    tried = _try_filter(prepared, proxy, method, flagged, deadline, forced=False)
    if not tried.choices.steps[-1].kept or len(proxy.rows) == len(flagged):
        return tried
    flagged = _flag_outliers_in_all_rows(method, prepared)
    step = replace(tried.choices.steps[-1], flagged_rows=int(flagged.sum()))
    return prepared.exclude_rows(flagged).with_step(step)


def _try_filter(
    before: Prepared, proxy: ProxyCrossValidation, name: str, flagged: np.ndarray, deadline: Deadline, *, forced: bool
) -> Prepared:
    """Remove the `flagged` rows if that is `forced` or improves the proxy score, and record the step."""
    after = before.exclude_rows(flagged)
    step = CleaningStep(name, kept=False, forced=forced, flagged_rows=int(flagged.sum()))
    if forced and len(after.data.kept) < MIN_FIT_ROWS:
        raise InputError(
            f"The filter {name!r} leaves {len(after.data.kept)} training rows; at least {MIN_FIT_ROWS} are required. "
            "An entry of `rules` selects the rows to keep, not the rows to remove."
        )
    return try_step(before, after, step, proxy, _REQUIRED_GAIN, deadline)


def _flag_by_iqr(numbers: np.ndarray, factor: float) -> np.ndarray:
    """Return a mask of the rows with a value more than `factor` interquartile ranges outside the quartiles."""
    flagged = np.zeros(len(numbers), bool)
    for column in numbers.T:
        low, high = np.quantile(column, [0.25, 0.75])
        outside = (column < low - factor * (high - low)) | (column > high + factor * (high - low))
        # In a nearly constant or heavy-tailed column, values outside the fences are valid data.
        if high > low and outside.mean() < 0.05:
            flagged |= outside
    return flagged


def _flag_by_lof(rows: Encoded, contamination: float) -> np.ndarray:
    """Return a mask of the fraction `contamination` of `rows` with the highest local outlier factor."""
    indices = np.arange(len(rows))
    reference = subsample(_LOF_REFERENCE_ROWS, indices)
    design = rows.take(reference).to_design_matrix()
    scaler = StandardScaler().fit(design)
    detector = LocalOutlierFactor(
        min(_LOF_NEIGHBORS, len(design) - 1), algorithm="brute", contamination=contamination, novelty=True
    ).fit(scaler.transform(design))
    flagged = np.zeros(len(rows), bool)
    flagged[reference] = detector.negative_outlier_factor_ < detector.offset_
    remaining = np.setdiff1d(indices, reference)
    for start in range(0, len(remaining), _BATCH_ROWS):
        batch = remaining[start : start + _BATCH_ROWS]
        flagged[batch] = detector.predict(scaler.transform(rows.take(batch).to_design_matrix())) < 0
    return flagged
