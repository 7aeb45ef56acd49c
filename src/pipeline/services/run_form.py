"""Shortening a deployment's run form.

Prefect's UI renders each entry of a schema's `properties`, ordered by `position`, and preserves all other values. A
setting that is moved to `patternProperties` therefore leaves the form, and the server still accepts and validates it.
"""

from collections.abc import Mapping
from typing import Any

_COMMON_SETTINGS = {
    "Settings": ("source", "target", "name", "preset", "metric", "test_size", "promote", "if_changed"),
    "ReadOptions": ("table", "query"),
}
# A training run ignores the first four, and every deployment sets the last two.
_HIDDEN_SETTINGS = {"cron", "timezone", "score", "monitor", "refresh", "cache_if_down"}


def shorten_run_form(properties: Mapping[str, Any], definitions: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Edit the `definitions` that `properties` refer to, to show the common settings and then those in `values`."""
    for name, field in properties.items():
        if "$ref" not in field:
            continue
        section_name = field["$ref"].rpartition("/")[2]
        section, section_values = definitions[section_name], values.get(name, {})
        fields = section["properties"]
        candidates = dict.fromkeys([*_COMMON_SETTINGS.get(section_name, ()), *section_values])
        visible = [key for key in candidates if key not in _HIDDEN_SETTINGS]
        section["properties"] = {key: fields[key] | {"position": index} for index, key in enumerate(visible)}
        section["patternProperties"] = {f"^{key}$": fields[key] for key in fields if key not in visible}
        section["description"] = "Use the JSON tab for settings that are not shown here."
        shorten_run_form(section["properties"], definitions, section_values)
