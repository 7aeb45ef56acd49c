import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, load_table, make_daily_frame, make_linear_frame
from pipeline.data.split import split_rows
from pipeline.estimator import DataWarning, TabularRegressor
from pipeline.model.model import Model
from pipeline.model.serialization import load_stored_object, save_stored_object

BOOSTING = {"baselines": ["boosting"], "preset": "fast"}


def make_visits(first_patient=0, patient_count=200, visit_count=6):
    """Return visits with y = dose + a patient effect of SD 3 + noise of SD 0.5."""
    random = np.random.default_rng(first_patient)
    patient = np.arange(patient_count).repeat(visit_count)
    dose = random.uniform(0, 5, len(patient))
    y = dose + random.normal(0, 3, patient_count)[patient] + random.normal(0, 0.5, len(patient))
    weight = random.normal(70, 10, patient_count)[patient]
    names = [f"p{each}" for each in first_patient + patient]
    return pd.DataFrame({"patient": names, "weight": weight, "dose": dose, "y": y})


def convert_patient_ids_to_integers(frame):
    return frame.assign(patient=frame.patient.str[1:].astype(int))


def add_dates(frame):
    days = convert_patient_ids_to_integers(frame).patient + np.arange(len(frame)) % 6 * 10
    return frame.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).sort_values("day")


def get_coverage(model, frame):
    predictions = model.predict(frame)
    return frame.y.between(predictions.lower, predictions.upper).mean()


@pytest.mark.slow
@pytest.mark.parametrize("convert", [pd.DataFrame, convert_patient_ids_to_integers, add_dates])
def test_unseen_entities_have_separate_metrics_and_intervals(tmp_path, convert):
    run = PipelineRun(tmp_path, convert(make_visits()), **BOOSTING)
    save_stored_object(run.saved.model, tmp_path / "model")
    model = load_stored_object(Model, tmp_path / "model")
    assert 2.5 < run.metrics["sklearn"]["unseen_rmse"] < 4.5
    assert 0.83 < get_coverage(model, convert(make_visits(200, 600))) < 0.98


@pytest.mark.slow
def test_known_entities_have_narrower_intervals_and_warning_suggests_group(tmp_path):
    run = PipelineRun(tmp_path, make_visits(), **BOOSTING)
    known, unseen = (run.saved.model.predict(make_visits(first)) for first in (0, 200))
    assert (known.upper - known.lower).mean() < (unseen.upper - unseen.lower).mean() / 1.5
    assert "--group patient" in " ".join(run.evaluation.warnings)
    assert "--group patient" in run.split.get_group_warnings()[0]


@pytest.mark.slow
def test_estimator_intervals_cover_unseen_entities():
    frame, unseen = make_visits(), make_visits(200, 600)
    with pytest.warns(DataWarning, match="groups=X"):
        model = TabularRegressor("sklearn", "fast").fit(frame.drop(columns="y"), frame.y)
    assert 0.83 < get_coverage(model.model_, unseen) < 0.98


def make_frames_without_entity():
    random = np.random.default_rng(0)
    age = random.integers(18, 80, 1_000)
    return {
        "no effect": make_linear_frame(1_000).assign(shop=[f"s{each}" for each in age]),
        "smooth effect": make_linear_frame(1_000).assign(age=age, y=np.sin(age / 8) + random.normal(0, 0.1, 1_000)),
        "fixed panel": make_daily_frame(shops=30),
    }


@pytest.mark.parametrize("name", make_frames_without_entity())
def test_entity_detection_has_no_false_positives(tmp_path, name):
    assert split_rows(*load_table(tmp_path, make_frames_without_entity()[name])).entity_column is None


def test_group_split_disables_entity_detection(tmp_path):
    assert split_rows(*load_table(tmp_path, make_visits(), group="patient")).entity_column is None
