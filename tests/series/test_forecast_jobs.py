"""Forecasts through the command line, the scoring flow and the report."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter
from prefect.flow_engine import run_flow

import pipeline
from factories import QUICK, make_sales_frame
from pipeline.cli import main
from pipeline.config.loading import build_settings
from pipeline.errors import InputError
from pipeline.flows.score import score
from pipeline.flows.train import train
from pipeline.services.schedules import Schedules

SALES = {"baselines": ["ridge"], "horizon": "7d", "preset": "fast"}


def test_command_api_and_report_agree(train_via_api, tmp_path, capsys):
    frame = make_sales_frame()
    result = train_via_api(frame, **SALES, past_covariates="promotion", report=True)
    assert result["series"] == {
        "columns": ["store"],
        "count": 6,
        "time": "day",
        "frequency": "1 day",
        "horizon_steps": 7,
    }
    assert [row[0] for row in result.leaderboard[1:]] == ["mean", "naive", "seasonal_naive", "linear", "sklearn"]
    page = Path(result.report).read_text()
    assert "assumed no future value" in page
    assert "The largest series (store = 6)" in page
    assert "seasonal naive forecast has" in page

    main(["forecast", "table", "--output", str(tmp_path / "next.csv"), "--level", "0.8"])
    written, expected = pd.read_csv(tmp_path / "next.csv", parse_dates=["day"]), pipeline.load("table").forecast(0.8)
    assert list(written) == [*expected, "model_version", "interval_level"]
    assert written.day.tolist() == list(pd.date_range("2024-05-20", periods=7)) * 6
    np.testing.assert_allclose(written[["store", "prediction", "lower"]], expected[["store", "prediction", "lower"]])

    capsys.readouterr()
    main(["inspect", str(tmp_path / "table.csv"), "--target", "y", "--series", "store", "--json"])
    inspection = json.loads(capsys.readouterr().out)
    assert (inspection["series"]["columns"], inspection["columns"]["store"]) == (["store"], "category")


def test_several_targets_are_forecast_together(train_via_api):
    frame = make_sales_frame().drop(columns="promotion")
    train_via_api(frame.assign(z=frame.y[::-1].to_numpy()), **SALES, target=["y", "z"])
    forecast = pipeline.load("table").forecast()
    assert list(forecast)[:3] == ["store", "day", "prediction_y"]
    assert len(forecast.dropna(subset=["prediction_y", "prediction_z"])) == 42


def test_scheduled_forecast_follows_training(client, prefect_api, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    make_sales_frame().drop(columns="promotion").to_csv(tmp_path / "sales.csv", index=False)
    job = {"forecast": True, "after_training": True, "output": str(tmp_path / "next.csv")}
    schedules = Schedules(
        [build_settings({**QUICK, "source": str(tmp_path / "sales.csv"), "target": "y", "score": job})]
    )
    training_id, scoring_id = map(schedules._register_deployment, schedules.deployments)
    monkeypatch.setattr("pipeline.flows.lifecycle.enforce_timeout", lambda *_: nullcontext())
    with get_client(sync_client=True) as prefect_client:
        flow_run = prefect_client.create_flow_run_from_deployment(training_id)
        run_flow(train, flow_run=flow_run, parameters=flow_run.parameters)
        (scoring_run,) = prefect_client.read_flow_runs(deployment_filter=DeploymentFilter(id={"any_": [scoring_id]}))
    assert run_flow(score, flow_run=scoring_run, parameters=scoring_run.parameters) == 18
    assert len(pd.read_csv(tmp_path / "next.csv")) == 18


def test_scoring_job_takes_either_forecast_or_source():
    for job in ({"forecast": True, "source": "new.csv"}, {}):
        with pytest.raises(InputError, match="either `forecast`, or a `source`"):
            build_settings({"source": "sales.csv", "score": {**job, "output": "next.csv"}})
