import numpy as np
import pandas as pd
import pytest

from factories import train_saved_model
from pipeline.metrics.definitions import RMSE
from pipeline.preprocessing.bounds import infer_bounds

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (RANDOM.uniform(0.05, 0.95, 500), (None, None)),
        (RANDOM.normal(18, 4, 500), (None, None)),
        (RANDOM.uniform(0.99, 0.995, 500), (None, None)),
        (RANDOM.normal(0, 1, 500), (None, None)),
        (RANDOM.lognormal(12, 0.5, 500), (0, None)),
        (RANDOM.exponential(0.05, 500), (0, None)),
        (RANDOM.poisson(2, 500).astype(float), (0, None)),
        (RANDOM.normal(0.5, 0.3, 500).clip(0, 1), (0, 1)),
        (RANDOM.beta(0.4, 0.4, 500), (0, 1)),
    ],
)
def test_bounds_are_inferred_only_on_evidence(y, expected):
    assert infer_bounds(y, RMSE) == expected


def make_line_frame():
    x = np.linspace(0.05, 0.95, 300)
    return pd.DataFrame({"x": x, "y": x + np.random.default_rng(0).normal(0, 0.005, 300)})


def test_predictions_extrapolate_past_0_and_1_without_evidence_of_a_bound(tmp_path):
    predictions = train_saved_model(tmp_path, make_line_frame()).model.predict(pd.DataFrame({"x": [-0.31, 1.31]}))
    assert predictions.prediction.tolist() == pytest.approx([-0.31, 1.31], abs=0.01)


@pytest.mark.parametrize("options", [{}, {"bounds": [0, 1]}])
def test_each_clipped_row_gets_a_warning(tmp_path, options):
    frame = make_line_frame().assign(y=lambda f: (1.2 * f.y - 0.1).clip(0, 1))
    predictions = train_saved_model(tmp_path, frame, **options).model.predict(pd.DataFrame({"x": [-0.2, 0.5, 1.2]}))
    expected = ["prediction raised to the lower bound 0", "", "prediction lowered to the upper bound 1"]
    assert predictions.warnings.tolist() == expected
