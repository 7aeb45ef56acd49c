"""One registered model: its versions, its aliases, and the history of its champion."""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

lazy from mlflow.entities.model_registry import ModelVersion, RegisteredModel
lazy from mlflow.exceptions import MlflowException

from pipeline.errors import InputError, PipelineError, format_list, suggest_name
from pipeline.tracking.sqlite_reader import open_store_for_reading
from pipeline.tracking.store import iterate_pages, open_store
from pipeline.utils.locks import acquire_lock
lazy from pipeline.tracking.logged_models import load_saved_model

if TYPE_CHECKING:  # A dataclass would resolve a lazy import in its annotations.
    from mlflow import MlflowClient

    from pipeline.model.serialization import SavedModel

CHAMPION, CHALLENGER = "champion", "challenger"
_EXPECTED_CHAMPION_TAG = "pipeline.champion"  # the versions that `champion` may name unless it was moved manually
_PINNED_TAG = "pipeline.pinned"
_PROMOTIONS_TAG = "pipeline.promotions"
_MEMBERS_TAG = "pipeline.members"  # of the common name of several targets
_MAX_PROMOTIONS = 40  # per version, since a tag's length is limited
_NONE = "none"


@dataclass(frozen=True)
class Promotion:
    time: str
    version: int
    by: str  # "gate", "promote", "rollback" or "MLflow"


class Registry:
    def __init__(self, client: MlflowClient, name: str) -> None:
        self.client, self.name = client, name

    def exists(self) -> bool:
        return self._get_registered_model() is not None

    def require_registered_model(self) -> Registry:
        if not self.exists():
            names = [model.name for model in self.client.search_registered_models(max_results=1000)]
            raise InputError(f"There is no model {self.name!r}. {suggest_name(self.name, names)}")
        return self

    def get_members(self) -> dict[str, Registry]:
        """Return the registry of each target, by target, if this is the common name of several; else an empty dict."""
        model = self._get_registered_model()
        names = json.loads(model.tags.get(_MEMBERS_TAG, "{}")) if model else {}
        return {target: Registry(self.client, name) for target, name in names.items()}

    def list_members(self) -> list[Registry]:
        """Return the registry of each target: only this one, unless it is a common name."""
        return list(self.get_members().values()) or [self]

    def require_single_target(self) -> Registry:
        if members := self.get_members():
            names = format_list(repr(member.name) for member in members.values())
            raise InputError(f"{self.name!r} is the common name of {names}, and one target's model is needed.")
        return self

    def set_members(self, names: dict[str, str]) -> None:
        """Make this the common name of the single-target models `names`, which are by target."""
        if self._get_registered_model() is None:
            self.client.create_registered_model(self.name, description="The common name of several targets.")
        self._set_tag(_MEMBERS_TAG, json.dumps(names, ensure_ascii=False))

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return the lock that serializes changes of `champion`, since aliases have no compare-and-swap."""
        return acquire_lock(f"registry {self.name}")

    def add_version(self, model_id: str, run_id: str, tags: dict[str, str], description: str) -> int:
        if self._get_registered_model() is None:
            self.client.create_registered_model(self.name)
        # Given models:/ID, the registry would look in the process's default store rather than in ours.
        source = self.client.get_logged_model(model_id).artifact_location
        created = self.client.create_model_version(
            self.name, source, run_id, tags, description=description, model_id=model_id
        )
        # MLflow's client repeats a request whose response was lost.
        for duplicate in self.client.search_model_versions(f"run_id = '{run_id}'"):
            if duplicate.name == self.name and int(duplicate.version) != int(created.version):
                self.client.delete_model_version(self.name, duplicate.version)
        return int(created.version)

    def list_versions(self, condition: str = "") -> list[ModelVersion]:
        versions = iterate_pages(self.client.search_model_versions, f"name = '{self.name}'{condition}", 1000)
        return sorted(versions, key=lambda version: int(version.version))

    def get_aliases(self) -> dict[str, int]:
        model = self._get_registered_model()
        return {alias: int(version) for alias, version in model.aliases.items()} if model else {}

    def set_alias(self, alias: str, version: int) -> None:
        self.client.set_registered_model_alias(self.name, alias, str(version))

    def get_version(self, reference: str | int = CHAMPION) -> ModelVersion:
        """Return the version that `reference` names, by alias or by number."""
        aliases = self.get_aliases()
        number = aliases.get(str(reference), reference)
        if str(number).isdecimal():
            try:
                return self.client.get_model_version(self.name, str(number))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
            raise InputError(f"{self.name!r} has no version {number}. See `pipeline models {self.name}`.")
        if reference == CHAMPION:
            raise InputError(f"{self.name!r} has no champion. Use {self.name}@{CHALLENGER}, or `pipeline promote`.")
        raise InputError(f"{self.name!r} has no alias {reference!r}. {suggest_name(str(reference), aliases)}")

    def load(self, reference: str | int = "") -> LoadedVersion:
        """Load the version that `reference` names, by alias or by number; the champion by default."""
        version = self.get_version(reference or CHAMPION)
        return LoadedVersion(self.client, self.name, int(version.version), load_saved_model(self.client, version))

    def find_saved_model(self, reference: str | int) -> SavedModel | None:
        """Return the model of an alias or version number, or None if that version is missing or corrupt."""
        try:
            return self.load(reference).saved
        except PipelineError:
            return None

    def is_retained(self, version: ModelVersion) -> bool:
        """Return whether `version` has an alias or was ever champion, in which case `rollback` depends on it."""
        return int(version.version) in self.get_aliases().values() or bool(_read_promotions(version))

    def get_champion(self) -> int | None:
        return self.get_aliases().get(CHAMPION)

    def is_pinned(self) -> bool:
        model = self._get_registered_model()
        return model is not None and (_PINNED_TAG in model.tags or self._is_champion_moved(model))

    def set_champion(self, version: int, by: str) -> None:
        """Move `champion`. A crash between these steps must not look like a manual change."""
        self._set_tag(_EXPECTED_CHAMPION_TAG, f"{self.get_champion() or _NONE},{version}")
        self.set_alias(CHAMPION, version)
        self._record_promotion(version, by)
        self._set_tag(_EXPECTED_CHAMPION_TAG, str(version))

    def promote_version(self, reference: str | int, by: str = "promote") -> int:
        version = self.get_version(reference)
        load_saved_model(self.client, version)  # A champion must load.
        with self.acquire_lock():
            self.record_manual_changes()
            self._set_tag(_PINNED_TAG, "true")
            if self.get_champion() != int(version.version):
                self.set_champion(int(version.version), by)
        return int(version.version)

    def roll_back_champion(self) -> int:
        champions: list[int] = []  # champions that have not been rolled back from, and still exist
        for promotion in self.get_history():
            while promotion.by == "rollback" and champions and champions.pop() != promotion.version:
                continue
            champions.append(promotion.version)
        champion = self.get_champion()
        if not (candidates := [version for version in champions if version != champion]):
            raise InputError(f"{self.name!r} has no earlier champion to roll back to.")
        return self.promote_version(candidates[-1], "rollback")

    def get_history(self) -> list[Promotion]:
        with self.acquire_lock():
            self.record_manual_changes()
        promotions = [promotion for version in self.list_versions() for promotion in _read_promotions(version)]
        return sorted(promotions, key=lambda promotion: promotion.time)

    def unpin_champion(self) -> None:
        with self.acquire_lock():
            self.record_manual_changes()
            if self.is_pinned():
                self.client.delete_registered_model_tag(self.name, _PINNED_TAG)

    def record_manual_changes(self) -> None:
        """Record a change of `champion` made through MLflow's UI or API, which keeps no history of aliases."""
        if (model := self._get_registered_model()) is None:
            return
        champion, expected = self.get_champion(), model.tags.get(_EXPECTED_CHAMPION_TAG, _NONE)
        if expected == str(champion or _NONE):
            return
        if was_moved := self._is_champion_moved(model):
            self._set_tag(_PINNED_TAG, "true")
        # A champion with no recorded promotion means that `set_champion` was interrupted.
        if champion and (was_moved or not _read_promotions(self.get_version(champion))):
            self._record_promotion(champion, "MLflow" if was_moved else "gate")
        self._set_tag(_EXPECTED_CHAMPION_TAG, str(champion or _NONE))

    def get_overview(self) -> dict[str, Any]:
        history, aliases, versions = self.get_history(), self.get_aliases(), self.list_versions()
        return {
            "champion": aliases.get(CHAMPION),
            "pinned": self.is_pinned(),
            "versions": [
                {
                    "version": int(version.version),
                    "family": version.tags.get("family"),
                    "run_id": version.tags.get("parent_run"),
                    "label": version.tags.get("label"),
                    "time": datetime.fromtimestamp(version.creation_timestamp // 1000, UTC).isoformat(),
                    **{
                        key: float(version.tags[key]) if key in version.tags else None
                        for key in ("cv_rmse", "test_rmse")
                    },
                    "aliases": sorted(alias for alias, number in aliases.items() if number == int(version.version)),
                }
                for version in versions
            ],
            "history": [asdict(promotion) for promotion in history],
        }

    def _get_registered_model(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code in {"RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"}:
                return None
            raise

    @staticmethod
    def _is_champion_moved(model: RegisteredModel) -> bool:
        return str(model.aliases.get(CHAMPION, _NONE)) not in model.tags.get(_EXPECTED_CHAMPION_TAG, _NONE).split(",")

    def _record_promotion(self, version: int, by: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        promotions = [*_read_promotions(self.get_version(version)), Promotion(now, version, by)]
        text = json.dumps([asdict(promotion) for promotion in promotions[-_MAX_PROMOTIONS:]])
        self.client.set_model_version_tag(self.name, str(version), _PROMOTIONS_TAG, text)

    def _set_tag(self, key: str, value: str) -> None:
        self.client.set_registered_model_tag(self.name, key, value)


@dataclass(frozen=True, repr=False)
class LoadedVersion:
    client: MlflowClient
    name: str
    version: int
    saved: SavedModel


def open_registry(name: str) -> Registry:
    return Registry(open_store(), name).require_registered_model()


def open_registry_for_reading(name: str) -> Registry:
    """Return the registry of `name` for a short command. With a SQLite store, loading and listing import no MLflow."""
    return Registry(open_store_for_reading(), name).require_registered_model()


def load_version(reference: str) -> LoadedVersion:
    """Load the version that `reference` names: NAME, NAME@ALIAS or NAME@VERSION."""
    name, _, alias_or_number = reference.partition("@")
    return open_registry(name).load(alias_or_number)


def _read_promotions(version: ModelVersion) -> list[Promotion]:
    return [Promotion(**fields) for fields in json.loads(version.tags.get(_PROMOTIONS_TAG, "[]"))]
