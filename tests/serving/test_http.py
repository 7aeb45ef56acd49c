import asyncio
import io
import json
import threading

import httpx
import jsonschema
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from factories import make_linear_frame, train_saved_model
from pipeline.errors import EstimatorError, InputError
from pipeline.model.model import Model
from pipeline.serving.http.access import AccessPolicy
from pipeline.serving.http.app import ScoringApp, ServedModel
from pipeline.serving.http.batching import extract_batchable_record, predict_records
from pipeline.serving.loaded_model import LoadedModel, Member

MARKUP = "</textarea><script>alert(1)</script>"
ROW = {"size": 5, "kind": "A", "day": "2024-02-01", "rate": 0.1}
PROTECTED_PATHS = ["/invocations", "/docs", "/openapi.json", "/metrics", "/version", "/unknown"]


def make_frame():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(1).integers(0, 300, 300), "D")
    frame = make_linear_frame().replace({"B": MARKUP}).assign(day=days.strftime("%d/%m/%Y"), rate=np.arange(300) % 41)
    return frame.assign(y=frame.y + frame.rate / 10 + days.month)


def train_model(directory, content):
    return LoadedModel.from_model("table", 7, train_saved_model(directory, content, split="hash").model)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("http"), make_frame())


@pytest.fixture(scope="module")
def models_by_notation(model, tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("notations"), make_frame()
    return [
        model,
        train_model(directory, frame.to_csv(index=False, sep=";", decimal=",")),
        train_model(directory, frame.assign(rate=frame.rate.astype(str) + "%")),
    ]


def create_app(model, **policy):
    return ScoringApp(ServedModel(model), AccessPolicy(**policy))


def send_concurrently(app, *requests):
    """Return the responses to `requests`, each of which is a path and the keyword arguments of httpx."""

    async def send_all():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:5001") as client:
            calls = [client.request("POST" if path == "/invocations" else "GET", path, **kw) for path, kw in requests]
            return await asyncio.gather(*calls)

    return asyncio.run(send_all())


def send_request(app, path, **arguments):
    return send_concurrently(app, (path, arguments))[0]


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
@pytest.mark.parametrize("token", ["", " \n"])
def test_public_address_requires_token_or_explicit_flag(monkeypatch, address, token):
    monkeypatch.setenv("PIPELINE_SERVE_TOKEN", token)
    with pytest.raises(InputError, match=r"PIPELINE_SERVE_TOKEN.*--allow-unauthenticated"):
        AccessPolicy.from_environment(address, allow_unauthenticated=False)
    assert AccessPolicy.from_environment(address, allow_unauthenticated=True) == AccessPolicy("", True)


@pytest.mark.parametrize("allow_unauthenticated", [False, True])
def test_configured_token_is_always_checked(model, monkeypatch, allow_unauthenticated):
    monkeypatch.setenv("PIPELINE_SERVE_TOKEN", "secret\n")
    app = ScoringApp(ServedModel(model), AccessPolicy.from_environment("127.0.0.1", allow_unauthenticated))
    for credentials in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"secret", b"Bearer \xe9"):
        responses = send_concurrently(app, *[(p, {"headers": {"authorization": credentials}}) for p in PROTECTED_PATHS])
        assert {response.status_code for response in responses} == {401}
        assert not any("size" in response.text.replace("font-size", "") for response in responses)
    headers = {"authorization": "bearer secret", "host": "scoring.example.test"}
    assert send_request(app, "/invocations", json={"dataframe_records": [ROW]}, headers=headers).status_code == 200


@pytest.mark.parametrize("token", ["", "secret"])
def test_health_needs_no_token_and_accepts_any_host(model, token):
    response = send_request(create_app(model, token=token), "/health", headers={"host": "proxy.example.test"})
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("headers", "allows_any_host", "status"),
    [
        ({"host": "[::1]:5001"}, False, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, False, 200),
        ({"host": "127.0.0.1.example.test:5001"}, False, 403),
        ({"origin": "http://127.0.0.1:8888"}, False, 403),
        ({"host": "example.test"}, True, 200),
        ({"origin": "http://example.test"}, True, 403),
    ],
)
def test_without_token_foreign_host_and_origin_are_rejected(model, headers, allows_any_host, status):
    app = create_app(model, allows_any_host=allows_any_host)
    assert send_request(app, "/openapi.json", headers=headers).status_code == status


def test_concurrent_rows_share_batches_and_keep_their_own_results(model, monkeypatch):
    rows = [ROW | {"size": 1 + index / 2} for index in range(16)]
    expected = model.predict(pd.DataFrame(rows), 0.8).to_dict("records")
    rows[5] = ROW | {"size": "five"}
    batch_sizes, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda *args: (batch_sizes.append(len(args[1])), predict(*args))[1])
    bodies = [{"dataframe_records": [row], "params": {"level": 0.8}} for row in rows]
    responses = send_concurrently(create_app(model), *[("/invocations", {"json": body}) for body in bodies])
    assert max(batch_sizes) > 1
    assert "row 0 of the input has 'five'" in responses.pop(5).json()["message"]
    del expected[5]
    assert [response.json()["predictions"] for response in responses] == [[pytest.approx(row)] for row in expected]


NUMBER_CELLS = [None, 0.075, 7.5, 5.125, 3, True, 2**60, "1.234", "1,234", "2,5", "2.5", "1.234.567", "7.5%", "", "x"]
CELLS = {
    "size": st.sampled_from(NUMBER_CELLS),
    "rate": st.sampled_from(NUMBER_CELLS),
    "kind": st.sampled_from([None, "A", "a", "NA", 1, 1.0, 2.5, True]),
    "day": st.sampled_from([None, "2024-02-01", "02/03/2024", "13/03/2024", "03/13/2024", "2024-02-01T23:00+05:00", 5]),
}


@given(records=st.lists(st.fixed_dictionaries(CELLS), min_size=4, max_size=8), model_index=st.integers(0, 2))
def test_batched_row_equals_row_scored_alone(models_by_notation, records, model_index):
    model = models_by_notation[model_index]
    # One varied cell in each row, so that most rows are valid.
    rows = [ROW | {name: record[name]} for record, name in zip(records, [*CELLS] * 2, strict=False)]
    rows = [row for row in rows if extract_batchable_record({"dataframe_records": [row]}, model)]
    for row, result in zip(rows, predict_records(model, rows, 0.9) if rows else [], strict=True):
        [expected] = predict_records(model, [row], 0.9)
        assert str(result) == str(expected) if isinstance(expected, Exception) else result == pytest.approx(expected)


def test_percentages_and_decimal_commas_are_not_batched(models_by_notation):
    _, comma_model, percent_model = models_by_notation
    assert extract_batchable_record({"dataframe_records": [ROW]}, comma_model) == ROW
    assert extract_batchable_record({"dataframe_records": [ROW | {"size": "1.234"}]}, comma_model) is None
    assert extract_batchable_record({"dataframe_records": [ROW]}, percent_model) is None


def test_abandoned_explanation_stops(model, monkeypatch):
    app, has_started, may_continue, call_count = create_app(model), threading.Event(), threading.Event(), 0
    predict_values = Model.predict_values

    def predict_after_disconnect(*arguments):
        nonlocal call_count
        call_count += 1
        has_started.set()
        may_continue.wait(60)
        return predict_values(*arguments)

    async def run_request():
        body, sent = json.dumps({"dataframe_records": [ROW] * 1000, "params": {"explain": True}}).encode(), []
        pending = [{"type": "http.request", "body": body}]

        async def receive():
            if pending:
                return pending.pop()
            await asyncio.to_thread(has_started.wait, 60)
            asyncio.get_running_loop().call_later(0.01, may_continue.set)
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/invocations", "query_string": b"", "headers": headers}
        await app(scope, receive, send)
        return sent[0]["status"]

    monkeypatch.setattr(Model, "predict_values", predict_after_disconnect)
    assert asyncio.run(run_request()) == 499
    assert call_count == 2  # the background and the rows, but no mixed rows


def test_failure_of_custom_estimator_is_reported_as_json(model, monkeypatch):
    def fail_prediction(*_):
        raise EstimatorError("lgbm", "returned NaN")

    monkeypatch.setattr(Model, "predict", fail_prediction)
    response = send_request(create_app(model), "/invocations", json={"dataframe_records": [ROW]})
    assert response.status_code == 500
    assert response.json() == {"error_code": "INTERNAL_ERROR", "message": "The estimator 'lgbm' returned NaN."}


def test_metrics_count_requests_rows_and_warnings(model):
    app = create_app(model)
    send_request(app, "/invocations", json={"dataframe_records": [ROW, ROW | {"kind": "new"}, ROW]})
    send_request(app, "/invocations", json={"dataframe_records": [ROW]})
    send_request(app, "/invocations", json={})
    send_request(app, "/no/such/path")
    families = text_string_to_metric_families(send_request(app, "/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for item in families for sample in item.samples}
    expected = {
        ("pipeline_requests_total", "/invocations", "200"): 2,
        ("pipeline_requests_total", "/invocations", "400"): 1,
        ("pipeline_requests_total", "other", "404"): 1,
        ("pipeline_request_duration_seconds_count", "/invocations"): 3,
        ("pipeline_rows_total",): 4,
        ("pipeline_rows_with_warnings_total",): 1,
        ("pipeline_model_version", "table"): 7,
    }
    assert {key: samples.get(key) for key in expected} == expected


@pytest.mark.parametrize("target_count", [1, 2])
def test_openapi_example_is_scored_and_matches_schemas(model, target_count):
    fitted = model.members[0].model
    second = Member("z", 2, fitted.model_copy(update={"target": fitted.target.model_copy(update={"name": "z"})}))
    app = create_app(LoadedModel("table", (*model.members, second)[:target_count]))
    document = send_request(app, "/openapi.json").json()
    example = document["paths"]["/invocations"]["post"]["requestBody"]["content"]["application/json"]["example"]
    result = send_request(app, "/invocations", json=example).json()
    for instance, name in [(example, "RecordsRequest"), (result, "Predictions")]:
        jsonschema.validate(instance, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})
    columns = document["components"]["schemas"]["Row"]["properties"]
    types = {name: schema["type"][0] for name, schema in columns.items()}
    assert types == {"size": "number", "kind": "string", "day": "string", "rate": "number"}
    assert set(columns["kind"]["examples"]) == {"A", MARKUP}
    assert [cell for name, cell in result["predictions"][0].items() if "warnings" in name] == [""] * target_count


def test_docs_page_escapes_categories_and_loads_nothing_external(model):
    page = send_request(create_app(model), "/docs").text
    assert "&lt;script&gt;alert(1)" in page and MARKUP not in page
    assert "://" not in page


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters()) | st.sampled_from([10**400]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from([*ROW, "columns", "data"]), values),
    max_leaves=5,
)


@settings(max_examples=25)
@given(value=JSON_VALUES, name=st.sampled_from([*ROW, "extra"]))
def test_no_json_body_causes_server_error(model, value, name):
    bodies = [
        {"dataframe_records": [ROW | {name: value}]},
        {"dataframe_records": [ROW, ROW | {name: value}]},
        {"dataframe_split": {"columns": [*ROW, value], "data": [[*ROW.values(), value]]}},
        {"dataframe_records": [ROW], "params": {"level": value}},
        *({key: value} for key in ("dataframe_split", "inputs")),
    ]
    headers = {"content-type": "application/json"}
    requests = [("/invocations", {"content": json.dumps(body), "headers": headers}) for body in bodies]
    assert {response.status_code for response in send_concurrently(create_app(model), *requests)} <= {200, 400}


def write_parquet(metadata=None, **columns):
    table, buffer = pa.table({name: [cell] for name, cell in ROW.items()} | columns, metadata=metadata), io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


def test_malformed_table_is_client_error(model):
    cells = list(ROW.values())
    documents = [
        {"dataframe_split": {"columns": [{}], "data": None}},
        {"dataframe_split": {"columns": [*ROW], "data": [cells, cells[1:]]}},
        {"dataframe_split": {"columns": [[name] for name in ROW], "data": [cells]}},
        {"dataframe_split": {"columns": [*ROW, "size"], "data": [[*cells, 6]]}},
        {"dataframe_records": [ROW | {"kind": "\ud800"}]},
        {"dataframe_records": [ROW], "params": {"\ud800": 1}},
        {"inputs": [{}]},
    ]
    parquet_bodies = [
        b"PAR1",
        write_parquet({"pandas": "{}"}),
        write_parquet(kind=pa.array([b"\xff"]).view(pa.string())),
        write_parquet(size=[[1]]),
        write_parquet(day=pa.array([2**62], pa.timestamp("ms"))),
    ]
    bodies = [
        *(("application/json", json.dumps(document)) for document in documents),
        *(("text/csv", body) for body in (b"", b"\xff", b'size\n"')),
        *(("application/vnd.apache.parquet", body) for body in parquet_bodies),
    ]
    requests = [("/invocations", {"content": body, "headers": {"content-type": kind}}) for kind, body in bodies]
    assert [response.status_code for response in send_concurrently(create_app(model), *requests)] == [400] * len(bodies)
