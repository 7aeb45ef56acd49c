"""Every use of MLflow that its documented API does not offer. Check these when MLflow's range changes."""

import logging
import os
import sqlite3
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

lazy import mlflow
lazy import pandas as pd
lazy from mlflow import MlflowClient
lazy from mlflow.exceptions import MlflowException

from pipeline.errors import InputError
from pipeline.utils.environment import get_home, get_tracking_uri
lazy from pipeline.data.schema import Column
lazy from pipeline.serving.request_parsing import parse_csv_rows, parse_json_rows


def create_ui_app() -> Any:
    """Return the UI and its API as an ASGI app. `mlflow server` would let any page on localhost use them."""
    # `mlflow server` configures its workers through these variables, which they read at import.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = get_tracking_uri()
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = (get_home() / "artifacts").as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    from mlflow.server.fastapi_app import app

    return app


def create_sqlite_store(path: Path) -> None:
    """Create MLflow's tables at `path`. A client would keep a cached connection to that file."""
    import sqlalchemy as sa
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool))


@contextmanager
def mute_database_error_log() -> Iterator[None]:
    """MLflow logs each database error with its traceback before raising it; the caller reports the raised one."""
    logger = logging.getLogger("mlflow.store.db.utils")

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


def hard_delete_run(client: MlflowClient, run_id: str) -> None:
    """Delete a run permanently, as `mlflow gc` does. A server offers only the soft deletion of `delete_run`."""
    getattr(client._tracking_client.store, "_hard_delete_run", client.delete_run)(run_id)


def hard_delete_logged_model(client: MlflowClient, model_id: str) -> None:
    getattr(client._tracking_client.store, "_hard_delete_logged_model", client.delete_logged_model)(model_id)


def delete_remote_artifacts(client: MlflowClient, uri: str) -> None:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(uri, tracking_uri=client.tracking_uri).delete_artifacts()


def compact_store(path: Path | None) -> None:
    """Release the space of deleted rows in the SQLite database at `path`, if there is one."""
    if path:
        # If a run is writing, the space is reused, or released by the next pruning.
        with closing(sqlite3.connect(path)) as database, suppress(sqlite3.OperationalError):
            database.execute("VACUUM")


def install_request_parsers(columns: Sequence[Column]) -> None:
    """Inside `mlflow models serve`, parse the requests for a model with these `columns` as `pipeline serve` does.

    That server parses a body before the model sees it and has no public hook for this. It would read the category
    "NA" as missing, and round long integer IDs in a column with a null.
    """
    if (server := sys.modules.get("mlflow.pyfunc.scoring_server")) is None:
        return
    column_names = [column.name for column in columns]

    def replace_parser(name: str, parser: Callable[[Any, Sequence[Column]], pd.DataFrame]) -> None:
        if (original_parser := getattr(server, name, None)) is None:
            # Not an error: MLflow also imports its server module in processes that serve no requests.
            message = (
                f"MLflow {mlflow.__version__} has no `scoring_server.{name}`, so `mlflow models serve` may read the "
                'category "NA" as missing and round long IDs. Use `pipeline serve`, or the MLflow version in the '
                "model's requirements.txt."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return

        def parse_body(*args: Any, **kwargs: Any) -> Any:
            body, schema, *_ = *args, *kwargs.values(), None
            if schema is None or schema.input_names() != column_names:
                return original_parser(*args, **kwargs)
            try:
                return parser(body, columns)
            except InputError as error:
                raise MlflowException.invalid_parameter_value(str(error)) from None

        setattr(server, name, parse_body)

    replace_parser("parse_csv_input", parse_csv_rows)
    replace_parser("infer_and_parse_data", parse_json_rows)
