"""Data sets of the UCI Machine Learning Repository, through ucimlrepo and a local cache."""

import http.client
import json
import threading
import urllib.error
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from pipeline.config.settings import Settings
from pipeline.errors import InputError, PipelineError, TransientError
from pipeline.utils.environment import ensure_home_directory, is_offline, redact_secrets
from pipeline.utils.files import write_atomically

_BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
_TRANSIENT_STATUS_CODES = {408, 429}


def read_cache(uci_id: int) -> tuple[pd.DataFrame | None, str, list[str]]:
    """Return the cached table `uci_id` or None, its location, and warnings. `attrs` has name, targets and ids."""
    warnings: list[str] = []
    for path, location in (
        (_get_cache_path(uci_id), "cache"),
        (_BUNDLED_DIRECTORY / f"{uci_id}.parquet", "bundled copy"),
    ):
        if path.exists():
            try:
                frame = pd.read_parquet(path, page_checksum_verification=True)
                if not {"name", "targets", "ids"} <= frame.attrs.keys():
                    raise ValueError("metadata key name, targets or ids is missing")
                return frame, location, warnings
            except (OSError, ValueError, pa.ArrowException) as error:
                warnings.append(f"The cache entry {path} is corrupt ({error}) and was not used.")
    return None, "", warnings


def load_table(uci_id: int, settings: Settings, is_last_attempt: bool) -> tuple[pd.DataFrame, str, list[str]]:
    """Return the table `uci_id` from the cache or a download, its location, and warnings."""
    frame, location, warnings = read_cache(uci_id)
    if frame is not None and not settings.input.refresh:
        return frame, location, warnings
    try:
        return download_table(uci_id, settings), redact_secrets(settings.input.uci_url), warnings
    except PipelineError as error:
        if (
            frame is None
            or not settings.input.cache_if_down
            or (isinstance(error, TransientError) and not is_last_attempt)
        ):
            raise type(error)(" ".join([*warnings, str(error)])) from error
        return frame, location, [*warnings, f"{error} Used the {location}."]


def download_table(uci_id: int, settings: Settings) -> pd.DataFrame:
    if is_offline():
        raise InputError(f"Cannot download uci:{uci_id}: PIPELINE_OFFLINE is set.")
    try:
        dataset = _fetch_dataset(uci_id, settings)
    except Exception as error:
        raise _translate_error(uci_id, error) from error
    frame, roles = dataset.data.original, dataset.variables.set_index("name")["role"]
    frame.attrs = {
        "name": dataset.metadata.name or f"uci-{uci_id}",
        "targets": roles.index[roles == "Target"].tolist(),
        "ids": roles.index[roles == "ID"].tolist(),
    }
    frame = frame.astype({name: "str" for name, dtype in frame.dtypes.items() if dtype == "object"})
    with write_atomically(_get_cache_path(uci_id)) as temporary_path:
        frame.to_parquet(temporary_path, write_page_checksum=True)
    return frame


def _get_cache_path(uci_id: int) -> Path:
    return ensure_home_directory("cache") / "uci" / f"{uci_id}.parquet"


def _fetch_dataset(uci_id: int, settings: Settings) -> Any:
    import ucimlrepo.fetch

    ucimlrepo.fetch.API_BASE_URL = settings.input.uci_url
    future: Future[Any] = Future()

    def run_fetch() -> None:
        try:
            future.set_result(ucimlrepo.fetch_ucirepo(id=uci_id))
        except Exception as error:
            future.set_exception(error)

    # ucimlrepo has no timeout parameter; a daemon thread that hangs does not block exit.
    threading.Thread(target=run_fetch, daemon=True).start()
    return future.result(settings.input.uci_timeout)


def _translate_error(uci_id: int, error: Exception) -> PipelineError:
    """Classify `error` by its cause, since ucimlrepo can report HTTP 503 as "not found"."""
    cause = error.__context__ if isinstance(error.__context__, urllib.error.URLError) else error
    detail = "no response within `uci_timeout`" if isinstance(cause, TimeoutError) else str(cause)
    message = redact_secrets(f"Cannot download uci:{uci_id}: {detail.rstrip('.')}.")
    if isinstance(cause, urllib.error.HTTPError):
        return (TransientError if cause.code >= 500 or cause.code in _TRANSIENT_STATUS_CODES else InputError)(message)
    if isinstance(cause, OSError | http.client.HTTPException | json.JSONDecodeError):
        return TransientError(message)
    return (InputError if type(cause).__name__ == "DatasetNotFoundError" else PipelineError)(message)
