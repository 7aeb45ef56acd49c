from pathlib import Path

import pandas as pd
import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from factories import ALL_FAMILIES, make_daily_frame, make_linear_frame, make_nonlinear_frame
from pipeline import TabularRegressor
from pipeline.errors import InputError
from pipeline.tracking.registry import Registry, load_version
from processes import wait_until

UPSTREAM_TASKS = {
    "ingest": set(),
    "split": {"ingest"},
    "explore": {"ingest", "split"},
    "encode": {"split"},
    "remove outliers": {"encode"},
    "transform": {"remove outliers"},
    "sklearn baseline": {"transform"},
    "torch random search": {"transform"},
    "torch final training": {"transform", "torch random search"},
    "blend": {"transform", "sklearn baseline", "torch final training"},
    "evaluate": {"ingest", "split", "blend"},
    "refit": {"split", "evaluate"},
    "register": {"split", "evaluate", "refit"},
    "promote": {"ingest", "split", "evaluate", "register"},
    "report": {"ingest", "split", "explore", "evaluate", "refit", "register", "promote"},
}


@pytest.mark.usefixtures("without_error_model")
def test_tie_keeps_champion_and_logs_gate_metrics(train_via_api, client):
    assert train_via_api(make_linear_frame(600)).champion == 1
    result = train_via_api(pd.concat([make_linear_frame(600), make_linear_frame(30, seed=1)]))
    assert (result.promoted, result.champion, result.challenger, result.rows["served"]) == (False, 1, 2, 630)
    logged = client.get_run(result.run_id).data.metrics
    assert logged["gate_gain_low"] < logged["gate_gain_value"] < logged["gate_gain_high"]
    assert logged["gate_champion_rmse"] == pytest.approx(0.5, abs=0.1) and logged["gate_rows"] == result.rows["test"]


def test_appended_rows_promote_and_truncated_data_is_held_until_manual_promotion(train_via_api, client):
    assert train_via_api(make_daily_frame()).split == "time"
    table = pd.concat([make_daily_frame(), make_daily_frame(1, start=200)])
    assert train_via_api(table).champion == 2
    held = train_via_api(table.head(1800), report=True)
    assert (held.held, held.champion) == (True, 2) and "`pipeline promote table 3`" in held.reason
    assert "now has 1,800" in Path(held.report).read_text()
    registry = Registry(client, "table")
    registry.promote_version(3)
    registry.unpin_champion()
    assert train_via_api(table.head(1820)).champion == 4


def test_manual_promotion_sets_only_challenger(train_via_api, client):
    train_via_api(make_linear_frame(), promote="manual")
    assert Registry(client, "table").get_aliases() == {"sklearn": 1, "challenger": 1}


@pytest.mark.usefixtures("without_error_model")
def test_run_with_missing_column_does_not_change_later_splits(train_via_api):
    first = train_via_api(make_linear_frame(600))
    assert "split anew" in train_via_api(make_linear_frame(600).drop(columns="kind")).warnings[0]
    assert train_via_api(make_linear_frame(600)).rows == first.rows


def test_different_target_for_same_model_is_rejected_before_training(train_via_api, client):
    train_via_api(make_linear_frame())
    with pytest.raises(InputError, match=r"predicts 'y', not 'size'.*--name"):
        train_via_api(target="size")
    assert len(Registry(client, "table").list_versions()) == 1


def test_flow_chains_tasks_and_matches_estimator_predictions(train, client):
    frame = make_nonlinear_frame()
    result = train(frame, **ALL_FAMILIES, test_size=0, report=True)
    estimator = TabularRegressor("blend", "fast", settings={"outliers": "none"}).fit(frame[["a", "b"]], frame.y)
    assert load_version("table@blend").saved.model.predict(frame).equals(estimator.predict_frame(frame))

    flow_run = FlowRunFilter(id={"any_": [client.get_run(result.run_id).data.tags["prefect_flow_run_id"]]})
    with get_client(sync_client=True) as prefect:
        tasks = wait_until(lambda: len(runs := prefect.read_task_runs(flow_run_filter=flow_run)) == 15 and runs)
    names = {task.id: task.name for task in tasks}
    sources = {task.name: {names[ref.id] for inputs in task.task_inputs.values() for ref in inputs} for task in tasks}
    assert [task.name for task in sorted(tasks, key=lambda task: task.start_time)] == list(UPSTREAM_TASKS)
    assert [name for name, expected in UPSTREAM_TASKS.items() if not expected <= sources[name]] == []


@pytest.mark.usefixtures("without_error_model")
def test_custom_estimator_can_become_champion(train_via_api, client, home):
    spec = {"import": "lightgbm.LGBMRegressor", "params": {"n_estimators": 60, "verbose": -1, "n_jobs": 1}}
    result = train_via_api(make_nonlinear_frame(), estimators={"lgbm": spec}, report=True)
    assert result.champion == result.models["lgbm"]["version"] and result.models["lgbm"]["test_rmse"] < 0.5
    champion = load_version("table@lgbm").saved
    assert any(line.startswith("lightgbm==") for line in champion.record.requirements)
    assert ">lgbm<" in Path(result.report).read_text() and not list(home.rglob("*.pkl"))
