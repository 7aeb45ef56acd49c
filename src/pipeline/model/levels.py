"""The codes of a column's categories."""

from functools import cached_property

import numpy as np
import pandas as pd

from pipeline.parsing.strings import MATCHING_KEYS, Matching
from pipeline.utils.serialization import Stored

UNSEEN = -1


class Levels(Stored):
    """A column's category codes: 0 for rare and unseen categories, then by descending frequency. None is a level."""

    frequent: list[str | None]
    others: dict[str, int]  # rare categories, and variants of frequent ones
    matching: Matching = "format_2"  # the normalization for a category that has no exact match

    @property
    def count(self) -> int:
        """The number of categories seen in training."""
        return len(self.frequent) + len(self.others)

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        exact = {category: code for code, category in enumerate(self.frequent, start=1)} | self.others
        get_key = MATCHING_KEYS[self.matching]
        return {category and get_key(category): code for category, code in reversed(exact.items())} | exact

    def encode(self, categories: np.ndarray) -> np.ndarray:
        """Return the code of each of `categories`, or -1 for an unseen one."""
        code_by_category, get_key = self._codes, MATCHING_KEYS[self.matching]
        inverse, distinct = pd.factorize(categories)
        codes = [
            code_by_category[category]
            if category in code_by_category
            else code_by_category.get(get_key(category), UNSEEN)
            for category in distinct
        ]
        return np.array([*codes, code_by_category.get(None, 0)], np.int32)[inverse]
