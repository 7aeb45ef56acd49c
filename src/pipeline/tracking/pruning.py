"""Removing a model's older runs, with their versions, files and reports.

A version is deleted before its files, files before their record, and a child run before its parent. So after an
interruption at any point, every remaining version still loads, and the next pruning removes the rest.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Run, ViewType
from mlflow.entities.model_registry import ModelVersion

from pipeline.monitoring import retention
from pipeline.tracking import internals
from pipeline.tracking.registry import Registry
from pipeline.tracking.relocation import check_owns_artifacts, get_local_path, get_sqlite_path
from pipeline.tracking.store import iterate_pages
from pipeline.utils.environment import get_home, get_tracking_uri
from pipeline.utils.formatting import format_size
from pipeline.utils.locks import acquire_lock

_PARENT_RUN_KINDS = ("train", "score", "monitor")  # Any other top-level run was created by the user.


@dataclass
class PruneResult:
    """The runs and versions that were removed, or would be in a dry run."""

    runs: list[str] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    bytes: int = 0  # of files on this machine

    def __str__(self) -> str:
        counts = ((len(self.runs), "run"), (len(self.versions), "version"))
        text = " and ".join(f"{count:,} {noun}{'' if count == 1 else 's'}" for count, noun in counts)
        return f"{text} ({format_size(self.bytes)})" if self.bytes else text


def prune_runs(registry: Registry, keep: int, dry_run: bool = False) -> PruneResult:
    """Keep the latest `keep` finished runs of each kind, all active runs, and the runs of protected versions."""
    experiment = registry.client.get_experiment_by_name(registry.name)
    if experiment is None:
        return PruneResult()
    check_owns_artifacts(experiment.artifact_location)
    with acquire_lock(f"prune {registry.name}"):
        if not dry_run:
            with registry.acquire_lock():
                registry.record_manual_changes()  # This protects a champion that was set in MLflow's UI.
        pruner = _Pruner(registry, experiment.experiment_id, keep, dry_run)
        for run in pruner.expired_runs:
            with registry.acquire_lock():  # No version may be promoted between the check and its removal.
                pruner.prune_run(run)
        pruner.compact_prediction_logs()
    if pruner.pruned.runs and not dry_run:
        internals.compact_store(get_sqlite_path())
    return pruner.pruned


def _select_expired_runs(runs: list[Run], keep: int) -> list[Run]:
    """Return the runs beyond `keep`, oldest first. Failed runs are counted apart and never displace a finished one."""
    newer_counts: Counter[tuple[str, bool]] = Counter()
    expired_runs = []
    for run in sorted(runs, key=lambda run: -run.info.start_time):
        if run.info.status not in {"RUNNING", "SCHEDULED"}:
            kind = run.data.tags["kind"]
            is_finished = run.info.status == "FINISHED" and run.info.lifecycle_stage == "active"
            if newer_counts[kind, True] >= keep or newer_counts[kind, is_finished] >= keep:
                expired_runs.append(run)
            newer_counts[kind, is_finished] += 1
    return expired_runs[::-1]


def _is_pipeline_version(version: ModelVersion, name: str) -> bool:
    """Return whether a training run of `name` registered `version`. MLflow's copy of a version has the same tags."""
    return version.name == name and "parent_run" in version.tags and not version.source.startswith("models:")


class _References:
    """The runs and logged models that versions use, other than those that training runs of `name` registered."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self._name = client, name
        self._ids: set[str] = set()
        self._newest_version: list[tuple[str, int]] | None = None

    def get_ids(self) -> set[str]:
        """Return a superset of their IDs. The registry is listed again if a version was added since the last call."""
        page = self._client.search_model_versions(max_results=1, order_by=["creation_timestamp DESC"])
        newest_version = [(version.name, version.creation_timestamp) for version in page]
        if newest_version != self._newest_version:
            self._newest_version, self._ids = newest_version, set(self._iterate_ids())
        return self._ids

    def _iterate_ids(self) -> Iterator[str]:
        for version in iterate_pages(self._client.search_model_versions, None, 1000, ["creation_timestamp ASC"]):
            if not _is_pipeline_version(version, self._name):
                location = version.source or ""
                if location.startswith("models:"):
                    location += f"/{self._client.get_model_version_download_uri(version.name, version.version)}"
                # In every form of a location (path, file:, runs:, models:), the owner's ID is one segment.
                yield from (version.run_id, *location.split("/"))


class _Pruner:
    def __init__(self, registry: Registry, experiment: str, keep: int, dry_run: bool) -> None:
        self._registry, self._client, self._experiment, self._dry_run = registry, registry.client, experiment, dry_run
        self.pruned = PruneResult()
        # Listed before the runs, so that a log whose run is absent cannot be that of a newer run.
        self._pending_rows = retention.find_pending_rows(registry.name)
        self._pending_versions = retention.get_pending_versions(self._pending_rows)
        self._references = _References(self._client, registry.name)
        parents = []
        self._children: dict[str, list[Run]] = defaultdict(list)
        # Soft-deleted runs are included unless the store is a server, which cannot erase them.
        view = ViewType.ACTIVE_ONLY if get_tracking_uri().startswith("http") else ViewType.ALL
        for run in iterate_pages(self._client.search_runs, [experiment], run_view_type=view, max_results=1000):
            if parent := run.data.tags.get("mlflow.parentRunId"):
                self._children[parent].append(run)
            elif run.data.tags.get("kind") in _PARENT_RUN_KINDS:
                parents.append(run)
        self.expired_runs = _select_expired_runs(parents, keep)
        self._kept_run_ids = {run.info.run_id for run in parents} - {run.info.run_id for run in self.expired_runs}

    def prune_run(self, run: Run) -> None:
        """Remove `run`. If it is referenced or has a protected version, remove only its unprotected versions."""
        run_id, referenced_ids = run.info.run_id, self._references.get_ids()
        children = self._children[run_id]
        others = [child for child in children if child.data.tags.get("kind") != "family"]
        is_kept = any(member.info.run_id in referenced_ids for member in [*others, run])
        for family in (child for child in children if child.data.tags.get("kind") == "family"):
            family_id = family.info.run_id
            versions = self._client.search_model_versions(f"run_id = '{family_id}'")
            models = self._client.search_logged_models([self._experiment], f"source_run_id = '{family_id}'")
            is_referenced = referenced_ids & {family_id, *(model.model_id for model in models)}
            if is_referenced or any(map(self._is_protected, versions)):
                is_kept = True
            else:
                self._remove_family(family, versions, models)
        if not is_kept:
            for member in [*others, run]:
                self._remove_run(member)
            self.pruned.runs.append(run_id)

    def compact_prediction_logs(self) -> None:
        """Keep only the pending predictions of runs that this or an earlier pruning removed."""
        for path, is_pending in self._pending_rows.items():
            if path.stem not in self._kept_run_ids:
                self.pruned.bytes += retention.compact_log(path, is_pending, self._dry_run)

    def _is_protected(self, version: ModelVersion) -> bool:
        return (
            not _is_pipeline_version(version, self._registry.name)
            or version.tags["parent_run"] in self._kept_run_ids  # A kept run adopted it from a killed one.
            or version.current_stage not in {None, "", "None"}
            or int(version.version) in self._pending_versions  # `monitor` needs its test metrics.
            or self._registry.is_retained(version)
        )

    def _remove_family(self, run: Run, versions: list[ModelVersion], models: list[LoggedModel]) -> None:
        for version in versions:
            self.pruned.versions.append(int(version.version))
            if not self._dry_run:
                self._client.delete_model_version(version.name, version.version)
        for model in models:
            self._remove_artifacts(model.artifact_location)
            if not self._dry_run:
                internals.hard_delete_logged_model(self._client, model.model_id)
        self._remove_run(run)

    def _remove_run(self, run: Run) -> None:
        name, run_id = self._registry.name, run.info.run_id
        self._remove_path(get_home() / "reports" / name / run_id)
        for path in (get_home() / "issued" / name).glob(f".*{run_id}.parquet"):  # A killed run leaves a temporary file.
            self._remove_path(path)
        self._remove_artifacts(run.info.artifact_uri)
        if not self._dry_run:
            internals.hard_delete_run(self._client, run_id)

    def _remove_artifacts(self, uri: str) -> None:
        if directory := get_local_path(uri):
            self._remove_path(directory)
            if not self._dry_run and directory.parent.is_dir() and not any(directory.parent.iterdir()):
                directory.parent.rmdir()  # MLflow's directory for the run or the model
        elif not self._dry_run:
            internals.delete_remote_artifacts(self._client, uri)

    def _remove_path(self, path: Path) -> None:
        is_directory = path.is_dir() and not path.is_symlink()
        files = path.rglob("*") if is_directory else [path]
        self.pruned.bytes += sum(file.stat().st_size for file in files if file.is_file())
        if self._dry_run:
            return
        if is_directory:
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
