"""Monotone constraints hold for every family and metric, at any input."""

from typing import get_args

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import PipelineRun, load_table, make_linear_frame
from pipeline.config.presets import BASELINES, FeatureKind
from pipeline.config.types import MetricName
from pipeline.data.row_keys import build_training_set
from pipeline.data.schema import take_rows
from pipeline.errors import InputError
from pipeline.estimators.base import fit_candidate
from pipeline.estimators.boosting import BOOSTING
from pipeline.model.lineage import get_design_sources, get_lineage
from pipeline.model.model import predict_components
from pipeline.preprocessing.prepared import encode_training_set
from pipeline.training.stages import train
from pipeline.utils.execution import Resources

MONOTONE = {"size": "increasing", "points": "decreasing", "built": "increasing"}
FAST = {"preset": "fast", "folds": 2, "target_transform": "none"}
SETTINGS = {
    "monotone": MONOTONE,
    "preset": "fast",
    "folds": 2,
    "baselines": BASELINES,
    "outliers": "none",
    "derived_features": "none",
    "extreme_rows": "keep",
    "search": {"trials": 1, "epochs": 10, "hidden": [[16, 16]]},
}
CASES = {metric: {"metric": metric} for metric in get_args(MetricName)} | {
    "box-cox": {"target_transform": "box-cox", "exposure": "years"},
    "derived": {"derived_features": dict.fromkeys(get_args(FeatureKind), True)},
    "standard networks": {"search": {"trials": 2, "epochs": 10, "hidden": [[], [8]], "embedding": 0}},
}


def make_oscillating_frame(row_count=260):
    """Return rows whose target oscillates in each constrained column, so that an unconstrained fit violates all."""
    rng = np.random.default_rng(0)
    size, width, latitude, longitude = rng.uniform(0, 6, (4, row_count))
    points, days = rng.integers(0, 6, row_count), rng.integers(0, 900, row_count)
    signal = 0.3 * size + np.sin(2 * size) * width / 3 + points % 2 + np.sin(days / 58) + np.cos(latitude)
    frame = pd.DataFrame({"size": size, "width": width, "latitude": latitude, "longitude": longitude})
    return frame.assign(
        size=frame["size"].mask(rng.random(row_count) < 0.05),
        depth=width + rng.normal(0, 0.3, row_count),
        points=points,
        built=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        model=[f"series {number}" for number in rng.integers(0, 40, row_count)],
        years=rng.uniform(0.5, 2, row_count),
        y=np.exp(signal / 2 + rng.normal(0, 0.1, row_count)),
    )


def train_candidates(directory, **settings):
    data, settings = load_table(directory, make_oscillating_frame(), **{**SETTINGS, **settings})
    return train(build_training_set(data), settings.modeling)


def sweep_column(values, name, rng, row_count=6):
    """Return `row_count` random rows, each repeated over ascending values of `name` that extend far past its range."""
    fractions = np.sort(np.r_[rng.uniform(-0.2, 1.2, 30), rng.normal(0, 20, 10)])
    low, high = np.nanmin(values[name]), np.nanmax(values[name])
    grid = np.sort(np.r_[low + fractions * (high - low), rng.choice(values[name][pd.notna(values[name])], 10)])
    rows = {key: rng.choice(column, row_count) for key, column in values.items()}
    rows["width"] = rows["width"] * rng.choice([1, 1, -1, 50], row_count)
    return take_rows(rows, np.repeat(np.arange(row_count), len(grid))) | {name: np.tile(grid, row_count)}, row_count


def find_violated_columns(predict, values, seed):
    rng, violated = np.random.default_rng(seed), []
    for name, direction in MONOTONE.items():
        rows, row_count = sweep_column(values, name, rng)
        predictions = predict(rows).reshape(row_count, -1) * (1 if direction == "increasing" else -1)
        if not (np.diff(predictions) >= -1e-13 * np.abs(predictions[:, 1:])).all():
            violated.append(name)
    return violated


@pytest.fixture(scope="module", params=CASES)
def trained(request, tmp_path_factory):
    return train_candidates(tmp_path_factory.mktemp("monotone"), **CASES[request.param])


def test_every_family_is_monotone_at_random_inputs(trained):
    prepared = trained.prepared
    features, values = prepared.data.features, prepared.data.training_set.values
    for name, candidate in trained.candidates.items():
        parts = candidate.parts or fit_candidate(candidate, prepared, Resources()).parts
        for seed in range(3):
            predict = lambda rows: predict_components(parts, features.encode(rows))  # noqa: B023, E731
            assert find_violated_columns(predict, values, seed) == [], name
    assert set(trained.candidates) == {*BASELINES, "sklearn", "torch", "blend"}


def test_sweep_detects_violations_of_an_unconstrained_model(tmp_path):
    trained = train_candidates(tmp_path, monotone={}, families="sklearn", baselines="boosting")
    values = trained.prepared.data.training_set.values
    assert find_violated_columns(trained.build_model("sklearn").predict_values, values, 0) == list(MONOTONE)


@pytest.mark.usefixtures("without_error_model")
def test_refitted_model_is_monotone(tmp_path):
    settings = {**SETTINGS, "baselines": ["boosting"], "families": ["sklearn", "torch", "blend"], "split": "hash"}
    run = PipelineRun(tmp_path, make_oscillating_frame(), **settings)

    @hypothesis.settings(max_examples=9)
    @given(st.integers(0, 2**32), st.sampled_from(list(run.served)))
    def check_family(seed, family):
        assert find_violated_columns(run.served[family].model.predict_values, run.data.values, seed) == []

    check_family()


def test_constrained_boosting_fits_a_quantile_as_well_as_free_boosting(tmp_path):
    scores = []
    for monotone in ({}, {"size": "increasing"}):
        data, settings = load_table(tmp_path, make_linear_frame(1000), metric="quantile", monotone=monotone, **FAST)
        prepared = encode_training_set(build_training_set(data), settings.modeling)
        scores.append(prepared.out_of_fold.targets.score(BOOSTING.cross_validate(prepared, Resources()).predictions))
    assert scores[1] < 1.1 * scores[0]


def test_lineage_lists_exactly_the_columns_that_change_each_feature(tmp_path):
    settings = {**CASES["derived"], "monotone": {}, "families": "sklearn", "baselines": "ridge", "squares": "width"}
    data = train_candidates(tmp_path, **settings).prepared.data
    features, values = data.features, data.training_set.values
    assert len(features.blocks) == len(set(get_args(FeatureKind)) - {"lags"})  # Lags need a time axis.
    original, changed_by = features.encode(values).numbers, [set() for _ in features.all_names]
    for column in features.columns:
        changed = features.encode(values | {column.name: np.roll(values[column.name], 1)}).numbers != original
        for index in np.flatnonzero(changed.any(axis=0)):
            changed_by[index].add(column.name)
    assert get_lineage(features) == changed_by


def test_lineage_does_not_depend_on_column_names(tmp_path):
    frame = make_linear_frame().assign(**{"kind = A": lambda rows: rows["size"] ** 3})
    data, settings = load_table(tmp_path, frame)
    features = encode_training_set(build_training_set(data), settings.modeling).data.features
    assert get_design_sources(features) == ["size", "kind = A", "kind", "kind"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone": {"sise": "increasing"}}, "sise"),
        ({"monotone": {"kind": "increasing"}}, "'kind' is a category column"),
        ({"monotone": {"y": "increasing"}}, "names the target"),
        ({"monotone": {"size": "increasing", "SIZE": "decreasing"}}, "both increasing and decreasing"),
        ({"monotone": {"size": "increasing"}, "squares": "size"}, "both `squares` and `monotone`"),
    ],
)
def test_invalid_constraint_is_rejected(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        PipelineRun(tmp_path, make_linear_frame(), **settings)


@pytest.mark.usefixtures("without_error_model")
def test_custom_estimator_is_compared_but_not_registered(tmp_path):
    estimators = {"ols": {"import": "sklearn.linear_model.LinearRegression"}}
    run = PipelineRun(tmp_path, make_linear_frame(), estimators=estimators, monotone={"size": "decreasing"}, **FAST)
    assert run.metrics["ols"]["test_rmse"] < run.metrics["sklearn"]["test_rmse"] / 2
    assert list(run.served) == ["sklearn"]
    assert "'ols' cannot guarantee `monotone`" in run.evaluation.warnings[0]


@pytest.mark.usefixtures("without_error_model")
def test_champion_competes_only_if_it_has_the_constraints(tmp_path):
    frame, settings = make_linear_frame(400, slope=0.5), {"monotone": {"size": "decreasing"}, **FAST}
    constrained = PipelineRun(tmp_path, frame, PipelineRun(tmp_path, frame, **FAST).saved, **settings)
    assert constrained.decision.promoted
    assert constrained.decision.reason.startswith("The champion is not constrained to be decreasing in 'size'")
    assert not PipelineRun(tmp_path, frame, constrained.saved, **settings).decision.promoted


@pytest.mark.usefixtures("without_error_model")
def test_gate_warns_if_an_unconstrained_champion_stays(tmp_path):
    frame = make_linear_frame().drop(columns="kind")
    champion = PipelineRun(tmp_path, frame, **FAST).saved
    decision = PipelineRun(tmp_path, frame, champion, monotone={"size": "decreasing"}, **FAST).decision
    assert not decision.promoted
    assert "still served, is not constrained" in decision.warnings[-1]
