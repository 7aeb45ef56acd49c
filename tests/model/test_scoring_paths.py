from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import ExtraTreeRegressor

from pipeline.config.types import Activation
from pipeline.estimators.neural.network import Inputs, initialize_weights, predict
from pipeline.estimators.trees import Nodes, concatenate_trees
from pipeline.model.network import ACTIVATIONS, Scorer
from pipeline.model.network_shape import Shape
from pipeline.model.tree_scoring import BitSlicedTrees, traverse_trees
from pipeline.model.value_blocks import map_value_blocks
from pipeline.utils.threads import map_row_blocks, thread_limit


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from([1, 5, 70]))
def test_bit_slicing_and_traversal_are_bit_identical_and_match_sklearn(seed, depth, tree_count):
    random = np.random.default_rng(seed)
    x, y = random.integers(20, size=(200, 3)).astype(float), random.normal(size=200)
    fitted = [  # Every fourth tree is a single leaf.
        ExtraTreeRegressor(max_depth=depth, random_state=seed + index).fit(x, y if index % 4 < 3 else y * 0 + 1)
        for index in range(tree_count)
    ]
    trees = [estimator.tree_ for estimator in fitted]
    nodes = [
        Nodes(
            t.children_left < 0,
            t.feature,
            t.threshold.round() + 0.0,
            t.children_left,
            t.children_right,
            t.value.ravel(),
        )
        for t in trees
    ]
    forest = concatenate_trees(nodes, [tree.max_depth for tree in trees], 0.0, [])._nodes
    for tree in trees:  # Integer thresholds, so that rows fall exactly on them.
        tree.threshold[:] = tree.threshold.round()
    forest = forest._replace(value=forest.value.astype(float) / 3)  # so that the order of the sum matters
    sums = BitSlicedTrees.from_forest(forest).sum_trees(x)
    assert np.array_equal(sums, traverse_trees(forest, x)) and sums[7] == traverse_trees(forest, x[7:8])
    np.testing.assert_allclose(3 * sums, sum(estimator.predict(x) for estimator in fitted), atol=1e-5)


@given(
    st.builds(
        Shape,
        dense=st.integers(0, 40),
        numbers=st.integers(0, 3),
        ramps=st.sampled_from([0, 1, 3, 32]),
        categories=st.integers(0, 2),
        levels=st.just(7),
        hidden=st.sampled_from([(), (8,), (96, 96), (700, 5, 3)]),
        activation=st.sampled_from(get_args(Activation)),
    )
)
def test_scorer_matches_training_forward_pass_and_is_independent_of_batch(shape):
    generator = torch.Generator().manual_seed(0)
    flat = 2 * torch.stack([initialize_weights(shape, 0.5, generator) for _ in range(3)])
    ranks = (3 * torch.rand(70, shape.numbers, generator=generator) - 1.5).clamp(-1, 1)
    codes = torch.randint(7, (70, shape.categories), generator=generator)
    inputs = Inputs(torch.randn(70, shape.dense, generator=generator), ranks, codes)
    scorer, arrays = Scorer(shape, flat.numpy()), [tensor.numpy() for tensor in inputs]
    outputs = scorer.predict(*arrays)
    np.testing.assert_allclose(outputs, predict(shape, flat, inputs, torch.arange(70).expand(3, -1)), 1e-5, 1e-5)
    for rows in (slice(0, 0), slice(7, 8), slice(5, 66)):
        assert np.array_equal(scorer.predict(*(array[rows] for array in arrays)), outputs[:, rows])


@pytest.mark.parametrize("name", get_args(Activation))
def test_activation_matches_torch_within_float32_rounding(name):
    magnitudes = np.concatenate([np.linspace(0, 12, 5_000), np.logspace(-30, 30, 500)], dtype=np.float32)
    values = np.concatenate([magnitudes, -magnitudes])
    expected = getattr(torch.nn.functional, name)(torch.tensor(values, dtype=torch.float64))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(ACTIVATIONS[name](values), expected, rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("row_count", [0, 1, 1_001, 70_001])
def test_map_value_blocks_preserves_rows(row_count):
    values = {"left": np.arange(row_count), "right": np.arange(row_count) ** 2}
    with thread_limit.set(2):
        sums = map_value_blocks(lambda block: block["left"] + block["right"], values)
    assert np.array_equal(sums, values["left"] + values["right"])


@pytest.mark.parametrize("rows", [0, 1, 2_001, 20_000])
def test_map_row_blocks_preserves_row_order(monkeypatch, rows):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert np.array_equal(map_row_blocks(np.square, np.arange(rows)), np.arange(rows) ** 2)
