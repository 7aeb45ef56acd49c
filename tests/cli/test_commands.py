import json
import re
import shlex
import sqlite3
import sys
from pathlib import Path

import pytest

from factories import make_linear_frame, make_sales_frame
from pipeline.cli import main
from processes import ROOT, run_command

STAGES = (
    "ingest, split, explore, encode, remove outliers, transform, sklearn baseline, torch random search, "
    "torch final training, blend, evaluate, refit, register, promote, report"
)
REPRODUCE_SCRIPT = """
import mlflow
from pipeline.config.settings import Settings
from pipeline.data.dataset import load_dataset
from pipeline.data.split import split_rows

settings = Settings(source="uci:1")
data = load_dataset(settings)
rows = data.table.frame.iloc[split_rows(data, settings).test_rows]
errors = mlflow.pyfunc.load_model("models:/abalone@champion").predict(rows).prediction - rows.Rings
print((errors**2).mean() ** 0.5)
"""


def test_abalone_flow_runs_from_any_directory_without_server(fork_server, tmp_path, home, monkeypatch):
    monkeypatch.delenv("PREFECT_HOME")
    process = run_command(sys.executable, ROOT / "flows/abalone.py", "--json", cwd=tmp_path)
    assert process.returncode == 0 and not re.search("Traceback|Warning|WARNING|ERROR|Could not", process.stderr), (
        process.stderr
    )
    result = json.loads(process.stdout)
    cv_rmse = {name: metrics["cv_rmse"] for name, metrics in (result["models"] | result["baselines"]).items()}
    assert result["promoted"] and cv_rmse["torch"] < min(0.97 * cv_rmse["linear"], cv_rmse["sklearn"])

    champion = next(metrics for metrics in result["models"].values() if metrics["version"] == result["champion"])
    reproduced = fork_server.run_script(REPRODUCE_SCRIPT, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
    # The served model has been refitted on these rows too.
    assert 0.8 * champion["test_rmse"] < float(reproduced.stdout) < champion["test_rmse"]

    with sqlite3.connect(home / "prefect/prefect.db") as database:
        tasks = database.execute("select name, state_type from task_run order by start_time").fetchall()
    assert home.stat().st_mode & 0o777 == 0o700
    assert tasks == [(name, "COMPLETED") for name in STAGES.split(", ")]

    page = Path(result["report"]).read_text().replace("&#39;", "'")
    for pattern in (
        "'Rings' is skewed to the right",
        "'Whole_weight'.* are collinear",
        "'Height' has . outlier",
        "error grows",
    ):
        assert re.search(pattern, page), pattern
    assert len(page) < 3e6 and "could not be drawn" not in page


def test_readme_commands_succeed(fork_server, client, prefect_api, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    readme = (ROOT / "README.md").read_text()
    commands = re.findall(r"^pipeline (?!up|serve).*", readme, re.MULTILINE)
    make_linear_frame().rename(columns={"y": "price"}).to_csv(tmp_path / "houses.csv", index=False)
    make_linear_frame(seed=1).drop(columns="y").to_csv(tmp_path / "listings.csv", index=False)
    sales = make_sales_frame(days=60, stores=2).drop(columns="promotion")
    sales.rename(columns={"y": "sales"}).to_csv(tmp_path / "sales.csv", index=False)
    assert len(commands) >= 5
    for command in commands:
        process = fork_server.run_pipeline(*shlex.split(command, comments=True)[1:], cwd=tmp_path)
        assert process.returncode == 0, (command, process.stderr)
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert fork_server.run_script(code, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_inspect_does_not_import_modeling_or_tracking_libraries(tmp_path):
    make_linear_frame().to_csv(tmp_path / "t.csv", index=False)
    process = run_command(
        "pipeline", "inspect", tmp_path / "t.csv", "--target", "y", "--json", PYTHONPROFILEIMPORTTIME="1"
    )
    target = {"name": "y", "mean": pytest.approx(make_linear_frame().y.mean())}
    assert json.loads(process.stdout) == {
        "rows": 300,
        "target": target,
        "columns": {"size": "number", "kind": "category"},
        "split": "hash",
        "split_reason": "Split by hash.",
        "series": None,
        "warnings": [],
    }
    assert not re.search(r"\| +(torch|prefect|mlflow|sklearn)$", process.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("train t.csv --target kind", "must hold numbers"),
        ("train missing.csv --target y", "missing.csv"),
        ("train sqlite:///t.db --query SELECT --target y", "Set `name`"),
        ("train t.csv --targt y", "--target"),
        ("train t.csv --target y --preset quick", "'fast'"),
        ("inspect t.csv", "--target"),
        ("train t.csv --target y --time kind --time size", "--time takes one value"),
        ("inspect t.csv --target y --report t.csv/page.html", "is a file, not a directory"),
        ("predict nothing t.csv --output o.csv", "no model 'nothing'"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(
    fork_server, client, prefect_api, tmp_path, arguments, expected_message
):
    make_linear_frame().to_csv(tmp_path / "t.csv", index=False)
    process = fork_server.run_pipeline(*arguments.split(), cwd=tmp_path, PREFECT_API_URL=prefect_api)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert expected_message in process.stderr


def test_invalid_input_prints_one_line_with_temporary_prefect_server(fork_server, client, tmp_path):
    make_linear_frame().to_csv(tmp_path / "t.csv", index=False)
    process = fork_server.run_pipeline("train", "t.csv", "--target", "yy", cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert "Did you mean 'y'" in process.stderr


def test_monitor_exits_with_status_3_on_drift_and_promote_pins_champion(
    train_via_api, fork_server, prefect_api, tmp_path, capsys
):
    train_via_api(make_linear_frame())
    train_via_api(make_linear_frame())
    make_linear_frame().assign(size=lambda f: f["size"] + 5).to_csv(tmp_path / "new.csv", index=False)
    process = fork_server.run_pipeline("monitor", "table", tmp_path / "new.csv", "--json", PREFECT_API_URL=prefect_api)
    assert process.returncode == 3 and json.loads(process.stdout)["drifted"] == ["size"]
    main(["promote", "table", "2"])
    capsys.readouterr()
    main(["models", "table", "--json"])
    overview = json.loads(capsys.readouterr().out)
    assert (overview["champion"], overview["pinned"]) == (2, True)
    assert overview["versions"][1]["aliases"] == ["challenger", "champion", "sklearn"]
