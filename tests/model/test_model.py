import numpy as np
import pandas as pd
import pytest

from factories import ALL_FAMILIES, PipelineRun, make_linear_frame, train_saved_model
from pipeline.errors import InputError
from pipeline.io.frames import to_table
from pipeline.model.serialization import SavedModel
from pipeline.utils import serialization
from pipeline.utils.serialization import UnreadableError
from pipeline.utils.threads import thread_limit

NEW_ROWS = pd.DataFrame({"extra": 1, "kind": ["B", "C", "A", "A", " a"], "size": [5, 5, None, 1e4, 5]})


@pytest.fixture(scope="module", params=["none", "log"])
def models(request, tmp_path_factory):
    settings = {**ALL_FAMILIES, "target_transform": request.param}
    served = PipelineRun(tmp_path_factory.mktemp("model"), make_linear_frame().assign(constant=7), **settings).served
    return [served[family].model for family in ("sklearn", "torch", "blend")]


@pytest.mark.slow
def test_predict_returns_finite_prediction_interval_and_warnings(models):
    for model in models:
        scored = model.predict(NEW_ROWS)
        assert np.isfinite(scored[["prediction", "lower", "upper"]]).all(axis=None)
        assert scored.prediction.between(scored.lower, scored.upper).all()
        assert scored.prediction[[0, 4]].tolist() == pytest.approx([20, 15], abs=1)
        expected = [
            "",
            "unseen category in kind",
            "blank filled in size",
            "value far out of range in size",
            "",
        ]
        assert scored.warnings.tolist() == expected


def test_prediction_is_independent_of_batch_size(models):
    rows = make_linear_frame(700, seed=1)
    for model in models:
        single_row_results = pd.concat([model.predict(rows.iloc[[index]]) for index in range(0, 700, 50)])
        pd.testing.assert_frame_equal(single_row_results, model.predict(rows).iloc[::50], rtol=1e-9)
        assert model.predict(rows.iloc[:0]).shape == (0, 4)


@pytest.mark.parametrize("thread_count", [2, 3])
def test_outputs_are_independent_of_thread_count(models, thread_count):
    rows = pd.concat([make_linear_frame(1_600, seed=1), NEW_ROWS])
    for model in models:
        with thread_limit.set(1):
            expected = model.predict(rows)
        with thread_limit.set(thread_count):
            pd.testing.assert_frame_equal(model.predict(rows), expected, rtol=1e-12)
            predictions = model.predict_values(model.read_values(to_table(rows)))
        np.testing.assert_allclose(predictions, expected.prediction, rtol=1e-12)


def test_inputs_are_cast_to_training_types(tmp_path):
    frame = make_linear_frame().assign(kind=lambda f: f.kind.map({"A": "007", "B": "010"}))
    model = train_saved_model(tmp_path, frame).model
    expected = model.predict(pd.DataFrame({"size": [5.0], "kind": ["010"]}))
    for size, kind in [(5, 10), ("5", 10.0), (pd.array([5], "Int64"), pd.Categorical(["010"]))]:
        pd.testing.assert_frame_equal(model.predict(pd.DataFrame({"SIZE": size, "kind": kind}, index=[0])), expected)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(NEW_ROWS.drop(columns="size"), "No column 'size'"), (NEW_ROWS.assign(size="big"), "'size' must hold numbers")],
)
def test_invalid_input_error_names_column(models, rows, message):
    with pytest.raises(InputError, match=message):
        models[0].predict(rows)


@pytest.fixture
def model_directory(tmp_path):
    train_saved_model(tmp_path, make_linear_frame()).save(tmp_path / "package")
    return tmp_path / "package"


@pytest.mark.parametrize("corrupt_bytes", [lambda b: b[: len(b) // 2], lambda b: b[:-3] + b"bad", lambda b: b""])
def test_corrupt_file_error_names_path(model_directory, corrupt_bytes):
    path = model_directory / "model.safetensors"
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UnreadableError, match=r"model\.safetensors is corrupt.*rollback"):
        SavedModel.load(model_directory)


def test_newer_format_error_suggests_upgrade(model_directory, monkeypatch):
    saved = SavedModel.load(model_directory)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT", serialization.FORMAT + 1)
        saved.save(model_directory)
    with pytest.raises(UnreadableError, match="Upgrade"):
        SavedModel.load(model_directory)


def test_prediction_mismatch_on_load_reports_requirements(model_directory, monkeypatch):
    monkeypatch.setattr("pipeline.model.target_scale.TargetScale.inverse", lambda self, scaled: scaled)
    with pytest.raises(UnreadableError, match="numpy=="):
        SavedModel.load(model_directory)
