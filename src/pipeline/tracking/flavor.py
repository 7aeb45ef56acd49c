"""MLflow's loader module for stored models. Stored models name this module, so it keeps its path."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from pipeline.errors import InputError
from pipeline.model.model import Model
from pipeline.model.serialization import SavedModel
from pipeline.tracking.internals import install_request_parsers


class PyfuncWrapper:
    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the predictions for `rows`. MLflow forwards only the signature's `params`: `level` and `explain`."""
        try:
            return self.model.predict(rows, **(params or {}))
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # HTTP 400

    def get_raw_model(self) -> Model:
        return self.model


def _load_pyfunc(data_path: str) -> PyfuncWrapper:
    model = SavedModel.load(Path(data_path)).model
    install_request_parsers(model.features.columns)
    return PyfuncWrapper(model)
