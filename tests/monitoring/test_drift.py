import numpy as np
import pandas as pd
import pytest

from factories import make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.monitoring.drift import PredictionLog, measure_drift


def make_mixed_frame(row_count, seed):
    random = np.random.default_rng(seed + 1000)
    return make_linear_frame(row_count, seed).assign(
        normal=random.normal(size=row_count),
        skewed=random.lognormal(size=row_count),
        count=random.poisson(1, row_count),
        town=[f"t{town}" for town in random.integers(30, size=row_count)],
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(99, size=row_count), "D"),
    )


@pytest.fixture(scope="module")
def measure_frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drift")
    saved = train_saved_model(directory, make_mixed_frame(1500, 0))

    return lambda frame: measure_frame_drift(directory, saved, frame)


@pytest.mark.slow
def test_samples_from_training_distribution_have_no_drift(measure_frame):
    sizes = np.geomspace(200, 100_000, 20).astype(int)
    assert [measure_frame(make_mixed_frame(rows, seed)).any_drift for seed, rows in enumerate(sizes, start=1)] == [
        False
    ] * 20


@pytest.mark.parametrize("rows", [200, 20_000])
@pytest.mark.parametrize("name", ["size", "normal", "skewed", "count"])
@pytest.mark.parametrize("sign", [1, -1])
def test_shift_of_one_standard_deviation_is_detected(measure_frame, rows, name, sign):
    frame = make_mixed_frame(rows, 1)
    frame[name] = frame[name] + sign * frame[name].std()
    assert measure_frame(frame).drifted == [name]


def test_later_dates_are_not_reported_as_drift(measure_frame):
    assert measure_frame(make_mixed_frame(1000, 1).assign(day=pd.Timestamp("2024-05-01"))).drifted == []


def test_new_categories_and_missing_values_are_detected_as_drift(measure_frame):
    frame = make_mixed_frame(1000, 1)
    frame.loc[:400, ["town", "normal"]] = ["elsewhere", None]
    assert measure_frame(frame).drifted == ["normal", "town"]


def test_target_shift_is_reported_as_degradation_without_drift(measure_frame):
    frame = make_mixed_frame(2000, 1)
    drift = measure_frame(frame.assign(y=frame.y + 3))
    assert drift.degraded and not drift.any_drift and drift.verdict.startswith("Degraded")
    assert drift.errors.rmse == pytest.approx(3.04, abs=0.1) and drift.errors.coverage < 0.01 and drift.test_rmse < 0.6
    assert measure_frame(frame.drop(columns="y")).errors.rmse is None
    assert not any(
        measure_frame(make_mixed_frame(rows, rows)).degraded for rows in (20, 30, 50, 100, 300, 1000, 20_000)
    )


def test_training_rows_are_excluded_from_error_metrics(measure_frame):
    drift = measure_frame(
        pd.concat([make_mixed_frame(1500, 0), make_mixed_frame(40, 1).assign(y=lambda frame: frame.y + 3)])
    )
    assert drift.degraded and drift.errors.rows == 40 and "1,500 rows with a target are not evaluated" in drift.verdict


def measure_frame_drift(directory, saved, frame, log=None):
    frame.to_parquet(directory / "new.parquet")
    return measure_drift(saved, directory / "new.parquet", ReadOptions(), log)


def test_scored_file_is_evaluated_per_model_version(tmp_path):
    biased, unbiased = (train_saved_model(tmp_path, make_linear_frame(slope=slope)) for slope in (4, 3))
    rows = make_linear_frame(200, seed=1)
    predictions = [
        each.model.predict(rows).assign(model_version=number) for number, each in ((1, biased), (2, unbiased))
    ]
    frame = rows.join(pd.concat([predictions[0][:100], predictions[1][100:]]))
    drift = measure_frame_drift(
        tmp_path, unbiased, frame, PredictionLog("table", {1: biased.record, 2: unbiased.record}.get)
    )
    assert [(each.version, each.sums.rows, each.degraded) for each in drift.performances] == [
        (1, 100, True),
        (2, 100, False),
    ]


def test_versions_with_few_rows_are_pooled(tmp_path):
    saved, rows = train_saved_model(tmp_path, make_linear_frame()), make_linear_frame(seed=1)
    scored = rows.join(saved.model.predict(rows)).assign(model_version=rows.index // 10 + 1)
    log = PredictionLog("table", lambda _: saved.record)
    degraded = [measure_frame_drift(tmp_path, saved, scored.assign(y=rows.y + bias), log).degraded for bias in (0, 5)]
    assert degraded == [False, True]


@pytest.mark.slow
def test_new_rows_are_evaluated_when_features_have_low_cardinality(tmp_path):
    old, new = (
        make_linear_frame(2000, seed)
        .assign(y=lambda frame: frame["size"] // 3 + (frame.kind == "B"))
        .drop(columns="size")
        for seed in (0, 1)
    )
    assert measure_frame_drift(tmp_path, train_saved_model(tmp_path, old), new).errors.rows == 2000


def test_evaluation_uses_model_metric_and_weights(tmp_path):
    saved = train_saved_model(tmp_path, make_linear_frame().assign(w=2), metric="mae", weight="w")
    frame = make_linear_frame(200, seed=1).assign(w=[0, 1] * 100, y=lambda frame: frame.y + 50 * (frame.w == 0))
    drift = measure_frame_drift(tmp_path, saved, frame)
    assert not drift.degraded and "MAE is 0." in drift.verdict and drift.errors.rows == 100


@pytest.mark.slow
def test_categories_are_compared_after_model_encoding(tmp_path):
    def make_town_frame(seed, towns, kinds):
        return make_linear_frame(4000, seed).replace(kinds).assign(town=[f"{towns}{row % 1000}" for row in range(4000)])

    saved = train_saved_model(tmp_path, make_town_frame(0, "old", {"A": "AA", "B": "Aa"}))
    assert not measure_frame_drift(tmp_path, saved, make_town_frame(1, "OLD", {"A": "AA", "B": "Aa"})).any_drift
    drift = measure_frame_drift(tmp_path, saved, make_town_frame(1, "new", {"A": "AA", "B": "AA"}))
    assert drift.drifted == ["kind", "town"] and "New categories in town: 'new" in drift.verdict


def test_float32_cast_is_not_reported_as_drift(tmp_path):
    frame = make_linear_frame(600).assign(rate=[0.1, 0.2, 0.3] * 200)
    assert not measure_frame_drift(
        tmp_path, train_saved_model(tmp_path, frame), frame.astype({"rate": "float32"})
    ).any_drift


def test_drift_is_detected_for_model_with_group_split(tmp_path):
    saved = train_saved_model(tmp_path, make_linear_frame(1000).assign(shop=np.arange(1000) % 20), group="shop")
    make_linear_frame(seed=1).assign(size=lambda frame: frame["size"] + frame["size"].std()).to_csv(
        tmp_path / "new.csv"
    )
    assert measure_drift(saved, tmp_path / "new.csv", ReadOptions()).drifted == ["size"]
