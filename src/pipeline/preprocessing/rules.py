"""Rules such as `Height < 0.3`. They are parsed, never evaluated as Python."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pipeline.data.schema import Column
from pipeline.data.training_set import TrainingSet
from pipeline.errors import InputError
from pipeline.io.table import Table
from pipeline.parsing.strings import normalize_category, to_category

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_RULE = re.compile(r"""\s*(.*[^<>=!\s])\s*(<=|>=|==|!=|<|>)\s*("[^"]*"|'[^']*'|[^<>=!]+?)\s*""")


def mask_rule_violations(rule: str, training_set: TrainingSet) -> np.ndarray:
    """Return a mask of the rows that violate `rule`. A missing value violates no rule."""
    if not (match := _RULE.fullmatch(rule)):
        raise InputError(
            f"Cannot parse the rule {rule!r}: expected a column, one of {' '.join(_COMPARISONS)}, and a value."
        )
    column = get_column(match[1].strip("`"), training_set, f"in the rule {rule!r}")
    values, compare, literal = training_set.values[column.name], _COMPARISONS[match[2]], match[3].strip("\"'")
    if column.role in {"number", "date"}:
        # A bound may have any magnitude.
        notation = column.notation and column.notation.model_copy(update={"scale": None})
        literal_column = column.model_copy(update={"decimal": ".", "missing": (), "notation": notation})
        bound = literal_column.parse(Table(pd.DataFrame({column.name: [literal]})))[0][0]
        if pd.isna(bound):
            raise InputError(f"The rule {rule!r} must compare {column.name!r} with a {column.role}.")
        return pd.notna(values) & ~compare(values, bound)
    if match[2] not in {"==", "!="}:
        raise InputError(f"The rule {rule!r} can only use == or !=: {column.name!r} is a {column.role} column.")
    expected = normalize_category(to_category(literal))
    return np.array([value is not None and not compare(normalize_category(value), expected) for value in values])


def get_column(name: str, training_set: TrainingSet, context: str) -> Column:
    """Return the feature or target column `name`. If there is none, the error message includes `context`."""
    columns = {column.name: column for column in (*training_set.features, training_set.target)}
    return columns[Table(pd.DataFrame(columns=list(columns)), "the columns in use").require_column(name, context)]
