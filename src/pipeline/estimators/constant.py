"""The no-skill baseline: the constant prediction that is optimal for the metric."""

import numpy as np

from pipeline.estimators.cross_validation import CrossValidatedFamily, FitData, FitRequest
from pipeline.metrics.definitions import get_configured_metric
from pipeline.model.predictors import Linear, Predictor


def _fit_constant(request: FitRequest) -> list[Predictor]:
    train = request.train
    constant = get_configured_metric(request.settings).compute_best_constant(train.y, train.weights)
    return [Linear(coefficients=np.zeros(train.x.width), intercept=constant)]


MEAN = CrossValidatedFamily(_fit_constant, cost=0.1, get_fit_data=FitData.from_original_units)
