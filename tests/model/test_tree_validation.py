import numpy as np
import pytest
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

from pipeline.model.estimator_files import from_skops, to_skops
from pipeline.model.tree_validation import validate_trees
from pipeline.utils.serialization import UnreadableError

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=(200, 2)), RANDOM.integers(0, 4, 200)])
Y = X[:, 0] * X[:, 1] + 5 * (X[:, 2] % 2)

# Each entry holds an estimator's factory, and a function that returns one of its fitted trees.
TREE_MODELS = {
    "tree": (DecisionTreeRegressor, lambda model: model),
    "forest": (lambda: ensemble.RandomForestRegressor(2), lambda model: model.estimators_[1]),
    "boosting": (lambda: ensemble.GradientBoostingRegressor(n_estimators=2), lambda model: model.estimators_[1, 0]),
    "adaboost": (lambda: ensemble.AdaBoostRegressor(n_estimators=2), lambda model: model.estimators_[0]),
    "bagging of pipelines": (
        lambda: ensemble.BaggingRegressor(make_pipeline(PolynomialFeatures(), DecisionTreeRegressor()), 2),
        lambda model: model.estimators_[1][-1],
    ),
    "wrapper": (lambda: TransformedTargetRegressor(DecisionTreeRegressor()), lambda model: model.regressor_),
}


def fit_histogram_model():
    return ensemble.HistGradientBoostingRegressor(max_iter=2).fit(X, Y)


def set_root_field(tree, field, value):
    state = tree.__getstate__()
    state["nodes"] = state["nodes"].copy()
    state["nodes"][field][0] = value
    tree.__setstate__(state)


def assert_rejected(model):
    with pytest.raises(UnreadableError, match="invalid tree"):
        from_skops(to_skops(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", TREE_MODELS)
def test_valid_trees_load_and_a_nested_invalid_one_is_rejected(name):
    make_model, get_tree = TREE_MODELS[name]
    model = make_model().fit(X, Y)
    assert np.array_equal(from_skops(to_skops(model)).predict(X), model.predict(X))
    set_root_field(get_tree(model).tree_, "right_child", 10**6)
    assert_rejected(model)


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 0), ("left_child", -5), ("right_child", -1), ("feature", 3), ("feature", -2)]
)
def test_invalid_decision_tree_node_is_rejected(field, value):
    model = DecisionTreeRegressor(max_depth=2).fit(X, Y)
    set_root_field(model.tree_, field, value)
    assert_rejected(model)


def test_tree_that_is_wider_than_its_forest_is_rejected():
    model = ensemble.RandomForestRegressor(2).fit(X[:, :1], Y)
    model.estimators_[0] = DecisionTreeRegressor().fit(X, Y)
    assert_rejected(model)


@pytest.mark.parametrize(
    ("field", "value"), [("left", 0), ("right", 10**6), ("feature_idx", 3), ("feature_idx", -1), ("is_categorical", 1)]
)
def test_invalid_histogram_tree_node_is_rejected(field, value):
    model = fit_histogram_model()
    model._predictors[1][0].nodes[field][0] = value
    assert_rejected(model)


def test_valid_histogram_trees_load():
    model = fit_histogram_model()
    assert np.array_equal(from_skops(to_skops(model)).predict(X), model.predict(X))


def test_categorical_splits_are_validated():
    model = ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=[2]).fit(X, Y)
    validate_trees(model)
    model._predictors[0][0].nodes["bitset_idx"] = 99
    with pytest.raises(UnreadableError, match="bitset index"):
        validate_trees(model)
