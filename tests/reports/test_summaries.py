"""Tests of the report's statistics against analytically known values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import PipelineRun, make_daily_frame, make_linear_frame
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.reports.coefficients import summarize_linear_model
from pipeline.reports.interpretation import compute_importance, compute_partial_dependence, interpret_model
from pipeline.reports.plotting import format_tick_labels
from pipeline.reports.time_plots import aggregate_by_time
from pipeline.utils.formatting import (
    format_cell,
    format_distinct_numbers,
    format_estimate,
    format_number,
    format_signed_number,
)


class InteractionModel:
    """A model in which a rare category has a large effect and interacts with a numeric feature."""

    bounds = (None, None)

    @staticmethod
    def predict_values(values):
        return 2 * values["age"] + (values["smoker"] == "yes") * 30 * values["bmi"]


@pytest.fixture(scope="module")
def sample():
    random = np.random.default_rng(0)
    smoker = np.where(random.random(2000) < 0.2, "yes", "no").astype(object)
    return {
        "age": random.uniform(20, 60, 2000),
        "bmi": random.normal(3, 1, 2000),
        "smoker": smoker,
        "idle": random.random(2000),
    }


def test_partial_dependence_equals_mean_prediction_over_rows(sample):
    predictions, smoker_fraction = InteractionModel.predict_values(sample), np.mean(sample["smoker"] == "yes")
    by_bmi, by_smoker = (
        compute_partial_dependence(InteractionModel, sample, predictions, name) for name in ("bmi", "smoker")
    )
    age_effect = 2 * sample["age"].mean()
    assert by_bmi.to_numpy() == pytest.approx(age_effect + 30 * smoker_fraction * by_bmi.index, rel=0.02)
    assert by_smoker.to_dict() == pytest.approx(
        {"no": age_effect, "yes": age_effect + 30 * sample["bmi"].mean()}, rel=0.03
    )


def test_importance_matches_analytic_total_effect(sample):
    importance = compute_importance(
        InteractionModel, sample, InteractionModel.predict_values(sample), list(sample), 2000
    )
    expected = {"smoker": 30 * 10**0.5 * 0.4, "age": 2 * 40 / 12**0.5, "bmi": 30 * 0.2**0.5, "idle": 0}
    assert list(importance.index) == list(expected) and importance.to_dict() == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_screening_finds_important_columns_at_end_of_wide_table(tmp_path):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(300, 50)).round(3)).add_prefix("n")
    run = PipelineRun(tmp_path, pd.concat([noise, make_linear_frame()], axis=1), derived_features="none")
    interpretation = interpret_model(
        run.trained.build_model("sklearn"), run.split.train.values, run.split.train.row_numbers, []
    )
    assert list(interpretation.importance.index[:2]) == ["size", "kind"]
    for row in interpretation.explained_rows:
        assert row.base + sum(effect.size for effect in row.effects) + row.remainder == pytest.approx(row.prediction)


def test_uninformative_date_column_has_smallest_net_effect(tmp_path):
    days = pd.to_timedelta(np.random.default_rng(1).integers(9000, size=300), "D")
    run = PipelineRun(
        tmp_path, make_linear_frame().assign(born=pd.Timestamp("1960-01-01") + days), target_transform="none"
    )
    _, (size, kind, born) = summarize_linear_model(run.trained)
    assert (size.name, kind.name, born.name) == ("size", "kind", "born") and born.effect < 0.2 and not born.terms
    assert size.terms == [("size", pytest.approx(3, abs=0.05))]


def test_aggregate_by_time_returns_weighted_means(tmp_path):
    y = np.array([1.0, 5, 10, 20])
    rows = HeldOutRows("test", np.arange(4), ScoringSet(y, np.arange(4), np.array([3.0, 1, 1, 1])), y + 1, y, y)
    series = aggregate_by_time(np.array([7.0, 7, 9, 8]), rows)
    assert series["actual"].to_dict() == {7: 2, 8: 20, 9: 10} and series["prediction"].tolist() == [3, 21, 11]
    run = PipelineRun(tmp_path, make_daily_frame())
    held_out = HeldOutRows.from_evaluation(run.evaluation, run.split)
    series = aggregate_by_time(run.split.time_axis.times[held_out.rows], held_out)
    assert series["actual"].to_numpy() == pytest.approx(make_daily_frame().groupby("day").y.mean().tail(len(series)))


@given(st.floats(-1e9, 1e9), st.integers(-4, 8))
def test_tick_labels_parse_to_tick_positions(start, exponent):
    positions = (round(start / 10.0**exponent) + np.arange(4)) * 10.0**exponent
    labels = pd.Series(format_tick_labels(positions.tolist())).replace({"k": "e3", "M": "e6", "B": "e9"}, regex=True)
    assert labels.astype(float).to_numpy() == pytest.approx(positions, abs=10.0**exponent / 10, rel=0)


def test_formatters_round_numbers_and_dates():
    assert list(map(format_number, (1950, -0.0, 12345.6, 0.012345, 999.99))) == [
        "1,950",
        "0",
        "12,346",
        "0.01235",
        "1,000",
    ]
    assert format_distinct_numbers([47.6012, 47.6049]) == ["47.601", "47.605"]
    assert [format_estimate(311_339, 21_456), format_estimate(4.2149, 0.351), format_estimate(2, None)] == [
        "311,339 ± 21,000",
        "4.21 ± 0.35",
        "2",
    ]
    assert [format_signed_number(28.31, 3579), format_signed_number(-1e-9, 20), format_signed_number(-1.234, 20)] == [
        "+28",
        "+0.00",
        "-1.23",
    ]
    days = np.array(["2024-03-01", "2024-03-01T10:30", "NaT"], "datetime64[us]")
    assert list(map(format_cell, (*days, 2010.0, None))) == [
        "2024-03-01",
        "2024-03-01 10:30",
        "(blank)",
        "2,010",
        "(blank)",
    ]
