"""Reading the last training run's result, for `if_changed` and for open holds."""

from pathlib import Path

lazy import mlflow

from pipeline.tracking.registry import Registry
from pipeline.tracking.sqlite_reader import SqliteReader
from pipeline.utils.environment import get_home
lazy from pipeline.config.settings import Settings
lazy from pipeline.data.dataset import Dataset
lazy from pipeline.evaluation.run_result import RunResult
lazy from pipeline.tracking.runs import TrainingLock, find_last_training_run, is_unchanged, read_run_result, was_pinned


def find_unchanged_result(lock: TrainingLock, data: Dataset, settings: Settings) -> RunResult | None:
    """Return the last finished run's result, updated from the registry, if it had this data, settings and code."""
    last_result = read_run_result(lock.client, lock.last_run) if is_unchanged(lock, data, settings) else None
    if last_result is None:
        return None
    champion, report = lock.registry.get_champion(), _relocate_path(last_result.report, last_result)
    held = is_hold_open(last_result, lock.last_run, lock.registry)
    reason = "The data, settings and code are those of the last finished run."
    if held:
        reason += f" Its hold is still open. {last_result.reason}"
    elif champion != last_result.champion:
        reason += " The champion was changed manually after that run"
        reason += ", so its report is out of date." if report else "."
        report = None
    updates = {
        "status": "unchanged",
        "champion": champion,
        "promoted": False,
        "held": held,
        "reason": reason,
        "report": report,
        "test_predictions": _relocate_path(last_result.test_predictions, last_result),
        "warnings": [*lock.warnings, *data.warnings],
    }
    return last_result.model_copy(update=updates)


def _relocate_path(path: str | None, result: RunResult) -> str | None:
    """Return this home's copy of the run's file `path`, if it has one: the home may have been moved or copied."""
    if path is None:
        return None
    relocated = get_home() / "reports" / result.name / result.run_id / Path(path).name
    return str(relocated) if relocated.exists() else path


def is_hold_open(result: RunResult, run: mlflow.entities.Run, registry: Registry) -> bool:
    """Return whether `run` was held, and nobody has changed or pinned the champion since."""
    newly_pinned = registry.is_pinned() and not was_pinned(run)
    return result.held and registry.get_champion() == result.champion and not newly_pinned


def find_open_hold(registry: Registry) -> str | None:
    """Return the reason of the last finished training run if its hold is open."""
    if isinstance(registry.client, SqliteReader) and not registry.client.is_last_run_held(registry.name):
        return None
    experiment = registry.client.get_experiment_by_name(registry.name)
    run = experiment and find_last_training_run(registry.client, experiment.experiment_id)
    result = read_run_result(registry.client, run)
    return result.reason if result and is_hold_open(result, run, registry) else None
