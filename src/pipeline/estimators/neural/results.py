"""The result of a search, which logging, the report and final training read."""

from pipeline.estimators.neural.trials import Trial
from pipeline.model.network_shape import Shape
from pipeline.model.scaling import Scaler
from pipeline.utils.serialization import Array, Stored


class TrialRecord(Stored):
    """One trial's score and learning curves. Losses are on the fitted scale, averaged over folds."""

    number: int
    trial: Trial
    cv_score: float | None  # by the metric; None if it diverged
    steps: list[int]
    train_loss: list[float]
    validation_loss: list[float]


class SelectedCheckpoint(Stored):
    """A checkpoint that ensemble selection gave a positive weight."""

    number: int
    trial: Trial
    shape: Shape
    steps: int  # of its schedule
    step: int
    weight: float
    factor: float
    networks: Array  # (folds, weights)


class SearchResult(Stored):
    scaler: Scaler
    trials: list[TrialRecord]
    selected: list[SelectedCheckpoint]
    fold_rows: int  # the maximum training row count of a fold
    predictions: Array  # out of fold
