import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import gen_batches

import pipeline
from factories import ALL_FAMILIES, QUICK, PipelineRun, make_linear_frame, make_nonlinear_frame
from pipeline import TabularRegressor
from pipeline.config.loading import load_settings
from pipeline.errors import InputError
from pipeline.model.estimator_files import from_skops, to_skops, trust_packages
from pipeline.model.serialization import SavedModel
from pipeline.utils.serialization import UnreadableError
from processes import ROOT

TREES = {"import": "sklearn.ensemble.ExtraTreesRegressor", "params": {"n_estimators": 20}}
LIGHTGBM = {"import": "lightgbm.LGBMRegressor", "params": {"n_estimators": 40, "verbose": -1, "n_jobs": 1}}


@pytest.mark.slow
def test_custom_estimator_is_blended_and_serialized(tmp_path):
    settings = {**ALL_FAMILIES, "search": {"epochs": 1}, "baselines": ["linear"], "estimators": {"trees": TREES}}
    run = PipelineRun(tmp_path, make_nonlinear_frame(), **settings)
    assert run.trained.candidates["blend"].cv.composition["trees"] > 0.5
    run.saved.save(tmp_path / "saved")
    assert (
        SavedModel.load(tmp_path / "saved")
        .model.predict(make_nonlinear_frame())
        .equals(run.saved.model.predict(make_nonlinear_frame()))
    )


@pytest.mark.slow
def test_loading_requires_trusted_package(tmp_path, monkeypatch):
    PipelineRun(tmp_path, make_nonlinear_frame(), estimators={"lgbm": LIGHTGBM}).saved.save(tmp_path / "saved")
    with pytest.raises(UnreadableError, match="PIPELINE_TRUSTED_PACKAGES=lightgbm"):
        SavedModel.load(tmp_path / "saved")
    with monkeypatch.context() as patch:
        patch.setenv("PIPELINE_TRUSTED_PACKAGES", "lightgbm")
        assert SavedModel.load(tmp_path / "saved").record.family == "lgbm"
    trust_packages(["lightgbm"])
    assert SavedModel.load(tmp_path / "saved").record.family == "lgbm"


def test_functions_of_trusted_package_are_rejected():
    with pytest.raises(UnreadableError, match="gen_batches"):
        from_skops(to_skops(make_pipeline(FunctionTransformer(gen_batches), Ridge())))


@pytest.mark.slow
def test_unserializable_estimator_is_evaluated_but_not_registered(tmp_path):
    run = PipelineRun(
        tmp_path, make_nonlinear_frame(), estimators={"mine": {"import": "factories.NearestNeighborRegressor"}}
    )
    assert run.metrics["mine"]["test_rmse"] < run.metrics["sklearn"]["test_rmse"]
    assert list(run.served) == ["sklearn"] and "not registered" in run.evaluation.warnings[0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"import": "no.such.Model"}, "Cannot import"),
        ({"import": "os.getcwd"}, "not a class with"),
        ({**TREES, "params": {"trees": 3}}, "are invalid for"),
    ],
)
def test_invalid_estimator_spec_raises_input_error(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        PipelineRun(tmp_path, make_linear_frame(), estimators={"mine": spec})


FAST = {"preset": "fast", "target_transform": "none", "derived_features": "none"}


class FailingRegressor(Ridge):
    """Fails in a fit on at least `max_iter` rows or, with `positive`, when it predicts afterwards."""

    def fit(self, x, y):
        self.is_broken_ = len(y) >= self.max_iter
        if self.is_broken_ and not self.positive:
            raise RuntimeError("too many rows")
        return super().fit(x, y)

    def predict(self, x):
        return super().predict(x) * (np.nan if self.is_broken_ else 1)


def test_constraint_by_column_name_gets_a_frame_and_holds(tmp_path):
    params = {"monotonic_cst": {"a": 1}, "max_iter": 15}
    estimators = {"trees": {"import": "sklearn.ensemble.HistGradientBoostingRegressor", "params": params}}
    settings = FAST | {"families": [], "estimators": estimators, "derived_features": {"neighbours": True}}
    run = PipelineRun(tmp_path, make_nonlinear_frame(300), **settings)
    run.saved.save(tmp_path / "saved")
    rows = pd.DataFrame({"a": np.linspace(-2, 2, 100), "b": 0.5})
    steps = np.diff(SavedModel.load(tmp_path / "saved").model.predict(rows).prediction)
    assert run.trained.families == ("trees",)
    assert steps.min() >= 0 < steps.max()


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"max_iter": 1}, "failed to fit: RuntimeError: too many rows"),  # in cross-validation
        ({"max_iter": 300}, "failed to fit: RuntimeError: too many rows"),  # in the refit
        ({"max_iter": 210, "positive": True}, "returned NaN or infinite predictions"),  # on the test rows
    ],
)
def test_failing_estimator_is_reported_and_left_out(client, monkeypatch, params, cause):
    monkeypatch.setenv("PIPELINE_TRUSTED_PACKAGES", FailingRegressor.__module__.partition(".")[0])
    estimators = {"mine": {"import": f"{FailingRegressor.__module__}:FailingRegressor", "params": params}}
    result = pipeline.train(make_linear_frame(), target="y", name="a", estimators=estimators, **QUICK, **FAST)
    assert (list(result.models), result.promoted) == (["sklearn"], True)
    assert result.warnings == [f"The estimator 'mine' {cause}. It is left out."]


def test_error_names_the_failure_if_no_model_remains():
    frame = make_linear_frame()
    with pytest.raises(InputError, match=r"No model remains\. The estimator 'mine' failed to fit: RuntimeError"):
        TabularRegressor("mine", "fast", estimators={"mine": FailingRegressor(max_iter=1)}).fit(
            frame[["size"]], frame.y
        )
    with pytest.raises(InputError, match="nothing to train"):
        load_settings(None, ["families=[]"], source="uci:1")


@pytest.mark.slow
def test_class_of_own_module_is_stored_once_trusted(tmp_path, monkeypatch):
    assert (ROOT / "examples/small_network.py").read_text().partition("\n\n")[2] in (
        ROOT / "docs/models.md"
    ).read_text()
    monkeypatch.syspath_prepend(ROOT / "examples")
    settings = FAST | {
        "families": [],
        "estimators": {"small": {"import": "small_network.NetworkRegressor", "params": {"steps": 40}}},
    }
    with pytest.raises(InputError, match="set PIPELINE_TRUSTED_PACKAGES=small_network"):
        PipelineRun(tmp_path, make_linear_frame(), **settings)
    monkeypatch.setenv("PIPELINE_TRUSTED_PACKAGES", "small_network")
    run = PipelineRun(tmp_path, make_linear_frame(), **settings)
    run.saved.save(tmp_path / "saved")
    saved = SavedModel.load(tmp_path / "saved")  # Loading verifies the stored predictions.
    assert saved.record.metrics["test_r2"] > 0.9
    assert any(requirement.startswith("torch==") for requirement in saved.record.requirements)


def test_reserved_estimator_name_is_rejected():
    with pytest.raises(InputError, match="is taken"):
        load_settings(None, ['estimators={champion={import="x.Y"}}'], source="uci:1")


def test_tabular_regressor_accepts_estimator_instances():
    frame, estimators = make_nonlinear_frame(), {"trees": ExtraTreesRegressor(20)}
    first, second = (
        TabularRegressor("trees", "fast", estimators=estimators).fit(frame[["a", "b"]], frame.y) for _ in range(2)
    )
    assert first.cv_rmse_["trees"] < 0.4 and np.array_equal(first.predict(frame), second.predict(frame))
