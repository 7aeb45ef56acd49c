import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlflow
import numpy as np
import pandas as pd
import pytest

from factories import ALL_FAMILIES, make_linear_frame
from pipeline.services.ports import find_free_port, is_responding
from pipeline.tracking.registry import Registry
from processes import run_command, start_process, wait_until

STORE_ID = 1_700_000_000_000_000_000
BODY = f"""extra,doors,day,kind,size (m²),store
1,3,2024-02-01,NA,5,{STORE_ID + 1}
2,,2024-02-02,new,5.5,
3,4.0,,None,,{STORE_ID + 2}
"""


def test_batch_pyfunc_and_http_predictions_are_equal(train_via_api, home, tmp_path, monkeypatch):
    frame = make_linear_frame().assign(doors=np.arange(300) % 3 + 2, day=pd.date_range("2024-01-01", periods=300))
    frame = frame.replace({"A": "NA", "B": "None"}).rename(columns={"size": "size (m²)"})
    train_via_api(frame.assign(store=STORE_ID + np.arange(300) % 4), **ALL_FAMILIES, roles={"store": "category"})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    (tmp_path / "new.csv").write_text(BODY)
    process = run_command("pipeline", "predict", "table@torch", "new.csv", "--output", "out.parquet", cwd=tmp_path)
    assert process.returncode == 0
    expected = pd.read_parquet(tmp_path / "out.parquet")[["prediction", "lower", "upper", "warnings"]]
    assert [bool(text) for text in expected.warnings] == [False, True, True]

    rows = pd.read_csv(io.StringIO(BODY), keep_default_na=False, na_values=[""], dtype={"store": "Int64"})
    typed = rows.astype({"kind": "category", "doors": "Int64"}).assign(day=pd.to_datetime(rows.day, utc=True))
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model("models:/table@torch").predict(typed), expected)

    params, model = {"level": 0.5, "explain": True}, mlflow.pyfunc.load_model("models:/table@torch")
    explained = model.predict(typed, params=params)
    assert explained.loc[:, "base":].sum(axis=1).to_numpy() == pytest.approx(expected.prediction)
    assert (explained.upper < expected.upper).all() and "effect_size (m²)" in explained

    for server in ("pipeline", "mlflow"):
        check_http_predictions(server, tmp_path / "log", rows, expected, params, explained)


def check_http_predictions(server, log_path, rows, expected, params, explained):
    """Check that `server` returns `expected` for `rows` in each request format, and `explained` with `params`."""
    port = find_free_port()
    mlflow_command = ["mlflow", "models", "serve", "-m", "models:/table@torch", "--env-manager", "local"]
    with start_process(
        log_path,
        *(mlflow_command if server == "mlflow" else ["pipeline", "serve", "table@torch"]),
        "--port",
        port,
    ):
        wait_until(lambda: is_responding(port, "/ping"))

        def post_request(content, content_type="application/json", **query):
            return httpx.post(
                f"http://127.0.0.1:{port}/invocations",
                content=content,
                params=query,
                headers={"content-type": content_type},
                timeout=60,
            )

        records = f'{{"dataframe_records": {rows.to_json(orient="records")}}}'
        for response in (
            post_request(records),
            post_request(f'{{"dataframe_split": {rows.to_json(orient="split")}}}'),
            post_request(records.replace("dataframe_records", "instances")),
            post_request(BODY, "text/csv"),
        ):
            pd.testing.assert_frame_equal(pd.DataFrame(response.json()["predictions"]), expected)
        responses = [post_request(f'{records[:-1]}, "params": {json.dumps(params)}}}')]
        if server == "pipeline":
            responses.append(post_request(BODY, "text/csv", **params))
            assert post_request(BODY + BODY.partition("\n")[2] * 400, "text/csv", explain=True).status_code == 413
        for response in responses:
            pd.testing.assert_frame_equal(pd.DataFrame(response.json()["predictions"]), explained)
        for response, message in [
            (post_request(f'{records[:-1]}, "params": {{"level": 80.0}}}}'), "level"),
            (post_request(records.replace('"doors"', '"dors"')), "'doors'"),
            (post_request(records.replace('"new"', '["new"]')), "'kind' takes one value"),
            (post_request(records.replace("5.5", '{"a": 1}')), "'size (m²)' takes one value"),
            (post_request(records.replace("3.0", '"three"')), "'doors' must hold numbers"),
        ]:
            assert response.status_code == 400 and message in response.json()["message"]


def test_no_request_fails_during_promotion_or_rollback(train_via_api, client, tmp_path):
    train_via_api(make_linear_frame(slope=3))
    train_via_api(make_linear_frame(slope=5), promote="manual")
    registry, port, stop_event, versions = Registry(client, "table"), find_free_port(), threading.Event(), []
    url, row = f"http://127.0.0.1:{port}/invocations", {"dataframe_records": [{"size": 5, "kind": "A"}]}

    def send_requests(http):
        while not stop_event.wait(0.02):
            response = http.post(url, json=row).raise_for_status()
            version = response.json()["model_version"]
            assert response.json()["predictions"][0]["prediction"] == pytest.approx({1: 15, 2: 25}[version], abs=0.3)
            assert response.headers["x-model-version"] == str(version)
            versions.append(version)

    with (
        start_process(tmp_path / "log", "pipeline", "serve", "table", "--port", port),
        httpx.Client(timeout=60) as http,
    ):
        wait_until(lambda: is_responding(port, "/ping"))
        with ThreadPoolExecutor(16) as pool:
            futures = [pool.submit(send_requests, http) for _ in range(16)]
            try:
                wait_until(lambda: versions, 60)
                for change_champion in (lambda: registry.promote_version(2), registry.roll_back_champion):
                    champion = change_champion()
                    wait_until(lambda champion=champion: versions[-1] == champion, 60)
            finally:
                stop_event.set()
        assert [future.exception() for future in futures] == [None] * 16 and (versions[0], versions[-1]) == (1, 1)

        for headers in ({"host": "example.test"}, {"origin": "http://example.test"}):
            assert http.post(url, json=row, headers=headers).status_code == 403
        invalid_bodies = [
            b"x" * 16_000_001,
            b"x" * 10**6,
            b"[" * 10**5,
            b'{"inputs": 5}',
            b'{"inputs": [{"kind": "\\ud800"}]}',
        ]
        responses = [
            http.post(url, content=body, headers={"content-type": "application/json"}) for body in invalid_bodies
        ]
        assert [response.status_code for response in responses] == [413, 400, 400, 400, 400]
        assert max(len(response.content) for response in responses) < 400
