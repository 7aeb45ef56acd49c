"""Notifications for the deployment runs that need attention.

The URL is a secret, so it is kept in one of Prefect's Secret blocks, never in a flow's parameters.
"""

import logging
from contextlib import suppress
from typing import Any
from uuid import UUID

from apprise import Apprise
from prefect import get_client
from prefect.blocks.notifications import AppriseNotificationBlock
from prefect.blocks.system import Secret
from prefect.client.schemas.objects import FlowRun
from prefect.logging.loggers import flow_run_logger
from prefect.states import State
from pydantic import SecretStr

from pipeline.errors import InputError
from pipeline.flows.final_states import DEGRADED, DRIFT, HELD, PROMOTED
from pipeline.tasks.stage import get_flow_run_url
from pipeline.utils.environment import redact_secrets

_MAX_ERROR_LENGTH = 600

logging.getLogger("apprise").propagate = False  # Its messages quote parts of the URL.


def validate_notification_url(url: str | None, name: str) -> None:
    """Raise if `url` is not a valid Apprise URL. The message omits `url`, which is a secret."""
    if url and Apprise.instantiate(url) is None:
        raise InputError(f"The `notify` of {name!r} is not an Apprise URL, such as slack://… or jsons://HOST/PATH.")


def set_notification_url(deployment_id: UUID, url: str | None) -> None:
    """Store `url` as the deployment's Apprise URL; None disables its notifications."""
    if url:
        Secret(value=SecretStr(url)).save(_get_block_name(deployment_id), overwrite=True)
    elif _load_notification_url(deployment_id):
        Secret.delete(_get_block_name(deployment_id))


def send_notification(run: FlowRun, state: State) -> None:
    """Send one message if `state` needs attention. A delivery failure is only logged."""
    if not run.deployment_id or (state.is_completed() and state.name not in {PROMOTED, HELD, DRIFT, DEGRADED}):
        return
    try:
        if url := _load_notification_url(run.deployment_id):
            block = AppriseNotificationBlock(url=SecretStr(_enable_message_splitting(url)))
            with block.raise_on_failure():
                body = f"{format_state_message(state)}\n{get_flow_run_url(run.id)}"
                block.notify(body, f"{_read_deployment_name(run.deployment_id)}: {state.name}")
    except Exception as error:  # Its text may quote the URL.
        flow_run_logger(run).warning("The notification was not delivered (%s). Check `notify`.", type(error).__name__)


def format_state_message(state: State) -> str:
    """Return the message of `state` with secrets masked. Only errors are truncated, so no warning is lost."""
    message = redact_secrets(state.message or "").removeprefix("Flow run encountered an exception: ")
    return message if state.is_completed() else message[:_MAX_ERROR_LENGTH]


def _enable_message_splitting(url: str) -> str:
    """By default Apprise sends a message that exceeds a service's length limit as it is, and the service rejects it."""
    return url if "overflow=" in url else f"{url}{'&' if '?' in url else '?'}overflow=split"


def _read_deployment_name(deployment_id: UUID) -> str:
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment(deployment_id)
        return f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"


def _load_notification_url(deployment_id: UUID) -> str | None:
    with suppress(ValueError):  # There is no such block.
        secret: Any = Secret.load(_get_block_name(deployment_id))  # Prefect types it as a possible coroutine.
        return str(secret.get())
    return None


def _get_block_name(deployment_id: UUID) -> str:
    return f"notify-{deployment_id}"
