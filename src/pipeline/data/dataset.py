"""Loading of a source as typed rows that have a target."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.config.settings import Settings
from pipeline.data.schema import Column, Values
from pipeline.data.type_inference import infer_columns, read_typed_column
from pipeline.errors import InputError, format_list
from pipeline.io.limits import MIN_ROWS
from pipeline.io.readers import synthetic
from pipeline.io.sources import Source, open_training_source
from pipeline.io.table import Table
from pipeline.parsing.quantities import Scale


@dataclass(frozen=True, repr=False)
class Dataset:
    name: str
    origin: str
    table: Table  # the unparsed cells
    target: Column
    columns: list[Column]  # all columns except the target, including unused ones
    values: Values  # of the target and the columns in use
    truth: synthetic.Truth | None
    warnings: list[str]
    weights: np.ndarray | None = None  # all positive
    test_table: Table | None = None  # the unparsed cells of `test_source`
    without_test_source: Dataset | None = None  # set once the rows of `test_table` are appended

    @property
    def y(self) -> np.ndarray:
        return self.values[self.target.name]

    @property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.role != "unused"]


def load_dataset(settings: Settings, is_last_attempt: bool = True) -> Dataset:
    """Load `settings.source`. Unless `is_last_attempt`, a transient error is raised for a retry."""
    return build_dataset(open_training_source(settings, is_last_attempt), settings)


def build_dataset(source: Source, settings: Settings) -> Dataset:
    """Return the rows of `source` that have a target, with a role for each column."""
    table, warnings = source.table, [*source.warnings, *source.table.read_warnings]
    if len(targets := settings.data.targets or source.targets) != 1:
        choices = format_list(map(repr, source.targets or table.frame.columns), max_count=12)
        raise InputError(f"No target column is set. Set --target to one of {choices}.")
    name = table.require_column(targets[0], "the target")
    target, y, _ = read_typed_column(table, name, "number", settings.reading.missing)
    if missing_count := int(np.isnan(y).sum()):
        table, y = table.take(np.flatnonzero(~np.isnan(y))), y[~np.isnan(y)]
        warnings.append(f"Rows with no value in the target column {name!r} are excluded: {missing_count:,} in total.")
    weights = read_weights(table, settings, name) if settings.data.weight else None
    if weights is not None and (zero_weight_count := int((weights == 0).sum())):
        weighted_rows = np.flatnonzero(weights)
        table, y, weights = table.take(weighted_rows), y[weighted_rows], weights[weighted_rows]
        if target.notation:  # The model stores the target's scale, which excluded rows must not affect.
            notation = target.notation.model_copy(update={"scale": Scale.from_values(y)})
            target = target.model_copy(update={"notation": notation})
        warnings.append(f"Rows with weight 0 in {settings.data.weight!r} are excluded: {zero_weight_count:,} in total.")
    if len(y) < MIN_ROWS:
        raise InputError(f"{table.label} has {len(y)} rows with a target; training requires at least {MIN_ROWS}.")
    if np.ptp(y) == 0:
        raise InputError(
            f"The target {target.name!r} has the constant value {y[0]:g}, so there is nothing to predict. "
            "Set --target to a column that varies."
        )

    configured_roles = {table.find_column(column) or column: role for column, role in settings.modeling.roles.items()}
    roles = {**dict.fromkeys(_get_unused_columns(source, settings), "unused"), **configured_roles}
    columns, values, column_warnings = infer_columns(
        table,
        settings.modeling.with_values(roles=roles),
        settings.reading.missing,
        [name],
        settings.data.time and table.find_column(settings.data.time),
    )
    return Dataset(
        name=settings.operations.name or source.name,
        origin=source.origin,
        table=table,
        target=target,
        columns=columns,
        values={**values, target.name: y},
        truth=source.truth,
        warnings=warnings + column_warnings,
        weights=weights,
        test_table=source.test_table,
    )


def _get_unused_columns(source: Source, settings: Settings) -> list[str]:
    """Return the non-feature columns: other targets would leak, and IDs and held-out groups do not recur."""
    unused = [*source.ids, *source.targets]
    for setting, name in (("id", settings.data.id), ("weight", settings.data.weight)):
        if name:
            unused.append(source.table.require_column(name, f"the `{setting}`"))
    if settings.data.group and (
        settings.data.split == "group" or (settings.data.split in (None, "hash") and not settings.data.time)
    ):
        unused.append(source.table.require_column(settings.data.group, "the `group`"))
    return unused


def reject_missing_values(values: np.ndarray, setting: str, name: str, table: Table) -> None:
    """Raise `InputError` if `values`, from the column `name` that `setting` selects, has a missing value."""
    if len(rows := table.frame.index[pd.isna(values)]):
        raise InputError(
            f"The `{setting}` column {name!r} has missing values in rows {format_list(rows)}. "
            "Fill in the values or remove the rows."
        )


def read_weights(table: Table, settings: Settings, target: str) -> np.ndarray:
    """Return the validated values of the `weight` column, which must differ from `target`."""
    name = table.require_column(str(settings.data.weight), "the `weight`")
    if name == target:
        raise InputError(f"`weight` is set to the target column {name!r}. Set it to another column.")
    if settings.modeling.exposure and name == table.find_column(settings.modeling.exposure):
        raise InputError(
            f"{name!r} is both the `weight` and the `exposure`, which already weights the fit. Unset `weight`."
        )
    return check_weights(
        read_typed_column(table, name, "number", settings.reading.missing)[1], f"The weight {name!r}", table
    )


def check_weights(weights: np.ndarray, subject: str, table: Table) -> np.ndarray:
    """Return `weights` if all are finite and non-negative and one is positive. `subject` starts the error message."""
    if (is_invalid := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"{subject} is missing, negative or infinite in rows {format_list(table.frame.index[is_invalid])} "
            f"of {table.label}. Give each row a weight of 0 or more."
        )
    if not weights.any():
        raise InputError(f"{subject} is zero in every row of {table.label}: at least one weight must be above zero.")
    return weights
