"""Atomic file writes, and the translation of a full disk into one error."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import InputError, PipelineError
from pipeline.utils.environment import get_home


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block does not raise.

    As with writing in place, a symlink is followed, and an existing file keeps its mode and, if permitted, its owner.
    """
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError, NotADirectoryError:
        existing_parent = next(parent for parent in target.parents if os.path.lexists(parent))
        raise InputError(f"Cannot write {path}: {existing_parent} is a file, not a directory.") from None
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    temporary_path = target.with_name(f".{os.getpid()}.{path.name[-60:]}")
    try:
        if target.exists():
            temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    with suppress(OSError):  # Only root may change the owner, but any member of the group may set the group.
        os.chown(destination, -1, status.st_gid)
        os.chown(destination, status.st_uid, -1)
    shutil.copymode(source, destination)


@contextmanager
def translate_disk_full() -> Iterator[None]:
    """Replace an exception that a full disk or an exhausted quota caused by a PipelineError, without its chain."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        if (cause := _find_disk_full_cause(error)) is None:
            raise
        path = getattr(cause, "filename2", None) or getattr(cause, "filename", None)
        target = path or f"to the home {get_home()}, the temporary directory or the output"
        raise PipelineError(
            f"The disk is full: cannot write {target} ({getattr(cause, 'strerror', cause)}). "
            "Free some space, for example with `pipeline prune`, and retry."
        ) from None


def _find_disk_full_cause(error: BaseException | None) -> BaseException | None:
    while error is not None:
        is_out_of_space = isinstance(error, OSError) and error.errno in {errno.ENOSPC, errno.EDQUOT}
        if is_out_of_space or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL":
            return error
        error = error.__cause__ or error.__context__
    return None
