import json
import shutil
from pathlib import Path

import pytest

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.cli import main
from pipeline.flows.final_states import build_training_state
from pipeline.tracking.registry import Registry


def train_if_changed(frame, **settings):
    return pipeline.train(frame, target="y", name="table", if_changed=True, **QUICK | settings)


def get_models_output(capsys, *options):
    capsys.readouterr()
    main(["models", "table", *options])
    return capsys.readouterr().out


@pytest.mark.usefixtures("without_error_model")
def test_hold_stays_open_until_manual_promotion_or_valid_data(client, capsys):
    registry, truncated = Registry(client, "table"), make_linear_frame(600).head(300)
    train_if_changed(make_linear_frame(600))
    held = train_if_changed(truncated)
    repeated = train_if_changed(truncated)
    assert (repeated.status, repeated.held) == ("unchanged", True)
    assert held.reason in str(repeated)
    assert build_training_state(repeated).state == "Held"
    assert held.reason in build_training_state(repeated).message
    assert held.reason in get_models_output(capsys)

    registry.promote_version(held.champion)
    assert build_training_state(train_if_changed(truncated)).state == "Unchanged"
    held_while_pinned = train_if_changed(truncated.head(250))
    assert train_if_changed(truncated.head(250)).held
    registry.promote_version(held_while_pinned.challenger)
    assert not train_if_changed(truncated.head(250)).held
    assert json.loads(get_models_output(capsys, "--json"))["hold"] is None

    assert train_if_changed(truncated.head(150)).held
    assert not train_if_changed(make_linear_frame(600)).held
    assert not train_if_changed(make_linear_frame(600)).held


def test_unchanged_run_in_copied_home_returns_relocated_paths(client, home, tmp_path, monkeypatch):
    original = Path(train_if_changed(make_linear_frame()).test_predictions)
    copied_home = shutil.copytree(home, tmp_path / "copy", symlinks=True)
    monkeypatch.setenv("PIPELINE_HOME", str(copied_home))
    assert Path(train_if_changed(make_linear_frame()).test_predictions) == copied_home / original.relative_to(home)


def test_enabling_report_retrains_and_outdated_report_is_not_linked(client):
    train_if_changed(make_linear_frame())
    reported = train_if_changed(make_linear_frame(), report=True)
    assert reported.status == "trained"
    assert Path(reported.report).exists()
    assert train_if_changed(make_linear_frame(), report=True).report == reported.report
    assert train_if_changed(make_linear_frame(), run_timeout="1h").status == "unchanged"

    client.set_registered_model_alias("table", "champion", str(reported.challenger))
    moved = train_if_changed(make_linear_frame(), report=True)
    assert (moved.status, moved.champion, moved.report) == ("unchanged", reported.challenger, None)
    assert "changed manually" in moved.reason
    assert "Report" not in build_training_state(moved).links
