import sys

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from factories import make_linear_frame, make_nonlinear_frame
from pipeline import TabularRegressor
from processes import run_command

MINIMAL_SETTINGS = {"search": {"epochs": 10, "trials": 1}, "baselines": ["linear", "forest_linear"], "outliers": "none"}


# As for scikit-learn's own forests, weights equal repeated rows only in expectation.
EXPECTED_FAILURES = {"check_sample_weight_equivalence_on_dense_data": "folds and batches are drawn by row"}
pytestmark = pytest.mark.filterwarnings("ignore::pipeline.estimator.DataWarning")


@pytest.mark.slow
@parametrize_with_checks(
    [TabularRegressor(family="blend", preset="fast", settings=MINIMAL_SETTINGS)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_estimator_cross_validates_on_raw_frame():
    frame = make_linear_frame()
    scores = cross_val_score(
        TabularRegressor(preset="fast"),
        frame[["size", "kind"]],
        frame.y,
        cv=2,
        scoring="neg_root_mean_squared_error",
    )
    assert (-scores < 0.65).all()


@pytest.mark.slow
def test_estimator_works_as_final_pipeline_step():
    frame = make_nonlinear_frame()
    model = make_pipeline(StandardScaler(), TabularRegressor(family="torch", preset="fast")).fit(
        frame[["a", "b"]], frame.y
    )
    new = make_nonlinear_frame(seed=1)
    assert model.score(new[["a", "b"]], new.y) > 0.97 and model[-1].family_ == "torch"


def test_frame_columns_are_matched_by_name():
    frame = make_linear_frame()
    model = TabularRegressor("sklearn", "fast").fit(frame[["size", "kind"]], frame.y)
    assert np.array_equal(model.predict(frame[["y", "kind", "size"]]), model.predict_frame(frame).prediction)


@pytest.mark.slow
def test_estimator_imports_neither_prefect_nor_mlflow():
    code = "import sys; from pipeline import TabularRegressor; print({'prefect', 'mlflow'} & set(sys.modules))"
    assert run_command(sys.executable, "-c", code).stdout == "set()\n"
