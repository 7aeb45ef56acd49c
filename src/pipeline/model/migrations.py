"""Migrations from each stored format to the next. Files are migrated when read, and never rewritten.

A migration takes the stored class's name and its JSON description, in which arrays are still referenced by name.
"""

from collections.abc import Callable
from typing import Any

Description = dict[str, Any]


def _migrate_format_1(class_name: str, description: Description) -> Description:
    """Return `description` with the fields of format 2 empty, so that predictions and warnings are unchanged."""
    added_fields: dict[str, Description] = {
        "Model": {"bounds": [None, None], "calibrated_until": {}},
        "Record": {"metric": "rmse", "quantile": 0.5, "weight": None, "held_out": None, "snapshot": None},
    }
    if class_name == "Model":
        intervals = description["intervals"]
        single_level = {"levels": [0.9], "below": [intervals["below"]], "above": [intervals["above"]]}
        description = description | {"intervals": intervals | single_level | {"error_model": None}, "background": None}
    return description | added_fields.get(class_name, {})


# Each field that formats 3 to 5 add defaults to the earlier behavior, so they need no step.
_MIGRATIONS: dict[int, Callable[[str, Description], Description]] = {1: _migrate_format_1}


def migrate_description(class_name: str, description: Description, stored_format: int) -> Description:
    """Return `description`, which has `stored_format`, in the current format."""
    for source, migrate in _MIGRATIONS.items():
        if source >= stored_format:
            description = migrate(class_name, description)
    return description
