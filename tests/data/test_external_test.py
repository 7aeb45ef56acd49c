from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from factories import QUICK, PipelineRun, load_table, make_daily_frame, make_linear_frame, serialize_fit
from pipeline.data.external_test import append_test_source
from pipeline.data.split import split_rows
from pipeline.errors import InputError

FAST = {"derived_features": "none", "target_transform": "none", "preset": "fast"}
pytestmark = pytest.mark.usefixtures("without_error_model")


def make_new_rows(row_count):
    """Return rows whose sizes have one more decimal, so that none equals a training row by chance."""
    return make_linear_frame(row_count, seed=1).assign(size=lambda rows: rows["size"] + 5e-5)


def write_test_source(directory, frame, **options):
    frame.to_csv(directory / "test.csv", index=False, **options)
    return {"test_source": str(directory / "test.csv")}


def split_sources(directory, content, **settings):
    data, settings = load_table(directory, content, **settings)
    split = append_test_source(split_rows(data, settings), settings)
    return split.data, split


@pytest.mark.parametrize("is_dated", [False, True])
def test_test_source_changes_metrics_but_no_model(tmp_path, is_dated):
    training = make_daily_frame(80, 3) if is_dated else make_linear_frame()
    test = make_daily_frame(20, 3, start=80) if is_dated else make_new_rows(60)
    run = PipelineRun(tmp_path, training, **write_test_source(tmp_path, test), **FAST)
    shifted = PipelineRun(tmp_path, training, **write_test_source(tmp_path, test.assign(y=test.y + 1000)), **FAST)
    errors = run.saved.model.predict(test).prediction - test.y
    assert run.metrics["sklearn"]["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert shifted.metrics["sklearn"]["test_rmse"] > 900
    assert serialize_fit(shifted.saved.model) == serialize_fit(run.saved.model)
    assert len(run.saved.record.snapshot.ids) == len(run.served["sklearn"].rows) == len(training)
    assert run.decision.promoted


def test_repeated_rows_are_named_and_fitted_only_in_the_refit(tmp_path):
    training = make_linear_frame()
    test = pd.concat([make_new_rows(50), training.iloc[[4, 9]]])
    run = PipelineRun(tmp_path, training, **write_test_source(tmp_path, test), **FAST)
    assert "2 rows of test.csv also occur in the training data: rows 52, 53." in run.split.warnings[0]
    assert (len(run.split.test_rows), len(run.split.train_rows)) == (52, 298)
    assert run.served["sklearn"].rows.tolist() == list(range(300))


def test_gate_compares_on_the_test_source_without_taking_it_for_training_data(tmp_path):
    training, test_source = make_linear_frame(), write_test_source(tmp_path, make_new_rows(200))
    champion = PipelineRun(tmp_path, training, drop=["kind"], **FAST).saved
    challenger = PipelineRun(tmp_path, training, champion, **test_source, **FAST)
    assert challenger.decision.promoted and challenger.decision.rows == 200
    assert not PipelineRun(tmp_path, training, challenger.saved, **FAST).decision.held


def test_each_source_is_read_in_its_own_format(tmp_path):
    training, test = make_daily_frame(40, 3), make_daily_frame(10, 3, start=40)
    test_source = write_test_source(tmp_path, test.rename(columns=str.upper).iloc[:, ::-1])
    content = training.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    data, split = split_sources(tmp_path, content, **test_source)
    expected = pd.concat([training, test])
    for column in (*data.features, data.target):  # A champion reads the combined table.
        np.testing.assert_array_equal(column.read(data.table), expected[column.name].to_numpy())
    assert split.time_axis.times[split.test_rows].min() == split.time_axis.times[split.train_rows].max() + 1


@pytest.mark.parametrize(
    ("change_rows", "message"),
    [
        (lambda rows: rows, "300 rows of test.csv also occur in the training data"),
        (lambda rows: rows.drop(columns="kind"), "No column 'kind' .* in test.csv"),
        (lambda rows: rows.drop(columns="y"), "No column 'y' .* in test.csv"),
        (lambda rows: rows.assign(y=None), "has no row with a value in 'y'"),
        (lambda rows: rows.assign(size="big"), "row 2 of test.csv has 'big'"),
    ],
)
def test_invalid_test_source_error_names_the_cause(tmp_path, change_rows, message):
    with pytest.raises(InputError, match=message):
        split_sources(tmp_path, make_linear_frame(), **write_test_source(tmp_path, change_rows(make_linear_frame())))


def test_tracked_run_reports_on_a_test_frame(client):
    test = make_new_rows(60).assign(weight=[0, *[2] * 59])
    training, settings = make_linear_frame().assign(weight=1), QUICK | FAST | {"report": True, "weight": "weight"}
    result = pipeline.train(training, test_source=test, target="y", name="houses", label="official", **settings)
    assert (result.split, result.rows["test"], result.rows["served"]) == ("test_source", 59, 300)
    assert pd.read_parquet(result.test_predictions).y.tolist() == test.y[1:].tolist()
    assert "predicting y (official)" in Path(result.report).read_text()
