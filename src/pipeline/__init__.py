"""Regression on tables: reading, modelling, tracking and reports, as plain Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import load, train
    from pipeline.estimator import TabularRegressor

__all__ = ["TabularRegressor", "load", "train"]
_MODULES = {"TabularRegressor": "pipeline.estimator", "load": "pipeline.api", "train": "pipeline.api"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without scikit-learn, torch and MLflow.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
