"""Least squares and ridge regression, by scikit-learn."""

import warnings
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge, TweedieRegressor

from pipeline.data.training_set import subsample
from pipeline.estimators.cross_validation import CrossValidatedFamily, FitData, FitRequest
from pipeline.metrics.definitions import Loss, Weights
from pipeline.model.encoded import Encoded
from pipeline.model.predictors import Linear, Predictor
from pipeline.preprocessing.prepared import Examples

_MIN_UNSEEN_ROWS = 10
_MAX_CELLS = 8_000_000  # More rows barely change a linear fit.
_MIN_ROWS_PER_COLUMN = 20
_RIDGE_PENALTIES = np.logspace(-1, 4, 6)
_POISSON_PENALTY = 10.0  # near the median of `_RIDGE_PENALTIES`; a Poisson fit has no cheap way to choose one


def fit_linear(train: Examples, loss: Loss, penalized: bool) -> Linear:
    """Return a linear model of `train`. A pinball `loss` uses least squares; bias correction shifts it afterward."""
    width, numeric_count = train.x.width + train.x.derived, train.x.numbers.shape[1]
    train = train.take(subsample(max(_MAX_CELLS // width, _MIN_ROWS_PER_COLUMN * width), np.arange(len(train))))
    train = train.winsorize_target(loss)
    design = train.x.to_design_matrix(derived=True)
    center, scale = design.mean(axis=0), design.std(axis=0)
    scale[numeric_count:] = 0.5  # Scaling a rare level up would exempt it from the penalty.
    scale[np.ptp(design, axis=0) == 0] = np.inf
    design = (design - center) / scale
    if loss.kind == "poisson" and train.y.any():
        alpha = _POISSON_PENALTY * penalized / len(train)
        model = PoissonRegressor(alpha=alpha) if loss.power == 1 else TweedieRegressor(power=loss.power, alpha=alpha)
    else:
        model = Ridge(select_ridge_penalty(design, train.y, train.weights)) if penalized else LinearRegression()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The CV score shows a poor fit.
        model.fit(design, train.y, sample_weight=train.weights)
        # Backward elimination: each round zeroes the column whose coefficient violates its constraint most.
        while train.directions is not None and (signed := train.directions * model.coef_[:numeric_count]).min() < 0:
            design[:, signed.argmin()], scale[signed.argmin()] = 0, np.inf
            model.fit(design, train.y, sample_weight=train.weights)
            model.coef_[np.isinf(scale)] = 0
    coefficients = model.coef_ / scale
    return _center_level_effects(coefficients, model.intercept_ - center @ coefficients, center, train.x)


def select_ridge_penalty(design: np.ndarray, y: np.ndarray, weights: Weights) -> float:
    """Return the penalty with the lowest leave-one-out error, as `RidgeCV` does but with fewer matrix products."""
    weights = np.ones(len(y)) if weights is None else weights
    fractions, root_weights = weights / weights.sum(), np.sqrt(weights)
    design, y = (design - fractions @ design) * root_weights[:, None], (y - fractions @ y) * root_weights
    is_wide = design.shape[1] > len(y)
    variances, axes = np.linalg.eigh(design @ design.T if is_wide else design.T @ design)
    variances = variances.clip(min=0)
    components = axes * np.sqrt(variances) if is_wide else design @ axes
    shrinkage = 1 / (variances[:, None] + _RIDGE_PENALTIES)
    residuals = y[:, None] - components @ (shrinkage * (y @ components)[:, None])
    leverages = np.square(components, out=components) @ shrinkage + fractions[:, None]
    return _RIDGE_PENALTIES[np.square(residuals / np.maximum(1 - leverages, 1e-12)).sum(axis=0).argmin()]


def _center_level_effects(coefficients: np.ndarray, intercept: float, frequencies: np.ndarray, x: Encoded) -> Linear:
    """Return a model that gives an unseen category the mean effect, if few rows lie outside the one-hot levels."""
    start = x.numbers.shape[1]
    for count in x.one_hot_widths:
        levels, start = slice(start, start + count), start + count
        if count and (1 - frequencies[levels].sum()) * len(x) < _MIN_UNSEEN_ROWS:
            average = frequencies[levels] @ coefficients[levels]
            coefficients[levels] = np.where(frequencies[levels] > 0, coefficients[levels] - average, 0)
            intercept += average
    return Linear(coefficients=coefficients, intercept=intercept, derived=x.derived > 0)


def _fit_predictors(request: FitRequest, penalized: bool) -> list[Predictor]:
    return [fit_linear(request.train, request.loss, penalized)]


LEAST_SQUARES = CrossValidatedFamily(
    partial(_fit_predictors, penalized=False), cost=1.0, get_fit_data=FitData.from_base_features
)
RIDGE = CrossValidatedFamily(partial(_fit_predictors, penalized=True), cost=1.0)
