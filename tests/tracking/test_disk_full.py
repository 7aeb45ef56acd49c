import errno
import logging
import sqlite3
import traceback
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.errors import PipelineError
from pipeline.tracking.store import open_store


@contextmanager
def limit_database_size(page_count):
    """SQLite raises the same error at `max_page_count` as on a full disk."""

    def set_limit(connection, *_):
        if isinstance(connection, sqlite3.Connection):
            connection.execute(f"PRAGMA max_page_count = {page_count}")

    sa.event.listen(sa.pool.Pool, "checkout", set_limit)
    try:
        yield
    finally:
        sa.event.remove(sa.pool.Pool, "checkout", set_limit)


def test_full_database_raises_one_error_and_logs_no_traceback(client, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    with limit_database_size(1), pytest.raises(PipelineError, match=r"^The disk is full") as caught:
        pipeline.train(make_linear_frame(), target="y", name="houses", **QUICK)
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("function", ["os.fsync", "filelock.FileLock.acquire"])
def test_failed_file_write_raises_one_error(client, monkeypatch, function, error_number):
    def raise_disk_full(*_args, **_kwargs):
        raise OSError(error_number, "No space", "/data/file")

    monkeypatch.setattr(function, raise_disk_full)
    with pytest.raises(PipelineError, match=r"^The disk is full: cannot write /data/file"):
        pipeline.train(make_linear_frame(), target="y", name="houses", **QUICK)


@pytest.mark.slow
def test_store_opens_after_its_creation_failed():
    with limit_database_size(75), pytest.raises(PipelineError, match=r"^The disk is full"):
        open_store()
    assert open_store().search_registered_models() == []
