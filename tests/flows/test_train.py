import json
from pathlib import Path

import pandas as pd
import pytest
from prefect import get_client

import pipeline
from factories import ALL_FAMILIES, make_linear_frame, make_nonlinear_frame
from pipeline.errors import InputError
from pipeline.flows.monitor import monitor
from pipeline.flows.score import score
from pipeline.tracking.registry import Registry
from processes import ROOT, run_command


def get_child_runs(client, result):
    experiment = client.get_experiment_by_name(result.name).experiment_id
    runs = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{result.run_id}'")
    return {run.info.run_name: run for run in runs}


def test_run_logs_provenance_child_runs_and_one_version_per_family(train, client):
    result = train(make_nonlinear_frame(), **ALL_FAMILIES, report=True, workers=2)
    parent, runs = client.get_run(result.run_id).data, get_child_runs(client, result)
    assert parent.params["preset"] == "fast" and parent.tags["data_source"].endswith("table.csv")
    assert {"data_fingerprint", "code_version", "prefect_flow_run_id"} <= parent.tags.keys()
    assert {"mean", "linear", "boosting", "trial 0", "trial 1"} <= runs.keys()
    assert len(client.get_metric_history(runs["trial 0"].info.run_id, "validation_loss")) > 1
    for family, metrics in result.models.items():
        version = Registry(client, "table").get_version(family)
        assert {"test_rmse", "test_mae", "test_r2", "test_adjusted_r2"} <= runs[family].data.metrics.keys()
        assert version.run_id == runs[family].info.run_id and float(version.tags["test_rmse"]) == metrics["test_rmse"]
    # The blend is selected unless the family with the lowest cross-validated error is significantly better.
    lowest_error_family = min(result.models, key=lambda family: result.models[family]["cv_rmse"])
    assert parent.tags["best_family"] in {"blend", lowest_error_family}
    assert result.champion == result.models[parent.tags["best_family"]]["version"]
    assert {"report.html", "plots"} <= {artifact.path for artifact in client.list_artifacts(result.run_id)}
    with get_client(sync_client=True) as prefect:
        assert {"table-leaderboard", "table-decision"} <= {artifact.key for artifact in prefect.read_artifacts()}


def test_logged_model_includes_code_and_pinned_requirements(train_via_api, home):
    train_via_api(make_linear_frame())
    directory = next(home.rglob("MLmodel")).parent
    requirements = (directory / "requirements.txt").read_text().split()
    assert all("==" in line and "regression" not in line for line in requirements)
    assert (directory / "code/pipeline/model/model.py").exists() and not list(directory.rglob("*.pkl"))
    assert json.loads((directory / "input_example.json").read_text())["columns"] == ["size", "kind"]


def test_if_changed_retrains_only_after_data_or_settings_change(train):
    first = train(make_linear_frame(), if_changed=True)
    repeated = train(make_linear_frame().sample(frac=1, random_state=0), if_changed=True)
    assert (first.status, repeated.status, repeated.run_id, repeated.promoted) == (
        "trained",
        "unchanged",
        first.run_id,
        False,
    )
    assert train(make_linear_frame(), if_changed=True, seed=1).status == "trained"
    assert train(make_linear_frame().assign(y=lambda f: f.y + 1), if_changed=True, seed=1).status == "trained"


@pytest.mark.usefixtures("without_error_model")
def test_reuse_search_trains_only_champion_trials(train_via_api, client):
    first = train_via_api(make_nonlinear_frame(), families="torch", preset="fast")
    second = train_via_api(make_nonlinear_frame(900, seed=1), families="torch", preset="fast", reuse_search=True)
    before, after = (get_child_runs(client, result) for result in (first, second))
    selected_rates = {
        before[name].data.params["learning_rate"] for name in json.loads(before["torch"].data.params["made_of"])
    }
    assert {
        run.data.params["learning_rate"] for name, run in after.items() if name.startswith("trial")
    } == selected_rates
    assert second.models["torch"]["test_rmse"] < 0.25


def test_input_error_registers_no_model(train_via_api, client):
    with pytest.raises(InputError):
        train_via_api(make_linear_frame().assign(y=lambda f: f.y - 10), target_transform="log")
    assert client.search_registered_models() == []


def test_score_and_monitor_flows_use_champion(train_via_api, prefect_api, client, tmp_path):
    train_via_api(make_linear_frame(1000))
    make_linear_frame(seed=1).assign(size=lambda f: f["size"] + 4).to_csv(tmp_path / "new.csv", index=False)
    assert score("table", str(tmp_path / "new.csv"), str(tmp_path / "out.csv")) == 300
    make_linear_frame(seed=2).to_csv(tmp_path / "no_drift.csv", index=False)
    score("table", str(tmp_path / "no_drift.csv"), str(tmp_path / "level_50.csv"), level=0.5, explain=True)
    scored = pd.read_csv(tmp_path / "level_50.csv")
    assert scored.y.between(scored.lower, scored.upper).mean() == pytest.approx(0.5, abs=0.1)
    assert (scored.base + scored.effect_size + scored.effect_kind).to_numpy() == pytest.approx(scored.prediction)
    assert not monitor("table", str(tmp_path / "level_50.csv"))["degraded"]  # The 50% intervals are not read as 90%.
    drift = monitor("table", str(tmp_path / "new.csv"))
    assert drift["drifted"] == ["size"] and drift["rmse"] == pytest.approx(12, abs=0.3)
    page = Path(drift["report"]).read_text()
    assert "Drift in" in page and "could not be drawn" not in page
    logged = client.search_runs([client.get_experiment_by_name("table").experiment_id], "tags.kind = 'monitor'")[0]
    assert logged.data.metrics["drift.size"] > 0.3


def test_monitor_joins_targets_to_logged_predictions_by_id(train_via_api, prefect_api, tmp_path):
    train_via_api(make_linear_frame(1000))
    rows = make_linear_frame(seed=1).assign(ref=[f"r{number}" for number in range(300)])
    rows.drop(columns="y").to_csv(tmp_path / "new.csv", index=False)
    score("table", str(tmp_path / "new.csv"), str(tmp_path / "out.csv"), id="ref")
    for offset in (0, 4):
        rows[["ref", "y"]].assign(y=rows.y + offset)[::-2].to_csv(tmp_path / "truth.csv", index=False)
        drift = monitor("table", str(tmp_path / "truth.csv"), id="ref")
        assert drift["rmse"] == pytest.approx(max(offset, 0.5), abs=0.1) and drift["degraded"] == bool(offset)
    assert "1 (as issued)" in Path(drift["report"]).read_text()
    process = run_command(
        "pipeline", "monitor", "table", tmp_path / "truth.csv", "--id", "ref", PREFECT_API_URL=prefect_api
    )
    assert process.returncode == 3 and process.stdout.startswith("Degraded")


def train_example(name):
    return pipeline.train(config=ROOT / "examples" / f"{name}.toml", report=False)


@pytest.mark.parametrize(
    ("name", "rows", "rmse", "digits"),
    [
        ("abalone-linear", 4173, 2.2383762717, 10),
        ("abalone-lof", 3967, 2.2381743959, 10),
        ("abalone-squares", 3967, 2.195896, 6),
    ],
)
@pytest.mark.usefixtures("without_error_model")
def test_abalone_examples_reproduce_published_rmse(client, name, rows, rmse, digits):
    result = train_example(name)
    assert result.rows["train"] - result.rows["outliers"] == rows
    assert round(result.models["sklearn"]["train_rmse"], digits) == rmse


@pytest.mark.parametrize(
    ("name", "tolerance", "rmse"), [("line", 0.02, 0.03), ("noisy-line", 0.6, 5.4), ("plane", 0.003, 0.012)]
)
@pytest.mark.usefixtures("without_error_model")
def test_linear_examples_recover_true_coefficients(client, name, tolerance, rmse):
    result = train_example(name)
    assert result.lines["torch"] == pytest.approx(result.lines["true"], abs=tolerance)
    assert result.models["torch"]["test_rmse"] < rmse
