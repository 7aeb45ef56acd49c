import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factories import PipelineRun, load_table
from pipeline.data.folds import make_folds
from pipeline.data.row_keys import build_training_set
from pipeline.data.split import split_rows


def make_noise_frame(row_count=300, feature_count=5, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(10, 3, (row_count, feature_count))).add_prefix("x")
    return frame.assign(kind=rng.choice(["A", "B"], row_count), y=rng.normal(size=row_count))


def add_jitter(frame, size=0.001, seed=1, jitters_target=False):
    columns = frame.filter(regex="^[xy]" if jitters_target else "^x").columns
    noise = np.random.default_rng(seed).normal(0, size, frame[columns].shape)
    return frame.assign(**frame[columns] * (1 + noise))


def repeat_rows(frame, count=3):
    return pd.concat([frame] * count)


def add_batch_column(frame):
    return frame.assign(batch=frame.groupby(level=0).cumcount())


COPY_VARIANTS = {
    "jitter": lambda base: add_jitter(repeat_rows(base)),
    "larger jitter": lambda base: add_jitter(repeat_rows(base), 0.004),
    "jittered target": lambda base: add_jitter(repeat_rows(base), jitters_target=True),
    "remeasured target": lambda base: add_jitter(repeat_rows(base)).assign(y=lambda f: f.y + np.sin(np.arange(len(f)))),
    "jittered year": lambda base: add_jitter(repeat_rows(base.assign(x0=2000 + base.x0.round()))),
    "two features": lambda base: add_jitter(repeat_rows(base[["x0", "x1", "y"]])),
    "missing values": lambda base: add_jitter(repeat_rows(base.assign(x0=base.x0.mask(base.x1 > 11)))),
    "many copies": lambda base: add_jitter(repeat_rows(base.head(100), 25)),
    "few copies": lambda base: pd.concat([base, add_jitter(base.head(40))]),
    "batch number": lambda base: add_batch_column(repeat_rows(base)),
    "batch name": lambda base: add_batch_column(repeat_rows(base)).assign(batch=lambda f: "b" + f.batch.astype(str)),
    "two batch columns": lambda base: add_batch_column(repeat_rows(base)).assign(
        loaded=lambda f: np.sin(np.arange(len(f)))
    ),
    "batch and jitter": lambda base: add_jitter(add_batch_column(repeat_rows(base))),
    "coarse features": lambda base: add_batch_column(repeat_rows(base[["kind", "y"]].join(base[["x0", "x1"]] // 3))),
}


def count_shared_source_rows(frame, first_rows, second_rows):
    return len(set(frame.index[first_rows]) & set(frame.index[second_rows]))


@pytest.mark.parametrize("variant", COPY_VARIANTS)
def test_near_copies_share_split_partition_and_fold(tmp_path, variant):
    frame = COPY_VARIANTS[variant](make_noise_frame())
    split = split_rows(*load_table(tmp_path, frame))
    assert count_shared_source_rows(frame, split.train_rows, split.test_rows) == 0
    assert len(split.test_rows) / len(frame) == pytest.approx(0.2, abs=0.1)
    for fit_rows, validation_rows in make_folds(split.train, 4, 0).get_splits():
        assert count_shared_source_rows(frame.iloc[split.train_rows], fit_rows, validation_rows) == 0
    assert len(np.unique(split.all_data.groups)) >= 0.95 * frame.index.nunique()


@pytest.mark.parametrize("options", [{"split": "order"}, {"id": "key"}])
def test_near_copies_share_partition_with_order_split_or_id(tmp_path, options):
    frame = COPY_VARIANTS["jitter"](make_noise_frame()).assign(key=lambda f: [f"k{row}" for row in range(len(f))])
    split = split_rows(*load_table(tmp_path, frame, **options))
    assert len(split.test_rows) > 100
    assert count_shared_source_rows(frame, split.train_rows, split.test_rows) == 0


@pytest.mark.parametrize("variant", ["jitter", "batch number"])
def test_groups_match_source_rows_in_table_larger_than_sample(tmp_path, variant):
    frame = COPY_VARIANTS[variant](make_noise_frame(5_000))
    groups = build_training_set(load_table(tmp_path, frame)[0]).groups
    assert (pd.Series(groups).groupby(frame.index).nunique() == 1).all()
    assert len(np.unique(groups)) >= 4_990


def make_distinct_frames():
    rng = np.random.default_rng(0)
    design = pd.DataFrame(itertools.product(range(12), range(12), range(5)), columns=["a", "b", "c"])
    x = rng.uniform(size=3_000)
    patients = repeat_rows(make_noise_frame())
    return {
        "noise": make_noise_frame(3_000, 2),
        "factorial design": design.assign(y=design.a + np.sqrt(2) * design.b + np.pi * design.c),
        "lookup table with an irrelevant column": design.assign(y=design.a + np.sqrt(2) * design.b),
        "noise-free curve": pd.DataFrame({"a": x, "b": x**2, "y": 3 * x}),
        "mostly zero target": design.assign(y=rng.exponential(size=720) * (rng.random(720) < 0.1)),
        "repeated measurements": add_batch_column(patients).assign(y=lambda f: f.y + f.batch),
    }


@pytest.mark.parametrize("name", make_distinct_frames())
def test_distinct_rows_are_not_clustered(tmp_path, name):
    split = split_rows(*load_table(tmp_path, make_distinct_frames()[name]))
    assert (split.all_data.groups == split.ids).all()


@pytest.mark.slow
@settings(max_examples=3)
@given(st.integers(0, 1000))
def test_split_is_invariant_to_row_and_column_order(tmp_path, seed):
    frame = COPY_VARIANTS["batch and jitter"](make_noise_frame(800, seed=seed))
    shuffled = frame.sample(frac=1, random_state=seed).iloc[:, ::-1]
    first, second = (
        set(table.index[split_rows(*load_table(tmp_path, table)).test_rows]) for table in (frame, shuffled)
    )
    assert first == second


def test_new_near_copies_inherit_partition_of_earlier_row(tmp_path):
    frame = make_noise_frame()
    split = split_rows(*load_table(tmp_path, frame))
    expected = set(frame.index[split.test_rows])
    for seed in (1, 2):
        frame = pd.concat([add_jitter(make_noise_frame(), seed=seed), frame])
        split = split_rows(*load_table(tmp_path, frame), [split.key], None, (split.ids, split.ids[split.test_rows]))
        assert set(frame.index[split.test_rows]) == expected


@pytest.mark.slow
def test_gate_excludes_near_copies_of_champion_training_rows(tmp_path, monkeypatch):
    frame = COPY_VARIANTS["jitter"](make_noise_frame().assign(y=lambda f: f.y + f.x0))
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.data.split.cluster_near_copies", lambda data, key, ids, is_anchor: ids)
        champion = PipelineRun(tmp_path, frame).saved
    assert PipelineRun(tmp_path, frame, champion).decision.rows < 10
