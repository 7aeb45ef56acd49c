"""All uses of Prefect's undocumented API. Check them when the supported version range changes."""

from typing import Any


def create_server_app() -> Any:
    """Return Prefect's server as an ASGI app, since `prefect server start` does not check the Host header.

    With the UI disabled, the app is ephemeral and runs no scheduler.
    """
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    return create_app(ephemeral=not get_current_settings().server.ui.enabled, final=True)


def get_parameter_schema(deployment: Any) -> Any:
    """Return the mutable schema that a `RunnerDeployment` registers, from which the UI builds the run form."""
    return deployment._parameter_openapi_schema


def flush_events_and_logs(timeout_seconds: float) -> None:
    """Send queued events and logs. Prefect does so only at exit, after a temporary server has stopped."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=timeout_seconds)
    APILogWorker.drain_all(timeout=timeout_seconds)
