import numpy as np
import pandas as pd
import pytest
from feature_engine.encoding import OneHotEncoder
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame
from pipeline.data.split import split_rows
from pipeline.errors import InputError
from pipeline.preprocessing.features import fit_features
from pipeline.preprocessing.outliers import flag_outliers
from pipeline.preprocessing.rules import mask_rule_violations
from pipeline.preprocessing.target_scale import fit_target_scale


def fit_and_encode(directory, frame, **settings):
    data, settings = load_table(directory, frame, test_size=0, **settings)
    training_set = split_rows(data, settings).train
    features = fit_features(training_set, settings.modeling)
    return training_set, features, features.encode(training_set.values), settings.modeling


@given(
    st.integers(0, 100),
    st.sampled_from(["none", "log", "log1p", "box-cox", "yeo-johnson"]),
    st.floats(1e-3, 1e9),
)
def test_target_transform_round_trips(seed, transform, unit):
    y = (np.random.default_rng(seed).lognormal(size=50) - 2 * (transform == "yeo-johnson")) * unit
    scale = fit_target_scale(y, transform)
    np.testing.assert_allclose(scale.inverse(scale.forward(y)), y, rtol=1e-6)
    assert np.isfinite(scale.inverse(np.array([-1e30, 1e30]))).all()


def test_rule_violations_are_masked(tmp_path):
    frame = make_linear_frame().rename(columns={"size": "size (m²)"})
    training_set = fit_and_encode(tmp_path, frame)[0]
    assert np.array_equal(mask_rule_violations("size (m²) < 4.5", training_set), frame["size (m²)"] >= 4.5)
    assert np.array_equal(mask_rule_violations("kind != 'b'", training_set), frame["kind"] == "B")


@pytest.mark.parametrize(
    "rule", ["size < __import__('os').getpid()", "size < 1 or y > 2", "sise < 3", "kind < B", "size"]
)
def test_invalid_rule_is_rejected_without_evaluation(tmp_path, rule):
    with pytest.raises(InputError, match="rule"):
        mask_rule_violations(rule, fit_and_encode(tmp_path, make_linear_frame())[0])


def test_features_are_imputed_squared_and_filtered_for_collinearity(tmp_path):
    frame = make_linear_frame().assign(duplicate=lambda f: 2 * f["size"], z=np.arange(300) % 9 - 4.0)
    frame.loc[0, "z"] = None
    _, features, rows, _ = fit_and_encode(tmp_path, frame, squares=["z"], drop_collinear=0.99)
    assert features.names == ["size", "z", "z²", "z (blank)"]
    assert rows.numbers[0, 1:].tolist() == [frame.z.median(), (frame.z**2).median(), 1]


def test_one_hot_encoding_matches_feature_engine_and_omits_rare_categories(tmp_path):
    frame = make_linear_frame().assign(kind=["red"] * 150 + ["blue"] * 140 + ["BLUE"] * 9 + ["odd"])
    _, features, rows, _ = fit_and_encode(tmp_path, frame)
    expected = OneHotEncoder(top_categories=2, variables=["kind"]).fit_transform(
        frame[["kind"]].replace("BLUE", "blue")
    )
    assert features.design_names == ["size", "kind = red", "kind = blue"]
    assert np.array_equal(rows.to_one_hot(), expected)


def test_dates_are_encoded_as_trend_and_calendar_parts(tmp_path):
    day = pd.date_range("2023-12-30 06:00", periods=300, freq="37h")
    _, features, rows, _ = fit_and_encode(tmp_path, make_linear_frame().assign(day=day))
    parts = dict(zip(features.names, rows.numbers.T, strict=True))
    for name, expected in {
        "weekday": day.weekday,
        "month": day.month,
        "day": day.day,
        "hour": day.hour,
    }.items():
        assert np.array_equal(parts[f"day ({name})"], expected)
    within_a_year = fit_and_encode(tmp_path, make_linear_frame().assign(day=day).head(100))[1]
    assert within_a_year.trends == ["day (trend)"] and "day (month)" not in within_a_year.names


@pytest.mark.parametrize("method", ["iqr", "lof"])
def test_outlier_filters_flag_extreme_value(tmp_path, method):
    frame = make_linear_frame()
    frame.loc[7, "size"] = 500
    _, _, rows, settings = fit_and_encode(tmp_path, frame)
    flagged = flag_outliers(method, rows, settings)
    assert flagged[7] and flagged.sum() <= 15
