"""The model files of an export directory. They are data: loading them imports nothing from that directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from pipeline.errors import InputError
from pipeline.model.model import Model
from pipeline.model.serialization import load_stored_object, save_stored_object
from pipeline.serving.input_columns import build_example_row
from pipeline.serving.loaded_model import LoadedModel, Member
from pipeline.utils.serialization import Stored, UnreadableError

MODEL_DIRECTORY = "model"
_MANIFEST_PATH = f"{MODEL_DIRECTORY}/manifest.safetensors"
_TOLERANCE = 1e-4  # relative to the example's outputs; float32 sums differ a little between processors


class ManifestMember(Stored):
    name: str
    version: int
    example_outputs: list[float]  # the prediction and the interval of `Manifest.example`


class Manifest(Stored):
    name: str
    members: Annotated[list[ManifestMember], Field(min_length=1)]
    example: dict[str, float | str | None]  # not a training row
    requirements: list[str]


def is_export(directory: Path) -> bool:
    return (directory / _MANIFEST_PATH).is_file()


def save_model_files(model: LoadedModel, requirements: Sequence[str], directory: Path) -> None:
    """Write `model` into the export `directory`, without the training records that the registry keeps."""
    example, members = build_example_row(model), []
    for index, member in enumerate(model.members):
        save_stored_object(member.model, _get_model_path(directory, index))
        outputs = _predict_example(member.model, example)
        members.append(ManifestMember(name=member.name, version=member.version, example_outputs=outputs))
    manifest = Manifest(name=model.name, members=members, example=example, requirements=list(requirements))
    save_stored_object(manifest, directory / _MANIFEST_PATH)


def load_export(directory: str | Path) -> LoadedModel:
    """Load the export in `directory`. Raise UnreadableError if its example predictions have changed."""
    directory = Path(directory)
    if not is_export(directory):
        problem = f"it has no {_MANIFEST_PATH}" if directory.is_dir() else "there is no such directory"
        raise InputError(f"{directory} is not an export: {problem}. Write one with `pipeline export`.")
    manifest, members = load_stored_object(Manifest, directory / _MANIFEST_PATH), []
    for index, entry in enumerate(manifest.members):
        model = load_stored_object(Model, _get_model_path(directory, index))
        tolerance = _TOLERANCE * np.abs(entry.example_outputs).max()
        if not np.allclose(_predict_example(model, manifest.example), entry.example_outputs, rtol=0, atol=tolerance):
            raise UnreadableError(
                f"The model in {directory} does not reproduce its stored predictions. Export it again, or install "
                f"the library versions that it was exported with: {' '.join(manifest.requirements)}"
            )
        members.append(Member(entry.name, entry.version, model))
    return LoadedModel(manifest.name, tuple(members))


def _get_model_path(directory: Path, index: int) -> Path:
    return directory / MODEL_DIRECTORY / f"target-{index + 1}.safetensors"


def _predict_example(model: Model, example: dict[str, float | str | None]) -> list[float]:
    return model.predict(pd.DataFrame([example])).loc[0, ["prediction", "lower", "upper"]].tolist()
