import json
import os
import re
import shutil
import signal
import socket
import sys
from http.client import HTTPResponse
from importlib.metadata import distribution
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

import pipeline
from factories import make_linear_frame, make_nonlinear_frame, make_sales_frame, train_saved_model
from pipeline.cli import main
from pipeline.errors import InputError
from pipeline.export.raw_values import describe_raw_values
from pipeline.export.requirements import list_requirements
from pipeline.export.writer import write_export
from pipeline.model.serialization import save_stored_object
from pipeline.services.ports import find_free_port, is_responding
from pipeline.serving.export_scripts import predict, run_script
from pipeline.serving.http.openapi import build_openapi_document
from pipeline.serving.loaded_model import LoadedModel, Member
from pipeline.utils.serialization import UnreadableError
from processes import run_command, start_process, wait_until

# Imported lazily: for URLs and databases, for custom estimators, or only in training.
OPTIONAL_MODULES = {"fsspec", "aiohttp", "yarl", "deltalake", "sqlalchemy", "psycopg", "pymysql", "skops"}
OPTIONAL_MODULES |= {"babel", "sklearn", "ucimlrepo", "torch"}
OUTPUTS = ["prediction", "lower", "upper"]


def make_listings(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.choice([f"word{letter}" for letter in "abcdefghijklmnopqrst"], (rows, 8))
    frame = make_linear_frame(rows, seed).assign(
        lat=rng.uniform(50, 51, rows), lon=rng.uniform(7, 8, rows), notes=[" ".join(row) for row in words]
    )
    return frame.assign(y=frame.y + np.sin(9 * frame.lat) + (words == "worda").sum(axis=1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with text, coordinates and neighbors."""
    kinds = dict.fromkeys(["neighbours", "coordinates", "ngrams"], True)
    settings = {"derived_features": kinds, "baselines": ["ridge"], "preset": "fast"}
    saved = train_saved_model(tmp_path_factory.mktemp("listings"), make_listings(), **settings)
    return LoadedModel.from_model("listings", 3, saved.model)


@pytest.fixture(scope="module")
def linear_model(tmp_path_factory):
    frame = make_linear_frame().rename(columns={"size": "a|`b`"})
    saved = train_saved_model(tmp_path_factory.mktemp("linear"), frame, derived_features="none")
    return LoadedModel.from_model("table", 1, saved.model)


@pytest.fixture
def export_directory(linear_model, tmp_path):
    write_export(linear_model, tmp_path / "export")
    return tmp_path / "export"


@pytest.fixture(scope="module")
def isolated_export(model, tmp_path_factory):
    """An export of `model`, and environment variables under which `python -S` imports only its requirements."""
    directory, packages = tmp_path_factory.mktemp("export"), tmp_path_factory.mktemp("packages")
    write_export(model, directory)
    for requirement in (directory / "requirements.txt").read_text().split():
        installed = distribution(requirement.partition("==")[0])
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(installed.locate_file(name))
    return directory, {"PYTHONPATH": str(packages)}


@pytest.mark.slow
def test_predict_script_needs_only_its_requirements(model, isolated_export, tmp_path):
    (directory, variables), rows = isolated_export, make_listings(3, seed=1)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["rows.csv", "--output", "out.xlsx", "--explain", "--level", 0.8]
    process = run_command(sys.executable, "-S", directory / "predict.py", *arguments, cwd=tmp_path, **variables)
    assert process.returncode == 0, process.stderr
    expected = model.predict(rows, 0.8, explain=True).drop(columns="warnings")
    np.testing.assert_allclose(
        pd.read_excel(tmp_path / "out.xlsx", engine="calamine")[expected.columns], expected, atol=1e-9
    )


@pytest.mark.slow
def test_serve_script_sums_metrics_of_workers_and_finishes_requests_after_sigterm(model, isolated_export, tmp_path):
    (directory, variables), port = isolated_export, find_free_port()
    command = [sys.executable, "-S", directory / "serve.py", "--port", port, "--workers", 2]
    body = (directory / "example.json").read_bytes()
    expected = model.predict(pd.DataFrame(json.loads(body)["dataframe_records"])).to_dict("records")
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": "Bearer secret", "Content-Type": "application/json"}
    with start_process(tmp_path / "log", *command, PIPELINE_SERVE_TOKEN="secret", **variables) as process:
        wait_until(lambda: is_responding(port, "/health"), 60)
        for _ in range(6):
            httpx.post(f"{url}/invocations", content=body, headers=headers, timeout=60).raise_for_status()
        assert "pipeline_rows_total 6.0" in httpx.get(f"{url}/metrics", headers=headers, timeout=60).text
        assert "notes" in httpx.get(f"{url}/docs", headers=headers, timeout=60).text

        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            headers |= {"Host": "localhost", "Content-Length": len(body), "Expect": "100-continue"}
            lines = ["POST /invocations HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
            connection.sendall("\r\n".join(lines).encode())
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")
            os.kill(process.pid, signal.SIGTERM)
            wait_until(lambda: is_refusing(port), 60)
            connection.sendall(body)
            (response := HTTPResponse(connection)).begin()
            assert json.load(response)["predictions"] == [pytest.approx(expected[0])]
        assert process.wait(60) == 0


def is_refusing(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_export_forecasts_and_names_series_history(tmp_path, monkeypatch):
    frame, settings = make_sales_frame(days=200), {"baselines": ["ridge"], "horizon": "7d", "preset": "fast"}
    frame = frame.drop(columns="promotion")
    model = LoadedModel.from_model("sales", 2, train_saved_model(tmp_path, frame, **settings).model)
    write_export(model, directory := tmp_path / "export")
    expected = model.forecast(0.8)
    pd.testing.assert_frame_equal(pipeline.load(directory).forecast(0.8), expected)
    options = ["--output", str(tmp_path / "out.parquet"), "--level", "0.8"]
    monkeypatch.setattr(sys, "argv", ["predict.py", "--forecast", *options])
    for run in (lambda: main(["forecast", str(directory), *options]), lambda: run_script(predict, directory)):
        run()
        np.testing.assert_array_equal(pd.read_parquet(tmp_path / "out.parquet")[OUTPUTS], expected[OUTPUTS])
        (tmp_path / "out.parquet").unlink()
    [history] = [entry for entry in describe_raw_values(model) if entry.startswith("Series history")]
    assert f"{len(frame):,} training rows" in history
    assert "lags = false" in history
    assert "predict.py --forecast" in (directory / "README.md").read_text()


def test_requirements_hold_only_the_libraries_that_the_model_uses(model, tmp_path):
    def get_names(loaded):
        return {requirement.partition("==")[0] for requirement in list_requirements(loaded)}

    assert not get_names(model) & {"torch", "scikit-learn", "mlflow", "prefect", "skops"}
    estimators = {"lgbm": {"import": "lightgbm.LGBMRegressor", "params": {"n_estimators": 20, "verbose": -1}}}
    saved = train_saved_model(tmp_path, make_nonlinear_frame(), estimators=estimators)
    custom_names = get_names(LoadedModel.from_model("table", 1, saved.model))
    assert "lightgbm" in custom_names and not custom_names & {"torch", "mlflow", "prefect"}


def test_requirements_cover_every_import_of_copied_code(isolated_export):
    directory, variables = isolated_export
    code = "".join(path.read_text() for path in directory.rglob("*.py"))
    imports = re.findall(
        r"^\s*(?:lazy )?(?:import (\w+)[\w.]*(?: as|  #|$)|from (\w+)[\w.]* import )", code, re.MULTILINE
    )
    required = {path.stem for path in Path(variables["PYTHONPATH"]).iterdir()}
    missing = set(map("".join, imports)) - required - sys.stdlib_module_names - {"pipeline"}
    assert missing <= OPTIONAL_MODULES
    assert "numpy" in map("".join, imports)


def test_raw_values_name_the_settings_that_remove_them(model, linear_model):
    neighbors, background, *_ = describe_raw_values(model)
    assert "300 training rows" in neighbors and "neighbours = false, coordinates = false" in neighbors
    assert "128 training rows" in background and "--no-explanations" in background
    assert [entry.partition(":")[0] for entry in describe_raw_values(linear_model)] == ["Background rows", "Columns"]


def test_export_without_explanations_holds_no_training_row(export_directory, tmp_path, capsys):
    main(["export", str(export_directory), "--output", str(tmp_path / "small"), "--no-explanations"])
    assert "Background rows" not in capsys.readouterr().out
    content = b"".join(path.read_bytes() for path in (tmp_path / "small" / "model").iterdir())
    frame = make_linear_frame()
    for cells in (frame["size"], frame.y, frame.y.astype(np.float32)):  # The range and the median remain.
        assert sum(cell.tobytes() in content for cell in cells.to_numpy()) <= 3
    with pytest.raises(InputError, match="--no-explanations"):
        pipeline.load(tmp_path / "small").explain(pd.DataFrame({"a|`b`": [5], "kind": ["A"]}))


def test_readme_lists_input_columns_as_literal_text(export_directory):
    readme = (export_directory / "README.md").read_text()
    assert "| `` a\\|`b` `` | number |" in readme
    assert "| `kind` | category |" in readme


def test_exposure_is_listed_as_required_positive_input(tmp_path):
    frame = make_linear_frame().assign(years=np.arange(300) % 7 + 1.0)
    saved = train_saved_model(tmp_path, frame.assign(y=frame.y * frame.years), exposure="years")
    write_export(LoadedModel.from_model("claims", 1, saved.model), tmp_path / "export")
    assert "| `years` | number | `4.0` | The exposure" in (tmp_path / "export" / "README.md").read_text()
    row = build_openapi_document(pipeline.load(tmp_path / "export"), has_token=False)["components"]["schemas"]["Row"]
    assert "years" in row["required"]
    assert row["properties"]["years"].items() >= {"type": "number", "exclusiveMinimum": 0}.items()


def test_loading_runs_no_code_from_directory(linear_model, export_directory, tmp_path, monkeypatch, home):
    for path in export_directory.rglob("*.py"):
        path.write_text("raise AssertionError('The export was imported.')")
    monkeypatch.chdir(tmp_path)
    main(["predict", "export", "export/example.parquet", "--output", "out.csv"])
    expected = linear_model.predict(pd.read_parquet("export/example.parquet"))
    np.testing.assert_allclose(pd.read_csv("out.csv")[OUTPUTS], expected[OUTPUTS])
    assert not any(str(export_directory) in entry for entry in sys.path)
    assert not home.exists()


def test_export_keeps_all_targets(model, linear_model, tmp_path):
    fitted = linear_model.members[0].model
    second = Member("z", 5, fitted.model_copy(update={"target": fitted.target.model_copy(update={"name": "z"})}))
    both, rows = LoadedModel("both", (*model.members, second)), make_listings(3).assign(**{"a|`b`": 5})
    write_export(both, tmp_path / "both")
    loaded = pipeline.load(tmp_path / "both")
    assert loaded.version == {"y": 3, "z": 5}
    pd.testing.assert_frame_equal(loaded.predict(rows), both.predict(rows))


def test_exporting_again_replaces_model_and_keeps_added_files(model, export_directory):
    (export_directory / "notes.txt").write_text("mine")
    write_export(model, export_directory)
    assert pipeline.load(export_directory).version == 3
    assert (export_directory / "notes.txt").read_text() == "mine"
    assert not list(export_directory.glob(".*"))


def test_output_with_other_files_is_rejected(linear_model, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for output, message in [(tmp_path, "holds other files"), (tmp_path / "README.md", "is a file")]:
        with pytest.raises(InputError, match=message):
            write_export(linear_model, output)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_changed_corrupt_or_missing_model_is_rejected(linear_model, export_directory):
    path, fitted = export_directory / "model" / "target-1.safetensors", linear_model.members[0].model
    save_stored_object(fitted.model_copy(update={"parts": [part.with_weight(1.01) for part in fitted.parts]}), path)
    with pytest.raises(UnreadableError, match=r"does not reproduce.*numpy=="):
        pipeline.load(export_directory)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UnreadableError, match="corrupt"):
        pipeline.load(export_directory)
    shutil.rmtree(path.parent)
    with pytest.raises(InputError, match="is not an export"):
        pipeline.load(export_directory)


def test_name_of_both_registered_model_and_export_is_ambiguous(export_directory, client, monkeypatch):
    monkeypatch.chdir(export_directory.parent)
    assert pipeline.load("export").name == "table"
    client.create_registered_model("export")
    with pytest.raises(InputError, match=r"\./export for the export, or export@champion"):
        pipeline.load("export")
    assert pipeline.load("./export").name == "table"
