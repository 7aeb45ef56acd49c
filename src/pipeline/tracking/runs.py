"""MLflow runs that always reach a final status, even if their process is killed."""

import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from pipeline.config.serialization import flatten_settings, format_config
from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset
from pipeline.errors import InputError, PipelineError
from pipeline.evaluation.run_result import RunResult
from pipeline.io.sources import get_model_name, needs_download
from pipeline.tracking import provenance
from pipeline.tracking.artifact_names import CONFIG_FILE, RESULT_FILE
from pipeline.tracking.registry import Registry
from pipeline.tracking.store import disable_retries, ensure_experiment, open_store, translate_errors
from pipeline.utils.environment import ensure_home_directory, get_home, redact_secrets
from pipeline.utils.locks import acquire_lock, get_home_id, is_alive, is_locked

FLOW_RUN_ID_TAG = "prefect_flow_run_id"
FLOW_RUN_NAME_TAG = "prefect_flow_run_name"
_HOME_TAG = "pipeline.home"
_FINGERPRINT_TAG = "pipeline.work"
_GATE_CHAMPION_TAG = "pipeline.settled"  # the champion after the gate; absent if it was pinned
MAX_VALUE_LENGTH = 5_000


@dataclass(frozen=True, repr=False)
class Run:
    client: MlflowClient
    experiment: str
    id: str

    def log(
        self,
        metrics: Mapping[str, float] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        curves: Mapping[str, Sequence[tuple[int, float]]] | None = None,
        model_id: str | None = None,
    ) -> None:
        now = int(time.time() * 1000)
        points = {**{name: [(0, value)] for name, value in (metrics or {}).items()}, **(curves or {})}
        self.client.log_batch(
            self.id,
            [
                Metric(_sanitize_key(name), value, now, step, model_id)
                for name, curve in points.items()
                for step, value in curve
            ],
            [Param(_sanitize_key(name), _format_value(value)) for name, value in (params or {}).items()],
            [RunTag(name, _format_value(value)) for name, value in (tags or {}).items()],
        )

    def log_bytes(self, name: str, content: bytes) -> None:
        """Store `content` as the artifact `name`."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, name).write_bytes(content)
            self.client.log_artifact(self.id, str(Path(directory, name)))

    def prepare_report_path(self, name: str) -> Path:
        """Return the report's path. Its directory is a symlink to the run's artifacts if they are in the home."""
        directory = ensure_home_directory("reports") / name / self.id
        artifact_uri = self.client.get_run(self.id).info.artifact_uri
        if artifact_uri.startswith(f"{get_home().as_uri()}/") and not directory.exists():
            Path.from_uri(artifact_uri).mkdir(parents=True, exist_ok=True)
            directory.parent.mkdir(exist_ok=True)
            directory.symlink_to(os.path.relpath(Path.from_uri(artifact_uri).resolve(), directory.parent.resolve()))
        return directory / "report.html"

    def log_report(self, path: Path, images: Mapping[str, bytes]) -> None:
        (path.parent / "plots").mkdir(exist_ok=True)
        for name, image in images.items():
            (path.parent / "plots" / f"{name}.png").write_bytes(image)
        if not path.parent.is_symlink():
            self.client.log_artifact(self.id, str(path))
            self.client.log_artifacts(self.id, str(path.parent / "plots"), "plots")

    def start_child(self, name: str, kind: str, status: str = "FINISHED") -> AbstractContextManager[Run]:
        tags = {"mlflow.parentRunId": self.id, "kind": kind, _HOME_TAG: get_home_id()}
        return _manage_run(self.client, self.experiment, name, tags, status)


@dataclass(frozen=True)
class Caller:
    """The origin of a run: `tags` that identify it, and a callback `on_start` that receives the new run."""

    tags: Mapping[str, str] = field(default_factory=dict)
    on_start: Callable[[Run], None] = lambda _: None


def read_artifact(client: MlflowClient, run: mlflow.entities.Run | None, name: str) -> str | None:
    """Return the text of the artifact `name`, or None if `run` is None or the artifact is missing."""
    if run is None or name not in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]:
        return None
    with tempfile.TemporaryDirectory() as temporary_directory:
        return Path(client.download_artifacts(run.info.run_id, name, temporary_directory)).read_text("utf-8")


def read_run_result(client: MlflowClient, run: mlflow.entities.Run | None) -> RunResult | None:
    text = read_artifact(client, run, RESULT_FILE)
    return RunResult.model_validate_json(text) if text else None


def get_training_run(client: MlflowClient, run_id: str) -> mlflow.entities.Run:
    """Return the training run `run_id`, or the one that it is a child run of."""
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code not in {"RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"}:
            raise
        raise InputError(f"There is no run {run_id!r}. `pipeline runs NAME` lists the run IDs of a model.") from None
    if parent_id := run.data.tags.get("mlflow.parentRunId"):
        return get_training_run(client, parent_id)
    if run.data.tags.get("kind") != "train":
        raise InputError(f"Run {run_id} is not a training run. `pipeline runs NAME` lists those of a model.")
    return run


def find_last_training_run(client: MlflowClient, experiment: str) -> mlflow.entities.Run | None:
    finished = client.search_runs([experiment], "tags.kind = 'train' and status = 'FINISHED'", max_results=1)
    return next(iter(finished), None)


def was_pinned(run: mlflow.entities.Run) -> bool:
    """Return whether the champion was pinned when the finished training run `run` reached the gate."""
    return _GATE_CHAMPION_TAG not in run.data.tags


@dataclass(frozen=True, repr=False)
class TrainingRun(Run):
    settings: Settings
    registry: Registry
    fingerprint: str  # of the data, settings and code
    provenance: Mapping[str, Any]  # what its config records about the data and the libraries
    last_run: mlflow.entities.Run | None  # the model's last finished training run
    warnings: tuple[str, ...]  # from opening the experiment

    @property
    def checkpoint_directory(self) -> Path:
        """The directory that holds a finished search until the run finishes."""
        return get_home() / "searches" / self.registry.name

    def record_gate_result(self, champion: int | None) -> None:
        """Record the gate's choice, under the registry's lock. A pin leaves the choice open for a later run."""
        if not self.registry.is_pinned():
            self.log(tags={_GATE_CHAMPION_TAG: str(champion)})


@dataclass(frozen=True, repr=False)
class TrainingLock:
    """The exclusive right to train one registered model in this home."""

    client: MlflowClient
    experiment: str
    registry: Registry
    last_run: mlflow.entities.Run | None
    warnings: tuple[str, ...]


@contextmanager
def acquire_training_lock(name: str) -> Iterator[TrainingLock]:
    """Wait for the training lock of the model `name`, and terminate its stale runs."""
    with acquire_lock(f"train {name}", f"Waiting for another run of {name!r} to end."), translate_errors():
        client = open_store()
        experiment, warnings = ensure_experiment(client, name)
        for run in _terminate_stale_runs(client, experiment, has_training_lock=True):
            warnings.append(f"Run {run.info.run_id} exited without a final status, and is now marked KILLED.")
        last_run = find_last_training_run(client, experiment)
        yield TrainingLock(client, experiment, Registry(client, name), last_run, tuple(warnings))


def terminate_stale_mlflow_runs(name: str, experiment: str) -> None:
    """Terminate the stale runs of the model `name`, unless an active training run has already done so."""
    if not is_locked(f"train {name}"):
        with acquire_lock(f"train {name}"), translate_errors():
            _terminate_stale_runs(open_store(), experiment, has_training_lock=True)


def is_unchanged(lock: TrainingLock, data: Dataset, settings: Settings) -> bool:
    """Return whether a run would repeat the last one: same fingerprint and champion, and no report to add."""
    if settings.operations.report and lock.last_run and lock.last_run.data.params.get("report") == "false":
        return False
    fingerprint = provenance.compute_run_fingerprint(provenance.compute_data_fingerprint(data, settings), settings)
    tags = lock.last_run.data.tags if lock.last_run else {}
    is_gate_disabled = settings.promotion.promote == "manual" or lock.registry.is_pinned()
    is_gate_current = is_gate_disabled or tags.get(_GATE_CHAMPION_TAG) == str(lock.registry.get_champion())
    return tags.get(_FINGERPRINT_TAG) == fingerprint and is_gate_current


@contextmanager
def start_training_run(lock: TrainingLock, data: Dataset, settings: Settings, caller: Caller) -> Iterator[TrainingRun]:
    """Start the parent run of one training, and log its settings and provenance."""
    data_fingerprint = provenance.compute_data_fingerprint(data, settings)
    fingerprint = provenance.compute_run_fingerprint(data_fingerprint, settings)
    settings = settings.with_values(name=data.name, target=data.target.name)
    fingerprints = {
        "data_fingerprint": data_fingerprint,
        "source_fingerprint": provenance.compute_source_fingerprint(data.table, data.test_table),
        "code_fingerprint": provenance.compute_code_fingerprint(),
    }
    tags = {_FINGERPRINT_TAG: fingerprint, "data_source": data.origin, **fingerprints, **provenance.get_code_tags()}
    origin = {"rows": len(data.y), **fingerprints, "libraries": provenance.get_library_versions(settings)}
    with _start_parent_run(lock.client, lock.experiment, "train", caller, tags) as run:
        _log_settings(run, settings, origin)
        provenance.log_source(run.client, run.id, settings.input.source, settings.reading, "training", data_fingerprint)
        training_run = TrainingRun(
            run.client,
            run.experiment,
            run.id,
            settings,
            lock.registry,
            fingerprint,
            origin,
            lock.last_run,
            lock.warnings,
        )
        yield training_run
    for checkpoint in training_run.checkpoint_directory.glob("*"):
        checkpoint.unlink()


def _log_settings(run: Run, settings: Settings, origin: Mapping[str, Any]) -> None:
    run.log(params=flatten_settings(settings))
    log_config(run, settings, origin)
    if label := settings.operations.label:
        run.client.update_run(run.id, name=redact_secrets(label))


def log_config(run: Run, settings: Settings, origin: Mapping[str, Any]) -> None:
    """Store `settings` as the config of `run`, with `origin` as its provenance."""
    config = format_config(settings.with_values(from_run=None, split_from=None), {"run_id": run.id, **origin})
    run.client.log_text(run.id, config, CONFIG_FILE)


@contextmanager
def record_failure(settings: Settings, caller: Caller) -> Iterator[None]:
    """Log a FAILED training run if the block raises. It covers reading the source, which precedes the run."""
    try:
        yield
    except Exception:
        name = resolve_model_name(settings)
        # The run records the error and re-raises it. If the store fails too, the original error is raised.
        with suppress(Exception), start_run(open_store(), name, "train", caller) as run:
            _log_settings(run, settings, {})
            raise
        raise


@contextmanager
def start_run(client: MlflowClient, name: str, kind: str, caller: Caller) -> Iterator[Run]:
    """Start a run that needs no training lock, such as scoring or monitoring, in the experiment `name`."""
    with translate_errors():
        experiment, _ = ensure_experiment(client, name)
        _terminate_stale_runs(client, experiment, has_training_lock=False)
        with _start_parent_run(client, experiment, kind, caller, {}) as run:
            yield run


def resolve_model_name(settings: Settings) -> str:
    """Return the model's name without a download. A UCI source that is not cached is named after its URI."""
    if settings.operations.name or not needs_download(settings.input.source):
        with suppress(PipelineError):
            return get_model_name(settings.with_values(refresh=False))
    return re.sub(r"\W+", "-", redact_secrets(Path(settings.input.source).stem)).strip("-")[:100] or "table"


@contextmanager
def _start_parent_run(
    client: MlflowClient, experiment: str, kind: str, caller: Caller, tags: Mapping[str, str]
) -> Iterator[Run]:
    name = " ".join(filter(None, [kind, caller.tags.get(FLOW_RUN_NAME_TAG), f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"]))
    with _manage_run(client, experiment, name, {"kind": kind, _HOME_TAG: get_home_id(), **tags, **caller.tags}) as run:
        caller.on_start(run)
        yield run


@contextmanager
def _manage_run(
    client: MlflowClient, experiment: str, name: str, tags: dict[str, str], status: str = "FINISHED"
) -> Iterator[Run]:
    formatted_tags = {key: _format_value(value) for key, value in tags.items()}
    run = Run(client, experiment, client.create_run(experiment, tags=formatted_tags, run_name=name).info.run_id)
    try:
        yield run
    except BaseException as error:
        with suppress(Exception), disable_retries():  # If the store is what failed, the next run terminates this one.
            client.set_terminated(run.id, "FAILED" if isinstance(error, Exception) else "KILLED")
            run.log(tags={"error": str(error) or type(error).__name__})
        raise
    client.set_terminated(run.id, status)


def _terminate_stale_runs(client: MlflowClient, experiment: str, has_training_lock: bool) -> list[mlflow.entities.Run]:
    """Mark runs whose process has exited as KILLED, and return the training runs among them.

    Only this home's runs are considered, since its locks say nothing about other machines.
    """

    def is_stale(run: mlflow.entities.Run) -> bool:
        if flow_run := run.data.tags.get(FLOW_RUN_ID_TAG):
            return not is_alive(flow_run)
        return has_training_lock and run.data.tags["kind"] not in {"score", "monitor"}

    running = client.search_runs([experiment], f"status = 'RUNNING' and tags.`{_HOME_TAG}` = '{get_home_id()}'")
    stale_runs = list(filter(is_stale, running))
    for run in stale_runs:
        if run.data.tags["kind"] == "family":
            for model in client.search_logged_models([experiment], f"source_run_id = '{run.info.run_id}'"):
                if str(model.status) == "PENDING":
                    client.finalize_logged_model(model.model_id, "FAILED")
        client.set_terminated(run.info.run_id, "KILLED")
    return [run for run in stale_runs if run.data.tags["kind"] == "train"]


def _sanitize_key(name: str) -> str:
    """Replace the characters that MLflow rejects in a key, and slashes, which it treats as path separators."""
    return re.sub(r"[^\w .-]|\.(?=\.)", "_", name)[:250]


def _format_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return redact_secrets(text)[:MAX_VALUE_LENGTH]
