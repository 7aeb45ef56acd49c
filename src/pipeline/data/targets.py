"""One single-target dataset, with its settings, for each target of a source."""

import hashlib
from dataclasses import dataclass, replace

from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset, build_dataset
from pipeline.errors import InputError
from pipeline.io.sources import Source, slugify_name
from pipeline.parsing.strings import to_category

_MAX_NAME_LENGTH, _SUFFIX_LENGTH = 100, 8


@dataclass(frozen=True, repr=False)
class TargetJobs:
    """The single-target runs of one training call. With several, `name` is their common name."""

    name: str
    jobs: list[tuple[Dataset, Settings]]


def build_target_jobs(source: Source, settings: Settings) -> TargetJobs:
    """Return a job for each target of `settings`, or else of `source`. Each leaves the other targets unused."""
    name = settings.operations.name or source.name
    requested = settings.data.targets or source.targets
    targets = [to_category(source.table.require_column(target, "the target")) for target in requested]
    if len(set(targets)) < len(targets):
        raise InputError(f"`target` names the column {max(targets, key=targets.count)!r} more than once.")
    if len(targets) < 2:
        return TargetJobs(name, [(build_dataset(source, settings), settings)])
    jobs: list[tuple[Dataset, Settings]] = []
    for target, member_name in zip(targets, _name_members(name, targets), strict=True):
        drop = [*settings.modeling.drop, *(other for other in targets if other != target)]
        member_settings = settings.with_values(target=target, name=member_name, drop=drop)
        data = build_dataset(source, member_settings)
        if jobs and data.table.frame.index.equals((first := jobs[0][0]).table.frame.index):
            shared_values = {column: first.values.get(column, values) for column, values in data.values.items()}
            data = replace(data, values=shared_values)  # The same rows parse equally, so one copy suffices.
        jobs.append((data, member_settings))
    return TargetJobs(name, jobs)


def _name_members(name: str, targets: list[str]) -> list[str]:
    """Return NAME-TARGET for each of `targets`. A name that is too long or ambiguous ends in a hash."""
    names = [f"{name}-{slugify_name(target)}" for target in targets]
    keys = [member_name.casefold() for member_name in names]
    return [
        member_name
        if len(member_name) <= _MAX_NAME_LENGTH and keys.count(member_name.casefold()) == 1
        else f"{member_name[: _MAX_NAME_LENGTH - _SUFFIX_LENGTH - 1]}-{_hash_text(f'{name}/{target}')}"
        for member_name, target in zip(names, targets, strict=True)
    ]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_SUFFIX_LENGTH]
