"""The values from the training table that remain in an export."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.model.derived.neighbors import Neighbors
from pipeline.model.derived.recent_means import RecentMeans
from pipeline.model.derived.strings import NgramModel
from pipeline.model.model import Model
from pipeline.model.predictors import CustomEstimator
from pipeline.serving.loaded_model import LoadedModel


def remove_background(model: LoadedModel) -> LoadedModel:
    """Return `model` without the background rows that explanations need."""
    members = (replace(member, model=member.model.model_copy(update={"background": None})) for member in model.members)
    return replace(model, members=tuple(members))


def describe_raw_values(model: LoadedModel) -> list[str]:
    """Return an entry for each kind of raw value in `model`, with the setting that removes it."""
    return list(dict.fromkeys(entry for member in model.members for entry in _describe_model(member.model)))


def _describe_model(model: Model) -> Iterator[str]:
    blocks = model.features.blocks
    if row_counts := [len(block.points) for block in blocks if isinstance(block, Neighbors)]:
        yield (
            f"Neighbours: the target and approximate feature values of {max(row_counts):,} training rows. To remove "
            "them, train with `derived_features = { neighbours = false, coordinates = false }`."
        )
    if row_counts := [len(block.steps) for block in blocks if isinstance(block, RecentMeans)]:
        yield (
            f"Event history: the time, target and up to three categories of {max(row_counts):,} training rows. To "
            "remove it, train with `derived_features = { lags = false }`."
        )
    if (series := model.features.series) and (history := series.observations):
        row_count = int((history.series < history.series_count).sum())
        yield (
            f"Series history: the time, target and covariates of {row_count:,} training rows. To remove it, train with "
            "`derived_features = { lags = false }`."
            if series.lags
            else f"Series history: the time and target of {row_count:,} training rows, which this model's naive "
            "forecast repeats. To remove it, train with `derived_features = { lags = false }`, and export a version "
            "that is not a naive forecast."
        )
    if model.forecast_plan:
        yield "Series: the keys and constant attributes of each active series, which every forecast needs."
    if model.background:
        row_count = max(map(len, model.background.values.values()))
        yield (
            f"Background rows: the features of {row_count:,} training rows, for explanations. To remove them, export "
            "with `--no-explanations`."
        )
    if any(isinstance(block, NgramModel) for block in blocks):
        yield (
            "N-grams: hashes of frequent words, against which a guess can be checked. To remove them, train with "
            "`derived_features = { ngrams = false }`."
        )
    if any(isinstance(part.predictor, CustomEstimator) for part in model.parts):
        yield (
            "Custom estimators: whatever they store, which for some is every training row. To remove it, train "
            "without `estimators`."
        )
    yield (
        "Columns: their names, categories, frequent words, ranges and quantiles. To remove a column's, train with "
        '`roles = { COLUMN = "unused" }`.'
    )
