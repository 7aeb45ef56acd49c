"""A column's binned distribution, and the distance of new values from it."""

import math

import numpy as np
import pandas as pd

from pipeline.data.schema import Column
from pipeline.model.features import Features
from pipeline.parsing.strings import normalize_legacy_category
from pipeline.utils.serialization import Array, Stored

MIN_DRIFT = 0.1
NEW_CATEGORY = "\0new"  # the placeholder for any category not seen in training
_FALSE_POSITIVE_RATE = 1e-5  # per column


class Distribution(Stored):
    """The fraction of rows in each bin: by `edges`, or by `labels` and then all others. Missing values are last."""

    edges: Array
    labels: list[str] | None
    shares: Array
    rows: int

    def count_by_bin(self, values: np.ndarray) -> np.ndarray:
        """Return the number of `values` in each bin."""
        if self.labels is None:
            edges = self.edges
            with np.errstate(over="ignore"):
                # Compare in float32 if possible, so that a file's float width moves no value off an edge.
                if (np.diff(edges.astype(np.float32)) > 0).all():
                    edges, values = edges.astype(np.float32), values.astype(np.float32)
            # A value on an edge has a separate bin, so that a low-cardinality column shows a shift in either direction.
            bin_count = 2 * len(edges) + 2
            bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
            return np.bincount(np.where(np.isnan(values), bin_count - 1, bins), minlength=bin_count)
        bin_indices = {category: index for index, category in enumerate(self.labels)}
        codes, distinct = pd.factorize(values)
        # Format 1 has no bin for unseen categories, and stores categories as `normalize_legacy_category` returns them.
        keys = distinct if NEW_CATEGORY in bin_indices else map(normalize_legacy_category, distinct)
        bins = np.array([*(bin_indices.get(category, len(bin_indices)) for category in keys), len(bin_indices) + 1])
        return np.bincount(bins[codes], minlength=len(bin_indices) + 2)

    def compute_distance(self, counts: np.ndarray) -> float:
        """Return the distance of `counts`: Kolmogorov-Smirnov for a numeric column, total variation for a category."""
        differences = counts / counts.sum() - self.shares
        return float(np.abs(differences.cumsum()).max() if self.labels is None else np.abs(differences).sum() / 2)

    def compute_threshold(self, row_count: int) -> float:
        """Return `MIN_DRIFT`, or the distance that `row_count` rows reach by chance (DKW and McDiarmid bounds)."""
        variance = 1 / row_count + 1 / self.rows
        sampling_bound = math.sqrt(math.log(2 / _FALSE_POSITIVE_RATE) / 2 * variance)
        if self.labels is not None:
            sampling_bound += float(np.sqrt(self.shares * (1 - self.shares) * variance / (2 * math.pi)).sum())
        return max(MIN_DRIFT, sampling_bound)


def to_comparable_values(values: np.ndarray, column: Column, features: Features) -> np.ndarray:
    """Return the `values` of `column` in the form in which their distributions are compared.

    Categories are normalized as `features` does. Dates advance and texts never repeat, so a date is reduced to whether
    it is missing, and a text to its length.
    """
    if column.role == "date":
        return np.where(np.isnat(values), np.nan, 0.0)
    if column.role == "text":
        return pd.Series(values, dtype="str").str.len().to_numpy(float)
    if column.role == "number":
        return values
    levels = features.levels[column.name]
    codes = levels.encode(values)
    canonical = np.array([None, *levels.frequent], object)[codes.clip(0)]
    return np.where(codes > 0, canonical, np.where(codes < 0, NEW_CATEGORY, values))
