"""A model that is loaded for scoring, with one member for each target."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Self

import pandas as pd

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.data.schema import Column
from pipeline.errors import InputError
from pipeline.io.frames import is_frame, to_table
from pipeline.io.table import Table
from pipeline.model.model import Model


@dataclass(frozen=True)
class Member:
    """One version of the single-target registered model `name`."""

    name: str
    version: int
    model: Model = field(repr=False)

    @property
    def target(self) -> str:
        return self.model.target.name


@dataclass(frozen=True)
class LoadedModel:
    """Fixed versions that score a table together. With several targets, each output column ends in `_TARGET`."""

    name: str
    members: tuple[Member, ...]

    @classmethod
    def from_model(cls, name: str, version: int, model: Model) -> Self:
        return cls(name, (Member(name, version, model),))

    @property
    def version(self) -> int | dict[str, int]:
        """The version number or, with several targets, the version number by target."""
        versions = {member.target: member.version for member in self.members}
        return versions if len(self.members) > 1 else self.members[0].version

    @property
    def version_text(self) -> str:
        """The versions for a message, such as "version 3" or "version 3 for Y1 and version 2 for Y2"."""
        if isinstance(versions := self.version, int):
            return f"version {versions}"
        return " and ".join(f"version {version} for {target}" for target, version in versions.items())

    @property
    def version_columns(self) -> dict[str, int]:
        """The constant output columns that record which versions scored the rows."""
        return {self.get_output_name("model_version", member): member.version for member in self.members}

    @property
    def columns(self) -> list[Column]:
        """The input columns that any member reads."""
        by_name = {column.name: column for member in self.members for column in member.model.features.columns}
        return list(by_name.values())

    def check_options(self, level: float, explain: bool) -> None:
        """Raise InputError if a member does not support `level` or `explain`."""
        for member in self.members:
            member.model.check_options(level, explain)

    def predict(self, rows: Any, level: float = DEFAULT_LEVEL, explain: bool = False) -> pd.DataFrame:
        """Return `prediction`, `lower`, `upper` and `warnings` for a pandas, Polars or Arrow frame, with its index."""
        table = _convert_to_table(rows)
        return self.combine_outputs(member.model.predict(table, level, explain) for member in self.members)

    def explain(self, rows: Any) -> pd.DataFrame:
        """Return `base` and an `effect_COLUMN` for each feature column. They sum to the prediction."""
        table = _convert_to_table(rows)
        return self.combine_outputs(member.model.explain(table) for member in self.members)

    def forecast(self, level: float = DEFAULT_LEVEL, explain: bool = False) -> pd.DataFrame:
        """Return the series and time columns and the outputs of `predict`, for the next horizon of each series."""
        frames = [member.model.forecast(level, explain) for member in self.members]
        by_row = [frame.set_index(list(frame.loc[:, :"prediction"])[:-1]) for frame in frames]
        # A target can end earlier than another, and so have other rows to forecast.
        rows = reduce(partial(pd.Index.union, sort=False), (frame.index for frame in by_row))
        return self.combine_outputs(frame.reindex(rows) for frame in by_row).reset_index()

    def get_output_name(self, name: str, member: Member) -> str:
        """Return the name that the output column `name` of `member` has in the combined output."""
        return f"{name}_{member.target}" if len(self.members) > 1 else name

    def combine_outputs(self, outputs: Iterable[pd.DataFrame]) -> pd.DataFrame:
        """Return `outputs`, which hold the same rows for each member in order, as one frame."""
        frames = list(outputs)
        if len(frames) == 1:
            return frames[0]
        columns = {
            self.get_output_name(str(name), member): cells.array
            for member, frame in zip(self.members, frames, strict=True)
            for name, cells in frame.items()
        }
        return pd.DataFrame(columns, index=frames[0].index)


def _convert_to_table(rows: Any) -> Table:
    if isinstance(rows, Table):
        return rows
    if not is_frame(rows):
        raise InputError(f"`rows` must be a frame with named columns, not a {type(rows).__name__}.")
    return to_table(rows)
