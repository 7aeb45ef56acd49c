import numpy as np
import pandas as pd
import pytest

from factories import make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.io.table import Table
from pipeline.model.scored_table import resolve_input_columns
from pipeline.monitoring.drift import PredictionLog, measure_drift
from pipeline.monitoring.prediction_log import read_scored_predictions

OUTPUTS = ["prediction", "lower", "upper", "warnings", "model_version"]


def make_table(column_names):
    return Table(pd.DataFrame(np.ones((1, len(column_names))), columns=column_names))


@pytest.mark.parametrize(
    ("column_names", "feature_names", "name", "expected"),
    [
        (["lower (2)", *OUTPUTS], ["lower"], "lower", "lower (2)"),
        (["Lower (2)", *OUTPUTS], ["Lower"], "Lower", "Lower (2)"),
        (["Lower", *OUTPUTS], ["Lower"], "Lower", "Lower"),
        (["lower (3)", "lower (2)", "prediction (2)", *OUTPUTS], ["lower"], "lower", "lower (2)"),
        (["lower (3)", "lower (2)", *OUTPUTS], ["lower", "lower (2)"], "lower", "lower (3)"),
        (["base (2)", *OUTPUTS, "base", "effect_base"], ["base"], "base", "base (2)"),
        (["base", *OUTPUTS], ["base"], "base", "base"),
        (["lower (2)", "prediction", "lower", "upper"], ["lower"], "lower", "lower (2)"),
        (["lower", "lower (2)", "upper"], ["lower"], "lower", "lower"),
        (["size", *OUTPUTS], ["size", "prediction"], "prediction", "prediction"),
        (["size", *OUTPUTS], ["size"], "upper", None),
        (["size", "upper (2)", *OUTPUTS], ["size"], "upper", "upper (2)"),
    ],
)
def test_find_returns_input_column(column_names, feature_names, name, expected):
    assert resolve_input_columns(make_table(column_names), feature_names).find_column(name) == expected


def test_features_from_another_model_are_not_read_as_predictions():
    assert (
        read_scored_predictions(resolve_input_columns(make_table(["size", *OUTPUTS]), ["size", "prediction"])) is None
    )


def test_scored_predictions_are_read_without_feature_columns():
    predictions = read_scored_predictions(resolve_input_columns(make_table(["id", "y", *OUTPUTS]), ["size", "lower"]))
    assert predictions.iloc[0].tolist() == [1, 1, 1, 1]


def make_colliding_frame(seed):
    random = np.random.default_rng(seed + 10)
    frame = make_linear_frame(seed=seed).rename(columns={"size": "lower", "kind": "warnings"})
    return frame.assign(upper=random.uniform(100, 200, 300).round(2), prediction=random.normal(size=300).round(3))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return train_saved_model(tmp_path_factory.mktemp("model"), make_colliding_frame(0))


def test_monitor_reads_renamed_features_of_scored_output(saved, tmp_path):
    frame = make_colliding_frame(1)
    frame.to_csv(tmp_path / "new.csv", index=False)
    frame.join(saved.model.predict(frame).assign(model_version=1), lsuffix=" (2)").to_csv(
        tmp_path / "scored.csv", index=False
    )
    log = PredictionLog("table", lambda _: saved.record)
    expected, actual = (measure_drift(saved, tmp_path / name, ReadOptions(), log) for name in ("new.csv", "scored.csv"))
    assert actual.drifted == []
    assert [comparison.distance for comparison in actual.compared.values()] == [
        comparison.distance for comparison in expected.compared.values()
    ]
    assert actual.errors.rmse == pytest.approx(expected.errors.rmse)
    assert actual.errors.coverage == expected.errors.coverage


def test_predict_reads_renamed_features_of_scored_output(saved):
    frame = make_colliding_frame(1)
    expected = saved.model.predict(frame)
    scored = frame.join(expected.assign(model_version=1), lsuffix=" (2)")
    pd.testing.assert_frame_equal(saved.model.predict(scored), expected)
