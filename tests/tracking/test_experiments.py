"""Listing, comparing and replaying runs in a real store."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import pipeline
from factories import QUICK, make_linear_frame, make_sales_frame
from pipeline.cli import cli
from pipeline.config.loading import load_settings
from pipeline.errors import InputError
from pipeline.tracking import provenance, run_queries
from pipeline.tracking.artifact_names import CONFIG_FILE
from pipeline.tracking.replay import load_run_settings
from pipeline.tracking.runs import read_artifact

SETTINGS = {**QUICK, "target": "y", "derived_features": "none", "target_transform": "none", "preset": "fast"}

pytestmark = pytest.mark.usefixtures("without_error_model")


def run_command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def table(client, tmp_path):
    frame = make_linear_frame(400).assign(noise=np.random.default_rng(1).normal(size=400))
    frame.to_csv(tmp_path / "houses.csv", index=False)
    return tmp_path / "houses.csv"


def test_variations_are_listed_compared_and_replayed(client, table, tmp_path):
    base = pipeline.train(table, label="base", **SETTINGS)
    variations = {"no kind": {"drop": ["kind"]}, "no noise": {"drop": ["noise"]}, "seed": {"seed": 1}}
    results = [
        pipeline.train(from_run=base.run_id, label=label, promote="manual", **values)
        for label, values in variations.items()
    ]
    run_ids = [result.run_id for result in (base, *results)]
    assert client.get_run(base.run_id).info.run_name == "base"
    assert not any("differ" in warning for result in results for warning in result.warnings)

    history = json.loads(run_command("runs", "houses", "--json"))["runs"]
    assert [(run["run_id"], run["label"]) for run in history] == list(zip(run_ids, ["base", *variations], strict=True))
    assert [run["decision"] for run in history[:2]] == ["promoted", "not promoted"]
    assert history[3]["changes"] == {"drop": ['["noise"]', "[]"], "seed": ["0", "1"]}
    assert history[0]["test"] == base.models["sklearn"]["test_rmse"]
    assert not any(run["data_changed"] for run in history)
    assert 'drop: [] → ["kind"]; promote: auto → manual' in run_command("runs", "houses")
    api_entries = run_queries.read_history(client, "houses")  # Any store but SQLite is read through MLflow's API.
    assert [entry.model_dump() for entry in api_entries] == history

    comparison = json.loads(run_command("compare", *run_ids, "--json", "--report", tmp_path / "compare.html"))
    assert (comparison["shared_rows"], comparison["warnings"]) == (base.rows["test"], [])
    assert comparison["settings"].keys() == {"drop", "seed", "promote"}
    assert comparison["runs"][1]["scores"]["sklearn"] == pytest.approx(results[0].models["sklearn"]["test_rmse"])
    verdicts = [each["verdict"] for each in comparison["differences"] if each["family"] == "best"]
    assert verdicts == ["worse", "not distinguishable", "not distinguishable"]
    assert "run 2 (no kind)" in (tmp_path / "compare.html").read_text()

    replay = pipeline.train(from_run=base.run_id, name="replay")
    rows = pd.read_csv(table)
    pd.testing.assert_frame_equal(
        pipeline.load("replay").predict(rows), pipeline.load("houses@1").predict(rows), check_exact=True
    )
    assert (replay.warnings, replay.label) == (base.warnings, None)


def test_replay_keeps_an_inherited_split_and_names_what_differs(client, table, tmp_path, monkeypatch):
    pipeline.train(table, **SETTINGS)
    inherited = pipeline.train(table, drop=["noise"], **SETTINGS)
    assert "use --from-run for the same split" in inherited.split_reason
    fresh = pipeline.train(table, drop=["noise"], name="fresh", **SETTINGS)
    assert "The runs have different test rows" in run_command("compare", inherited.run_id, fresh.run_id)

    config_text = read_artifact(client, client.get_run(inherited.run_id), CONFIG_FILE)
    assert tomllib.loads(config_text)["provenance"]["split_key"] == ["size", "kind", "noise", "(float32)"]
    (tmp_path / "config.toml").write_text(config_text)
    from_file = load_settings(tmp_path / "config.toml")
    assert from_file.with_values(from_run=inherited.run_id) == load_run_settings(None, from_run=inherited.run_id)

    pd.read_csv(table).iloc[:-1].to_csv(table, index=False)
    installed_version = provenance.version
    monkeypatch.setattr(provenance, "version", lambda name: "0.0" if name == "numpy" else installed_version(name))
    replay = pipeline.train(from_run=inherited.run_id, name="replay")
    assert set(pd.read_parquet(replay.test_predictions).row) == set(pd.read_parquet(inherited.test_predictions).row) - {
        401
    }
    assert "(400 rows then, 399 now)" in replay.warnings[0]
    assert f"(numpy {np.__version__} then, 0.0 now)" in replay.warnings[1]


def test_constrained_forecast_is_replayed_once_its_frame_is_passed_again(client):
    frame = make_sales_frame(days=60, stores=2)
    settings = SETTINGS | {"horizon": "3d", "series": ["store"], "monotone": {"promotion": "increasing"}}
    result = pipeline.train(frame, name="frame", **settings)
    pipeline.train(frame, from_run=result.run_id, name="replay")
    assert pipeline.load("replay").members[0].model.to_bytes() == pipeline.load("frame").members[0].model.to_bytes()
    with pytest.raises(InputError, match="was a frame, which is not stored"):
        pipeline.train(from_run=result.run_id)
    with pytest.raises(InputError, match="There is no run 'abc'"):
        pipeline.train(from_run="abc")
    with pytest.raises(InputError, match="two or more different runs"):
        run_command("compare", result.run_id, result.run_id)
