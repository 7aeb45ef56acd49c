"""Reading a model's previous training runs: their split key, their scores and the champion's diagnostics."""

import json
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.entities import Run
from pydantic import BaseModel, ValidationError

from pipeline.config.model_settings import ModelSettings
from pipeline.data.row_hashing import RowKey
from pipeline.data.schema import Column
from pipeline.evaluation.run_result import RunResult
from pipeline.model.serialization import SavedModel
from pipeline.reports.diagnostics import Diagnostics
from pipeline.reports.model_overview import ModelOverview
from pipeline.reports.time_plots import PastRun
from pipeline.tracking.artifact_names import RESULT_FILE
from pipeline.tracking.registry import Registry
from pipeline.tracking.runs import TrainingRun, read_artifact

DIAGNOSTICS_FILE = "diagnostics.json"
_SPLIT_KEY_FILE = "split_key.json"
_MAX_PAST_RUNS = 60


def load_split_keys(run: TrainingRun, champion: SavedModel | None) -> list[RowKey]:
    """Return the champion's key, then the last run's, so that one run with a missing column does not fix the split."""
    keys: list[RowKey] = [champion.record.key] if champion else []
    if text := read_artifact(run.client, run.last_run, _SPLIT_KEY_FILE):
        keys.append(tuple(Column.model_validate(column) for column in json.loads(text)))
    return keys


def log_split_key(run: TrainingRun, key: RowKey) -> None:
    run.client.log_text(run.id, json.dumps([column.model_dump() for column in key]), _SPLIT_KEY_FILE)


def get_past_runs(client: MlflowClient, experiment: str, name: str, settings: ModelSettings) -> list[PastRun]:
    """Return the latest runs that reached the gate, oldest first, with their scores by `settings.metric`."""
    runs = client.search_runs([experiment], "tags.kind = 'train' and tags.promoted != ''", max_results=_MAX_PAST_RUNS)
    runs = sorted(runs, key=lambda run: run.info.start_time)
    if len(runs) < 2:
        return []
    start_times = [datetime.fromtimestamp(run.info.start_time / 1000, UTC) for run in runs]
    promotions = Registry(client, name).get_history()
    manual_times = [datetime.fromisoformat(promotion.time) for promotion in promotions if promotion.by != "gate"]
    return [
        PastRun(
            started=start,
            challenger_score=_get_score(run, "test", settings),
            champion_score=_get_score(run, "gate_champion", settings),
            promoted=run.data.tags["promoted"] == "true",
            held=run.data.tags.get("held") == "true",
            has_manual_champion_change=any(start <= time < end for time in manual_times),
        )
        for run, start, end in zip(runs, start_times, [*start_times[1:], datetime.now(UTC)], strict=True)
    ]


def _get_score(run: Run, prefix: str, settings: ModelSettings) -> float | None:
    """Return the score of `run` by `settings.metric`, or None if it did not log that metric."""
    parameter = {"quantile": "quantile", "tweedie": "tweedie_power"}.get(settings.metric)
    if parameter and float(run.data.params.get(parameter, 0)) != getattr(settings, parameter):
        return None
    return run.data.metrics.get(f"{prefix}_{settings.metric}")


def load_champion_overview(run: TrainingRun, result: RunResult) -> ModelOverview | None:
    """Return the overview of a champion from a previous run. The gate has already reported one that does not load."""
    if result.champion is None or result.champion == result.challenger:
        return None
    if (saved := run.registry.find_saved_model(result.champion)) is None:
        return None
    version = run.registry.get_version(result.champion)
    creation_date = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC).date()
    run_id = version.tags.get("parent_run")
    diagnostics = _load_artifact(run, run_id, DIAGNOSTICS_FILE, Diagnostics)
    if diagnostics and diagnostics.version != result.champion:  # Another family of that run was promoted manually.
        diagnostics = None
    champion_result = _load_artifact(run, run_id, RESULT_FILE, RunResult)
    return ModelOverview.from_earlier_run(result.champion, saved, str(creation_date), champion_result, diagnostics)


def _load_artifact[T: BaseModel](run: TrainingRun, run_id: str | None, name: str, schema: type[T]) -> T | None:
    """Return the JSON artifact `name` of the run `run_id`, or None if it is missing or has another schema."""
    matches = run.client.search_runs([run.experiment], f"run_id = '{run_id}'") if run_id else []
    text = read_artifact(run.client, next(iter(matches), None), name)
    try:
        return schema.model_validate_json(text) if text else None
    except ValidationError:
        return None
