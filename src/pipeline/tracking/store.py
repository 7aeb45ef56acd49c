"""Opening the MLflow store."""

import os
import re
import sqlite3
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import requests
lazy from mlflow import MlflowClient

from pipeline.errors import InputError, PipelineError
from pipeline.tracking.internals import create_sqlite_store, mute_database_error_log
from pipeline.tracking.relocation import check_not_moved, get_sqlite_path, relocate_artifacts
from pipeline.utils.environment import get_home, get_tracking_uri
from pipeline.utils.files import translate_disk_full, write_atomically
from pipeline.utils.locks import acquire_lock
from pipeline.utils.uris import format_uri, redact_error

# A proxy's responses for an unavailable server, and a failed download, are reported only as text.
_OUTAGE_MESSAGE = re.compile(r"error code 50[234]|50[234] Server Error|Max retries exceeded")
_NO_RETRY_VARIABLES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


def open_store() -> MlflowClient:
    """Return a client of the tracking store and the registry, after checking that both are usable."""
    uri = get_tracking_uri()
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    if uri.startswith("databricks") or registry_uri.startswith("databricks"):
        raise InputError(
            "Databricks cannot be the store: its experiment names and its registry API are incompatible. "
            "Set MLFLOW_TRACKING_URI to an MLflow server or a database, and unset MLFLOW_REGISTRY_URI."
        )
    with translate_errors(), acquire_lock("store"):  # Processes that migrate a fresh store at once all fail.
        if (database_path := get_sqlite_path()) and not database_path.exists():
            # MLflow cannot resume an interrupted first migration, so a full disk would leave the store unusable.
            with write_atomically(database_path) as temporary_path:
                create_sqlite_store(temporary_path)
        client = MlflowClient(uri, registry_uri)
        client.search_registered_models(max_results=1)
        relocate_artifacts()
    return client


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert the store's exceptions to a one-line `PipelineError` that contains no password."""
    try:
        with translate_disk_full(), mute_database_error_log():
            yield
    except PipelineError:
        raise
    except Exception as error:
        # MLflow propagates its drivers' exceptions, so they are recognized by their traceback.
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not isinstance(error, sqlite3.Error) and not any(module.startswith("mlflow.") for module in modules):
            raise
        raise PipelineError(
            f"The MLflow store at {format_uri(get_tracking_uri())} failed: {_format_cause(error)}"
        ) from None


def is_outage(error: BaseException | None) -> bool:
    """Return whether `error` means that MLflow's client has exhausted its retries, as the next request would too."""
    if error is None:
        return False
    is_unreachable = isinstance(error, requests.ConnectionError | requests.Timeout)
    return is_unreachable or bool(_OUTAGE_MESSAGE.search(str(error))) or is_outage(error.__context__)


@contextmanager
def disable_retries() -> Iterator[None]:
    """Disable retries during the cleanup after a possible outage. MLflow reads these variables at each request."""
    previous_values = {name: os.environ[name] for name in _NO_RETRY_VARIABLES if name in os.environ}
    os.environ.update(_NO_RETRY_VARIABLES)
    try:
        yield
    finally:
        for name in _NO_RETRY_VARIABLES:
            del os.environ[name]
        os.environ.update(previous_values)


def iterate_pages(search: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Yield the results of all pages of `search`, which is a client's `search_` method."""
    yield from (page := search(*args, **kwargs))
    while page.token:
        yield from (page := search(*args, **kwargs, page_token=page.token))


def _format_cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        hint = 'pip install ".[postgres]"' if "psycopg" in str(error.name) else "install it"
        return f"it needs the driver {error.name!r}; {hint}."
    return " ".join(redact_error(str(getattr(error, "orig", None) or error), get_tracking_uri()).split())[:400]


def ensure_experiment(client: MlflowClient, name: str) -> tuple[str, list[str]]:
    """Return the ID of the experiment `name`, after creating or restoring it if necessary, and warnings."""
    with acquire_lock("store"):
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            # By default, a store with no server writes artifacts under the working directory.
            is_remote = get_tracking_uri().startswith("http")
            location = None if is_remote else (get_home() / "artifacts" / name).as_uri()
            if location:
                Path.from_uri(location).mkdir(parents=True, exist_ok=True)
            return client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}), []
        check_not_moved(experiment.artifact_location)
        if experiment.lifecycle_stage != "deleted":
            return experiment.experiment_id, []
        client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id, [f"The experiment {name!r} had been deleted, and is restored."]
