"""The coefficients of the linear baseline, grouped by source column."""

from dataclasses import dataclass

import numpy as np

from pipeline.data.training_set import subsample
from pipeline.model.lineage import get_design_sources
from pipeline.model.predictors import Linear
from pipeline.training.candidates import TrainedCandidates

_MAX_COLUMNS, _MAX_TERMS = 12, 4
_SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class LinearColumn:
    name: str
    effect: float  # the standard deviation, over the rows, of the sum of its terms
    terms: list[tuple[str, float]]  # the largest; empty for a date or text, whose terms are not interpretable


def summarize_linear_model(trained: TrainedCandidates) -> tuple[float, list[LinearColumn]]:
    """Return the intercept, and the columns by descending net effect, in which opposite terms cancel."""
    component, prepared = trained.candidates["linear"].parts[0], trained.prepared
    assert isinstance(component.predictor, Linear)
    coefficients, names = component.predictor.coefficients * component.scale.spread, prepared.data.features.design_names
    sample = prepared.data.encoded.take(subsample(_SAMPLE_ROWS, prepared.data.kept))
    contributions = sample.select_base_features().to_design_matrix() * coefficients
    roles = {column.name: column.role for column in prepared.data.features.columns}
    source_columns, summaries = np.array(get_design_sources(prepared.data.features)), []
    for column in dict.fromkeys(source_columns.tolist()):
        term_indices = np.flatnonzero(source_columns == column)
        largest = term_indices[np.argsort(-contributions[:, term_indices].std(axis=0), kind="stable")][:_MAX_TERMS]
        largest_terms = [
            (names[index].removeprefix(f"{column} = "), coefficients[index])
            for index in largest
            if roles.get(column) not in {"date", "text"}
        ]
        summaries.append(LinearColumn(column, contributions[:, term_indices].sum(axis=1).std(), largest_terms))
    intercept = component.predictor.intercept * component.scale.spread + component.scale.centre
    return intercept, sorted(summaries, key=lambda column: -column.effect)[:_MAX_COLUMNS]
