"""Actual against expected totals of the held-out rows, by segment and by decile, and the Gini index of the ranking."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from pipeline.data.schema import Values
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.segments import compute_masked_segments, iterate_segment_masks

_DECILE_COUNT = 10
_LORENZ_POINTS = 41


class Totals(BaseModel):
    """Weighted sums over a subset of the held-out rows."""

    label: str
    rows: int
    exposure: float  # Without an exposure column, each row has an exposure of 1.
    actual: float
    expected: float
    ratio_se: float | None  # the standard error of `ratio`

    @property
    def ratio(self) -> float | None:
        return self.actual / self.expected if self.expected > 0 else None


class TotalsSummary(BaseModel):
    overall: Totals
    by_segment: dict[str, list[Totals]]
    by_decile: list[Totals]  # of equal exposure, by ascending predicted rate
    lorenz_curve: list[float]  # the fraction of the actual total at evenly spaced fractions of the exposure
    gini: float


def summarize_totals(held_out: HeldOutRows, exposure: np.ndarray | None, segment_columns: Values) -> TotalsSummary:
    """Return the totals of `held_out`. `exposure` and `segment_columns` have a value for each row of the dataset."""
    targets = held_out.targets
    weights = np.ones(len(targets)) if targets.weights is None else targets.weights
    exposure = np.ones(len(targets)) if exposure is None else exposure[held_out.rows]

    def sum_segments(masks: Iterable[tuple[str, np.ndarray]]) -> list[Totals]:
        masks, totals = [(label, mask) for label, mask in masks if mask.any()], []
        for (label, mask), segment in zip(masks, compute_masked_segments(masks, held_out), strict=True):
            size, actual, expected = (weights[mask] @ v[mask] for v in (exposure, targets.y, held_out.predictions))
            error = segment.bias_se * weights[mask].sum() / expected if segment.bias_se and expected > 0 else None
            totals.append(
                Totals(label=label, rows=segment.rows, exposure=size, actual=actual, expected=expected, ratio_se=error)
            )
        return totals

    # Rows with the same rate share a rank. float32 drops the rounding error of multiplying by the exposure.
    ranks = np.unique((held_out.predictions / exposure).astype(np.float32), return_inverse=True)[1]
    x, y = (np.r_[0, np.bincount(ranks, weights * values).cumsum()] for values in (exposure, targets.y))
    x, y = x / x[-1], y / y[-1] if y[-1] else x / x[-1]
    deciles = ((x[:-1] + x[1:]) / 2 * _DECILE_COUNT).astype(int).clip(max=_DECILE_COUNT - 1)[ranks]
    return TotalsSummary(
        overall=sum_segments([("All", np.ones(len(targets), bool))])[0],
        by_segment={
            name: sum_segments(iterate_segment_masks(cells[held_out.rows])) for name, cells in segment_columns.items()
        },
        by_decile=sum_segments((str(decile + 1), deciles == decile) for decile in range(_DECILE_COUNT)),
        lorenz_curve=np.interp(np.linspace(0, 1, _LORENZ_POINTS), x, y).tolist(),
        gini=1 - 2 * float(np.trapezoid(y, x)),
    )
