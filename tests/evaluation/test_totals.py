"""Actual against expected totals, the Gini index, and bands."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame
from pipeline.errors import InputError
from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.segments import assign_bands, read_segment_columns
from pipeline.evaluation.totals import summarize_totals
from pipeline.metrics.uncertainty import ScoringSet


def make_held_out_rows(y, predictions, weights=None):
    rows = np.arange(len(y))
    return HeldOutRows("test", rows, ScoringSet(y, rows, weights), predictions, predictions, predictions)


@given(st.integers(0, 1000))
def test_totals_equal_weighted_sums_by_segment(seed):
    rng = np.random.default_rng(seed)
    y, predictions, weights, exposure = rng.uniform(0.1, 2, (4, 200))
    area = rng.choice(["a", "b"], 200).astype(object)
    totals = summarize_totals(make_held_out_rows(y, predictions, weights), exposure, {"area": area})
    expected = pd.DataFrame([exposure, y, predictions]).T.mul(weights, axis=0).groupby(area).sum()
    for segment in totals.by_segment["area"]:
        assert [segment.exposure, segment.actual, segment.expected] == pytest.approx(list(expected.loc[segment.label]))
    assert sum(decile.actual for decile in totals.by_decile) == pytest.approx(weights @ y)


def test_deciles_rank_rates_and_have_equal_exposure():
    rng = np.random.default_rng(0)
    rates, exposure = rng.uniform(0, 1, 5000), rng.uniform(0.05, 2, 5000)
    totals = summarize_totals(make_held_out_rows(rates * exposure, rates * exposure), exposure, {})
    assert [decile.exposure for decile in totals.by_decile] == pytest.approx([exposure.sum() / 10] * 10, rel=0.01)
    assert totals.gini == pytest.approx(1 / 3, abs=0.01)  # that of a uniform distribution


def test_constant_rate_has_gini_zero_whatever_the_row_order():
    exposure = np.random.default_rng(0).uniform(0.05, 2, 100)
    totals = summarize_totals(make_held_out_rows(np.arange(100.0), 0.3 * exposure), exposure, {})
    assert totals.gini == 0


def test_band_includes_its_lower_edge():
    bands = assign_bands(np.array([24.9, 25, 39.9, 40]), [40, 25])
    assert list(bands) == ["under 25", "25 to under 40", "25 to under 40", "40 and over"]


def test_bands_of_a_category_are_rejected(tmp_path):
    with pytest.raises(InputError, match="'kind' must hold numbers"):
        read_segment_columns(*load_table(tmp_path, make_linear_frame(), bands={"kind": [1]}))
