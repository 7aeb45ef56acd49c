"""Resolution of a model reference, which is a registered name or an export directory."""

import os
from pathlib import Path

from pipeline.errors import InputError
from pipeline.serving.exported_model import is_export, load_export
from pipeline.serving.loaded_model import LoadedModel
from pipeline.utils.environment import get_home

# An export needs no MLflow.
lazy from pipeline.tracking.registry import Registry
lazy from pipeline.tracking.store import open_store, translate_errors
lazy from pipeline.tracking.targets import load_registered_model


def load_model(reference: str | os.PathLike[str]) -> LoadedModel:
    """Load NAME (its champion), NAME@ALIAS, NAME@VERSION, or the export in a directory."""
    if directory := find_export_directory(reference):
        return load_export(directory)
    with translate_errors():
        return load_registered_model(os.fspath(reference))


def find_export_directory(reference: str | os.PathLike[str]) -> Path | None:
    """Return the directory that `reference` names, or None for a registered model. Raise InputError if it is both."""
    # A registered name has no slash, and starts with a letter, a digit or an underscore.
    if not isinstance(reference, str) or "/" in reference or reference.startswith((".", "~")):
        return Path(reference).expanduser()
    if not reference or not is_export(Path(reference)):
        return None
    if _is_registered(name := reference.partition("@")[0]):
        raise InputError(
            f"{reference!r} is both a registered model and an export directory. Write ./{reference} for the export, "
            f"or {name}@champion for the registry's champion."
        )
    return Path(reference)


def _is_registered(name: str) -> bool:
    if not (os.environ.get("MLFLOW_TRACKING_URI") or (get_home() / "mlflow.db").exists()):
        return False  # Opening the store would create it.
    with translate_errors():
        return Registry(open_store(), name).exists()
