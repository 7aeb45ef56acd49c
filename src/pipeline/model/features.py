"""The fitted feature pipeline: typed columns in, numbers and category codes out."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field, SerializeAsAny
lazy from scipy import sparse  # Slow to import, and needed only for text.

from pipeline.config.types import Direction
from pipeline.data.schema import Column, Values
from pipeline.model.calendar import extract_calendar_parts, extract_holiday_parts, extract_movable_parts
from pipeline.model.derived.arithmetic import Combinations, Components
from pipeline.model.derived.neighbors import Neighbors
from pipeline.model.derived.recent_means import RecentMeans
from pipeline.model.derived.strings import NgramModel, StringNumbers
from pipeline.model.encoded import ONE_HOT_LEVELS, Encoded
from pipeline.model.history.series_encoder import SeriesEncoder
from pipeline.model.history.series_index import Positions
from pipeline.model.levels import UNSEEN, Levels
from pipeline.model.words import encode_words, sort_distinct
from pipeline.parsing.strings import UNSPACED_SCRIPTS
from pipeline.utils.serialization import Array, Stored

# Each computes derived features from the typed columns and the preceding numeric features.
# SerializeAsAny is needed for the same reason as in `Predictor`.
FeatureTransformer = Annotated[
    StringNumbers | Combinations | Components | RecentMeans | NgramModel | Neighbors,
    Field(discriminator="kind"),
    SerializeAsAny(),
]

_WORD = re.compile(r"\w+")


class Topics(Stored):
    """An embedding of free text: the normalized sum of its word vectors."""

    words: list[str]
    vectors: Array  # (words, topics)
    has_bigrams: bool = False  # see `tokenize_words`

    @cached_property
    def _word_indices(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    @cached_property
    def _float64_vectors(self) -> np.ndarray:
        return self.vectors.astype(float)

    def encode(self, texts: np.ndarray) -> np.ndarray:
        """Return (1 + topics, rows): the log length of each of `texts`, then its embedding."""
        inverse, distinct = pd.factorize(texts)
        index_by_word, word_count = self._word_indices, len(self.words)
        text_indices, word_indices = encode_words(
            distinct, partial(tokenize_words, bigrams=self.has_bigrams), lambda word: index_by_word.get(word, -1)
        )
        keys = sort_distinct((text_indices * word_count + word_indices)[word_indices >= 0])
        text_indices, word_indices = np.divmod(keys, word_count)
        counts = np.bincount(text_indices, minlength=len(distinct) + 1)  # The last row is for missing texts.
        occurrences = sparse.csr_array(
            (np.ones(len(keys)), word_indices, np.cumsum(np.append(0, counts))), shape=(len(counts), word_count)
        )
        embeddings = (occurrences @ self._float64_vectors).T / np.sqrt(np.maximum(counts, 1))
        return np.vstack([np.log1p([*map(len, distinct), 0]), embeddings])[:, inverse]


def tokenize_words(text: str, bigrams: bool = True) -> list[str]:
    """Return the distinct words of `text`. With `bigrams`, character pairs are the words of a script without spaces."""
    if bigrams and not text.isascii():
        runs = UNSPACED_SCRIPTS.findall(text)
        pairs = [run[start : start + 2] for run in runs for start in range(max(len(run) - 1, 1))]
        return list(dict.fromkeys([*tokenize_words(UNSPACED_SCRIPTS.sub(" ", text), False), *pairs]))
    return list(dict.fromkeys(_WORD.findall(text.casefold())))


class Derivation(Stored):
    """The specification of the numeric base features of `columns`."""

    columns: tuple[Column, ...]
    squares: tuple[str, ...]
    with_blanks: tuple[str, ...]  # columns with missing values in training; each gets an indicator
    topics: dict[str, Topics]
    holidays: Array | None = None  # ascending days since 1970
    series_dates: tuple[str, ...] = ()  # the time columns of regular series

    def derive(self, values: Values) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the array of each numeric base feature of `values`."""
        for column in self.columns:
            name, column_values = column.name, values[column.name]
            if column.role == "number":
                yield name, column_values
                if name in self.squares:
                    yield f"{name}²", column_values**2
            elif column.role == "date":
                parts = extract_calendar_parts(column_values)
                if name in self.series_dates:
                    parts |= extract_movable_parts(column_values)
                if self.holidays is not None:
                    parts |= extract_holiday_parts(column_values, self.holidays)
                yield from ((f"{name} ({part})", numbers) for part, numbers in parts.items())
            elif column.role == "text":
                for index, numbers in enumerate(self.topics[name].encode(column_values)):
                    yield f"{name} ({f'topic {index}' if index else 'length'})", numbers
            if name in self.with_blanks:
                yield f"{name} (blank)", pd.isna(column_values).astype(float)


class Features(Stored):
    """The parameters that feature-engine learned. Its `transform` costs milliseconds per call, so it is not used."""

    derivation: Derivation
    kept: Array  # indices among the outputs of `derivation`
    names: list[str]
    medians: Array
    lowest: Array
    highest: Array
    levels: dict[str, Levels]
    one_hot_levels: int = ONE_HOT_LEVELS
    blocks: tuple[FeatureTransformer, ...] = ()
    monotone: dict[str, Direction] = Field({})  # the constraints that every predictor of these features satisfies
    exposure: str | None = None  # one of `columns`; it yields no feature, and multiplies the prediction
    series: SeriesEncoder | None = None  # Its lag features precede those of `blocks`.

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.derivation.columns

    @property
    def all_names(self) -> list[str]:
        """The names of the numeric base features, then of the derived features."""
        lag_names = self.series.names if self.series else []
        return self.names + lag_names + [name for block in self.blocks for name in block.names]

    @property
    def has_lags(self) -> bool:
        return bool(self.series and self.series.lags)

    @property
    def target_feature_count(self) -> int:
        """The number of trailing numeric features that are computed from other rows' targets."""
        return sum(len(block.names) for block in self.blocks if isinstance(block, NgramModel | Neighbors))

    @property
    def trends(self) -> list[str]:
        """The names of the features that hold a date as days since the epoch."""
        return [name for c in self.columns if c.role == "date" and (name := f"{c.name} (trend)") in self.names]

    @property
    def design_names(self) -> list[str]:
        """The column names of the design matrix without derived features, which the linear baseline uses."""
        return self.names + [
            f"{name} = {'(blank)' if category is None else category}"
            for name, levels in self.levels.items()
            for category in levels.frequent[: self.one_hot_levels]
        ]

    def encode(self, values: Values, positions: Positions | None = None) -> Encoded:
        """Return the encoded `values`. `positions` select the history of the rows; by default their own."""
        return self._add_derived(values, self.encode_base(values), positions)

    def encode_base(self, values: Values) -> Encoded:
        """Return the encoded `values` without derived features."""
        return self._impute(values, *self._encode_base_features(values))

    def get_base_columns(self, rows: Encoded) -> dict[str, np.ndarray]:
        """Return the numeric base features and the category codes of `rows` by name."""
        return dict(zip(self.names, rows.numbers.T, strict=False)) | dict(zip(self.levels, rows.codes.T, strict=True))

    def drop_trends(self, rows: Encoded, time_columns: Collection[str]) -> tuple[Features, Encoded]:
        """Return these base features and their `rows` without those that only count time, unless no other remains."""
        counters = [*self.trends, *list(time_columns)[:1]]  # a numeric time, or the year of a date in parts
        kept = np.flatnonzero([name not in counters for name in self.names])
        if not (len(kept) or self.levels):
            return self, rows
        fields = {name: getattr(self, name)[kept] for name in ("kept", "medians", "lowest", "highest")}
        features = self.model_copy(update=fields | {"names": [self.names[index] for index in kept]})
        return features, replace(rows, numbers=rows.numbers[:, kept])

    def encode_with_warnings(self, values: Values) -> tuple[Encoded, list[tuple[np.ndarray, str]]]:
        """Return the encoded `values`, and a row mask and a message for each warning."""
        numbers, codes = self._encode_base_features(values)
        warnings = list(self._find_warnings(values, numbers, codes))
        rows = self._add_derived(values, self._impute(values, numbers, codes))
        if self.series and rows.series:
            warnings += self.series.find_warnings(rows.series)
        return rows, warnings

    def _encode_base_features(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric features with missing values as NaN, and the codes with unseen categories as -1."""
        row_count = len(values[self.columns[0].name])
        derived = [numbers for _, numbers in self.derivation.derive(values)]
        numbers = np.array([derived[index] for index in self.kept], float).reshape(len(self.kept), row_count).T
        codes = [levels.encode(values[name]) for name, levels in self.levels.items()]
        return numbers, np.array(codes, np.int32).reshape(len(codes), row_count).T

    def _impute(self, values: Values, numbers: np.ndarray, codes: np.ndarray) -> Encoded:
        """Return the rows with missing `numbers` imputed in place."""
        np.copyto(numbers, self.medians, where=np.isnan(numbers))
        level_counts = tuple(len(levels.frequent) for levels in self.levels.values())
        exposure = None if self.exposure is None else values[self.exposure]
        return Encoded(numbers, np.maximum(codes, 0), level_counts, self.one_hot_levels, exposure=exposure)

    def _add_derived(self, values: Values, rows: Encoded, positions: Positions | None = None) -> Encoded:
        if self.series:
            positions = positions or self.series.index.locate_rows(values)
            rows = self.series.extend_rows(rows, self.get_base_columns(rows), positions)
        for transformer in self.blocks:
            rows = rows.with_derived(transformer.derive(values, rows))
        return rows

    def _find_warnings(
        self, values: Values, numbers: np.ndarray, codes: np.ndarray
    ) -> Iterator[tuple[np.ndarray, str]]:
        margin = (self.highest - self.lowest) / 2
        is_out_of_range = (numbers < self.lowest - margin) | (numbers > self.highest + margin)
        for mask, names, problem in (
            (codes == UNSEEN, list(self.levels), "unseen category"),
            (is_out_of_range, self.names, "value far out of range"),
        ):
            for index in np.flatnonzero(mask.any(axis=0)):
                if names[index] in values or names[index].endswith("(trend)"):
                    yield mask[:, index], f"{problem} in {names[index]}"
        for column in self.columns:
            is_level = column.role == "category" and None in self.levels[column.name].frequent
            if not is_level and (is_missing := pd.isna(values[column.name])).any():
                yield is_missing, f"blank filled in {column.name}"
