"""The description of a model's input columns for its users, with an example that is not a training row."""

from dataclasses import dataclass

import numpy as np

from pipeline.data.schema import Column
from pipeline.model.features import Features
from pipeline.parsing.quantities import Notation
from pipeline.serving.loaded_model import LoadedModel

_MAX_CATEGORIES = 200
_EXAMPLE_WORD_COUNT = 3
_MIN_ROUNDED_TO_INTEGER = 1_000  # A smaller example has four significant digits.


@dataclass(frozen=True)
class InputDescription:
    name: str
    role: str
    example: float | str | None
    unit: str = ""
    categories: tuple[str, ...] = ()  # the most frequent ones first
    category_count: int = 0  # including the rare ones
    is_exposure: bool = False

    @property
    def summary(self) -> str:
        """A sentence that says which values the column takes."""
        if self.is_exposure:
            return "The exposure, which multiplies the prediction: a positive number, never missing."
        if self.role == "category":
            return f"A category; training had {self.category_count:,}. An unseen one is scored with a warning."
        if self.role == "number":
            return f"A number in {self.unit}." if self.unit else "A number."
        return "A date or time, in ISO 8601 or in the format of training." if self.role == "date" else "Free text."


def describe_inputs(model: LoadedModel) -> list[InputDescription]:
    """Return a description of each of `model.columns`."""
    descriptions = {
        column.name: _describe_column(column, member.model.features)
        for member in model.members
        for column in member.model.features.columns
    }
    return [descriptions[column.name] for column in model.columns]


def build_example_row(model: LoadedModel) -> dict[str, float | str | None]:
    """Return a row of medians, most frequent categories and last dates."""
    return {description.name: description.example for description in describe_inputs(model)}


def _describe_column(column: Column, features: Features) -> InputDescription:
    name, role = column.name, column.role
    medians = dict(zip(features.names, features.medians.tolist(), strict=True))
    if role == "number":
        notation = column.notation or Notation()
        median = medians.get(name, notation.scale.median if notation.scale else 1.0)
        example = float(round(median)) if abs(median) >= _MIN_ROUNDED_TO_INTEGER else float(f"{median:.4g}")
        unit = "" if notation.unit == "%" else notation.unit or ""
        return InputDescription(name, role, example, unit, is_exposure=name == features.exposure)
    if role == "date":
        span = column.calendar and column.calendar.span  # A model of format 1 or 2 has none.
        median_date = np.datetime64(int(medians.get(f"{name} (trend)", 0)), "D")
        return InputDescription(name, role, span[1][:10] if span else str(median_date))
    if topics := features.derivation.topics.get(name):
        return InputDescription(name, role, " ".join(topics.words[:_EXAMPLE_WORD_COUNT]))
    levels = features.levels.get(name)
    categories = tuple(category for category in (levels.frequent if levels else ()) if category is not None)
    count = len(categories) + len(levels.others if levels else ())
    return InputDescription(name, role, next(iter(categories), None), "", categories[:_MAX_CATEGORIES], count)
