"""The report of a run with constraints and an exposure, with and without individual rows."""

import re
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from factories import QUICK
from policies import make_policy_frame


def read_report_text(result):
    return unescape(re.sub(r'src="[^"]*"', "", Path(result.report).read_text()))


@pytest.mark.usefixtures("without_error_model")
def test_report_has_pricing_sections_and_can_omit_rows_of_an_earlier_champion(client):
    frame = make_policy_frame(1200).assign(registered=pd.date_range("2020-01-01", periods=1200))
    frame.loc[:1, "area"], frame.loc[5, "age"], frame.loc[6, "age"] = "Rockall", 987_654, 173
    monotone = {"points": "increasing", "registered": "decreasing"}
    settings = {**QUICK, "target": "y", "name": "policies", "split": "hash", "report": True, "metric": "tweedie"}
    settings |= {"preset": "fast", "folds": 2}
    settings |= {"exposure": "years", "monotone": monotone, "bands": {"points": [2, 5]}, "segments": ["area", "age"]}
    full = pipeline.train(frame, **settings)
    full_text = read_report_text(full)
    assert full.constraint_cost.constrained == pytest.approx(full.models["sklearn"]["cv_tweedie"])
    assert "could not be drawn" not in full_text
    for text in ("registered, which is constrained to be decreasing", "a cost of", "2 to under 5", "Gini index"):
        assert text in full_text

    redacted = pipeline.train(frame, **settings, report_rows=False)
    redacted_text = read_report_text(redacted)
    assert redacted.champion == full.champion
    assert "Actual against expected totals of version 2" in redacted_text
    for text in ("987,654", "173", "Rockall", "The worst rows", "rows, explained", "against actual", "Pairs of"):
        assert re.search(rf"(?<![\d.,]){text}(?![\d,])", full_text)
        assert not re.search(rf"(?<![\d.,]){text}(?![\d,])", redacted_text), text
