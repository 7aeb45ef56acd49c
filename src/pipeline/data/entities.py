"""Detection of a repeated entity, such as a patient ID, whose effect on the target a model can memorize."""

import shlex

import numpy as np
import pandas as pd

from pipeline.data.row_hashing import hash_rows, splitmix64
from pipeline.data.training_set import TrainingSet

ENTITY_REFIT_COST = 2  # Cross-validation by entity takes about as long as this many fits on all rows.
MIN_ENTITIES = 20
_SAMPLE_ROWS, _MAX_DESIGN_COLUMNS = 20_000, 60
_MIN_REPEATED_FRACTION = 0.2  # of the rows, which repeat the entity of another row
_MIN_CORRELATION, _MIN_Z_SCORE = 0.2, 4.0
_MIN_NEW_FRACTION = 0.05  # of the latest rows, whose entity has no earlier row
_MIN_EARLIER_TIMES = 3  # A refit on the earlier rows needs forward folds.
LATEST_FRACTION = 0.25


def hash_entities(values: np.ndarray) -> np.ndarray:
    return hash_rows({"entity": values})


def format_group_option(column: str) -> str:
    return f"`--group {shlex.quote(column)}`"


def find_entity_column(training_set: TrainingSet) -> str | None:
    """Return the category or integer column whose rows share most of a linear fit's residual, if any does."""
    rows = np.flatnonzero(~pd.Index(training_set.groups).duplicated())  # Copies of a row are no repeated entity.
    sample_fraction = min(_SAMPLE_ROWS / len(rows), 1.0)
    sample = training_set.take(rows[splitmix64(training_set.groups[rows]) / 2.0**64 <= sample_fraction])
    columns = {c.name: pd.Series(sample.values[c.name]) for c in sample.features if c.role in {"number", "category"}}
    min_repeats = _MIN_REPEATED_FRACTION * sample_fraction * len(sample)
    candidates = [
        name
        for name, values in columns.items()
        if (values.dtype.kind != "f" or (values.dropna() % 1 == 0).all())
        and MIN_ENTITIES <= values.nunique() <= values.count() - min_repeats
    ]
    if not candidates:
        return None
    residuals = _compute_residuals(columns, sample.y)
    correlations = {name: _compute_intraclass_correlation(columns[name], residuals) for name in sorted(candidates)}
    name = max(correlations, key=correlations.__getitem__)
    return name if correlations[name] >= _MIN_CORRELATION and _has_new_entities(training_set, name) else None


def _compute_residuals(columns: dict[str, pd.Series], y: np.ndarray) -> pd.Series:
    """Return the residuals of a least-squares fit of the ranks of `y` on the numbers and the small categories."""
    design = [np.ones(len(y))]
    for name in sorted(columns):
        values = columns[name]
        if len(design) >= _MAX_DESIGN_COLUMNS:
            break
        if values.dtype.kind == "f":
            design.append(values.rank(pct=True).fillna(0.5).to_numpy())
        elif values.nunique() < MIN_ENTITIES:
            design += [(values == category).to_numpy(float) for category in values.dropna().unique()]
    x, ranks = np.array(design[: max(len(y) // 10, 1)]).T, pd.Series(y).rank(pct=True)
    return ranks - x @ np.linalg.lstsq(x.T @ x, x.T @ ranks.to_numpy())[0]


def _compute_intraclass_correlation(values: pd.Series, residuals: pd.Series) -> float:
    """Return the fraction of the variance of `residuals` that rows with equal `values` share; 0 if not significant."""
    groups = residuals.groupby(values)
    means, counts = groups.mean(), groups.size()
    degrees_of_freedom = counts.sum() - len(counts)
    within = ((residuals - groups.transform("mean")) ** 2).sum() / degrees_of_freedom
    total = residuals[values.notna()].var()
    if total < 1e-12:
        return 0.0
    correlation = float(1 - within / total)
    if correlation < _MIN_Z_SCORE * np.sqrt(2 * len(counts) / (degrees_of_freedom * counts.sum())):
        return 0.0
    if values.dtype.kind == "f":
        # Adjacent values of a measurement have similar effects, and adjacent IDs do not.
        weights = 1 / (1 / counts + 1 / counts.shift()).iloc[1:]
        roughness = ((means.diff().iloc[1:] ** 2 * weights).sum() - within * len(weights)) / (2 * weights.sum())
        return correlation if roughness > correlation * total / 2 else 0.0
    return correlation


def _has_new_entities(training_set: TrainingSet, name: str) -> bool:
    """Return False for a time axis with a fixed set of entities, whose test periods already match the model's use."""
    if training_set.times is None:
        return True
    is_latest = training_set.times > np.quantile(training_set.times, 1 - LATEST_FRACTION)
    if len(pd.unique(training_set.times[~is_latest])) < _MIN_EARLIER_TIMES:
        return False
    values = pd.Series(training_set.values[name])
    return bool((~values[is_latest].isin(values[~is_latest].unique())).mean() >= _MIN_NEW_FRACTION)
