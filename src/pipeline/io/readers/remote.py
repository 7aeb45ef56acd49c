"""Remote files, through fsspec. Each is downloaded before it is parsed, so a failed transfer yields no rows."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import fsspec
import fsspec.asyn
import pyarrow as pa
lazy import aiohttp
lazy import yarl

from pipeline.config.settings import ReadOptions
from pipeline.errors import InputError, PipelineError, TransientError
from pipeline.io.readers.delta import read_delta
from pipeline.io.readers.directory import select_files, strip_glob
from pipeline.io.readers.files import get_row_bounds
from pipeline.io.readers.merging import read_files, read_local_files
from pipeline.io.table import Table
from pipeline.utils.environment import is_offline, redact_secrets
from pipeline.utils.uris import format_uri, get_scheme, redact_error, redact_file_name, resolve_credentials

WEB_SCHEMES = {"http", "https"}
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}  # by Content-Encoding
_UNSAFE_CHARACTER = re.compile(r"[^!-~]|%(?![0-9A-Fa-f]{2})")
_SOCKET_TIMEOUT_SECONDS = 60
_TRANSIENT_STATUS_CODES = {408, 429}
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ValueError, NotImplementedError)


def get_remote_path(uri: str) -> PurePosixPath:
    """Return the host or bucket and the path of `uri`, without credentials or an HTTP query string."""
    url = resolve_credentials(uri)
    if get_scheme(url) in WEB_SCHEMES:
        parts = urlsplit(url)
        return PurePosixPath(f"{parts.hostname}/{unquote(parts.path)}")
    return PurePosixPath(url.partition("://")[2].rpartition("@")[2])


def read_remote(
    uri: str, read_options: ReadOptions, expected_names: Collection[str], for_training: bool
) -> Iterator[Table]:
    """Yield the chunks of the file, directory, glob or Delta table at `uri`."""
    label, root, names, notes = format_uri(uri), get_remote_path(uri), list[str](), list[str]()
    with _open_filesystem(uri, "read") as (filesystem, path):
        if get_scheme(resolve_credentials(uri)) not in WEB_SCHEMES and not filesystem.isfile(path):
            pattern, list_directory = PurePosixPath(path), partial(_list_directory, filesystem)
            root = strip_glob(pattern)
            if root == pattern and "_delta_log" in list_directory(root):
                yield from read_delta(uri, label, read_options)
                return
            names, notes = select_files(root, pattern.relative_to(root).parts, list_directory, label)

    def fetch_files() -> Iterator[tuple[str, Path]]:
        for name in names:
            with _fetch_file(uri, filesystem, str(root / name), PurePosixPath(name).name) as local_path:
                if for_training:
                    get_row_bounds(local_path)  # Rejects a file that is too large when decompressed.
                yield name, local_path

    if names:
        yield from read_files(fetch_files(), root, label, read_options, expected_names, for_training, notes)
    else:
        with _fetch_file(uri, filesystem, path, redact_file_name(root.name, uri)) as local_path:
            yield from read_local_files(
                [(local_path.name, local_path)],
                root.parent,
                local_path.name,
                read_options,
                expected_names,
                for_training,
            )


def _list_directory(filesystem: fsspec.AbstractFileSystem, directory: PurePath) -> dict[str, bool]:
    """Map each entry of `directory` to whether it is a directory. Unlike `glob` and `find`, `ls` raises on failure."""
    entries = [
        (PurePosixPath(entry["name"]), entry["type"] == "directory")
        for entry in filesystem.ls(str(directory), detail=True)
    ]
    # A bucket may hold a placeholder object under a directory's own name, which the directory then overrides.
    return {path.name: is_directory for path, is_directory in sorted(entries) if path != directory}


@contextmanager
def _fetch_file(uri: str, filesystem: fsspec.AbstractFileSystem, path: str, name: str) -> Iterator[Path]:
    """Yield a temporary local copy of `path`, called `name`."""
    with tempfile.TemporaryDirectory() as directory:
        local_path = Path(directory, name.strip(".") or "table")
        with _translate_errors(uri, "read"):
            if get_scheme(path) in WEB_SCHEMES:
                _decode_body(local_path, fsspec.asyn.sync(filesystem.loop, _download_body, path, local_path))
            else:
                filesystem.get_file(path, str(local_path))
        yield local_path


async def _download_body(url: str, local_path: Path) -> str:
    """Write the body to `local_path` as sent, and return its Content-Encoding. aiohttp would decode a truncated one."""
    # A signature covers the exact path and query, so only characters that no URL may hold are escaped.
    parts = urlsplit(url)
    target = _UNSAFE_CHARACTER.sub(lambda match: quote(match[0]), urlunsplit(("", "", parts.path, parts.query, "")))
    exact_url = yarl.URL(f"{yarl.URL(f'{parts.scheme}://{parts.netloc}')}{target}", encoded=True)
    timeout = aiohttp.ClientTimeout(sock_connect=_SOCKET_TIMEOUT_SECONDS, sock_read=_SOCKET_TIMEOUT_SECONDS)
    async with (
        aiohttp.ClientSession(
            timeout=timeout, trust_env=True, auto_decompress=False, requote_redirect_url=False
        ) as session,
        session.get(exact_url, headers={"Accept-Encoding": "gzip"}, raise_for_status=True) as response,
    ):
        with local_path.open("wb") as file:
            async for block in response.content.iter_any():
                file.write(block)
        return response.headers.get("Content-Encoding", "").lower()


def _decode_body(local_path: Path, content_encoding: str) -> None:
    """Decode `local_path` in place. Arrow raises if the stream is truncated."""
    if codec := _CODECS.get(content_encoding):
        decoded_path = local_path.with_name(f"{local_path.name}.decoded")
        with pa.input_stream(local_path, compression=codec) as source, decoded_path.open("w+b") as target:
            shutil.copyfileobj(source, target)
            target.seek(0)
            # For a .gz file, the header may describe the file's own compression, which its reader undoes.
            is_file_compression = (
                codec == "gzip" and local_path.suffix.lower() == ".gz" and target.read(2) != b"\x1f\x8b"
            )
        if not is_file_compression:
            decoded_path.replace(local_path)


def check_remote_output(uri: str) -> bool:
    """Raise if no file can be uploaded to `uri`, and return whether it exists."""
    if get_scheme(resolve_credentials(uri)) in WEB_SCHEMES:
        raise InputError(
            f"The output {format_uri(uri)} is an HTTP URL, which is read-only. Use a file path, a bucket URL or a "
            "database URL."
        )
    with _open_filesystem(uri, "write") as (filesystem, path):
        if filesystem.isdir(path):
            raise InputError(f"The output {format_uri(uri)} is a directory. Specify a file path.")
        return filesystem.exists(path)


def upload_file(file: Path, uri: str) -> None:
    with _open_filesystem(uri, "write") as (filesystem, path):
        filesystem.put_file(str(file), path)


@contextmanager
def _open_filesystem(uri: str, action: str) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    if is_offline():
        raise InputError(f"Cannot {action} {format_uri(uri)}: PIPELINE_OFFLINE is set.")
    url = resolve_credentials(uri)
    with _translate_errors(uri, action):
        if get_scheme(url) in WEB_SCHEMES:
            yield fsspec.filesystem("http"), url
        else:  # A cached instance would return stale directory listings.
            yield fsspec.url_to_fs(url, skip_instance_cache=True)


@contextmanager
def _translate_errors(uri: str, action: str) -> Iterator[None]:
    """Translate errors for `uri`. Their types vary by fsspec backend, so unknown ones count as transient."""
    try:
        yield
    except PipelineError:
        raise
    except ImportError as error:
        extra = _EXTRAS.get(get_scheme(resolve_credentials(uri)))
        hint = f'pip install ".[{extra}]"' if extra else str(error)
        raise InputError(f"{format_uri(uri)} requires a package that is not installed: {hint}") from None
    except Exception as error:
        detail = redact_error(str(error), uri) or type(error).__name__
        cause = "file or directory not found" if isinstance(error, FileNotFoundError) else detail
        is_transient = not isinstance(error, _PERMANENT_ERRORS) and "Credentials" not in type(error).__name__
        if isinstance(status := getattr(error, "status", None), int):
            cause, is_transient = f"HTTP status {status}", status >= 500 or status in _TRANSIENT_STATUS_CODES
        message = redact_secrets(f"Cannot {action} {format_uri(uri)}: {cause.rstrip('.')}.")
        raise (TransientError if is_transient else InputError)(message) from None
