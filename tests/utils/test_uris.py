import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.config.settings import ReadOptions, Settings
from pipeline.errors import InputError, PipelineError
from pipeline.io.sources import get_model_name, open_source, read_source
from pipeline.utils.environment import redact_secrets
from pipeline.utils.uris import format_uri, redact_error, redact_uri, resolve_credentials

SECRET = "Zq7secret"


@pytest.fixture
def base_url(monkeypatch):
    """Serve one table at every path that does not contain "missing"."""
    content = make_linear_frame().to_csv(index=False).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "missing" in self.path else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    monkeypatch.delenv("PIPELINE_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SECRET", SECRET)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("DATA_URL", f"{url}/{SECRET}/{SECRET}.csv?k={SECRET}")
        monkeypatch.setenv("BASE_URL", f"{url}/{SECRET}")
        yield url
        server.shutdown()


def test_variable_value_is_not_written_to_store_or_log(client, home, base_url, caplog):
    caplog.set_level("INFO", "pipeline")
    source = base_url + "/${SECRET}/houses-${SECRET}.csv?key=${SECRET}&k=${SECRET}"
    result = pipeline.train(source, target="y", name="houses", **QUICK | {"report": True})

    assert result.report
    assert client.get_run(result.run_id).data.tags["data_source"] == source
    assert SECRET not in caplog.text + result.model_dump_json()
    assert not [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("template", ["${DATA_URL}", "${BASE_URL}/houses.csv", "URL/${SECRET}.csv", "URL/${SECRET}"])
def test_labels_keep_variables_unexpanded(base_url, template):
    source = open_source(Settings(source=template.replace("URL/", f"{base_url}/"), name="houses"))
    assert len(source.table) == 300
    assert SECRET not in f"{source.origin} {source.table.label} {source.table.read_summary}"


def test_model_name_is_not_derived_from_variable(base_url):
    assert get_model_name(Settings(source="${BASE_URL}/houses.csv")) == "houses"
    with pytest.raises(InputError, match="Set `name`"):
        get_model_name(Settings(source="${DATA_URL}"))


def get_read_error(uri, **options):
    with pytest.raises(PipelineError) as error_info:
        list(read_source(uri, ReadOptions(**options), []))
    return str(error_info.value)


def test_http_errors_keep_variables_unexpanded(base_url):
    assert SECRET not in get_read_error(base_url + "/${SECRET}/missing.csv")
    assert SECRET not in get_read_error("http://127.0.0.1:${SECRET}/houses.csv")


def test_database_errors_keep_variables_unexpanded(postgres, tmp_path, monkeypatch):
    url = sa.make_url(postgres)
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.setenv("DATABASE_URL", f"postgresql://{SECRET}:x@{url.host}:{url.port}/{url.database}")
    for uri in (
        "${DATABASE_URL}",
        f"postgresql://${{SECRET}}:x@{url.host}:{url.port}/{url.database}",
        postgres.rpartition("/")[0] + "/${SECRET}",
        f"sqlite:///{tmp_path}/${{SECRET}}.db",
    ):
        assert SECRET not in get_read_error(uri, table="sales")


@given(
    st.sampled_from(["", "4", "4/", "5432?", "a/b?c="]),
    st.text("ab12/:#!*", max_size=5),
    st.sampled_from(["db", "db:5432/shop", "db/shop?application_name=x"]),
)
def test_unescaped_password_is_masked_and_restored(prefix, infix, location):
    password = f"{prefix}{infix}xyz"
    uri = f"postgresql://me:{password}@{location}"
    assert format_uri(uri) == f"postgresql://me:***@{location}"
    assert redact_secrets(f"Cannot open {uri} now") == f"Cannot open postgresql://me:***@{location} now"
    assert "xyz" not in redact_uri(uri)
    assert sa.make_url(resolve_credentials(redact_uri(uri))).password == password


@pytest.mark.parametrize("uri", ["postgresql://db:5432/shop?user=me@corp", "http://127.0.0.1:8080/data@2024/a.csv"])
def test_port_is_not_parsed_as_password(uri):
    assert format_uri(uri) == resolve_credentials(uri) == uri


def test_uris_that_differ_only_in_a_secret_stay_distinct():
    uris = [f"https://host/export.csv?key={key}" for key in ("first", "second")]
    masked_uris = [redact_uri(redact_uri(uri)) for uri in uris]
    assert "first" not in masked_uris[0]
    assert [resolve_credentials(uri) for uri in masked_uris] == uris


@pytest.mark.slow
@pytest.mark.parametrize("value", ["p/ss w@rd", "ab", "Zq7+/=="])
def test_encoded_value_is_redacted_from_library_text(monkeypatch, value):
    monkeypatch.setenv("SECRET", value)
    message = f"table {value!r} or {quote(value, safe='')} is absent"
    assert redact_error(message, "s3://bucket/${SECRET}/a.csv") == "table '${SECRET}' or ${SECRET} is absent"
