"""Selection of the data files in a directory or a glob, local or remote. A listing that fails is an error."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath

from pipeline.errors import InputError, format_list
from pipeline.io.readers.files import has_table_extension
from pipeline.utils.environment import get_home

type ListDirectory = Callable[[PurePath], dict[str, bool]]  # maps each entry's name to whether it is a directory

_TEMPORARY_NAME = re.compile(r"^(\.|_|~\$|#)|(~|\.(tmp|temp|part|partial|crdownload|filepart|bak|swp))$", re.I)
_COPY_INFIX = re.compile(r"\.(tmp|bak)(?=\.)", re.I)
_NON_DATA_NAME = re.compile(
    r"^(\._|~\$|\.git|\.DS_Store$|Thumbs\.db$|_(SUCCESS|started_|committed_|(common_)?metadata$))"
    r"|^(readme|licen[sc]e)(\.\w+)?$|\.(crc|md|pdf|png|jpe?g|py|toml|ini)$",
    re.I,
)
PARTITION_NAME = re.compile(r"([^=]+)=(.*)")


def is_directory_or_glob(path: Path) -> bool:
    """Return whether `path` is a directory or a glob. An existing file with brackets in its name is neither."""
    return path.is_dir() or (glob.has_magic(str(path)) and not path.exists())


def get_root_directory(path: Path) -> Path:
    """Return `path` if it is a directory, or the directory in which the glob `path` starts."""
    return next(part for part in (path, *path.parents) if part.is_dir() or not glob.has_magic(str(part)))


def strip_glob(path: PurePosixPath) -> PurePosixPath:
    """Return the longest prefix of the remote `path` that has no glob characters."""
    return next(part for part in (path, *path.parents) if not glob.has_magic(str(part)))


def is_data_file(name: str, by_glob: bool) -> bool:
    """Return whether the file at the relative path `name` is read. With `by_glob`, any extension is accepted."""
    path = PurePosixPath(name)
    if any(map(_is_temporary_directory, path.parts[:-1])) or _TEMPORARY_NAME.search(path.name):
        return False
    return by_glob or (has_table_extension(path) and not _NON_DATA_NAME.search(path.name))


def list_local_directory(directory: PurePath) -> dict[str, bool]:
    """Return the entries of `directory`; none for the pipeline's own home directory."""
    with os.scandir(directory) as entries:
        return {} if Path(directory).resolve() == get_home() else {entry.name: entry.is_dir() for entry in entries}


def select_files(
    root: PurePath, pattern: tuple[str, ...], list_directory: ListDirectory, label: str
) -> tuple[list[str], list[str]]:
    """Return the data files below `root` that match `pattern` (empty for all), and a note on those skipped."""
    parts, skipped = pattern or ("**",), []
    prefix = parts[: parts.index("**") if "**" in parts else -1]  # the parts that match exactly one directory each
    matches_pattern = re.compile(glob.translate("/".join(parts), recursive=True, include_hidden=True, seps="/")).match

    def walk_directory(directory: PurePosixPath) -> Iterator[str]:
        entries, depth = list_directory(root / directory), len(directory.parts)
        _reject_table_format(root / directory, entries, list_directory, label)
        for name, is_directory in entries.items():
            relative_path = str(directory / name)
            may_match = fnmatchcase(name, prefix[depth]) if depth < len(prefix) else "**" in parts
            if not (may_match if is_directory else matches_pattern(relative_path)):
                continue
            is_copy = (original := _COPY_INFIX.sub("", name)) != name and original in entries
            if is_directory and not _is_temporary_directory(name):
                yield from walk_directory(directory / name)
            elif not is_directory and not is_copy and is_data_file(name, bool(pattern)):
                yield relative_path
            elif not _NON_DATA_NAME.search(name):
                skipped.append(f"{relative_path}/" if is_directory else relative_path)

    for child in (root, *root.parents):  # `root` may be a partition of a table, or Iceberg's data directory.
        if not child.parent.name or (child.name != "data" and not PARTITION_NAME.fullmatch(child.name)):
            break
        with suppress(PermissionError, FileNotFoundError):
            _reject_table_format(child.parent, list_directory(child.parent), list_directory, label)
    names = sorted(
        walk_directory(PurePosixPath()),
        key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name),
    )
    reason = "hidden, temporary or unsupported extension"
    notes = [f"Skipped {format_list(sorted(skipped), 20)} in {label}: {reason}."] if skipped else []
    if not names:
        raise InputError(" ".join([f"No data file {'matches' if pattern else 'found in'} {label}.", *notes]))
    return names, notes


def _is_temporary_directory(name: str) -> bool:
    return bool(_TEMPORARY_NAME.search(name)) and not PARTITION_NAME.fullmatch(name)


def _reject_table_format(path: PurePath, entries: dict[str, bool], list_directory: ListDirectory, label: str) -> None:
    """Raise if a log in `path` decides which files hold live rows, so that reading them all gives deleted ones."""
    if "_delta_log" in entries:
        raise InputError(f"{label} includes files of a Delta table. Set `source` to the table's root directory.")
    is_iceberg = entries.get("metadata") and any(".metadata.json" in name for name in list_directory(path / "metadata"))
    if is_iceberg or ".hoodie" in entries:
        raise InputError(
            f"{label} includes files of an Apache {'Iceberg' if is_iceberg else 'Hudi'} table, a format that is not "
            "supported: its files may hold deleted rows. Export the table to Parquet."
        )
