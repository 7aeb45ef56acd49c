"""Logging a `SavedModel` as an MLflow model, and loading it back."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
lazy import mlflow
lazy from mlflow import MlflowClient
lazy from mlflow.entities.model_registry import ModelVersion
lazy from mlflow.exceptions import MlflowException
lazy from mlflow.models import Model, ModelSignature
lazy from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.errors import PipelineError
from pipeline.model.serialization import SavedModel
from pipeline.tracking.relocation import check_not_moved
from pipeline.tracking.store import is_outage
from pipeline.utils.bundled_code import copy_code

_DATA_DIRECTORY = "fitted"
_LOADER_MODULE = "pipeline.tracking.flavor"


def log_saved_model(client: MlflowClient, experiment: str, run_id: str, saved: SavedModel) -> str:
    """Log `saved` and return its model ID. The model's status is PENDING until every file is stored."""
    logged = client.create_logged_model(experiment, saved.record.family, run_id)
    # MLflow's typed columns reject integers for floats, nulls and categories; the model checks types itself.
    signature = ModelSignature(
        Schema([ColSpec(AnyType(), column.name) for column in saved.model.features.columns]),
        Schema(
            [
                *(ColSpec("double", name) for name in ("prediction", "lower", "upper")),
                ColSpec("string", "warnings"),
            ]
        ),
        ParamSchema([ParamSpec("level", "double", DEFAULT_LEVEL), ParamSpec("explain", "boolean", False)]),
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        data, code, model = (Path(temporary_directory, name) for name in (_DATA_DIRECTORY, "pipeline", "model"))
        saved.save(data)
        copy_code(_LOADER_MODULE, code)
        mlflow.pyfunc.save_model(
            str(model),
            loader_module=_LOADER_MODULE,
            data_path=str(data),
            code_paths=[str(code)],
            mlflow_model=Model(artifact_path=logged.artifact_location, run_id=run_id, model_id=logged.model_id),
            signature=signature,
            input_example=pd.DataFrame(saved.record.example),
            pip_requirements=saved.record.requirements,
        )
        client.log_model_artifacts(logged.model_id, str(model))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
    return logged.model_id


def load_saved_model(client: MlflowClient, version: ModelVersion) -> SavedModel:
    with _fetch_artifacts(client, version) as directory:
        return SavedModel.load(directory / "data" / _DATA_DIRECTORY)


@contextmanager
def _fetch_artifacts(client: MlflowClient, version: ModelVersion) -> Iterator[Path]:
    uri = client.get_model_version_download_uri(version.name, version.version)
    if uri.startswith("file:"):
        check_not_moved(uri.rpartition("/models/")[0])
        yield Path.from_uri(uri)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            directory = mlflow.artifacts.download_artifacts(
                uri, dst_path=temporary_directory, tracking_uri=client.tracking_uri
            )
        except (MlflowException, OSError) as error:
            if is_outage(error):  # The version itself may be intact.
                raise
            raise PipelineError(f"Cannot fetch version {version.version} of {version.name!r}: {error}") from None
        yield Path(directory)
