"""Resolution of a model reference to one version for each target.

The common name of several targets is a registered model with no versions, whose tag lists the members' names.
"""

from pipeline.serving.loaded_model import LoadedModel, Member
from pipeline.tracking.registry import CHAMPION, LoadedVersion, Registry, open_registry, open_registry_for_reading


def resolve_versions(registry: Registry, alias_or_number: str) -> tuple[tuple[str, int], ...]:
    """Return the registered name and the version of each member of `registry`, without loading a model."""
    members = registry.list_members()
    return tuple((member.name, int(member.get_version(alias_or_number or CHAMPION).version)) for member in members)


def load_versions(reference: str) -> list[LoadedVersion]:
    """Load the version of each member that `reference` names: NAME, NAME@ALIAS or NAME@VERSION."""
    name, _, alias_or_number = reference.partition("@")
    return [member.load(alias_or_number) for member in open_registry(name).list_members()]


def combine_versions(name: str, versions: list[LoadedVersion]) -> LoadedModel:
    return LoadedModel(name, tuple(Member(loaded.name, loaded.version, loaded.saved.model) for loaded in versions))


def load_registered_model(reference: str) -> LoadedModel:
    """Load all targets of `reference` for scoring."""
    name, _, alias_or_number = reference.partition("@")
    members = open_registry_for_reading(name).list_members()
    return combine_versions(name, [member.load(alias_or_number) for member in members])
