import json
import sqlite3
import zipfile

import pandas as pd
import pytest

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.errors import InputError, PipelineError
from pipeline.evaluation.run_comparison import compare_runs
from pipeline.model.model import Model
from pipeline.model.serialization import load_stored_object
from pipeline.tracking.registry import Registry, load_version, open_registry
from pipeline.tracking.run_queries import read_history, read_run_outputs
from pipeline.utils.serialization import FORMAT
from processes import ROOT


def test_rollback_restores_earlier_champions_and_pins_them(train_via_api, client):
    for slope in (3, 4, 5):
        train_via_api(make_linear_frame(slope=slope))
    registry = Registry(client, "table")
    assert [registry.roll_back_champion(), registry.roll_back_champion()] == [2, 1]
    with pytest.raises(InputError, match="no earlier champion"):
        registry.roll_back_champion()
    result = train_via_api(make_linear_frame(slope=6))
    assert (result.champion, result.challenger) == (1, 4) and "pinned" in result.reason
    registry.unpin_champion()
    assert train_via_api(make_linear_frame(slope=6)).champion == 5
    history = [(step["version"], step["by"]) for step in registry.get_overview()["history"]]
    assert history == [(1, "gate"), (2, "gate"), (3, "gate"), (2, "rollback"), (1, "rollback"), (5, "gate")]


def test_unpin_lets_unchanged_run_promote(train_via_api, client):
    train_via_api(make_linear_frame())
    registry = Registry(client, "table")
    registry.promote_version(1)
    assert not train_via_api(make_linear_frame(slope=5), if_changed=True).promoted
    assert train_via_api(if_changed=True).status == "unchanged"
    registry.unpin_champion()
    assert train_via_api(if_changed=True).promoted
    assert train_via_api(if_changed=True).status == "unchanged"


def test_alias_change_in_mlflow_pins_champion(train_via_api, client):
    train_via_api(make_linear_frame())
    train_via_api(make_linear_frame())
    client.set_registered_model_alias("table", "champion", "2")
    assert train_via_api(make_linear_frame(slope=6)).champion == 2
    registry = Registry(client, "table")
    assert registry.get_overview()["pinned"] and registry.roll_back_champion() == 1


def test_unknown_reference_error_suggests_closest_name(train_via_api):
    train_via_api(make_linear_frame())
    for reference, message in [
        ("tabel", "Did you mean 'table'"),
        ("table@champoin", "'champion'"),
        ("table@9", "no version 9"),
    ]:
        with pytest.raises(InputError, match=message):
            load_version(reference)


def test_corrupt_version_cannot_be_promoted(train_via_api, home):
    train_via_api(make_linear_frame(), promote="manual")
    next(home.rglob("model.safetensors")).write_bytes(b"")
    with pytest.raises(PipelineError, match="corrupt"):
        open_registry("table").promote_version(1)
    assert open_registry("table").get_champion() is None


def unpack_store(home, format_version):
    """Extract a fixture store into `home`. Fixtures are never regenerated: later releases must open them unchanged."""
    with zipfile.ZipFile(ROOT / f"tests/fixtures/format-{format_version}.zip") as archive:
        archive.extractall(home)
    with sqlite3.connect(home / "mlflow.db") as database:
        database.executescript((home / "mlflow.sql").read_text().replace("@HOME@", str(home)))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["hash", "time"])
def test_gate_scores_format_1_champion_only_on_unseen_rows(home, split):
    unpack_store(home, 1)
    champion = load_version("old").saved.record
    open_registry("old").unpin_champion()
    result = pipeline.train(str(home / "old.csv"), target="y", split=split, **QUICK)
    gate = open_registry("old").client.get_run(result.run_id).data.metrics
    assert not result.held
    if split == "hash":  # The gate uses exactly the champion's test rows.
        assert gate["gate_champion_rmse"] == pytest.approx(champion.metrics["test_rmse"], rel=1e-4)
    else:  # The champion was trained on rows before and after these.
        assert gate["gate_rows"] <= 2 and result.promoted


@pytest.mark.parametrize("format_version", range(1, FORMAT + 1))
def test_store_of_each_format_loads_and_predicts_unchanged(fork_server, home, format_version):
    unpack_store(home, format_version)
    expected = pd.read_csv(home / "expected.csv", keep_default_na=False)
    rows = pd.read_csv(home / "old.csv")
    overview, stored_overview = open_registry("old").get_overview(), json.loads((home / "overview.json").read_text())
    stored_keys = stored_overview["versions"][0].keys()
    overview["versions"] = [{key: entry[key] for key in stored_keys} for entry in overview["versions"]]
    assert overview == stored_overview
    for version, expected_rows in expected.groupby("version"):
        scored = load_version(f"old@{version}").saved.model.predict(rows.head(len(expected_rows)))
        pd.testing.assert_frame_equal(scored, expected_rows.drop(columns="version").reset_index(drop=True), rtol=1e-4)
    code = "import mlflow, pandas; print(len(mlflow.pyfunc.load_model(URI).predict(pandas.read_csv('old.csv'))))"
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}
    process = fork_server.run_script(code.replace("URI", "'models:/old@champion'"), cwd=home, **store)
    assert process.stdout == f"{len(rows)}\n"


@pytest.mark.parametrize("format_version", range(4, FORMAT + 1))
def test_forecasting_model_of_each_format_predicts_unchanged(home, format_version):
    unpack_store(home, format_version)
    expected = pd.read_csv(home / "forecasting.csv", keep_default_na=False)
    scored = load_stored_object(Model, home / "forecasting.safetensors").predict(expected.loc[:, :"promotion"])
    pd.testing.assert_frame_equal(scored, expected.loc[:, "prediction":], rtol=1e-4)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_runs_without_config_are_listed_and_compared_but_not_replayed(home, format_version):
    unpack_store(home, format_version)
    new_run = pipeline.train(str(home / "old.csv"), target="y", preset="fast", derived_features="none", **QUICK)
    client = open_registry("old").client
    old_entry, new_entry = read_history(client, "old")
    assert (old_entry.decision, new_entry.changes["outliers"]) == ("promoted", ["auto", "none"])
    assert not {"uci_url", "synthetic.seed", "cron", "exposure"} & new_entry.changes.keys()
    comparison = compare_runs([read_run_outputs(client, entry.run_id) for entry in (old_entry, new_entry)])
    assert comparison.runs[0].own_scores["best"] == old_entry.test
    assert comparison.shared_rows == (0 if format_version == 1 else new_run.rows["test"])
    if format_version > 1:
        assert comparison.runs[0].scores["best"] == pytest.approx(old_entry.test)
    with pytest.raises(InputError, match=r"cannot be replayed: it has no config\.toml"):
        pipeline.train(from_run=old_entry.run_id)


def test_rollback_skips_deleted_version(train_via_api, client):
    for slope in (3, 4, 5):
        train_via_api(make_linear_frame(slope=slope))
    client.delete_model_version("table", "2")
    assert Registry(client, "table").roll_back_champion() == 1
