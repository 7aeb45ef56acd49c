"""The model of `pipeline serve`, which is reloaded when its alias changes."""

import threading
import time

from pipeline.serving.export_scripts import open_export
from pipeline.serving.http.app import ServedModel
from pipeline.tracking.references import find_export_directory
from pipeline.utils.console import print_line

# An export needs no MLflow.
lazy from pipeline.tracking.registry import open_registry
lazy from pipeline.tracking.store import translate_errors
lazy from pipeline.tracking.targets import combine_versions, resolve_versions

_POLL_SECONDS = 2


def open_served_model(reference: str) -> ServedModel:
    """Load the registered model or the export that `reference` names."""
    if directory := find_export_directory(reference):
        return open_export(directory)
    with translate_errors():
        return AliasWatcher(reference)


class AliasWatcher(ServedModel):
    """The versions that an alias points to. New versions replace them only after loading succeeds."""

    def __init__(self, reference: str) -> None:
        name, _, self._alias_or_number = reference.partition("@")
        self._registry = open_registry(name)
        self._load_versions()

    def start_updates(self) -> None:
        if not self._alias_or_number.isdecimal():
            threading.Thread(target=self._poll_alias, daemon=True).start()

    def _poll_alias(self) -> None:
        """Poll the registry forever. While it is unavailable or a new version is corrupt, keep the loaded model."""
        last_error = None
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                with translate_errors():
                    self._reload_if_changed()
                last_error = None
            except Exception as error:
                if str(error) != last_error:
                    print_line(f"warning: Still serving {self.current.version_text}. {error}", err=True)
                last_error = str(error)

    def _reload_if_changed(self) -> None:
        loaded_versions = tuple((member.name, member.version) for member in self.current.members)
        if resolve_versions(self._registry, self._alias_or_number) != loaded_versions:
            self._load_versions()
            print_line(f"Serving {self.current.version_text} of {self.current.name}.")

    def _load_versions(self) -> None:
        versions = [member.load(self._alias_or_number) for member in self._registry.list_members()]
        self.current = combine_versions(self._registry.name, versions)
