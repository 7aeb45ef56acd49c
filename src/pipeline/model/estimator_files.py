"""Serialization of custom estimators as skops files, which contain no pickle.

The list of trusted types never comes from the file. Loading trusts the classes of scikit-learn, and of the packages
that the user has listed in PIPELINE_TRUSTED_PACKAGES or has trained with in this home directory.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Iterable
from importlib.metadata import packages_distributions
from typing import Any
from zipfile import ZIP_DEFLATED

lazy import skops.io  # Only models with such an estimator need it.

from pipeline.errors import format_list
from pipeline.model.tree_validation import validate_trees
from pipeline.utils.environment import ensure_home_directory, get_home
from pipeline.utils.files import write_atomically
from pipeline.utils.serialization import UnreadableError

ENVIRONMENT_VARIABLE = "PIPELINE_TRUSTED_PACKAGES"
_TRUST_FILE = "trusted-packages.txt"
_CONTAINERS = {"collections.OrderedDict", "collections.defaultdict", "numpy.dtype"}


def to_skops(estimator: Any) -> bytes:
    return skops.io.dumps(estimator, compression=ZIP_DEFLATED, compresslevel=1)


def from_skops(data: bytes, also_trusted: Iterable[str] = ()) -> Any:
    packages = {*get_trusted_packages(), *also_trusted}
    types = skops.io.get_untrusted_types(data=data)
    if untrusted_types := [name for name in types if not _is_trusted(name, packages)]:
        untrusted_packages = sorted({name.partition(".")[0] for name in untrusted_types} - packages)
        hint = (
            f" If you trust its source, set {ENVIRONMENT_VARIABLE}={','.join(untrusted_packages)}."
            if untrusted_packages
            else ""
        )
        raise UnreadableError(f"The model file contains untrusted types: {format_list(untrusted_types)}.{hint}")
    estimator = skops.io.loads(data, trusted=types)
    validate_trees(estimator)
    return estimator


def get_trusted_packages() -> set[str]:
    return {"sklearn", *os.environ.get(ENVIRONMENT_VARIABLE, "").replace(",", " ").split(), *_read_trust_file()}


def is_trustable(estimator: Any) -> bool:
    """Return whether naming the class of `estimator` suffices to store it. A user's own module must be trusted too."""
    return get_package(estimator) in get_trusted_packages() or bool(get_distributions(estimator))


def get_package(estimator: Any) -> str:
    return type(estimator).__module__.partition(".")[0]


def get_distributions(estimator: Any) -> list[str]:
    """Return the names of the installed distributions that provide the package of `estimator`."""
    return packages_distributions().get(get_package(estimator), [])


def list_required_distributions(estimator: Any) -> list[str]:
    """Return the distributions of `estimator` or, for a user's own module, those of the packages that it imports."""
    if distributions := get_distributions(estimator):
        return distributions
    modules = {inspect.getmodule(value) for value in vars(sys.modules[type(estimator).__module__]).values()}
    packages, installed = {module.__name__.partition(".")[0] for module in modules if module}, packages_distributions()
    return sorted({name for package in packages for name in installed.get(package, [])})


def trust_packages(packages: Iterable[str]) -> None:
    """Add `packages`, which the user's settings name, to the trust file in the home directory."""
    if new_packages := set(packages) - {"sklearn", *_read_trust_file()}:
        with write_atomically(ensure_home_directory(".") / _TRUST_FILE) as temporary_path:
            temporary_path.write_text("".join(f"{name}\n" for name in sorted({*_read_trust_file(), *new_packages})))


def _read_trust_file() -> list[str]:
    path = get_home() / _TRUST_FILE
    return path.read_text().split() if path.exists() else []


def _is_trusted(name: str, packages: set[str]) -> bool:
    """Return whether `name` is a class defined in `packages`. Functions and re-exports could run arbitrary code."""
    if name in _CONTAINERS:
        return True
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] not in packages or "__main__" in module.split("."):
        return False
    try:
        resolved = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, ValueError) as error:
        raise UnreadableError(f"The model needs {name}: {error}. Install its logged requirements.") from None
    return isinstance(resolved, type) and resolved.__module__.partition(".")[0] in packages
