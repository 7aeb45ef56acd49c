"""Settings from a TOML file and from flags, with one-line errors."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pipeline.config.base import ComposedSettings
from pipeline.config.settings import ReadOptions, Settings
from pipeline.errors import InputError, suggest_name
from pipeline.utils import uris
from pipeline.utils.environment import get_home, redact_secrets

PROVENANCE_TABLE = "provenance"  # of the config that a run stored
NULL = {"null": True}  # None, for which TOML has no literal


def load_settings(config: Path | None, assignments: Iterable[str] = (), **flags: Any) -> Settings:
    """Return the settings of the TOML file `config`, overridden by `key=value` `assignments` and then by `flags`."""
    return build_settings(load_values(config, assignments, **flags))


def load_values(config: Path | None, assignments: Iterable[str] = (), **flags: Any) -> dict[str, Any]:
    """Return what `load_settings` validates: only the values that are set."""
    values = _resolve_paths(_read_config(config), config.parent) if config else {}
    if isinstance(provenance := values.pop(PROVENANCE_TABLE, None), dict):
        values["split_from"] = provenance.get("run_id")
    flag_values = {name: value for name, value in flags.items() if value is not None}
    return merge_tables(values, _resolve_paths({**_parse_assignments(assignments), **flag_values}, Path.cwd()))


def build_settings(values: Mapping[str, Any]) -> Settings:
    if "source" not in values:
        raise InputError(
            "No source: pass a file, a directory, a URL, uci:ID or synthetic:NAME, or a --config that sets `source`."
        )
    settings = validate_section(Settings, values)
    if not (settings.modeling.families or settings.modeling.estimators):
        raise InputError("`families` is empty and there are no `estimators`, so there is nothing to train.")
    return settings


def resolve_source_path(settings: Settings) -> Settings:
    sources = {"source": settings.input.source, "test_source": settings.data.test_source}
    return settings.with_values(**{name: resolve_relative_to_home(uri) for name, uri in sources.items() if uri})


def resolve_relative_to_home(uri: str) -> str:
    """Resolve a relative `uri` against the home's parent, since a worker's working directory is arbitrary."""
    return uris.make_uri_absolute(uri, get_home().parent)


def load_read_options(assignments: Iterable[str], **flags: Any) -> ReadOptions:
    """Return the read options of `key=value` `assignments`, overridden by `flags`."""
    return validate_section(
        ReadOptions, _parse_assignments(assignments) | {name: value for name, value in flags.items() if value}
    )


def validate_section[M: BaseModel](section: type[M], values: Mapping[str, Any]) -> M:
    try:
        return section.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()
        first_error = errors[0]
        path, valid_names = _locate_setting(section, first_error["loc"])
        if first_error["type"] == "extra_forbidden":
            message = f"Unknown setting {path!r}. {suggest_name(str(first_error['loc'][-1]), valid_names)}"
        elif first_error["type"] == "missing":
            message = f"The setting {path!r} is required."
        elif first_error["type"] == "value_error" and isinstance(first_error["input"], dict):
            message = f"The table [{path}] is incomplete: {first_error['ctx']['error']}."
        else:
            # A union reports once for each of its branches.
            reasons = [error["msg"] for error in errors if error["input"] == first_error["input"]]
            message = (
                f"The setting {path!r} cannot be {first_error['input']!r}: {'; or '.join(dict.fromkeys(reasons))}."
            )
        raise InputError(redact_secrets(message)) from None


def _locate_setting(section: type[BaseModel], location: tuple[int | str, ...]) -> tuple[str, list[str]]:
    """Return the dotted name of the setting at a pydantic error's `location`, and the valid names in its section."""
    fields = section.model_fields
    if issubclass(section, ComposedSettings):
        fields, location = section.get_flat_fields(), location[1:]
    head, *rest = location
    field = fields.get(str(head))
    for field_type in (field.annotation, *get_args(field.annotation)) if field and rest else ():
        if isinstance(field_type, type) and issubclass(field_type, BaseModel):
            path, valid_names = _locate_setting(field_type, tuple(rest))
            return f"{head}.{path}", valid_names
    return str(head), list(fields)


def _read_config(config: Path) -> dict[str, Any]:
    try:
        return parse_config(config.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config file {config} as UTF-8 TOML: {error}") from None


def parse_config(text: str) -> dict[str, Any]:
    return _replace_nulls(tomllib.loads(text))


def _replace_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return None if value == NULL else {key: _replace_nulls(item) for key, item in value.items()}
    return [_replace_nulls(item) for item in value] if isinstance(value, list) else value


def _parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set expects KEY=VALUE, but got {assignment!r}.")
        try:
            value = parse_config(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text  # The shell has usually stripped the quotes.
        # Below any other table, a dot belongs to a column's name.
        for part in reversed(key.strip().split(".", 3 if key.strip().startswith("estimators.") else 1)):
            value = {part: value}
        values = merge_tables(values, value)
    return values


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    table_keys = [key for key in overrides if isinstance(overrides[key], dict) and isinstance(base.get(key), dict)]
    return {**base, **overrides, **{key: merge_tables(base[key], overrides[key]) for key in table_keys}}


def _resolve_paths(values: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `values` with paths resolved against `base_directory`, so that workers find the same files."""
    resolved = dict(values)
    for key, value in values.items():
        if key in {"score", "monitor"} and isinstance(value, dict):
            resolved[key] = _resolve_paths(value, base_directory)
        elif key in {"source", "test_source", "file", "output"} and isinstance(value, str):
            resolved[key] = uris.make_uri_absolute(value, base_directory)
    return resolved
