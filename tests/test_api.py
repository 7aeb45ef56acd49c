import json

import pandas as pd
import polars as pl
import pytest
from jupyter_client.manager import start_new_kernel
from prefect import flow
from prefect.context import TaskRunContext

import pipeline
from databases import PASSWORD, write_frame
from factories import QUICK, make_linear_frame, make_nonlinear_frame
from pipeline.errors import InputError
from pipeline.evaluation.run_result import RunResult

NOTEBOOK = """
import gc, logging, signal, sys, pandas as pd
import flows.mine, tasks
logging.basicConfig(filename="mine.log", filemode="w", level="WARNING")

def get_process_state():
    root, package_logger = logging.getLogger(), logging.getLogger("pipeline")
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)]
    logs = root.level, root.handlers[:], package_logger.level, package_logger.handlers[:], package_logger.propagate
    return logs, handlers, gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()

before = get_process_state()
import pipeline
assert pipeline.TabularRegressor and "mlflow" not in sys.modules
rows = pd.read_csv("rows.csv")
result = pipeline.train(rows, target="y", name="houses", families="sklearn", baselines="linear")
assert abs(pipeline.load("houses").predict(rows).prediction - rows.y).mean() < 1
assert get_process_state() == before and tasks.MINE and flows.mine.MINE and "prefect" not in sys.modules
logging.warning("still mine")
result
"""


def test_notebook_training_shows_leaderboard_and_preserves_process_state(client, tmp_path):
    make_linear_frame().to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "flows").mkdir()
    for name in ("flows/__init__.py", "flows/mine.py", "tasks.py"):
        (tmp_path / name).write_text("MINE = True")
    manager, kernel = start_new_kernel(cwd=tmp_path, startup_timeout=120)
    messages = []
    try:
        reply = kernel.execute_interactive(NOTEBOOK, output_hook=messages.append, timeout=300)["content"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["status"] == "ok", "\n".join(reply["traceback"])
    (view,) = [message["content"]["data"] for message in messages if message["msg_type"] == "execute_result"]
    assert "<td>sklearn</td>" in view["text/html"] and "Version 1 is the new champion" in view["text/plain"]
    printed = [str(message["content"]) for message in messages if message["msg_type"] in {"stream", "display_data"}]
    assert all("IProgress not found" in text for text in printed)  # tqdm's warning if ipywidgets is missing
    assert (tmp_path / "mine.log").read_text() == "WARNING:root:still mine\n"


def test_training_inside_user_flow_creates_no_task_run(client, prefect_api, monkeypatch):
    task_contexts = []
    monkeypatch.setattr("pipeline.training.stages.fit_networks", lambda *_: task_contexts.append(TaskRunContext.get()))

    @flow
    def train_houses():
        return pipeline.train(make_linear_frame(), target="y", name="houses", **QUICK).run_id

    assert "prefect_flow_run_id" not in client.get_run(train_houses()).data.tags
    assert task_contexts == [None]


def test_same_rows_give_same_split_and_model_from_every_source(client, postgres, tmp_path):
    rows = make_nonlinear_frame(300).assign(
        kind=make_linear_frame().kind, day=pd.Timestamp("2024-01-01") + pd.to_timedelta(make_linear_frame().y // 4, "D")
    )
    rows.loc[::17, "a"] = None
    rows.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "daily").mkdir()
    for number in range(3):
        rows[100 * number :][:100].to_csv(tmp_path / f"daily/{number}.csv", index=False)
    write_frame(postgres, "rows", rows)
    sources = {"csv": tmp_path / "rows.csv", "directory": tmp_path / "daily", "table": postgres, "frame": rows}
    settings = QUICK | {"target": "y", "preset": "fast", "baselines": ["boosting"]}
    outputs = []
    for name, source in sources.items():
        result = pipeline.train(source, name=name, table="rows" if name == "table" else None, **settings)
        outputs.append((pd.read_parquet(result.test_predictions).y.tolist(), pipeline.load(name).predict(rows)))
        (dataset_input,) = client.get_run(result.run_id).inputs.dataset_inputs
        assert dataset_input.dataset.source_type == {"table": "database", "frame": "frame"}.get(name, "local")
        assert PASSWORD not in dataset_input.dataset.source and "uri" in json.loads(dataset_input.dataset.source)
    assert all(targets == outputs[0][0] and predicted.equals(outputs[0][1]) for targets, predicted in outputs)


def test_result_has_json_keys_and_gate_applies(client):
    rows = make_linear_frame().set_axis(range(600, 300, -1))
    first = pipeline.train(rows, target="y", name="houses", **QUICK)
    assert dict(first).keys() == RunResult.model_fields.keys() and first["promoted"] and first["rows"]["served"] == 300
    assert rows.equals(make_linear_frame().set_axis(range(600, 300, -1)))
    second = pipeline.train(pl.from_pandas(rows), target="y", name="houses", **QUICK)
    assert (second.challenger, second.champion) == (2, 1)
    assert pipeline.train(rows, target="y", name="houses", if_changed=True, **QUICK).status == "unchanged"
    scored = pipeline.load("houses@2").predict(rows)
    assert list(scored) == ["prediction", "lower", "upper", "warnings"] and scored.index.equals(rows.index)
    assert pipeline.load("houses").version == 1
    with pytest.raises(InputError, match="Did you mean 'houses'"):
        pipeline.load("house")


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (make_linear_frame(), {"target": "y"}, "Set `name`"),
        (make_linear_frame(), {"target": "z", "name": "a"}, "No column 'z'"),
        (make_linear_frame(), {"targte": "y"}, "Did you mean 'target'"),
        (make_linear_frame().to_numpy(), {}, "not a ndarray"),
    ],
)
def test_invalid_input_raises_before_home_is_created(home, source, settings, message):
    with pytest.raises(InputError, match=message):
        pipeline.train(source, **settings)
    assert not home.exists()
