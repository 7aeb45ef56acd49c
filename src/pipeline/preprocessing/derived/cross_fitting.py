"""Cross-fitting of target-based features, so that none depends on its own row's target or a validation row's."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pipeline.data.folds import assign_periods
from pipeline.data.training_set import TrainingSet
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.target_encoding import assign_group_folds

RowSplit = tuple[np.ndarray, np.ndarray]  # the training rows, whose targets may be read, and the query rows
# Returns (query rows, features) for each split. It receives all splits at once, so that it can share work between them.
Learner = Callable[[Sequence[RowSplit]], Sequence[np.ndarray]]

# As fractions of the rows. Rows with no earlier row get no features, which teaches the models to discount them, so the
# first periods are very short. The later ones determine how far ahead the features predict.
_PERIOD_STARTS = [1 / 2048, 1 / 256, 1 / 32, *np.arange(1, 8) / 8]


def cross_fit(
    learner: Learner, width: int, prepared: Prepared, fold_count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (rows, width) features of the final fit, and the (folds, rows, width) features of each fold.

    A training row's features come from the other `fold_count - 1` inner folds. A refit has no outer folds.
    """
    data = prepared.data
    outer_splits = [(data.kept, np.flatnonzero(data.removed))]
    if not prepared.is_refit:
        outer_splits += prepared.folds.get_splits()
    splits = [
        (index, (train_rows, query_rows))
        for index, (fit, held_out) in enumerate(outer_splits)
        for train_rows, query_rows in (*make_inner_splits(data.training_set, fit, fold_count), (fit, held_out))
        if len(train_rows) and len(query_rows)
    ]
    features = np.zeros((len(outer_splits), len(data.training_set), width), np.float32)
    outputs = learner([split for _, split in splits]) if splits else ()
    for (index, (_, query_rows)), output in zip(splits, outputs, strict=True):
        features[index, query_rows] = output
    return features[0], None if prepared.is_refit else features[1:]


def make_inner_splits(training_set: TrainingSet, rows: np.ndarray, fold_count: int) -> Iterator[RowSplit]:
    """Split `rows` so that training rows are of other groups than query rows or, on a time axis, earlier."""
    if training_set.times is None:
        fold = assign_group_folds(training_set.groups[rows], fold_count)
        return ((rows[fold != index], rows[fold == index]) for index in range(fold_count))
    period = assign_periods(training_set.times[rows], _PERIOD_STARTS)
    return ((rows[period < index], rows[period == index]) for index in range(period.max() + 1))


def get_encoding_target(prepared: Prepared) -> np.ndarray:
    """Return the target on the scale of the models' outputs, which under the Poisson loss is a logarithm."""
    y = prepared.examples.winsorize_target(prepared.loss).y
    return np.log1p(y) if prepared.loss.kind == "poisson" else y
