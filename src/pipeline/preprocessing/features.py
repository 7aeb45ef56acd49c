"""Fitting of the base features on training rows, with feature-engine."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import combinations

import numpy as np
import pandas as pd
from feature_engine.encoding import RareLabelEncoder
from feature_engine.imputation import MeanMedianImputer
from feature_engine.selection import DropCorrelatedFeatures
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from pipeline.config.model_settings import ModelSettings
from pipeline.data.spelling_variants import find_canonical_spellings
from pipeline.data.training_set import TrainingSet, subsample
from pipeline.errors import InputError
from pipeline.model.calendar import CYCLIC_DATE_PARTS
from pipeline.model.encoded import ONE_HOT_LEVELS
from pipeline.model.features import Derivation, Features, Topics, tokenize_words
from pipeline.model.levels import Levels
from pipeline.preprocessing.monotone import resolve_constraints
from pipeline.preprocessing.public_holidays import list_holidays
from pipeline.preprocessing.rules import get_column

_MIN_ROWS_PER_LEVEL = 2
_MAX_LEVELS = 5_000
_MAX_ONE_HOT_COLUMNS = 400  # over all categories; a linear fit's time grows with their square
_MAX_WORDS = 2_000
_TOPIC_COUNT = 16
_SAMPLED_ROWS = 50_000
_DAYS_TO_REPEAT = {
    "day of year": 400,
    "month": 400,
    "days from Easter": 400,
    "day": 60,
    "days to month end": 60,
    "weekday": 7,
}
_MISSING = "\0"  # feature-engine's encoders reject NaN


def fit_features(training_set: TrainingSet, settings: ModelSettings, earlier: Features | None = None) -> Features:
    """Fit the imputation, category levels and text topics of `training_set`, dropping constant features.

    A column with the same frequent categories as in `earlier` keeps their codes.
    """
    values, rows = training_set.values, subsample(_SAMPLED_ROWS, np.arange(len(training_set.y)))
    squared = [get_column(name, training_set, "in `squares`") for name in settings.squares]
    if invalid := [column.name for column in squared if column.role != "number" or column is training_set.target]:
        raise InputError(f"`squares` accepts only numeric features, and {invalid[0]!r} is not one.")
    monotone = resolve_constraints(training_set, settings)
    exposure = settings.exposure and get_column(settings.exposure, training_set, "the `exposure`").name
    _check_exclusive({"squares": [column.name for column in squared], "monotone": monotone, "exposure": [exposure]})
    derivation = Derivation(
        columns=tuple(training_set.features),
        squares=tuple(column.name for column in squared),
        with_blanks=tuple(
            c.name for c in training_set.features if c.role in ("number", "date") and pd.isna(values[c.name]).any()
        ),
        topics={c.name: _fit_topics(values[c.name][rows]) for c in training_set.features if c.role == "text"},
        holidays=list_holidays(settings.holidays, training_set) if settings.holidays else None,
        series_dates=training_set.series.time_columns if training_set.series else (),
    )
    derived = list(derivation.derive(values))
    ranges = np.array([(np.fmin.reduce(numbers), np.fmax.reduce(numbers)) for _, numbers in derived]).reshape(-1, 2)
    excluded = _find_unrepeated_date_parts(training_set) | _get_cyclic_date_parts(training_set, monotone) | {exposure}
    varying = np.flatnonzero(
        (ranges[:, 1] > ranges[:, 0]) & np.array([name not in excluded for name, _ in derived], bool)
    )
    numbers = pd.DataFrame({str(index): derived[index][1][rows] for index in varying})
    with warnings.catch_warnings(action="ignore"):  # feature-engine triggers pandas' deprecation warnings.
        medians = _fit_medians(numbers, settings.drop_collinear)
        levels = {
            column.name: _fit_levels(values[column.name], earlier.levels.get(column.name) if earlier else None)
            for column in training_set.features
            if column.role == "category"
        }
    kept = np.array([int(index) for index in medians], int)
    if not len(kept) and not any(fitted.frequent for fitted in levels.values()):
        raise InputError("No feature varies among the training rows: every feature column is constant or missing.")
    kept_medians = np.array(list(medians.values()), float)
    return Features(
        derivation=derivation,
        kept=kept,
        names=[derived[index][0] for index in kept],
        medians=np.where(np.isnan(kept_medians), ranges[kept, 0], kept_medians),
        lowest=ranges[kept, 0],
        highest=ranges[kept, 1],
        levels=levels,
        one_hot_levels=_get_one_hot_limit([len(fitted.frequent) for fitted in levels.values()]),
        monotone=monotone,
        exposure=exposure or None,
    )


def _check_exclusive(columns_by_setting: Mapping[str, Collection[str | None]]) -> None:
    """Raise `InputError` if two of the settings name the same column."""
    for (first, first_columns), (second, second_columns) in combinations(columns_by_setting.items(), 2):
        if shared := [name for name in first_columns if name in second_columns]:
            raise InputError(f"{shared[0]!r} cannot be in both `{first}` and `{second}`. Remove it from one of them.")


def _get_cyclic_date_parts(training_set: TrainingSet, names: Collection[str]) -> set[str]:
    """Return the calendar features of the date columns in `names` that are not monotone in the date."""
    dates = [column.name for column in training_set.features if column.role == "date" and column.name in names]
    return {f"{name} ({part})" for name in dates for part in CYCLIC_DATE_PARTS}


def _find_unrepeated_date_parts(training_set: TrainingSet) -> set[str]:
    """Return the date parts whose cycle has not repeated: they duplicate the trend, and wrap around later."""
    dates = {c.name: training_set.values[c.name] for c in training_set.features if c.role == "date"}
    spans = {
        name: (np.fmax.reduce(values) - np.fmin.reduce(values)) / np.timedelta64(1, "D")
        for name, values in dates.items()
    }
    return {f"{name} ({part})" for name, span in spans.items() for part, days in _DAYS_TO_REPEAT.items() if span < days}


def _get_one_hot_limit(counts: list[int]) -> int:
    """Return the maximum number of one-hot columns per category, given the level `counts` of all categories."""
    limits = range(ONE_HOT_LEVELS, 2, -1)
    return next((limit for limit in limits if np.minimum(counts, limit).sum() <= _MAX_ONE_HOT_COLUMNS), 2)


def _fit_medians(numbers: pd.DataFrame, max_correlation: float | None) -> dict[str, float]:
    """Return the median of each column of `numbers`, except those correlated above `max_correlation` with another."""
    if numbers.empty:
        return {}
    imputer = MeanMedianImputer("median", variables=list(numbers)).fit(numbers)
    dropped = []
    if max_correlation and numbers.shape[1] > 1:
        # It keeps the alphabetically first of a group; padding makes that the leftmost.
        padded = imputer.transform(numbers).rename(columns=lambda name: name.zfill(9))
        dropped = DropCorrelatedFeatures(list(padded), threshold=max_correlation).fit(padded).features_to_drop_
    return {name: median for name, median in imputer.imputer_dict_.items() if name.zfill(9) not in dropped}


def _fit_levels(values: np.ndarray, earlier: Levels | None) -> Levels:
    """Return the frequent categories of `values`, with spelling variants mapped to the most frequent one."""
    categories = pd.Series(values, dtype=object).fillna(_MISSING)
    canonical = find_canonical_spellings(categories)
    frame = categories.map(canonical).to_frame("category")
    encoder = RareLabelEncoder(
        tol=min((_MIN_ROWS_PER_LEVEL - 0.5) / len(frame), 1.0),
        n_categories=0,
        max_n_categories=_MAX_LEVELS,
        variables=["category"],
    ).fit(frame)
    frequent = encoder.encoder_dict_["category"]
    earlier_frequent = [_MISSING if category is None else category for category in earlier.frequent] if earlier else []
    frequent = earlier_frequent if set(frequent) == set(earlier_frequent) else frequent
    codes = {category: code for code, category in enumerate(frequent, start=1)}
    return Levels(
        frequent=[None if category == _MISSING else category for category in codes],
        others={category: codes.get(first, 0) for category, first in canonical.items() if category not in codes},
        matching="category",
    )


def _fit_topics(texts: np.ndarray) -> Topics:
    """Return word vectors for `texts`, by latent semantic analysis."""
    documents = [tokenize_words(text) for text in pd.unique(texts[pd.notna(texts)])]
    counts = Counter(word for document in documents for word in document)
    words = [word for word, count in counts.most_common(_MAX_WORDS) if count >= 3]
    if len(words) <= _TOPIC_COUNT:
        return Topics(words=words, vectors=np.eye(len(words)), has_bigrams=True)
    vectorizer = TfidfVectorizer(analyzer=list, vocabulary=words)
    svd = TruncatedSVD(_TOPIC_COUNT, random_state=0).fit(vectorizer.fit_transform(documents))
    return Topics(
        words=words, vectors=(svd.components_.T * vectorizer.idf_[:, None]).astype(np.float16), has_bigrams=True
    )
