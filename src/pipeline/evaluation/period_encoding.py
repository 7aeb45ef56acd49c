"""The encoding of a test period, whose rows see their series as of at most one horizon earlier."""

import numpy as np

from pipeline.data.schema import take_rows
from pipeline.data.split import Split
from pipeline.model.encoded import Encoded
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.series_history import replace_history


def encode_test_period(prepared: Prepared, split: Split, period: int) -> Encoded:
    """Return the rows of test period `period`, encoded by `prepared`, which was fitted on rows before it.

    The history reaches the start of the period. In a period of several horizons, it advances with each.
    """
    features, rows = prepared.data.features, split.test_periods[period]
    values = take_rows(split.all_data.values, rows)
    if not (prepared.choices.history and len(rows)) or split.without_test_source:
        return features.encode(values)
    features = replace_history(prepared, split.all_data.take(np.r_[split.get_fit_rows(period), rows]))
    assert features.series is not None
    index = features.series.index
    positions = index.locate_rows(values)
    cutoff = positions.steps.min() - 1
    return features.encode(values, positions.with_rolling_origins(cutoff, index.series_schema.horizon_steps))
