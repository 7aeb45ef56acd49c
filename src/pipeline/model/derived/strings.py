"""Transformers of string columns: the numbers that they contain, and a linear model of their n-grams."""

import re
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from pipeline.data.schema import Values
from pipeline.model.derived.arithmetic import Standardizer, project_points
from pipeline.model.derived.ngrams import hash_ngrams
from pipeline.model.encoded import Encoded
from pipeline.utils.serialization import Array, Stored

NUMBERS_PER_STRING = 2
_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]{1,15})?")


def extract_numbers(strings: np.ndarray) -> np.ndarray:
    """Return (rows, 2): the first two numbers in each of `strings`, or NaN."""
    codes, distinct = pd.factorize(strings)
    numbers = np.full((len(distinct) + 1, NUMBERS_PER_STRING), np.nan)
    for index, string in enumerate(distinct):
        matches = _NUMBER.findall(string)[:NUMBERS_PER_STRING]
        numbers[index, : len(matches)] = [float(number) for number in matches]
    return numbers[codes]


class StringNumber(Stored):
    column: str
    place: int  # 0 for the first number in the string
    absent: float  # the fill value for a string without that number
    lowest: float
    highest: float


class StringNumbers(Stored):
    kind: Literal["string_numbers"] = "string_numbers"
    names: list[str]
    numbers: list[StringNumber]

    def derive(self, values: Values, rows: Encoded) -> np.ndarray:
        extracted = {column: extract_numbers(values[column]) for column in {number.column for number in self.numbers}}
        columns = [
            np.nan_to_num(
                extracted[number.column][:, number.place].clip(number.lowest, number.highest), nan=number.absent
            )
            for number in self.numbers
        ]
        return np.array(columns).T


class Vocabulary(Stored):
    """The n-grams of `column` that were seen in training."""

    column: str
    characters: bool
    hashes: Array  # sorted
    idf: Array  # inverse document frequencies
    splits_unspaced: bool = False  # see `hash_ngrams`

    @cached_property
    def _bucket_starts(self) -> np.ndarray:
        """For each value of a hash's top bits, the index of the first of `hashes` that is at least as large."""
        bucket_count = 2 ** (len(self.hashes).bit_length() + 1)
        return np.searchsorted(self.hashes, np.arange(0, 2**32, 2**32 // bucket_count)).clip(max=len(self.hashes) - 1)

    def _search_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Return the index of each of `hashes` in the vocabulary, or any valid index for an unknown one.

        Hashes are uniform, so a linear scan of a bucket takes fewer steps than a binary search.
        """
        indices = self._bucket_starts.take(hashes // (2**32 // len(self._bucket_starts)))
        pending = np.flatnonzero(self.hashes.take(indices) < hashes)
        while len(pending := pending[indices[pending] < len(self.hashes) - 1]):
            indices[pending] += 1
            pending = pending[self.hashes.take(indices[pending]) < hashes[pending]]
        return indices

    def compute_tf_idf(self, row_indices: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the COO rows, columns and values of the L2-normalized TF-IDF matrix of a `hash_ngrams` result."""
        column_indices = self._search_hashes(hashes)
        is_known = self.hashes[column_indices] == hashes
        row_indices, column_indices = row_indices[is_known], column_indices[is_known]
        weights = self.idf[column_indices].astype(float)
        return row_indices, column_indices, weights / np.sqrt(np.bincount(row_indices, weights**2))[row_indices]

    def compute_contributions(self, strings: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return the product of the TF-IDF matrix of `strings` and `coefficients`."""
        codes, distinct = pd.factorize(strings)
        row_indices, column_indices, weights = self.compute_tf_idf(
            *hash_ngrams(distinct, self.characters, self.splits_unspaced)
        )
        return np.bincount(row_indices, weights * coefficients[column_indices], len(distinct) + 1)[codes]


class NgramModel(Stored):
    """Ridge regression on n-grams, categories and numeric columns."""

    kind: Literal["ngrams"] = "ngrams"
    names: list[str]
    vocabularies: list[Vocabulary]
    of_ngrams: list[Array]  # coefficients, for each vocabulary
    of_levels: list[Array]  # for each category, by code
    standardiser: Standardizer
    of_numbers: Array
    intercept: float

    def derive(self, values: Values, rows: Encoded) -> np.ndarray:
        """Return the model's output for `rows`, then the contribution of each string column."""
        contributions = [
            vocabulary.compute_contributions(values[vocabulary.column], coefficients)
            for vocabulary, coefficients in zip(self.vocabularies, self.of_ngrams, strict=True)
        ]
        output = (
            self.intercept
            + project_points(self.standardiser.transform_clipped(rows.numbers), self.of_numbers[:, None])[:, 0]
        )
        level_terms = [coefficients[codes] for coefficients, codes in zip(self.of_levels, rows.codes.T, strict=True)]
        return np.array([sum([*contributions, *level_terms], start=output), *contributions]).T
