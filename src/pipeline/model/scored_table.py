"""Reading a scored output as input again. Scoring renames an input column such as `lower` to `lower (2)`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pipeline.io.table import Table
from pipeline.parsing.strings import normalize_name

_DEFAULT_OUTPUTS = frozenset(map(normalize_name, ["prediction", "lower", "upper", "warnings", "model_version"]))
_RENAMED_INPUT = re.compile(
    rf"({'|'.join(sorted(_DEFAULT_OUTPUTS))}|interval level|base|effect .+) \((\d{{1,9}})\)"  # on `normalize_name`
)


@dataclass(frozen=True)
class ScoredTable(Table):
    """A scored output in which `find` returns input columns only. `frame` is unchanged."""

    # Keyed by `normalize_name`; None if only an output has the name.
    input_names: Mapping[str, Any | None] = field(default_factory=dict)
    feature_columns: Collection[Any] = ()

    def find_column(self, name: str) -> Any | None:
        key = normalize_name(name)
        return self.input_names[key] if key in self.input_names else super().find_column(name)

    def select_outputs(self) -> Table:
        """Return the table without the model's features, so that `find` returns the columns that scoring added."""
        return Table(
            self.frame.drop(columns=list(self.feature_columns)), self.label, self.format_hints, files=self.files
        )


def resolve_input_columns(table: Table, feature_names: Collection[str]) -> Table:
    """Return a `ScoredTable` if `table` is the scored output of a model with `feature_names`, and `table` otherwise."""
    if isinstance(table, ScoredTable) or table.find_column("prediction") is None:
        return table
    has_version = table.find_column("model_version") is not None
    if not has_version and None in (table.find_column("lower"), table.find_column("upper")):
        return table
    renamed_inputs = _find_renamed_inputs(table, feature_names)
    output_columns = {table.find_column(key) for key in _DEFAULT_OUTPUTS - renamed_inputs.keys()} - {None}
    feature_columns = {renamed_inputs.get(normalize_name(name), table.find_column(name)) for name in feature_names}
    if None not in feature_columns and feature_columns & output_columns:
        return table  # The features include another model's outputs; scoring by this model would have renamed them.
    input_names = {normalize_name(name): None for name in output_columns if has_version and _is_only_match(table, name)}
    attributes = {
        table_field.name: getattr(table, table_field.name) for table_field in fields(table) if table_field.init
    }
    return ScoredTable(
        **attributes,
        input_names=input_names | renamed_inputs,
        feature_columns=feature_columns - output_columns - {None},
    )


def _find_renamed_inputs(table: Table, feature_names: Collection[str]) -> dict[str, Any]:
    """Map each output's key to the column `NAME (N)` with the lowest N; higher ones are earlier scoring outputs."""
    feature_keys = set(map(normalize_name, feature_names))
    candidates = [
        (int(match[2]), match[1], name)
        for name in table.frame.columns
        if normalize_name(name) not in feature_keys and (match := _RENAMED_INPUT.fullmatch(normalize_name(name)))
    ]
    return {key: name for _, key, name in sorted(candidates, reverse=True)}


def _is_only_match(table: Table, name: Any) -> bool:
    """Return whether no other column, such as an input `Lower` beside the output `lower`, has the key of `name`."""
    return sum(normalize_name(other) == normalize_name(name) for other in table.frame.columns) == 1


def resolve_target_outputs(table: Table, target: str | None = None) -> Table:
    """Return the scored output of several targets as if only `target` was scored. Any other table is unchanged.

    The outputs of `target` lose their suffix, and an input that scoring renamed to `lower_A (2)` gets its name back.
    """
    names = {str(name) for name in table.frame.columns}
    suffixes = [name.removeprefix("model_version") for name in names if name.startswith("model_version_")]
    new_names: dict[str, str] = {}
    for suffix in (suffix for suffix in suffixes if f"prediction{suffix}" in names):
        for output in ("prediction", "lower", "upper", "warnings", "model_version", "base"):
            if f"{output}{suffix} (2)" in names:
                new_names |= {f"{output}{suffix}": f"{output}{suffix} (2)", f"{output}{suffix} (2)": output + suffix}
            if suffix == f"_{target}":
                new_names |= {output + suffix: output, output: f"{output} (2)"}
    return replace(table, frame=table.frame.rename(columns=new_names)) if new_names else table
