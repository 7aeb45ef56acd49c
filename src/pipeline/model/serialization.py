"""Saving and loading of a model and its training record."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from pipeline.config.types import MetricName
from pipeline.data.row_hashing import RowKey, TrainingRowHashes
from pipeline.metrics.definitions import Metric, get_metric
from pipeline.model.distributions import Distribution
from pipeline.model.migrations import migrate_description
from pipeline.model.model import Model
from pipeline.model.snapshot import Snapshot
from pipeline.utils import serialization
from pipeline.utils.files import write_atomically
from pipeline.utils.serialization import Array, Stored, UnreadableError

_MODEL_FILE, _RECORD_FILE = "model.safetensors", "record.safetensors"
_TOLERANCE = 1e-4  # relative to the range of the predictions; float32 sums differ a little between processors


class HeldOut(Stored):
    """The evaluated model's test predictions. They score the refitted model, which was trained on the test rows."""

    ids: Array
    predictions: Array
    forward: bool  # whether each prediction came from a model trained only on earlier rows
    noise: float  # the median standard deviation of the errors within blocks of consecutive rows
    score_spread: float  # the standard deviation of the log score across test periods
    coverage_spread: float  # the standard deviation of the coverage across test periods


class Record(Stored):
    family: str
    metric: MetricName
    quantile: float
    weight: str | None  # the name of the weight column
    metrics: dict[str, float]
    footprints: tuple[TrainingRowHashes, ...]  # the rows that the model was fitted on, and then their groups if any
    held_out: HeldOut | None
    snapshot: Snapshot | None
    profile: dict[str, Distribution]
    prediction_profile: Distribution
    trials: list[dict[str, Any]]  # the selected trials, for `reuse_search`
    requirements: list[str]
    example: dict[str, list[float | str | None]]  # a few training rows
    example_predictions: Array
    tweedie_power: float = 1.5

    def get_metric(self) -> Metric:
        return get_metric(self.metric, self.quantile, self.tweedie_power)

    @property
    def key(self) -> RowKey:
        """The columns from which all row hashes in `footprints` were computed."""
        return self.footprints[0].key


@dataclass(frozen=True, repr=False)
class SavedModel:
    model: Model
    record: Record

    def save(self, directory: Path) -> None:
        save_stored_object(self.model, directory / _MODEL_FILE)
        save_stored_object(self.record, directory / _RECORD_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the model in `directory`. Raise UnreadableError if its example predictions have changed."""
        model, record = (
            load_stored_object(Model, directory / _MODEL_FILE),
            load_stored_object(Record, directory / _RECORD_FILE),
        )
        predictions = model.predict(pd.DataFrame(record.example))["prediction"]
        prediction_range = np.ptp(record.prediction_profile.edges)
        if not np.allclose(predictions, record.example_predictions, rtol=1e-9, atol=_TOLERANCE * prediction_range):
            raise UnreadableError(
                f"With the installed libraries, the model in {directory} does not reproduce its stored predictions. "
                f"Install its logged requirements: {' '.join(record.requirements)}"
            )
        return cls(model, record)


def save_stored_object(value: Stored, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(value.to_bytes())


def load_stored_object[S: Stored](stored_class: type[S], path: Path) -> S:
    """Load a `stored_class` from `path`. Raise UnreadableError if it is missing, corrupt or of a newer format."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})["pipeline"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        if header["format"] > serialization.FORMAT:
            raise UnreadableError(
                f"{path.name} has format {header['format']}, and this release reads up to format "
                f"{serialization.FORMAT}. Upgrade regression-pipeline."
            )
        if header["sha256"] != serialization.compute_checksum(header["json"], arrays):
            raise ValueError(f"its SHA-256 checksum does not match the stored {header['sha256'][:12]}…")
        description = migrate_description(stored_class.__name__, json.loads(header["json"]), header["format"])
        return stored_class.model_validate(description, context=arrays)
    except (SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise UnreadableError(
            f"{path} is corrupt ({error}). Restore it from a backup, or use another version "
            "(`pipeline rollback`, `pipeline promote`)."
        ) from error
