"""The destination of scored rows: a local file, a remote file or a database table."""

import os
import tempfile
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Self
from zoneinfo import ZoneInfo

from pipeline.config.settings import ReadOptions
from pipeline.config.types import IfExists
from pipeline.errors import InputError
from pipeline.io.readers.directory import is_data_file
from pipeline.io.writers.files import Chunks, check_extension, check_output, convert_to_arrow_tables, write_chunks
from pipeline.utils.uris import (
    format_uri,
    get_scheme,
    is_database,
    is_path,
    is_url,
    redact_file_name,
    resolve_credentials,
)
lazy from pipeline.io.connections import build_url, get_backend
lazy from pipeline.io.readers.remote import check_remote_output, get_remote_path, upload_file
lazy from pipeline.io.writers.database import check_table, write_table


@dataclass(frozen=True)
class Destination:
    uri: str
    table: str | None = None
    if_exists: IfExists | None = None  # None means "fail" for a table and "replace" for a file

    def __str__(self) -> str:
        return f"table {self.table} of {format_uri(self.uri)}" if self.table else format_uri(self.uri)

    @property
    def has_types(self) -> bool:
        """Whether the destination stores numbers as numbers instead of text."""
        return self.has_schema or self._get_suffix() == ".xlsx"

    @property
    def has_schema(self) -> bool:
        """Whether each column is stored with a declared type."""
        return bool(self.table) or self._get_suffix() == ".parquet"

    @property
    def backend(self) -> str | None:
        """The database's backend name, or None for a file."""
        return get_backend(build_url(self.uri)) if self.table else None

    def expand_timestamps(self, timezone: str = "UTC") -> Self:
        """Return a copy with `{date}` and `{time}` set to the current time in `timezone`: 2024-01-31 and 060000."""
        now = datetime.now(ZoneInfo(timezone))

        def expand_placeholders(name: str) -> str:
            return name.replace("{date}", f"{now:%Y-%m-%d}").replace("{time}", f"{now:%H%M%S}")

        return replace(self, uri=expand_placeholders(self.uri), table=self.table and expand_placeholders(self.table))

    def check(self, source: str = os.devnull, read_options: ReadOptions = ReadOptions()) -> None:
        """Raise if the destination is not writable or is part of `source`, if any. Call this before scoring."""
        if is_database(self.uri) != bool(self.table):
            raise InputError(
                f"`output_table` is required for a database output and invalid for any other; got output {self}."
            )
        if self.table:
            check_table(self.uri, self.table, self.if_exists or "fail", source, read_options)
        elif self.if_exists == "append":
            raise InputError(
                '`if_exists` = "append" requires a database table. For a new file per run, use {date} in the path.'
            )
        elif is_url(self.uri):
            self._check_remote_destination(source)
        else:
            check_output(Path(self.uri), Path(source))
            if is_path(source) and not Path(source).is_file():
                self._check_outside_source(Path(self.uri).resolve(), Path(source).resolve())
        self._check_file_absent()

    def write(self, chunks: Chunks) -> None:
        """Write `chunks` atomically."""
        if self.table:
            # The source is read to its end first, so that its locks are gone and the transaction is short.
            with convert_to_arrow_tables(chunks) as (schema, tables):
                write_table(self.uri, self.table, self.if_exists or "fail", schema, tables)
            return

        def check_after_last_chunk() -> Chunks:
            yield from chunks
            self._check_file_absent()  # Another process may have created the file during scoring.

        if is_url(self.uri):
            with tempfile.TemporaryDirectory() as temporary_directory:
                write_chunks(file := Path(temporary_directory, self._get_remote_name()), check_after_last_chunk())
                upload_file(file, self.uri)
        else:
            write_chunks(Path(self.uri), check_after_last_chunk())

    def _check_file_absent(self) -> None:
        if self.table or self.if_exists != "fail":
            return
        if check_remote_output(self.uri) if is_url(self.uri) else Path(self.uri).exists():
            raise InputError(f'The output {self} exists, and `if_exists` is "fail". To overwrite it, use "replace".')

    def _get_remote_name(self) -> str:
        return redact_file_name(get_remote_path(self.uri).name, self.uri)

    def _get_suffix(self) -> str:
        return PurePath(self._get_remote_name() if is_url(self.uri) else self.uri).suffix.lower()

    def _check_remote_destination(self, source: str) -> None:
        check_extension(PurePath(self._get_remote_name()))
        if is_url(source) and get_scheme(resolve_credentials(source)) == get_scheme(resolve_credentials(self.uri)):
            self._check_outside_source(get_remote_path(self.uri), get_remote_path(source))
        check_remote_output(self.uri)

    def _check_outside_source(self, output: PurePath, source: PurePath) -> None:
        in_directory = source in output.parents and is_data_file(output.relative_to(source).as_posix(), by_glob=False)
        if "**" in source.parts:
            in_glob = fnmatchcase(output.as_posix(), source.as_posix().replace("**/", "*"))
        else:
            in_glob = len(output.parts) == len(source.parts) and output.match(source.as_posix())
        if output == source or in_directory or in_glob:
            raise InputError(f"The output {self} would be read as part of the input. Choose a path outside the source.")
