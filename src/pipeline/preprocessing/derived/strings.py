"""Choosing and fitting features of string columns: embedded numbers and n-gram models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from pipeline.model.derived.ngrams import hash_ngrams
from pipeline.model.derived.strings import (
    NUMBERS_PER_STRING,
    NgramModel,
    StringNumber,
    StringNumbers,
    Vocabulary,
    extract_numbers,
)
from pipeline.preprocessing.derived.base import FeatureRanking, FittedTransformer, fit_standardizer, get_feature_indices
from pipeline.preprocessing.derived.cross_fitting import RowSplit, cross_fit
from pipeline.preprocessing.derived.sparse_ridge import SparseRidge
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.winsorize import drop_extreme_values

_MAX_STRING_COLUMNS = 6  # Each costs a pass over its strings whenever rows are scored.
_MIN_LEVELS = 12  # With fewer, a model learns each level's effect without parsing its name.
_LARGE_LEVEL_COUNT = 32  # Without text or a category this large, the sparse model adds nothing to ridge regression.
_MIN_NUMBER_FRACTION = 0.3
_MIN_DISTINCT_NUMBERS = 3
_LONG_TEXT_LENGTH = 45  # mean characters; longer texts are read as words only
_MAX_NGRAMS = 30_000  # of a column, the most frequent
_LINEAR_NUMBERS = 24
_NUMBER_SCALE = 0.3  # Full-sized dense columns would slow the conjugate gradients.
_LEVEL_SCALE = 0.5  # A level is penalized more than a string's n-grams, which similar categories share.
_PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)
_INNER_FOLDS = 4
_FITS_PER_BATCH = 32  # Each holds a few numbers for every row and every n-gram.


def _get_string_columns(ranking: FeatureRanking) -> list[str]:
    """Return the text columns, then the high-cardinality categories in order of importance."""
    features = ranking.prepared.data.features
    texts = [column.name for column in features.columns if column.role == "text"]
    large = {name for name, levels in features.levels.items() if levels.count >= _MIN_LEVELS}
    large -= ranking.prepared.choices.noise_columns
    return [*texts, *(name for name in (ranking.importances if large else ()) if name in large)][:_MAX_STRING_COLUMNS]


@dataclass(frozen=True)
class StringNumbersSpec:
    sources: tuple[tuple[str, int], ...]  # a column, and the ordinal of a number within its strings

    def fit(self, prepared: Prepared) -> FittedTransformer | None:
        values, numbers = prepared.data.training_set.values, []
        for column, ordinal in self.sources:
            extracted = extract_numbers(values[column])[:, ordinal]
            if len(present := extracted[~np.isnan(extracted)]):
                low, median, high = np.quantile(drop_extreme_values(present), [0.005, 0.5, 0.995])
                absent = low - (median - low or 1.0) / 10  # just below the rest, where a tree can split it off
                numbers.append(StringNumber(column=column, place=ordinal, absent=absent, lowest=low, highest=high))
        transformer = StringNumbers(names=[f"{n.column} (number {n.place + 1})" for n in numbers], numbers=numbers)
        return FittedTransformer(transformer, transformer.derive(values, prepared.data.encoded)) if numbers else None


def choose_string_numbers(ranking: FeatureRanking) -> StringNumbersSpec | None:
    """Choose the first and second number of each string column in which they occur often."""
    sources = []
    for column in _get_string_columns(ranking):
        extracted = extract_numbers(ranking.prepared.data.training_set.values[column][ranking.rows])
        for ordinal in range(NUMBERS_PER_STRING):
            present = extracted[~np.isnan(extracted[:, ordinal]), ordinal]
            if len(present) >= _MIN_NUMBER_FRACTION * len(extracted) and len(set(present)) >= _MIN_DISTINCT_NUMBERS:
                sources.append((column, ordinal))
    return StringNumbersSpec(tuple(sources)) if sources else None


@dataclass(frozen=True)
class NgramSpec:
    columns: tuple[str, ...]
    numbers: tuple[str, ...]
    penalty: float

    def fit(self, prepared: Prepared) -> FittedTransformer:
        problem = _SparseProblem(self, prepared)
        transformer = problem.build_transformer()
        return FittedTransformer(
            transformer, *cross_fit(problem.compute_features, len(transformer.names), prepared, _INNER_FOLDS)
        )


def choose_ngrams(ranking: FeatureRanking) -> NgramSpec | None:
    """Choose the inputs and penalty of the n-gram model, or None if there is no text or large category."""
    prepared = ranking.prepared
    has_text = any(column.role == "text" for column in prepared.data.features.columns)
    if not has_text and all(levels.count < _LARGE_LEVEL_COUNT for levels in prepared.data.features.levels.values()):
        return None
    spec = NgramSpec(
        tuple(_get_string_columns(ranking)), tuple(ranking.get_top_numeric_features(_LINEAR_NUMBERS)), _PENALTIES[0]
    )
    return replace(spec, penalty=_SparseProblem(spec, prepared).ridge.select_penalty(_PENALTIES))


class _SparseProblem:
    """The sparse design matrix of a training set: n-grams, then levels, then numbers."""

    def __init__(self, spec: NgramSpec, prepared: Prepared) -> None:
        data, noise_columns = prepared.data, prepared.choices.noise_columns
        self.penalty, self.kept, rows = spec.penalty, data.kept, data.encoded
        vectorized = [_fit_tf_idf(column, data.training_set.values[column]) for column in spec.columns]
        self.vocabularies = [vocabulary for vocabulary, _ in filter(None, vectorized)]
        self.standardizer = fit_standardizer(rows.numbers, get_feature_indices(spec.numbers, data.features))
        self.level_scales = [0.0 if name in noise_columns else _LEVEL_SCALE for name in data.features.levels]
        self.blocks = [
            *(matrix for _, matrix in filter(None, vectorized)),
            *map(_encode_one_hot, rows.codes.T, rows.levels, self.level_scales, strict=True),
            sparse.csr_array(self.standardizer.transform_clipped(rows.numbers) * _NUMBER_SCALE),
        ]
        self.ridge = SparseRidge(self.blocks, prepared)

    def compute_features(self, splits: Sequence[RowSplit]) -> list[np.ndarray]:
        """Return, for each split, the model's output and each string column's term for the query rows."""
        features, count = [], len(self.vocabularies)
        for start in range(0, len(splits), _FITS_PER_BATCH):
            batch = splits[start : start + _FITS_PER_BATCH]
            fits = self.ridge.fit([train_rows for train_rows, _ in batch], self.penalty)
            for index, (_, query_rows) in enumerate(batch):
                terms = [self.blocks[i][query_rows] @ fits.coefficients[i][:, index] for i in range(count)]
                features.append(np.array([fits.outputs[query_rows, index], *terms]).T)
        return features

    def build_transformer(self) -> NgramModel:
        """Return the n-gram model fitted on all kept rows."""
        fit, count = self.ridge.fit([self.kept], self.penalty), len(self.vocabularies)
        *by_block, numeric_coefficients = (coefficients[:, 0] for coefficients in fit.coefficients)
        return NgramModel(
            names=["n-gram model", *(f"{vocabulary.column} (n-grams)" for vocabulary in self.vocabularies)],
            vocabularies=self.vocabularies,
            of_ngrams=[coefficients.astype(np.float32) for coefficients in by_block[:count]],
            of_levels=[
                (coefficients * scale).astype(np.float32)
                for coefficients, scale in zip(by_block[count:], self.level_scales, strict=True)
            ],
            standardiser=self.standardizer,
            of_numbers=numeric_coefficients * _NUMBER_SCALE,
            intercept=fit.intercepts[0],
        )


def _encode_one_hot(codes: np.ndarray, levels: int, scale: float) -> sparse.csr_array:
    rows = np.arange(len(codes) if scale else 0)
    return sparse.csr_array((np.full(len(rows), scale), (rows, codes[rows])), (len(codes), levels + 1))


def _fit_tf_idf(column: str, strings: np.ndarray) -> tuple[Vocabulary, sparse.csr_array] | None:
    """Return the vocabulary and matrix of the n-grams that distinct `strings` share, or None if they share none."""
    codes, distinct = pd.factorize(strings)
    characters = sum(map(len, distinct)) < _LONG_TEXT_LENGTH * len(distinct)
    string_indices, hashes = hash_ngrams(distinct, characters)
    unique_hashes, counts = np.unique(hashes, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(_MAX_NGRAMS, np.sum(counts > 1))])
    if not len(kept):
        return None
    idf = (1 + np.log(len(distinct) / counts[kept])).astype(np.float16)
    vocabulary = Vocabulary(
        column=column, characters=characters, hashes=unique_hashes[kept], idf=idf, splits_unspaced=True
    )
    rows, columns, weights = vocabulary.compute_tf_idf(string_indices, hashes)
    return vocabulary, sparse.csr_array((weights, (rows, columns)), (len(distinct) + 1, len(kept)))[codes]
