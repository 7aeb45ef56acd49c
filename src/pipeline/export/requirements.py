"""The pinned requirements of an export."""

from collections.abc import Iterator
from importlib.metadata import distribution
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pipeline.model.estimator_files import list_required_distributions
from pipeline.model.predictors import CustomEstimator
from pipeline.serving.loaded_model import LoadedModel

_MODEL_LIBRARIES = ("joblib", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "scipy", "threadpoolctl")
_PREDICT_LIBRARIES = ("chardet", "click", "python-calamine", "tqdm", "xlsxwriter")
_SERVE_LIBRARIES = ("jinja2", "prometheus-client", "starlette", "uvicorn")


def list_requirements(model: LoadedModel) -> list[str]:
    """Return `NAME==VERSION` for each installed distribution that scoring `model` needs, directly or indirectly."""
    pending_names = [*_MODEL_LIBRARIES, *_PREDICT_LIBRARIES, *_SERVE_LIBRARIES]
    for estimator in iterate_custom_estimators(model):
        pending_names += ["skops", *list_required_distributions(estimator)]
    versions: dict[str, str] = {}
    while pending_names:
        if (name := canonicalize_name(pending_names.pop())) not in versions:
            installed = distribution(name)
            versions[name] = installed.version.partition("+")[0]  # Public indexes have no local versions.
            dependencies = map(Requirement, installed.requires or ())
            pending_names += [item.name for item in dependencies if not item.marker or item.marker.evaluate()]
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def iterate_custom_estimators(model: LoadedModel) -> Iterator[Any]:
    for member in model.members:
        yield from (
            part.predictor.estimator for part in member.model.parts if isinstance(part.predictor, CustomEstimator)
        )
