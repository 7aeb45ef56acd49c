import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

from factories import load_table
from pipeline.data.schema import take_rows
from pipeline.data.split import split_rows
from pipeline.model.derived.ngrams import hash_ngrams
from pipeline.model.derived.strings import extract_numbers
from pipeline.model.model import Model
from pipeline.model.serialization import load_stored_object, save_stored_object
from pipeline.preprocessing.derived.arithmetic import CombinationsSpec
from pipeline.preprocessing.derived.metric_learning import learn_weights
from pipeline.preprocessing.derived.selection import refit_derived_features
from pipeline.preprocessing.prepared import encode_training_set
from pipeline.training import stages
from pipeline.training.candidates import assemble_model
from pipeline.utils.execution import Resources
from pipeline.utils.winsorize import winsorize

KINDS = ("string_numbers", "ratios", "components", "ngrams", "neighbours", "coordinates")
ALL_ENABLED = dict.fromkeys(KINDS, True)
FAST_SETTINGS = {
    "preset": "fast",
    "outliers": "none",
    "target_transform": "none",
    "families": "sklearn",
    "test_size": 0,
}


def enable_only(kind):
    return {name: name == kind for name in KINDS}


def make_housing_frame(rows=400, seed=0):
    """Return a frame from which every kind of feature can be derived."""
    random = np.random.default_rng(seed)
    area, lat, lon = random.uniform(20, 90, rows), random.uniform(50, 51, rows), random.uniform(4, 5, rows)
    grade, floor = random.integers(2, size=rows), random.integers(1, 30, rows)
    y = area / 20 + np.sin(9 * lat) * np.cos(9 * lon) + grade + floor / 20 + random.normal(0, 0.1, rows)
    kind = [f"{('basic', 'deluxe')[g]}-f{f}" for g, f in zip(grade, floor, strict=True)]
    plot = area + random.uniform(0, 20, rows)
    return pd.DataFrame({"area": area, "plot": plot, "lat": lat, "lon": lon, "kind": kind, "y": y})


def load_training_set(directory, frame, **settings):
    data, settings = load_table(directory, frame, **{**FAST_SETTINGS, **settings})
    return split_rows(data, settings).train, settings.modeling


def fit_derived_features(training_set, settings):
    return stages.transform_target_and_features(encode_training_set(training_set, settings), Resources())


def refit_features(training_set, prepared):
    """Fit the feature specs of `prepared` on `training_set`, for each fold as well as for the final fit."""
    encoded = encode_training_set(training_set, prepared.settings)
    return refit_derived_features(replace(encoded, choices=prepared.choices))


def replace_targets(training_set, y):
    return replace(training_set, values={**training_set.values, "y": y})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"derived_features": ALL_ENABLED, "families": ["sklearn", "blend"], "search": {"epochs": 3}}
    return stages.train(*load_training_set(tmp_path_factory.mktemp("housing"), make_housing_frame(), **settings))


@given(st.lists(st.text("ab c1é", max_size=12), min_size=1, max_size=5))
def test_hashed_ngram_overlaps_match_scikit_learn(texts):
    words = CountVectorizer(ngram_range=(1, 2), token_pattern=r"\w+").build_analyzer()
    expected = [
        {*(("word", word) for word in words(t)), *(f" {t} "[i : i + n] for n in (3, 4) for i in range(len(t) + 3 - n))}
        for t in texts
    ]
    owners, hashes = hash_ngrams(texts, characters=True)
    actual = [set(hashes[owners == index]) for index in range(len(texts))]
    assert [[len(a & b) for a in actual] for b in actual] == [[len(a & b) for a in expected] for b in expected]


def test_first_two_numbers_are_extracted_from_string():
    actual = extract_numbers(np.array(["i5 2.3GHz 8GB", "x12", "none", None], object))
    np.testing.assert_array_equal(actual, [[5, 2.3], [12, np.nan], [np.nan] * 2, [np.nan] * 2])


def test_metric_learning_downweights_irrelevant_inputs():
    inputs = np.random.default_rng(0).normal(size=(800, 4))
    allowed = np.c_[np.arange(800), np.zeros(800, int)]
    weights = learn_weights(inputs, np.sin(2 * inputs[:, 0]) * inputs[:, 1], None, allowed, np.full(4, 2.0), 100, 0)
    assert weights[:2].min() > 5 * weights[2:].max()


@pytest.mark.slow
def test_every_feature_kind_is_recorded_and_linear_baseline_uses_base_features(trained):
    prepared = trained.prepared
    assert [(trial.name, trial.kept, trial.forced) for trial in prepared.choices.feature_trials] == [
        (k, 1, 1) for k in KINDS
    ]
    assert prepared.data.features.all_names[4:] == [
        name for trial in prepared.choices.feature_trials for name in trial.features
    ]
    assert len(trained.candidates["linear"].parts[0].predictor.coefficients) == len(prepared.data.features.design_names)
    assert trained.get_cv_score("sklearn") < 0.6 * trained.get_cv_score("linear")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["rmse", "mae"])
def test_plain_boosting_ignores_target_based_features(tmp_path, metric):
    settings = {"derived_features": ALL_ENABLED, "baselines": ["plain_boosting"], "metric": metric}
    trained = stages.train(*load_training_set(tmp_path, make_housing_frame(), **settings))
    _, refitted = stages.refit_candidates(trained, trained.prepared.data.training_set, ["sklearn"], Resources())
    rows, count = trained.prepared.data.encoded, trained.prepared.data.features.target_feature_count
    changed = replace(rows, numbers=np.c_[rows.numbers[:, :-count], rows.numbers[::-1, -count:]])
    assert count == sum(len(trial.features) for trial in trained.prepared.choices.feature_trials[3:])
    for (part,) in (trained.candidates["sklearn"].parts, refitted["sklearn"].parts):
        assert np.array_equal(part.predict(rows), part.predict(changed)) and part.predict(rows).std() > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "kinds", "is_expected"), [("rmse", "none", 1), ("mae", "none", 0), ("mae", ALL_ENABLED, 1)]
)
def test_plain_boosting_is_skipped_when_redundant(tmp_path, metric, kinds, is_expected):
    trained = stages.train(
        *load_training_set(tmp_path, make_housing_frame(200), derived_features=kinds, metric=metric, preset="default")
    )
    assert ("plain_boosting" in trained.candidates) == is_expected


def test_fold_features_are_independent_of_validation_targets(trained):
    prepared = trained.prepared
    y = prepared.data.training_set.y.copy()
    validation = prepared.folds.get_validation_rows(1)
    y[validation] = y[validation[::-1]]  # The target's scale is unchanged.
    changed = refit_features(replace_targets(prepared.data.training_set, y), prepared)
    np.testing.assert_allclose(changed.data.derived_by_fold[1], prepared.data.derived_by_fold[1], atol=1e-5)
    assert not np.allclose(changed.data.derived_by_fold[0], prepared.data.derived_by_fold[0], atol=0.1)


@pytest.mark.parametrize("has_time_axis", [False, True])
def test_row_features_are_independent_of_same_group_and_later_targets(trained, has_time_axis):
    rows, order = trained.prepared.data.training_set, np.arange(400)
    rows = replace(rows, times=order // 4.0) if has_time_axis else replace(rows, groups=(order // 40).astype(np.uint64))
    y = rows.y.copy()
    y[360:] = y[360:][::-1]
    before, after = (
        refit_features(each, trained.prepared).data.encoded.numbers for each in (rows, replace_targets(rows, y))
    )
    unchanged = np.isclose(before, after, atol=1e-5).all(axis=1)
    assert unchanged[360:].all() and unchanged[:360].all() == has_time_axis


def test_prediction_is_independent_of_batch_size_and_serialization(trained, tmp_path):
    model, new = trained.build_model("blend"), make_housing_frame(2_500, seed=1).drop(columns="y")
    new.loc[0] = [1e300, -1e300, None, 0, None]
    save_stored_object(model, tmp_path / "model")
    batch, repeated = model.predict(new)["prediction"], load_stored_object(Model, tmp_path / "model")
    assert np.isfinite(batch).all() and repeated.to_bytes() == model.to_bytes()  # Only one of them has scored rows.
    for row in (0, 1, 2_499):
        assert repeated.predict(new.iloc[[row]])["prediction"].item() == pytest.approx(batch[row], rel=1e-12)
    assert model.predict(new.assign(kind="penthouse").iloc[1:2])["warnings"].item() == "unseen category in kind"


@pytest.mark.slow
def test_blend_with_derived_features_is_scored_without_training_libraries(trained, tmp_path):
    model = trained.build_model("blend")
    model = model.model_copy(update={"parts": [*model.parts, *trained.build_model("torch").parts]})
    assert {"trees", "networks"} <= {part.predictor.kind for part in model.parts}
    save_stored_object(model, tmp_path / "model")
    make_housing_frame(3).to_csv(tmp_path / "new.csv")
    script = """
import sys, pathlib, pandas
sys.modules.update(dict.fromkeys(["sklearn", "feature_engine", "threadpoolctl", "torch"]))
import pipeline.serving.batch
from pipeline.model import model, serialization
loaded = serialization.load_stored_object(model.Model, pathlib.Path("model"))
loaded.predict(pandas.read_csv("new.csv"), explain=True).drop(columns="warnings").to_csv("scored.csv", index=False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = model.predict(make_housing_frame(3), explain=True).drop(columns="warnings")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scored.csv"), expected, rtol=1e-9)


def test_refit_keeps_feature_kinds_when_column_becomes_constant(trained):
    rows = trained.prepared.data.training_set.take(np.arange(300))
    rows = replace(rows, values={**rows.values, "plot": np.ones(300)})
    prepared, candidates = stages.refit_candidates(trained, rows, ["blend"], Resources())
    assert (
        prepared.choices.feature_trials == trained.prepared.choices.feature_trials
        and prepared.data.derived_by_fold is None
    )
    assert len(prepared.data.features.blocks) == len(KINDS)
    held_out = take_rows(trained.prepared.data.training_set.values, np.arange(300, 400))
    model = assemble_model(prepared, candidates["blend"], trained.build_model("blend").intervals)
    assert np.std(model.predict_values(held_out) - held_out["y"]) < 0.5 * np.std(held_out["y"])


def test_unseen_category_is_predicted_from_its_ngrams(trained):
    new = make_housing_frame(100, seed=2)
    basic, deluxe = (
        trained.build_model("sklearn").predict(new.assign(kind=category))["prediction"].mean()
        for category in ("basic-f15b", "deluxe-f15b")
    )
    assert deluxe - basic == pytest.approx(1, abs=0.35)


@pytest.mark.slow
def test_derived_features_are_deterministic(trained):
    repeated = fit_derived_features(trained.prepared.data.training_set, trained.prepared.settings)
    assert repeated.data.features.to_bytes() == trained.prepared.data.features.to_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("derived_features", ["auto", ALL_ENABLED])
def test_duplicated_noise_rows_show_no_skill(tmp_path, derived_features):
    frame = pd.concat([make_housing_frame().assign(y=np.random.default_rng(5).normal(size=400))] * 2)
    result = stages.train(*load_training_set(tmp_path, frame, derived_features=derived_features))
    assert result.candidates["sklearn"].cv.composition == {"mean": 1}
    assert min(map(result.get_cv_score, ("ridge", "boosting"))) > 0.99 * result.get_cv_score("mean")


def test_auto_keeps_informative_ratio_unless_disabled(tmp_path):
    a, b, noise = np.random.default_rng(0).lognormal(size=(3, 600))
    frame = pd.DataFrame({"a": a, "b": b, "y": np.tanh(3 * np.log(a / b)) + np.log(noise) / 20})
    trial = fit_derived_features(*load_training_set(tmp_path, frame)).choices.feature_trials[0]
    assert (trial.name, trial.kept, trial.forced) == ("ratios", True, False)
    assert trial.score_with < 0.5 * trial.score_without and {"a / b", "b / a"} & set(trial.features)
    assert fit_derived_features(*load_training_set(tmp_path, frame, derived_features="none")).data.encoded.derived == 0
    disabled = fit_derived_features(*load_training_set(tmp_path, frame, derived_features={"ratios": False}))
    assert "ratios" not in [trial.name for trial in disabled.choices.feature_trials]


def test_difference_of_two_dates_is_derived(tmp_path):
    start, length = np.random.default_rng(0).integers([[2_000], [30]], size=(2, 300))
    dates = {name: pd.to_datetime(days, unit="D") for name, days in {"start": start, "end": start + length}.items()}
    prepared = fit_derived_features(
        *load_training_set(tmp_path, pd.DataFrame({**dates, "y": length}), derived_features=enable_only("ratios"))
    )
    column = prepared.data.encoded.numbers[:, prepared.data.features.all_names.index("start (trend) - end (trend)")]
    np.testing.assert_array_equal(column, -length)


@pytest.mark.slow
def test_neighbor_features_use_sample_weights_and_requested_quantile(tmp_path):
    frame = make_housing_frame().assign(y=np.arange(400) % 2 * 10.0)
    rows, settings = load_training_set(
        tmp_path, frame, derived_features=enable_only("coordinates"), metric="quantile", quantile=0.99
    )
    unweighted, weighted = (
        fit_derived_features(replace(rows, weights=w), settings) for w in (None, 1 + 99 * (rows.y > 0))
    )
    means, quantiles = (unweighted.scale.inverse(unweighted.data.encoded.numbers[:, column]) for column in (-4, -1))
    assert means.mean() == pytest.approx(5, abs=0.5) and np.median(quantiles) == pytest.approx(10)
    assert weighted.scale.inverse(weighted.data.encoded.numbers[:, -4]).mean() > 9.5


@pytest.mark.slow
def test_noise_columns_of_wide_table_are_detected(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 60))).add_prefix("x")
    frame["y"] = frame.x0 + frame.x1**2
    prepared = fit_derived_features(*load_training_set(tmp_path, frame, families="torch", derived_features="none"))
    assert prepared.choices.noise_columns == {f"x{index}" for index in range(2, 60)}


def test_rescored_training_row_does_not_leak_its_target(tmp_path):
    noisy = make_housing_frame(800).assign(y=lambda frame: frame["y"] + np.random.default_rng(1).normal(size=800))
    prepared = fit_derived_features(*load_training_set(tmp_path, noisy, derived_features=enable_only("coordinates")))
    values = prepared.data.training_set.values
    for shift in (0, 1e-5):
        repeated = prepared.data.features.encode({**values, "lat": values["lat"] + shift}).numbers
        for column in (-4, -2):  # the closest targets, and the mean residual
            rescored, learned = (
                np.corrcoef(numbers[:, column], values["y"])[0, 1]
                for numbers in (repeated, prepared.data.encoded.numbers)
            )
            assert rescored == pytest.approx(learned, abs=0.05)


def test_rows_with_equal_coordinates_remain_neighbors(tmp_path):
    first = make_housing_frame(200)
    # The targets differ slightly, because rows with equal targets would be near-copies, which are not neighbours.
    second = make_housing_frame(200, seed=1).assign(lat=first["lat"], lon=first["lon"], y=first["y"] + 0.001)
    frame = pd.concat([first, second])
    prepared = fit_derived_features(*load_training_set(tmp_path, frame, derived_features=enable_only("coordinates")))
    closest = prepared.data.features.encode(prepared.data.training_set.values).numbers[:, -4]
    np.testing.assert_allclose(prepared.scale.inverse(closest), prepared.data.training_set.y, atol=0.01)


def test_metric_learning_keeps_initial_weights_when_all_pairs_are_excluded():
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    weights = learn_weights(inputs, inputs[:, 0], None, np.zeros((300, 2), int), np.full(3, 2.0), 300, 0)
    np.testing.assert_allclose(weights, 2.0)


def test_neighbor_features_are_fitted_on_three_periods(tmp_path):
    frame = make_housing_frame(900).assign(year=2020 + np.arange(900) // 300)
    settings = {"time": "year", "test_size": 0.2, "preset": "default", "derived_features": enable_only("neighbours")}
    prepared = fit_derived_features(*load_training_set(tmp_path, frame, **settings))
    assert prepared.data.encoded.derived and np.isfinite(prepared.data.encoded.numbers).all()


@pytest.mark.parametrize("denominator", [0.0, -0.0, 1e-12])
@pytest.mark.parametrize("count", [1, 3])
def test_near_zero_denominators_do_not_widen_ratio_range(tmp_path, denominator, count):
    frame = make_housing_frame()
    frame.loc[: count - 1, "plot"] = denominator
    prepared = encode_training_set(*load_training_set(tmp_path, frame))
    ratios = CombinationsSpec((("ratio", ("area", "plot")),)).fit(prepared).columns[:, 0]
    assert 0.5 < ratios.min() < ratios.max() <= 1
    assert (ratios[prepared.data.training_set.values["plot"] < 1] == ratios.max()).all()


@pytest.mark.slow
@pytest.mark.parametrize("extreme", [1e7, -1e7])
def test_mae_fit_is_robust_to_one_extreme_target(tmp_path, extreme):
    frame, new = make_housing_frame(600), load_training_set(tmp_path, make_housing_frame(seed=1))[0]
    errors, widths, features = [], [], []
    for table in (frame, frame.assign(y=frame["y"].where(frame.index != 5, extreme))):
        result = stages.train(*load_training_set(tmp_path, table, metric="mae", families="blend"))
        model = result.build_model("blend")
        errors.append(np.abs(model.predict_values(new.values) - new.y).mean())
        widths.append(model.intervals.errors.max())
        features.append([trial.name for trial in result.prepared.choices.feature_trials if trial.kept])
    assert features[1] == features[0] and errors[1] < 1.3 * errors[0] and widths[1] < 1.5 * widths[0]


@given(st.integers(0, 1_000), st.integers(20, 500), st.floats(1e4, 1e300), st.sampled_from([-1, 1]))
def test_winsorize_clips_only_extreme_value(seed, count, size, sign):
    normal_values = np.random.default_rng(seed).normal(size=count)
    np.testing.assert_array_equal(
        winsorize(np.r_[normal_values, sign * size]),
        np.r_[normal_values, normal_values.max() if sign > 0 else normal_values.min()],
    )
