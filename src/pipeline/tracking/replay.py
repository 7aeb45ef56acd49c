"""Storing a training run's config and split, and training with them again."""

import tempfile
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pipeline.config.loading import PROVENANCE_TABLE, build_settings, load_values, merge_tables, parse_config
from pipeline.config.settings import Settings
from pipeline.errors import InputError, format_list
from pipeline.tracking.artifact_names import CONFIG_FILE
from pipeline.utils.uris import FRAME_URI

# The command line reads its settings before it starts Prefect's server, and imports these while that starts.
lazy from pipeline.data.split import Split
lazy from pipeline.data.split_record import SplitRecord
lazy from pipeline.evaluation.run_history import has_same_data
lazy from pipeline.model.serialization import load_stored_object
lazy from pipeline.tracking.runs import TrainingRun, get_training_run, log_config, read_artifact
lazy from pipeline.tracking.store import open_store, translate_errors

_SPLIT_FILE = "split.safetensors"
_INVOCATION_SETTINGS = {"label", "if_changed", "dask_scheduler"}  # They describe one call, not the experiment.


def load_run_settings(config: Path | None, assignments: Iterable[str] = (), **flags: Any) -> Settings:
    """Return the settings as `load_settings` does. With `from_run`, they override the config that this run stored."""
    overrides = load_values(config, assignments, **flags)
    if "from_run" not in overrides:
        return build_settings(overrides)
    stored, provenance = read_run_config(str(overrides["from_run"]))
    run_id = provenance["run_id"]
    inherited = {name: value for name, value in stored.items() if name not in _INVOCATION_SETTINGS}
    values = merge_tables(inherited | {"split_from": run_id}, overrides | {"from_run": run_id})
    for name in ("source", "test_source"):
        if inherited.get(name) == FRAME_URI and name not in overrides:
            raise InputError(f"The `{name}` of run {run_id} was a frame, which is not stored. Pass it again.")
    if masked := [path for path in provenance["masked"] if _get_value(values, path) == _get_value(stored, path)]:
        names = format_list(".".join(map(str, path)) for path in masked)
        raise InputError(f"Run {run_id} did not store {names}: a secret, or not a TOML value. Set it again.")
    return build_settings(values)


def _get_value(values: Mapping[str, Any], path: list[Any]) -> Any:
    try:
        return reduce(getitem, path, values)
    except LookupError, TypeError:
        return None


def read_run_config(run_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that the training run `run_id` stored, and its provenance."""
    with translate_errors():
        client = open_store()
        text = read_artifact(client, get_training_run(client, run_id), CONFIG_FILE)
    if text is None:
        raise InputError(
            f"Run {run_id} cannot be replayed: it has no {CONFIG_FILE}, which release 0.3 and earlier did not store. "
            "Its params in MLflow show its settings."
        )
    values = parse_config(text)
    return values, values.pop(PROVENANCE_TABLE)


def log_split(run: TrainingRun, split: Split) -> None:
    run.log_bytes(_SPLIT_FILE, split.to_record().to_bytes())


def load_split_record(run_id: str) -> SplitRecord:
    with translate_errors(), tempfile.TemporaryDirectory() as directory:
        client = open_store()
        run_id = get_training_run(client, run_id).info.run_id
        if _SPLIT_FILE not in [artifact.path for artifact in client.list_artifacts(run_id)]:
            raise InputError(
                f"Run {run_id} stored no split: it ended before that stage, or is from release 0.3 or earlier."
            )
        return load_stored_object(SplitRecord, Path(client.download_artifacts(run_id, _SPLIT_FILE, directory)))


def log_resolved_config(run: TrainingRun, settings: Settings, split: Split) -> None:
    """Replace the config of `run` with `settings`, in which the trials of `reuse_search` are explicit."""
    key_names = [column.name for column in split.key]
    time_column = split.time_axis.column if split.time_axis else None
    provenance = {**run.provenance, "split_key": key_names, "time_column": time_column}
    log_config(run, settings.with_values(reuse_search=False), provenance)


def find_replay_differences(run: TrainingRun) -> list[str]:
    """Return a warning for each cause, other than the settings, by which `run` may differ from its `from_run`."""
    if not (run_id := run.settings.operations.from_run):
        return []
    stored, before = read_run_config(run_id)
    now, causes = run.provenance, []
    if "libraries" not in before:  # That run failed to read its source.
        return []
    if not has_same_data(before, now):
        counts = f"{before['rows']:,} rows then, {now['rows']:,} now"
        causes.append(f"The data differs from that of run {run_id} ({counts})")
    if changes := [
        f"{name} {before['libraries'][name]} then, {version} now"
        for name, version in now["libraries"].items()
        if before["libraries"].get(name, version) != version
    ]:
        causes.append(f"Library versions differ from those of run {run_id} ({'; '.join(changes)})")
    elif before["code_fingerprint"] != now["code_fingerprint"]:
        causes.append(f"The code of regression-pipeline differs from that of run {run_id}")
    if "time_limit" in stored:
        causes.append(f"Run {run_id} had a `time_limit`, which stops stages by the clock")
    return [f"{cause}, so the models may differ." for cause in causes]
