import mlflow
import pytest
from sklearn.linear_model import Ridge

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.utils.autologging import suspend_autologging


@pytest.fixture
def count_autologged_runs(client, tmp_path, monkeypatch):
    """Autologging goes to the default experiment, which the pipeline never uses."""
    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(client.tracking_uri)
    mlflow.sklearn.autolog(log_models=False, log_datasets=False)
    yield lambda: len(client.search_runs(["0"]))
    mlflow.sklearn.autolog(disable=True)
    mlflow.set_tracking_uri(None)


def test_autologging_excludes_internal_fits(count_autologged_runs):
    frame, estimators = make_linear_frame(), {"custom": {"import": "sklearn.linear_model.Ridge"}}
    pipeline.train(frame, target="y", name="houses", estimators=estimators, **QUICK)
    pipeline.TabularRegressor("custom", "fast", estimators={"custom": Ridge()}).fit(frame[["size", "kind"]], frame.y)
    with suspend_autologging():
        with suspend_autologging():
            pass
        Ridge().fit(frame[["size"]], frame.y)
    assert count_autologged_runs() == 0

    Ridge().fit(frame[["size"]], frame.y)
    assert count_autologged_runs() == 1
