import gzip
import threading
import uuid
import zlib
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pandas as pd
import pytest

from factories import make_linear_frame
from pipeline.config.settings import ReadOptions, Settings
from pipeline.data.dataset import load_dataset
from pipeline.errors import InputError, TransientError
from pipeline.io.writers.destinations import Destination
from pipeline.utils import retries

ROWS = make_linear_frame(100)
BODY = ROWS.to_csv(index=False).encode()
SIGNED_TARGET = "/a%3db%7E/t.csv?X-Amz-Credential=key%2F2024%2fs3&name=a%20b%3A%2B"


@pytest.fixture
def http_source(monkeypatch):
    """Yield settings for a file on loopback, and the server's response queue of (status, byte count)."""
    responses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, byte_count = responses.pop(0) if self.path.endswith("Signature=s3cret") else (403, 0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(BODY[:byte_count])

    monkeypatch.delenv("PIPELINE_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "RETRY_DELAYS", [0, 0])
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a/sales.csv?v=1&X-Amz-Signature=s3cret"
        yield Settings(source=url, target="y"), responses
        server.shutdown()


def test_http_503_and_truncated_transfer_are_retried(http_source):
    settings, responses = http_source
    responses += [(503, 0), (200, len(BODY) - 200), (200, len(BODY))]
    data = retries.call_with_retries(partial(load_dataset, settings))
    assert data.y.tolist() == ROWS.y.tolist() and data.name == "sales"
    assert "s3cret" not in data.origin + settings.model_dump_json()


@pytest.mark.parametrize(("status", "error"), [(404, InputError), (403, InputError), (429, TransientError)])
def test_http_error_is_classified_and_signature_is_redacted(http_source, status, error):
    settings, responses = http_source
    responses.append((status, 0))
    with pytest.raises(error, match="Cannot read http://127") as error_info:
        load_dataset(settings)
    assert "s3cret" not in str(error_info.value)


def test_offline_mode_rejects_url(http_source, monkeypatch):
    monkeypatch.setenv("PIPELINE_OFFLINE", "1")
    with pytest.raises(InputError, match="PIPELINE_OFFLINE is set"):
        load_dataset(http_source[0])


def test_bucket_supports_writes_and_directory_reads(monkeypatch):
    monkeypatch.delenv("PIPELINE_OFFLINE")
    bucket = f"memory://{uuid.uuid4().hex}/sales"
    for name, rows in (("2.parquet", ROWS[:60]), ("10.csv", ROWS[60:])):
        Destination(f"{bucket}/{name}").write(iter([rows]))
    fsspec.filesystem("memory").pipe(f"{bucket}/_SUCCESS", b"")
    for source, rows in ((bucket, ROWS), (f"{bucket}/*.parquet", ROWS[:60]), (f"{bucket}/2.parquet", ROWS[:60])):
        assert load_dataset(Settings(source=source, target="y")).y.tolist() == rows.y.tolist()
    assert pd.read_parquet(f"{bucket}/2.parquet").equals(ROWS[:60])
    with pytest.raises(InputError, match="part of the input"):
        Destination(f"{bucket}/scores.csv").check(bucket, ReadOptions())
    with pytest.raises(InputError, match="file or directory not found"):
        load_dataset(Settings(source=f"{bucket}-none", target="y"))


@pytest.fixture
def body_server(monkeypatch):
    """Return a function that serves a body with no Content-Length, and the request targets that arrive."""
    targets, reply = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            targets.append(self.path)
            is_redirect = self.path == "/redirect.csv"
            self.send_response(302 if is_redirect else 200)
            self.send_header(*(("Location", SIGNED_TARGET) if is_redirect else ("Content-Encoding", reply["encoding"])))
            self.end_headers()
            self.wfile.write(b"" if is_redirect else reply["body"])

    def load_target(target, body=BODY, encoding="identity"):
        reply.update(body=body, encoding=encoding)
        return load_dataset(Settings(source=f"http://127.0.0.1:{server.server_port}{target}", target="y"))

    monkeypatch.delenv("PIPELINE_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield load_target, targets
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "body", "encoding"),
    [
        ("t.csv", gzip.compress(BODY), "gzip"),
        ("t.csv", zlib.compress(BODY), "deflate"),
        ("t.csv.gz", gzip.compress(BODY), "gzip"),
        ("t.csv.gz", gzip.compress(gzip.compress(BODY)), "gzip"),
        ("t.parquet", gzip.compress(ROWS.to_parquet()), "gzip"),
    ],
    ids=["gzip", "deflate", "file compression", "compressed twice", "parquet"],
)
def test_content_encoding_is_decoded_and_truncation_is_an_error(body_server, name, body, encoding):
    load_target, _ = body_server
    assert load_target(f"/{name}", body, encoding).y.tolist() == ROWS.y.tolist()
    for length in (len(body) * 3 // 4, len(body) - 2):
        with pytest.raises(TransientError, match="Truncated"):
            load_target(f"/{name}", body[:length], encoding)


def test_signed_url_is_sent_unchanged(body_server):
    load_target, targets = body_server
    for target in (SIGNED_TARGET, "/redirect.csv", "/são 5%.csv"):
        load_target(target)
    assert targets == [SIGNED_TARGET, "/redirect.csv", SIGNED_TARGET, "/s%C3%A3o%205%25.csv"]


@pytest.mark.parametrize("pattern", ["", "/*/*.csv", "/**/*.csv"])
def test_failed_listing_is_an_error(monkeypatch, pattern):
    monkeypatch.delenv("PIPELINE_OFFLINE")
    bucket, filesystem = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    filesystem.pipe({f"{bucket}/{day}/a.csv": BODY for day in ("monday", "tuesday")})
    assert len(load_dataset(Settings(source=bucket + pattern, target="y")).y) == 200
    list_directory = type(filesystem).ls

    def fail_listing(self, path, *args, **kwargs):
        if path.endswith("tuesday"):
            raise OSError("SlowDown")
        return list_directory(self, path, *args, **kwargs)

    monkeypatch.setattr(type(filesystem), "ls", fail_listing)
    with pytest.raises(TransientError, match="SlowDown"):
        load_dataset(Settings(source=bucket + pattern, target="y"))
