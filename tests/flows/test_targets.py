"""Several targets under one common name."""

import numpy as np
import pandas as pd
import pytest

import pipeline
from factories import QUICK, make_linear_frame, make_sales_frame
from pipeline.config.settings import Settings
from pipeline.data.targets import build_target_jobs
from pipeline.errors import InputError
from pipeline.export.writer import write_export
from pipeline.io.readers.uci import _get_cache_path
from pipeline.io.sources import Source, open_source
from pipeline.io.table import Table
from pipeline.model.scored_table import resolve_target_outputs

SETTINGS = {**QUICK, "derived_features": "none", "target_transform": "none", "preset": "fast"}

pytestmark = pytest.mark.usefixtures("without_error_model")


def make_two_targets(rows=300, seed=0):
    frame = make_linear_frame(rows, seed)
    return frame.assign(**{"unit cost": frame["size"] * 2 + np.random.default_rng(seed).normal(size=rows)})


def test_each_target_equals_its_single_target_model(client):
    frame = make_two_targets()
    result = pipeline.train(frame, target=["y", "unit cost"], name="both", **SETTINGS)
    assert [run.name for run in result.targets.values()] == ["both-y", "both-unit-cost"]
    assert result["promoted"] and result["targets"]["y"]["champion"] == 1
    model = pipeline.load("both")
    assert ([column.name for column in model.columns], model.version) == (["size", "kind"], {"y": 1, "unit cost": 1})

    pipeline.train(frame.drop(columns="y"), target="unit cost", name="alone", **SETTINGS)
    expected = pipeline.load("alone").predict(frame, explain=True).add_suffix("_unit cost")
    pd.testing.assert_frame_equal(model.predict(frame, explain=True)[expected.columns], expected, check_exact=True)

    with pytest.raises(InputError, match="'both' is the common name of 'both-y', 'both-unit-cost'"):
        pipeline.train(frame, target="y", name="both", **SETTINGS)
    with pytest.raises(InputError, match="'alone' has one target"):
        pipeline.train(frame, target=["y", "unit cost"], name="alone", **SETTINGS)


def test_targets_share_the_split_if_features_do_not_identify_rows(client):
    frame = make_two_targets().assign(size=lambda rows: rows["size"].round())
    frame.loc[:19, "unit cost"] = None
    result = pipeline.train(frame, target=["y", "unit cost"], name="both", **SETTINGS)
    first, second = (set(pd.read_parquet(run.test_predictions).row) for run in result.targets.values())
    assert second == {row for row in first if row > 20}


def test_export_forecasts_all_targets_and_reads_neither(client, tmp_path):
    frame = make_sales_frame(days=60, stores=2).assign(returns=lambda rows: rows.y / 10).drop(columns="promotion")
    pipeline.train(frame, target=["y", "returns"], name="both", horizon="3d", **SETTINGS)
    write_export(pipeline.load("both"), tmp_path / "export")
    exported = pipeline.load(tmp_path / "export")
    forecast = exported.forecast()
    assert [column.name for column in exported.columns] == ["day", "store"]
    assert len(forecast) == 2 * 3
    np.testing.assert_allclose(forecast.prediction_returns, forecast.prediction_y / 10, rtol=0.01)
    pd.testing.assert_frame_equal(forecast, pipeline.load("both").forecast())


def test_flows_score_and_monitor_all_targets(train, tmp_path):
    from pipeline.flows.monitor import monitor
    from pipeline.flows.score import score

    frame = make_two_targets().assign(key=range(300))
    train(frame, target=["y", "unit cost"], id="key", label="two targets", **SETTINGS)
    new_rows = make_two_targets(100, seed=1).assign(key=range(300, 400))
    new_rows.to_csv(tmp_path / "new.csv", index=False)
    assert score("table", str(tmp_path / "new.csv"), str(tmp_path / "scored.csv"), id="key") == 100
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert {"lower_y", "upper_unit cost", "model_version_y"} <= set(scored)

    scored[["key", "y", "unit cost"]].assign(y=scored.y + 5).to_csv(tmp_path / "actual.csv", index=False)
    result = monitor("table", str(tmp_path / "actual.csv"), id="key")
    assert {target: each["degraded"] for target, each in result["targets"].items()} == {"y": True, "unit cost": False}
    errors = scored["prediction_unit cost"] - scored["unit cost"]
    assert result["targets"]["unit cost"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_uci_source_trains_all_its_targets_by_default(home):
    frame = make_two_targets()
    frame.attrs = {"name": "Two", "targets": ["y", "unit cost"], "ids": []}
    _get_cache_path(7).parent.mkdir(parents=True)
    frame.to_parquet(_get_cache_path(7))
    settings = Settings(source="uci:7")
    jobs = build_target_jobs(open_source(settings), settings).jobs
    assert [(data.name, len(data.features)) for data, _ in jobs] == [("two-y", 2), ("two-unit-cost", 2)]


def test_member_names_are_distinct_and_valid():
    frame = (
        make_two_targets().set_axis(["size", "kind", "load (%)", "load ($)"], axis=1).assign(**{"z" * 120: range(300)})
    )
    settings = Settings(source="a.csv", target=list(frame.columns[2:]))
    names = [data.name for data, _ in build_target_jobs(Source(Table(frame), "a", "a frame"), settings).jobs]
    assert len(set(names)) == 3 and max(map(len, names)) == 100


def test_scored_output_is_read_as_that_of_one_target():
    columns = [
        "lower_b (2)",
        "upper",
        "prediction_a",
        "upper_a",
        "prediction_b",
        "lower_b",
        "model_version_a",
        "model_version_b",
    ]
    frame = resolve_target_outputs(Table(pd.DataFrame([columns], columns=columns)), "a").frame
    assert frame.loc[0, ["lower_b", "prediction", "upper", "upper (2)"]].tolist() == [
        "lower_b (2)",
        "prediction_a",
        "upper_a",
        "upper",
    ]
