"""Hashes that identify rows, whatever the row order, column order or file type.

Splits and stored fingerprints depend on these values: a change here is a change of format.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from pipeline.data.schema import Column, Values
from pipeline.io.table import Table
from pipeline.parsing.strings import (
    MATCHING_KEYS,
    Matching,
    normalize_legacy_category,
    normalize_name,
    strip_padding,
    strip_zero_fraction,
)
from pipeline.utils.serialization import Array, Stored

RowKey = tuple[Column, ...]  # the columns that identify rows, and any of these two markers
OCCURRENCE = Column(name="(occurrence)", role="unused")  # Equal rows are numbered, so that they differ.
SINGLE_PRECISION = Column(name="(float32)", role="unused")  # Numbers count as float32, whatever a file's width.
_MARKERS = (OCCURRENCE, SINGLE_PRECISION)
_DROPPED_BITS = np.uint64(12)  # of a float's mantissa: spreadsheets keep only 15 digits
# A split compares hashes with a threshold, so their high bits decide it. Those bits always come from the keys of
# format 2, which keeps each row on its side; the low bits distinguish the categories that those keys merge.
_SPLIT_BITS = np.uint64(0xFFFFFFFF_00000000)
_BLOCK_ROWS = 2**14  # The temporary arrays of a block fit in the CPU cache.


def splitmix64(bits: np.ndarray) -> np.ndarray:
    """Return `bits` mixed by the SplitMix64 finalizer."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def hash_rows(values: Values, exact_categories: bool = False) -> np.ndarray:
    """Hash each row of `values`. Strings match as categories or, with `exact_categories`, as exact IDs."""
    matching: Matching = "exact_id" if exact_categories else "category"
    columns = ((name, column, matching) for name, column in values.items())
    return _hash_columns(columns, len(next(iter(values.values()))))


def hash_key(
    key: Sequence[Column], table: Table, parsed_columns: Sequence[Column] = (), values: Values | None = None
) -> np.ndarray:
    """Hash the rows of `table` by `key`, which may come from an earlier run.

    `values` holds the values of `parsed_columns`, which are reused where their format matches the key's.
    """
    parsed_by_name = {column.name: column for column in parsed_columns}

    def read_values(column: Column) -> np.ndarray:
        is_parsed = values and column.name in parsed_by_name and column.has_same_format(parsed_by_name[column.name])
        cells = values[column.name] if values and is_parsed else column.parse(table)[0]
        if SINGLE_PRECISION in key and cells.dtype.kind == "f":
            with np.errstate(over="ignore"):
                return cells.astype(np.float32).astype(float)
        return cells

    columns = ((column.name, read_values(column), column.matching) for column in key if column not in _MARKERS)
    hashes = _hash_columns(columns, len(table))
    if OCCURRENCE not in key:
        return hashes
    return splitmix64(hashes + pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64))


def infer_id_column(name: str, ids: np.ndarray) -> Column:
    """Return the key column for `ids`. It is case-sensitive, and keeps leading zeros if they distinguish two IDs."""
    distinct = {strip_zero_fraction(value) for value in pd.unique(ids[pd.notna(ids)])}
    is_padding_significant = len(set(map(strip_padding, distinct))) < len(distinct)
    return Column(name=name, role="category", matching="exact_id" if is_padding_significant else "unpadded_id")


def find_missing_columns(key: Sequence[Column], table: Table) -> list[str]:
    """Return the names of the columns of `key` that are not in `table`."""
    return [column.name for column in key if column not in _MARKERS and table.find_column(column.name) is None]


class TrainingRowHashes(Stored):
    """The rows, or groups, that a model was trained on."""

    key: RowKey
    hashes: Array


def _hash_columns(columns: Iterable[tuple[str, np.ndarray, Matching]], row_count: int) -> np.ndarray:
    """Hash rows by `columns`, each given as its name, its values and the matching rule of its strings."""
    coarse_total, fine_total = np.zeros((2, row_count), np.uint64)
    for name, values, matching in columns:
        name_hash = np.uint64(_hash_text(normalize_name(name)))
        category_bits = None if values.dtype.kind in "fM" else _hash_categories(values, matching)
        for start in range(0, row_count, _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            bits = _to_bits(values[block]) if category_bits is None else category_bits[:, block]
            hashes = np.atleast_2d(splitmix64(splitmix64(bits) ^ name_hash))
            coarse_total[block] += hashes[0]
            fine_total[block] += hashes[-1]
    return splitmix64(coarse_total) & _SPLIT_BITS | splitmix64(fine_total) & ~_SPLIT_BITS


def _to_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "M":
        return values.astype("datetime64[us]").view(np.uint64)
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    return (bits + (np.uint64(1) << (_DROPPED_BITS - np.uint64(1)))) >> _DROPPED_BITS


def _hash_categories(values: np.ndarray, matching: Matching) -> np.ndarray:
    """Return (2, rows) hashes of `values`: under the keys of format 2, and of `matching`. A missing value gives 0."""
    codes, categories = pd.factorize(values)
    get_key, hashes = MATCHING_KEYS[matching], []
    for category in categories:
        coarse_key, fine_key = normalize_legacy_category(category), get_key(category)
        coarse_hash = _hash_text(coarse_key)
        hashes.append((coarse_hash, coarse_hash if fine_key == coarse_key else _hash_text(fine_key)))
    return np.array([*hashes, (0, 0)], np.uint64).T[:, codes]


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")
