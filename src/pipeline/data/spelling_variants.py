"""The spelling variants of a column's categories, such as "Shop 1" and "SHOP 1"."""

import numpy as np
import pandas as pd

from pipeline.parsing.strings import normalize_category, strip_zero_fraction


def find_canonical_spellings(categories: pd.Series) -> dict[str, str]:
    """Return the most frequent spelling of each of `categories`, with the keys by descending frequency."""
    counts = categories.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    by_normal_form: dict[str, str] = {}
    canonical = {}
    for category, count in counts.items():
        first = by_normal_form.setdefault(normalize_category(category), category)
        # Short names (AA, Aa) and padded codes (007, 07) that are both frequent are different categories.
        code, first_code = strip_zero_fraction(category), strip_zero_fraction(first)
        may_differ = code != first_code and (len(code) <= 2 or (code + first_code).isdecimal())
        canonical[category] = category if may_differ and count > counts[first] / 5 else first
    return canonical


def unify_spellings(categories: np.ndarray) -> np.ndarray:
    """Return `categories` in their canonical spellings, with None for a missing value."""
    canonical = find_canonical_spellings(pd.Series(categories, dtype=object))
    codes, distinct = pd.factorize(categories)
    return np.array([*map(canonical.get, distinct), None], object)[codes]
