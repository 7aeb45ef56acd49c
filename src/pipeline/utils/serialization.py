"""Pickle-free serialization of fitted objects: a JSON description and its arrays in one safetensors file."""

import hashlib
import json
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo
from safetensors.numpy import save

from pipeline.errors import PipelineError

FORMAT = 5


class UnreadableError(PipelineError):
    """A stored file is corrupt, or has a newer format than this code supports."""


def serialize_array(array: np.ndarray, info: SerializationInfo) -> str:
    arrays: Any = info.context
    name = str(len(arrays))
    arrays[name] = np.ascontiguousarray(array)
    return name


def deserialize_array(value: Any, info: ValidationInfo) -> np.ndarray:
    arrays: Any = info.context
    return arrays[value] if isinstance(value, str) else np.asarray(value)


Array = Annotated[np.ndarray, PlainValidator(deserialize_array), PlainSerializer(serialize_array)]


def compute_checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    """Return the SHA-256 digest of a file's JSON `description` and its `arrays`."""
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


class Stored(BaseModel):
    """A frozen value that can be written to a file. Its field names are part of the format."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def to_bytes(self) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        description = json.dumps(self.model_dump(context=arrays))
        header = {"format": FORMAT, "sha256": compute_checksum(description, arrays), "json": description}
        return save(arrays, {"pipeline": json.dumps(header)})  # Several keys would be written in random order.
