"""Decompression and decoding of text files, in blocks of complete lines within the size limits."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet
import numpy as np

from pipeline.errors import InputError
from pipeline.io import limits

_SAMPLE_BYTES = 2**24  # passed to the encoding detector
_MAX_BLOCK_CHARACTERS = 2**25
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [item for item in archive.infolist() if not item.is_dir() and "__MACOSX" not in item.filename]
        if len(members) != 1:
            raise InputError(
                f"{path.name} contains {len(members)} files; expected 1. Extract it and set `source` to one file."
            )
        return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def _open_binary(path: Path) -> IO[bytes]:
    return DECOMPRESSORS.get(path.suffix.lower(), partial(Path.open, mode="rb"))(path)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open `path` with universal newlines. If `encoding` is None, it is detected."""
    with _open_binary(path) as stream:
        if encoding is None:
            sample = stream.read(2**16)  # A single read would allocate `_SAMPLE_BYTES` for every small file.
            sample += stream.read(_SAMPLE_BYTES) if len(sample) == 2**16 else b""
            encoding = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
            stream.seek(0)
        yield io.TextIOWrapper(stream, "utf-8" if encoding in (None, "ascii") else encoding)


def read_block(text: IO[str], label: str, min_lines: int) -> tuple[str, int]:
    """Return about `min_lines` newline-terminated lines and their count; fewer at the end, or if they are long."""
    pieces, line_count, size = [], 0, 0
    while line_count < min_lines and size < _MAX_BLOCK_CHARACTERS and (piece := text.read(min(8 * min_lines, 2**16))):
        rest = text.readline(limits.MAX_LINE_BYTES + 1)
        last_line_length = len(piece) - piece.rfind("\n") - 1 + len(rest)
        limits.check_limit(label, last_line_length, limits.MAX_LINE_BYTES, "characters in a line")
        piece = (piece + rest).rstrip("\0")
        pieces.append(piece if piece.endswith("\n") else piece + "\n")
        line_count, size = line_count + pieces[-1].count("\n"), size + len(piece)
    return "".join(pieces).removeprefix("\ufeff"), line_count


def count_lines(path: Path) -> int:
    """Return the line count of `path`. Raise if it is too large when decompressed, before any of it is parsed."""
    size = line_count = 0
    max_size = max(limits.MAX_CHUNK_BYTES, limits.MAX_COMPRESSION_RATIO * path.stat().st_size)
    with _open_binary(path) as stream:
        while block := stream.read(2**18):
            newline_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            size, line_count = size + len(block), line_count + (newline_count or block.count(b"\r"))
            limits.check_limit(path.name, size, limits.MAX_FILE_BYTES, "bytes")
            if size > max_size:
                raise InputError(
                    f"{path.name} exceeds the maximum compression ratio of {limits.MAX_COMPRESSION_RATIO}. "
                    "If it is a valid table, decompress it first."
                )
    return line_count
