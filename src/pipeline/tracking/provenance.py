"""A run's provenance: its source, and the fingerprints of its data, settings and code."""

import hashlib
import json
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path

import mlflow.entities
import numpy as np
import pandas as pd
from mlflow import MlflowClient

from pipeline.config.settings import ReadOptions, Settings
from pipeline.data.dataset import Dataset
from pipeline.data.row_hashing import hash_rows
from pipeline.io.table import Table
from pipeline.utils.environment import find_checkout, redact_secrets
from pipeline.utils.uris import format_uri, get_scheme, is_database, is_path, is_url, resolve_credentials

_FINGERPRINTED_SECTIONS = {"reading", "data", "modeling", "promotion"}  # The data's fingerprint covers the input.
_LIBRARIES = ("torch", "scikit-learn", "feature-engine", "numpy", "pandas", "scipy")
_get_distributions_by_package = cache(packages_distributions)  # It reads the metadata of every distribution.
_MAX_NAME_LENGTH = 500
_MAX_QUERY_LENGTH = 10_000


def log_source(
    client: MlflowClient, run_id: str, uri: str, reading: ReadOptions, context: str, fingerprint: str = ""
) -> None:
    """Log the source `uri` as a dataset input of the run. `fingerprint` is that of its rows, if they were read."""
    redacted_uri, scheme = format_uri(uri), get_scheme(resolve_credentials(uri) if is_url(uri) else uri)
    if is_database(uri):
        query = reading.query and redact_secrets(reading.query)[:_MAX_QUERY_LENGTH]
        kind, source = "database", {"uri": redacted_uri, "table": reading.table, "query": query}
    elif scheme in {"http", "https"}:
        kind, source = "http", {"url": redacted_uri}
    else:
        kind, source = "local" if is_path(redacted_uri) else scheme, {"uri": redacted_uri}
    source_json = json.dumps(source, ensure_ascii=False)
    # MLflow keeps one record for each name and digest, so the digest must also distinguish sources.
    digest = _compute_digest((source_json + fingerprint).encode())
    name = reading.table or redacted_uri.rstrip(":/")
    dataset = mlflow.entities.Dataset(name[-_MAX_NAME_LENGTH:], digest, kind, source_json)
    context_tag = mlflow.entities.InputTag("mlflow.data.context", context)
    client.log_inputs(run_id, [mlflow.entities.DatasetInput(dataset, [context_tag])])


def _compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


def compute_data_fingerprint(data: Dataset, settings: Settings) -> str:
    # The result may also depend on the row order, and on columns that are not features.
    names = (
        settings.data.group,
        settings.data.time,
        settings.data.id,
        settings.data.weight,
        *settings.data.segments,
        *settings.data.bands,
    )
    columns = [data.table.frame[match] for name in names if name and (match := data.table.find_column(name))]
    texts = {f"{column.name} as written": column.astype(str).to_numpy(object) for column in columns}
    rows = hash_rows(data.values | texts, exact_categories=True)
    test_digest = [] if data.test_table is None else [compute_source_fingerprint(data.test_table).encode()]
    return _compute_digest((rows if settings.data.split == "order" else np.sort(rows)).tobytes(), *test_digest)


def compute_source_fingerprint(*tables: Table | None) -> str:
    """Return a digest of the unparsed cells of `tables`. Unlike that of the data, no column's role affects it."""
    digest = hashlib.sha256()
    for name, cells in (column for table in tables if table is not None for column in table.frame.items()):
        digest.update(repr(name).encode())
        if cells.dtype.kind in "biufM":
            digest.update(pd.util.hash_pandas_object(cells, index=False).to_numpy().tobytes())
        else:
            digest.update("\0".join(map(str, cells.tolist())).encode(errors="replace"))
    return digest.hexdigest()[:32]


def get_library_versions(settings: Settings) -> dict[str, str]:
    """Return the version of each library that can affect the models. A user's own module has a digest instead."""
    versions = {name: version(name) for name in ("regression-pipeline", *_LIBRARIES)}
    for spec in settings.modeling.estimators.values():
        package = re.split(r"[.:]", spec.path)[0]
        if distributions := _get_distributions_by_package().get(package):
            versions |= {name: version(name) for name in distributions}
        elif package.isidentifier() and package != "__main__" and (module := find_spec(package)):
            directories = module.submodule_search_locations or ()
            files = [file for directory in directories for file in sorted(Path(directory).rglob("*.py"))]
            files = files or ([Path(str(module.origin))] if module.has_location else [])
            versions[package] = _compute_digest(*(file.read_bytes() for file in files))[:12]
    return versions


@cache
def compute_code_fingerprint() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _compute_digest(*(path.read_bytes() for path in sources), *(version(name).encode() for name in _LIBRARIES))


def compute_run_fingerprint(data_fingerprint: str, settings: Settings) -> str:
    values = settings.model_dump(mode="json", include=_FINGERPRINTED_SECTIONS)
    settings_json = json.dumps([values, get_library_versions(settings)], sort_keys=True)
    return _compute_digest(data_fingerprint.encode(), settings_json.encode(), compute_code_fingerprint().encode())


def get_code_tags() -> dict[str, str]:
    tags = {"code_version": version("regression-pipeline"), "code_fingerprint": compute_code_fingerprint()}
    if (root := find_checkout()) and (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True, check=True)
            tags["mlflow.source.git.commit"] = commit.stdout.strip()
    return tags
