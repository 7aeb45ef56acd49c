import os
import pickle

import pytest
from sklearn.dummy import DummyRegressor

from factories import load_table, make_nonlinear_frame
from pipeline import TabularRegressor
from pipeline.data.split import split_rows
from pipeline.preprocessing.prepared import encode_training_set
from pipeline.training.stages import search_networks
from pipeline.utils.execution import Resources
from pipeline.utils.parallel import jobs

SEARCH = {"hidden": [[48, 48]], "batch_size": 256, "trials": 2, "dropout": 0.1}


@pytest.fixture(autouse=True)
def disable_fork_delay(monkeypatch):
    monkeypatch.setattr(jobs, "FORK_DELAY_SECONDS", 0)


@pytest.mark.slow
def test_model_is_identical_for_any_worker_count():
    frame = make_nonlinear_frame(400)
    y = frame.pop("y")
    sequential, parallel = (
        TabularRegressor(preset="fast", settings={"workers": count, "search": SEARCH}).fit(frame, y) for count in (1, 3)
    )
    assert parallel.cv_scores_ == sequential.cv_scores_
    assert parallel.model_.to_bytes() == sequential.model_.to_bytes()


def test_custom_estimator_is_fitted_in_calling_process():
    pids = []

    class LocalRegressor(DummyRegressor):
        def fit(self, X, y, sample_weight=None):
            pids.append(os.getpid())
            return super().fit(X, y, sample_weight)

    frame = make_nonlinear_frame(100)
    y, settings = frame.pop("y"), {"workers": 2, "outliers": "none"}
    TabularRegressor("local", "fast", settings=settings, estimators={"local": LocalRegressor()}).fit(frame, y)
    assert pids == [os.getpid()] * 4  # three folds, and all rows


@pytest.mark.slow
def test_executor_that_pickles_jobs_gives_local_result(tmp_path):
    def run_on_copies(jobs, deadline):
        for job in jobs:
            yield pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(job))(deadline.remaining_seconds)))

    search = {"hidden": [[8]], "trials": 2}
    data, settings = load_table(tmp_path, make_nonlinear_frame(100), preset="fast", search=search)
    prepared = encode_training_set(split_rows(data, settings).train, settings.modeling)
    local, remote = (search_networks(prepared, Resources(executor=executor)) for executor in (None, run_on_copies))
    assert remote.cv.tuning.to_bytes() == local.cv.tuning.to_bytes()
