"""A config's scheduled deployments: train, and score and monitor where it has those tables."""

from collections.abc import Mapping
from inspect import unwrap
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, runtime
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from pydantic import ValidationError

from pipeline.config.durations import parse_timeout_seconds
from pipeline.config.job_settings import JobSettings
from pipeline.config.loading import resolve_relative_to_home
from pipeline.config.settings import ReadOptions, Settings
from pipeline.errors import InputError
from pipeline.flows import ABALONE
from pipeline.flows.final_states import FinalState
from pipeline.flows.lifecycle import RunOptions, declare_flow, get_run_options
from pipeline.flows.monitor import monitor
from pipeline.flows.notifications import set_notification_url, validate_notification_url
from pipeline.flows.score import score
from pipeline.flows.train import train
from pipeline.io.sources import get_model_name
from pipeline.tracking.replay import load_run_settings
from pipeline.utils.locks import get_home_id


def make_scheduled_settings(settings: Settings) -> Settings:
    """Return the settings of a scheduled run. They are a visible parameter, so they omit the secret `notify`."""
    time_limit, run_timeout = settings.modeling.time_limit, settings.operations.run_timeout
    if time_limit and time_limit >= parse_timeout_seconds(run_timeout):
        raise InputError(
            f'time_limit = {time_limit:g} seconds is not below run_timeout = "{run_timeout}", '
            "so a run that uses it would be killed. Raise `run_timeout`."
        )
    return settings.with_values(refresh=True, cache_if_down=True, if_changed=True, notify=None)


def _load_config(config: str | None) -> Settings:
    return load_run_settings(Path(resolve_relative_to_home(config)) if config else ABALONE)


def _get_config_options(parameters: Mapping[str, Any]) -> RunOptions:
    return get_run_options({"settings": _load_config(parameters["config"])})


@declare_flow("train from config", _get_config_options)
def train_from_config(config: str | None = None) -> FinalState:
    """Train unattended from the TOML file `config`, read on the worker; abalone by default."""
    settings = _load_config(config)
    if runtime.deployment.id:
        set_notification_url(UUID(runtime.deployment.id), settings.operations.notify)
    return unwrap(train.fn)(make_scheduled_settings(settings))


def get_deployment_version() -> str:
    """Return the version string that distinguishes this home's deployments from others on a shared server."""
    return f"up-{get_home_id()[:8]}"


def build_deployments(settings: Settings) -> list[RunnerDeployment]:
    """Return the deployments that `pipeline up` serves for `settings`."""
    name = get_model_name(settings)
    validate_notification_url(settings.operations.notify, name)

    def build_deployment(flow: Flow[..., Any], cron: str | None, parameters: dict[str, Any]) -> Any:
        try:
            schedules = [CronSchedule(cron=cron, timezone=settings.operations.timezone)] if cron else []
        except ValidationError as error:
            field_name = error.errors()[0]["loc"][0]
            raise InputError(f"The `{field_name}` of {name!r} is not valid: {error.errors()[0]['input']!r}.") from None
        return flow.to_deployment(
            name,
            schedules=list(schedules),
            parameters=parameters,
            version=get_deployment_version(),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )

    training_settings = make_scheduled_settings(settings.with_values(name=name)).model_dump(
        mode="json", exclude_unset=True, exclude={"operations": {"notify"}}
    )
    deployments = [build_deployment(train, settings.operations.cron, {"settings": training_settings})]
    if job := settings.operations.score:
        parameters = _build_source_parameters(job, settings, name)
        parameters |= job.model_dump(include={"output_table", "if_exists", "level", "explain"})
        parameters |= {"output": job.output or parameters["file"], "timezone": settings.operations.timezone}
        parameters |= {"file": None} if job.forecast else {}
        deployments.append(build_deployment(score, job.cron, parameters))
    if monitor_job := settings.operations.monitor:
        parameters = _build_source_parameters(monitor_job, settings, name)
        parameters["on_drift"] = f"{train.name}/{name}" if monitor_job.retrain else None
        deployments.append(build_deployment(monitor, monitor_job.cron, parameters))
    return deployments


def _build_source_parameters(job: JobSettings, settings: Settings, name: str) -> dict[str, Any]:
    """Return the parameters that scoring and monitoring share: training's format options, and the source of `job`."""
    format_fields = set(ReadOptions.model_fields) - {"header_row", "column_names", "sheet", "table", "query"}
    reading = settings.reading.model_dump(include=format_fields, exclude_unset=True)
    reading |= job.model_dump(include={"table", "query"}, exclude_none=True)
    return {
        "model": name,
        "file": job.source or settings.input.source,
        "reading": reading,
        "id": settings.data.id,
        "run_timeout": settings.operations.run_timeout,
    }
