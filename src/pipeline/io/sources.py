"""Dispatch of a source URI to its reader: a file, a directory, a URL, a database, a named data set or a frame.

`open_source` loads all rows for training; `read_source` yields chunks for scoring and monitoring.

To add a source, write a module in `pipeline/io/readers/` and register it according to its kind:
- A file format: write `read_x(path, read_options, expected_names, chunk_cells)`, which yields at least one `Table`, and
  add its extensions to `_READERS` in `readers/files.py`. It then also works in directories and behind URLs.
  `readers/columnar.py` is an example.
- A named data set, as in `uci:1` (training only): write `_load_x_source(key, settings, is_last_attempt)` here,
  which returns a `Source`, and add its scheme to `_SCHEME_LOADERS` below and to `is_path` in `utils/uris.py`.
- A file system or a database: install its fsspec backend or SQLAlchemy dialect; `SCHEME://` URLs need no registration.
  Database-specific types and queries belong in `dialects/`, called from `readers/database.py`.

A reader raises `InputError` for invalid input and `TransientError` if a retry can succeed, and passes any URI in a
message through `format_uri`, which redacts credentials.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline.config.settings import ReadOptions, Settings
from pipeline.errors import InputError
from pipeline.io import limits
from pipeline.io.frames import to_table
from pipeline.io.readers import synthetic, uci
from pipeline.io.readers.delta import read_delta
from pipeline.io.readers.directory import (
    get_root_directory,
    is_directory_or_glob,
    list_local_directory,
    select_files,
    strip_glob,
)
from pipeline.io.readers.files import concatenate_chunks, get_stem
from pipeline.io.readers.merging import read_local_files
from pipeline.io.table import FormatHints, Table
from pipeline.utils.uris import FRAME_URI, format_uri, get_scheme, is_database, is_from_variable, is_path, is_url
lazy from pipeline.io.readers.database import read_database
lazy from pipeline.io.readers.remote import get_remote_path, read_remote


@dataclass(frozen=True)
class Source:
    """The unparsed rows of a source, with its metadata."""

    table: Table
    name: str
    origin: str
    targets: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    truth: synthetic.Truth | None = None
    warnings: list[str] = field(default_factory=list)
    test_table: Table | None = None  # the rows of `test_source`


def open_training_source(
    settings: Settings, is_last_attempt: bool = True, frame: Any = None, test_frame: Any = None
) -> Source:
    """Load `source` and `test_source` of `settings`. A `frame` or a `test_frame` stands in for its source."""
    source = open_source(settings, is_last_attempt) if frame is None else wrap_frame(frame, settings)
    uri, selection = settings.data.test_source, {"table": settings.data.test_table, "query": settings.data.test_query}
    if not uri:
        if any(selection.values()):
            raise InputError("`test_table` and `test_query` require `test_source`, the URL of their database.")
        return source
    if is_database(uri) and not any(selection.values()):  # It is then the same table in another database.
        selection = {}
    test_settings = settings.with_values(source=uri, name=source.name, **selection)
    if test_frame is not None:
        return replace(source, test_table=replace(wrap_frame(test_frame, test_settings).table, label="the test frame"))
    return replace(source, test_table=open_source(test_settings, is_last_attempt).table)


def open_source(settings: Settings, is_last_attempt: bool = True) -> Source:
    """Load all rows of `settings.input.source`.

    Unless `is_last_attempt` is true, a transient error is raised for a retry instead of falling back to a cache.
    """
    uri = settings.input.source
    if not _has_scheme_loader(uri):
        chunks = read_source(uri, settings.reading, settings.data.targets, for_training=True)
        return Source(
            _concatenate_within_limits(chunks), get_model_name(settings), describe_source(uri, settings.reading)
        )
    scheme, _, key = uri.partition(":")
    return _SCHEME_LOADERS[scheme.lower()](key, settings, is_last_attempt)


def wrap_frame(frame: Any, settings: Settings) -> Source:
    """Return a pandas, Polars or Arrow `frame` as a source, numbered from 1. Named index levels become columns."""
    if isinstance(frame, pd.DataFrame):
        level_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(level_names) if level_names else frame
    table = to_table(frame, "the frame", FormatHints(settings.reading))
    limits.check_shape(table.label, *table.frame.shape)
    table = replace(table, frame=table.frame.set_axis(range(1, len(table) + 1)))
    return Source(table, get_model_name(settings), "a frame")


def read_source(
    uri: str | Path, read_options: ReadOptions, expected_names: Collection[str], for_training: bool = False
) -> Iterator[Table]:
    """Yield at least one chunk of the file, directory, URL or database at `uri`. A truncated source raises an error.

    `expected_names` guide header detection. With `for_training`, a source that exceeds the limits is rejected early.
    """
    uri = str(uri)
    if is_database(uri):
        yield from read_database(uri, read_options)
    elif read_options.table or read_options.query:
        raise InputError(f"`table` and `query` require a database URL, such as sqlite:///FILE; got {format_uri(uri)}.")
    elif is_url(uri):
        yield from read_remote(uri, read_options, expected_names, for_training)
    else:
        yield from _read_local_path(Path(uri), Path(uri).name or uri, read_options, expected_names, for_training)


def describe_source(uri: str, read_options: ReadOptions) -> str:
    """Return a description of the source at `uri`, with credentials redacted."""
    if is_database(uri):
        return f"{f'table {read_options.table}' if read_options.table else 'a query'} of {format_uri(uri)}"
    return format_uri(uri) if is_url(uri) else f"{'files' if is_directory_or_glob(Path(uri)) else 'file'} {uri}"


def get_model_name(settings: Settings) -> str:
    """Return the registered model name for `settings`. Only a named data set is loaded to determine it."""
    uri = settings.input.source
    if settings.operations.name:
        return settings.operations.name
    if uri == FRAME_URI or (is_database(uri) and settings.reading.query):
        raise InputError("Cannot derive a model name from a frame or a `query`. Set `name`.")
    if _has_scheme_loader(uri):
        return open_source(settings).name
    if is_database(uri):
        return slugify_name((settings.reading.table or "").rpartition(".")[2])
    if is_url(uri):
        if is_from_variable(name := get_stem(strip_glob(get_remote_path(uri))), uri):
            raise InputError(
                f"Cannot derive a model name from {format_uri(uri)}: its file name comes from an environment "
                "variable. Set `name`."
            )
        return slugify_name(name)
    path = Path(uri)
    return slugify_name(get_root_directory(path).resolve().name if is_directory_or_glob(path) else get_stem(path))


def needs_download(uri: str) -> bool:
    """Return whether `uri` is an uncached UCI data set, which `get_model_name` would download."""
    match = re.fullmatch(r"uci:(\d{1,9})", uri, re.IGNORECASE)
    return match is not None and uci.read_cache(int(match[1]))[0] is None


def _has_scheme_loader(uri: str) -> bool:
    return not (is_path(uri) or is_url(uri)) and get_scheme(uri) in _SCHEME_LOADERS


def _read_local_path(
    path: Path, label: str, read_options: ReadOptions, expected_names: Collection[str], for_training: bool
) -> Iterator[Table]:
    root, names, notes = path.parent, [path.name], list[str]()
    try:
        if (path / "_delta_log").is_dir():
            yield from read_delta(str(path), label, read_options)
            return
        if is_directory_or_glob(path):
            root = get_root_directory(path)
            names, notes = select_files(root.absolute(), path.relative_to(root).parts, list_local_directory, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    files = [(name, root / name) for name in names]
    yield from read_local_files(files, root.absolute(), label, read_options, expected_names, for_training, notes)


def _concatenate_within_limits(chunks: Iterable[Table]) -> Table:
    """Concatenate `chunks` into one table. Raise as soon as they exceed the limits on training data."""
    tables, row_count = [], 0
    for chunk in chunks:
        tables.append(chunk)
        row_count += len(chunk)
        limits.check_shape(chunk.label, row_count, chunk.frame.shape[1])
    return concatenate_chunks(tables, tables[-1].frame.columns)


def _load_synthetic_source(key: str, settings: Settings, _is_last_attempt: bool) -> Source:
    frame, truth = synthetic.make_table(key.lower(), settings.input.synthetic)
    return Source(_build_table(frame, settings), key.lower(), settings.input.source, [synthetic.TARGET], truth=truth)


def _load_uci_source(key: str, settings: Settings, is_last_attempt: bool) -> Source:
    if not re.fullmatch(r"[1-9]\d{0,8}", key):
        raise InputError(
            f"Invalid `source` {settings.input.source!r}: expected uci:ID with a positive integer, such as uci:1."
        )
    frame, location, warnings = uci.load_table(int(key), settings, is_last_attempt)
    metadata, frame.attrs = frame.attrs, {}
    name, origin = slugify_name(metadata["name"].lower()), f"uci:{key} from {location}"
    return Source(_build_table(frame, settings), name, origin, metadata["targets"], metadata["ids"], warnings=warnings)


# Each loader receives the text after the colon. `pipeline.utils.uris.is_path` lists the same schemes.
_SCHEME_LOADERS: dict[str, Callable[[str, Settings, bool], Source]] = {
    "synthetic": _load_synthetic_source,
    "uci": _load_uci_source,
}


def _build_table(frame: pd.DataFrame, settings: Settings) -> Table:
    return Table(frame.set_axis(range(1, len(frame) + 1)), settings.input.source, FormatHints(settings.reading, ","))


def slugify_name(name: str) -> str:
    """Return `name` with only the characters that are valid in a model URI."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:100] or "table"
