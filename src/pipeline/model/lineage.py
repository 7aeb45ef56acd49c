"""Feature lineage: the input columns that each fitted feature reads when a row is scored."""

from collections.abc import Iterable
from typing import assert_never

import numpy as np

from pipeline.model.derived.arithmetic import Combinations, Components
from pipeline.model.derived.neighbors import Neighbors
from pipeline.model.derived.recent_means import RecentMeans
from pipeline.model.derived.strings import NgramModel, StringNumbers
from pipeline.model.features import Features, FeatureTransformer

type Sources = frozenset[str]

_DTYPES = {"number": float, "date": "datetime64[us]"}


def get_base_sources(features: Features) -> list[str]:
    """Return the input column of each numeric base feature, in the order of `features.names`."""
    sources = []
    for column in features.columns:
        derivation = features.derivation.model_copy(update={"columns": (column,)})
        sources += [
            column.name for _ in derivation.derive({column.name: np.empty(0, _DTYPES.get(column.role, object))})
        ]
    return [sources[index] for index in features.kept]


def get_design_sources(features: Features) -> list[str]:
    """Return the input column of each entry of `features.design_names`."""
    one_hot = [name for name, levels in features.levels.items() for _ in levels.frequent[: features.one_hot_levels]]
    return get_base_sources(features) + one_hot


def get_lineage(features: Features) -> list[Sources]:
    """Return the input columns of each numeric feature, in the order of `features.all_names`."""
    lineage = [frozenset([name]) for name in get_base_sources(features)]
    if (encoder := features.series) and encoder.observations:
        base_sources = dict(zip(features.names, get_base_sources(features), strict=True))
        inputs = [*encoder.observations.covariates, *encoder.observations.condition_values]
        sources = [*encoder.index.series_schema.identifying_columns, *(base_sources.get(name, name) for name in inputs)]
        lineage += [frozenset(sources)] * len(encoder.names)
    for transformer in features.blocks:
        lineage += _trace_transformer(transformer, lineage, list(features.levels))
    return lineage


def _trace_transformer(transformer: FeatureTransformer, lineage: list[Sources], categories: list[str]) -> list[Sources]:
    """Return the input columns of each output of `transformer`, given the `lineage` of the preceding features."""

    def merge_sources(indices: Iterable[int]) -> Sources:
        return frozenset().union(*(lineage[index] for index in indices))

    match transformer:
        case StringNumbers():
            return [frozenset([number.column]) for number in transformer.numbers]
        case Combinations():
            return [merge_sources(combination.operands) for combination in transformer.combinations]
        case Components():
            return [merge_sources(transformer.standardiser.columns)] * len(transformer.names)
        case RecentMeans():
            sources = frozenset([transformer.time_column, *(categories[index] for index in transformer.categories)])
            return [sources] * len(transformer.names)
        case NgramModel():
            strings = [frozenset([vocabulary.column]) for vocabulary in transformer.vocabularies]
            return [merge_sources(transformer.standardiser.columns).union(categories, *strings), *strings]
        case Neighbors():
            space = transformer.space
            sources = merge_sources(space.standardiser.columns).union(categories[index] for index in space.categories)
            return [sources] * len(transformer.names)
        case _:
            assert_never(transformer)
