"""Detection of the noise columns of a wide table. Trees ignore them, but networks overfit them."""

from dataclasses import replace

import numpy as np

from pipeline.preprocessing.derived.base import FeatureRanking, Importances
from pipeline.preprocessing.prepared import Prepared

_MIN_COLUMNS = 40  # Networks tolerate fewer noise columns.
_SHADOW_COUNT = 50  # shuffled copies of columns, which measure the importance that noise can reach
_MARGIN = 2.0  # times the top shadow's importance; noise columns outnumber shadows, so some would exceed it
_STANDARD_ERRORS = 4.0  # of a correlation, which noise reaches in about one column of 15,000
_MIN_NOISE_FRACTION = 0.6  # With less, the weak columns are more likely to be small effects than noise.


def find_noise_columns(prepared: Prepared, compute_importances: Importances) -> Prepared:
    """Record the columns that neither correlate with the target nor are more important than shuffled copies."""
    features = prepared.data.features
    names = [*features.names, *features.levels]
    if len(names) < _MIN_COLUMNS:
        return prepared
    examples = FeatureRanking(prepared, compute_importances).examples
    x, random = examples.x.select_base_features(), np.random.default_rng(prepared.settings.seed)
    numeric_count, shuffled = x.numbers.shape[1], random.permutation(len(x))
    copied = np.sort(random.permutation(len(names))[:_SHADOW_COUNT])
    categories = copied[copied >= numeric_count] - numeric_count
    with_shadows = replace(
        x,
        numbers=np.hstack([x.numbers, x.numbers[np.ix_(shuffled, copied[copied < numeric_count])]]),
        codes=np.hstack([x.codes, x.codes[np.ix_(shuffled, categories)]]),
        levels=(*x.levels, *(x.levels[category] for category in categories)),
    )
    importances = compute_importances(replace(examples, x=with_shadows), prepared.settings.seed)
    original = np.r_[:numeric_count, with_shadows.numbers.shape[1] + np.arange(len(x.levels))]
    is_informative = importances[original] > _MARGIN * np.delete(importances, original).max()
    is_informative[:numeric_count] |= (
        np.abs(_compute_correlations(x.numbers, examples.y)) > _STANDARD_ERRORS / len(x) ** 0.5
    )
    if not is_informative.any() or is_informative.mean() > 1 - _MIN_NOISE_FRACTION:
        return prepared
    return prepared.with_choices(noise_columns=frozenset(np.array(names, object)[~is_informative]))


def _compute_correlations(numbers: np.ndarray, y: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # A constant column has no correlation.
        return np.nan_to_num((y - y.mean()) @ (numbers - numbers.mean(axis=0)) / len(y) / y.std() / numbers.std(axis=0))
