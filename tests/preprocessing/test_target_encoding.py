from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.estimators.trees import build_training_table
from pipeline.model.encoded import Encoded
from pipeline.preprocessing.prepared import Examples
from pipeline.preprocessing.target_encoding import compute_category_means

ROW_COUNT, LEVEL_COUNT = 400, 40


def make_examples(seed, groups, times=None):
    random = np.random.default_rng(seed)
    x = Encoded(np.empty((ROW_COUNT, 0)), random.integers(1, LEVEL_COUNT + 1, (ROW_COUNT, 1)), (LEVEL_COUNT,))
    return Examples(x, random.normal(size=ROW_COUNT), groups.astype(np.uint64), times)


def find_changed_rows(examples, shifted_rows, seed):
    """Return a mask of the rows whose encoding changes when the targets of `shifted_rows` do."""
    shifted = replace(examples, y=examples.y + 100 * shifted_rows)
    return build_training_table(examples, seed)[0][:, 0] != build_training_table(shifted, seed)[0][:, 0]


def test_category_means_are_weighted_centered_and_shrunk():
    means = compute_category_means(np.array([0, 0, 1]), np.array([0.0, 2.0, 7.0]), 2, 3, np.array([1.0, 1.0, 2.0]))
    assert means.tolist() == pytest.approx([-1.5, 1.5, 0])


@pytest.mark.slow
@given(st.integers(0, 1_000), st.integers(0, 19))
def test_tree_encoding_is_independent_of_targets_in_same_group(seed, group):
    groups = np.arange(ROW_COUNT) % 20
    is_changed = find_changed_rows(make_examples(seed, groups), groups == group, seed)
    assert not is_changed[groups == group].any()
    assert is_changed.any()


@given(st.integers(0, 1_000), st.integers(0, 80))
def test_tree_encoding_is_independent_of_targets_in_same_time_block(seed, time):
    times = np.arange(ROW_COUNT) // 4.0
    is_changed = find_changed_rows(make_examples(seed, np.arange(ROW_COUNT), times), times == time, seed)
    assert not is_changed[times == time].any()
    assert not (is_changed[times == time - 1].any() and is_changed[times == time + 1].any())
    assert is_changed.any()


def test_tree_encoding_of_single_group_is_zero():
    table, _ = build_training_table(make_examples(0, np.zeros(ROW_COUNT)), 0)
    assert not table.any()
