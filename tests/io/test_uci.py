import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from factories import make_linear_frame
from pipeline.config.settings import Settings
from pipeline.data.dataset import load_dataset
from pipeline.errors import InputError, TransientError


class UciHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, is_table = self.server, self.path.endswith(".csv")
        server.download_count += is_table
        time.sleep(server.delay)
        variables = [{"name": name, "role": "Target" if name == "y" else "Feature"} for name in make_linear_frame()]
        metadata = {"uci_id": 7, "name": "Plain Rows", "data_url": f"{server.url}/7.csv", "variables": variables}
        response = {"status": server.api_status, "data": {**metadata, "additional_info": None, "intro_paper": None}}
        self.send_response(server.failures.pop(0) if is_table and server.failures else 200)
        self.end_headers()
        self.wfile.write((make_linear_frame().to_csv(index=False) if is_table else json.dumps(response)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def uci_server(monkeypatch):
    monkeypatch.delenv("PIPELINE_OFFLINE")
    with ThreadingHTTPServer(("127.0.0.1", 0), UciHandler) as server:
        server.url, server.download_count, server.delay = f"http://127.0.0.1:{server.server_port}", 0, 0
        server.failures, server.api_status = [], 200
        server.load_dataset = lambda **overrides: load_dataset(
            Settings(source="uci:7", uci_url=server.url, **overrides)
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_bundled_abalone_loads_offline():
    data = load_dataset(Settings(source="uci:1"))
    assert (data.name, data.target.name, len(data.y), data.origin) == (
        "abalone",
        "Rings",
        4177,
        "uci:1 from bundled copy",
    )
    assert data.y.mean() == pytest.approx(9.933684)


def test_offline_mode_rejects_download_without_fallback(uci_server, monkeypatch):
    monkeypatch.setenv("PIPELINE_OFFLINE", "1")
    with pytest.raises(InputError, match="PIPELINE_OFFLINE"):
        uci_server.load_dataset()
    assert uci_server.download_count == 0


def test_cache_is_used_unless_refresh_is_set(uci_server):
    assert (uci_server.load_dataset().origin, uci_server.load_dataset().origin) == (
        f"uci:7 from {uci_server.url}",
        "uci:7 from cache",
    )
    assert uci_server.load_dataset(refresh=True).name == "plain-rows" and uci_server.download_count == 2


def test_corrupt_cache_entry_is_reported_and_replaced(uci_server, home):
    uci_server.load_dataset()
    (home / "cache/uci/7.parquet").write_bytes(b"PAR1 oops")
    assert "is corrupt" in uci_server.load_dataset().warnings[0]
    assert uci_server.load_dataset().origin == "uci:7 from cache"


def test_failed_refresh_falls_back_to_cache_only_with_cache_if_down(uci_server):
    uci_server.load_dataset()
    uci_server.failures += [503, 503]
    with pytest.raises(TransientError, match="503"):
        uci_server.load_dataset(refresh=True)
    assert "Used the cache" in uci_server.load_dataset(refresh=True, cache_if_down=True).warnings[0]


def test_slow_server_raises_timeout_error(uci_server):
    uci_server.delay = 0.5
    with pytest.raises(TransientError, match="uci_timeout"):
        uci_server.load_dataset(uci_timeout=0.05)


def test_unknown_id_raises_input_error(uci_server):
    uci_server.api_status = 404
    with pytest.raises(InputError, match="not found"):
        uci_server.load_dataset()


def test_flow_retries_only_transient_errors(uci_server, train):
    uci_server.failures += [404]
    with pytest.raises(InputError, match="404"):
        train(source="uci:7", uci_url=uci_server.url)
    assert uci_server.download_count == 1
    uci_server.failures += [503]
    assert train(source="uci:7", uci_url=uci_server.url).promoted and uci_server.download_count == 3
