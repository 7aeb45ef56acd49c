"""The coefficients that linear models recover from a synthetic source, with the true ones."""

import numpy as np

from pipeline.io.readers.synthetic import Truth
from pipeline.model.model import predict_components
from pipeline.training.candidates import TrainedCandidates

_MAX_WEIGHTS = 50


def recover_coefficients(trained: TrainedCandidates, truth: Truth) -> dict[str, dict[str, float]]:
    """Return the weights and bias of `truth` and of each linear model, derived from predictions in original units."""
    prepared, search = trained.prepared, trained.search
    if prepared.scale.transform != "none" or prepared.data.encoded.levels or len(truth.weights) > _MAX_WEIGHTS:
        return {}
    linear_candidates = ["linear"]
    is_network_linear = search and not any(trial.shape.hidden or trial.shape.ramps for trial in search.selected)
    if is_network_linear and prepared.settings.search.scaling != "robust" and "torch" in trained.families:
        linear_candidates.append("torch")
    columns = [column.name for column in prepared.data.features.columns]
    # A row for each column at 1 and all others at 0, then a row of zeros.
    unit_rows = prepared.data.features.encode(dict(zip(columns, np.eye(len(columns), len(columns) + 1), strict=True)))
    coefficients = {"true": {f"weight {name}": weight for name, weight in truth.weights.items()} | {"bias": truth.bias}}
    for name in linear_candidates:
        *unit_predictions, bias = predict_components(trained.candidates[name].parts, unit_rows).tolist()
        weights = {f"weight {column}": value - bias for column, value in zip(columns, unit_predictions, strict=True)}
        coefficients[name] = {**weights, "bias": bias}
    return coefficients
