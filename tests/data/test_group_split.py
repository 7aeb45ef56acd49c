import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, load_table, make_daily_frame
from pipeline.data.folds import make_folds
from pipeline.data.split import split_rows
from pipeline.errors import InputError


def make_short_lived_groups():
    frame = make_daily_frame()
    return frame.assign(shop=frame.shop + "-" + (np.arange(len(frame)) // 230).astype(str))


@pytest.mark.parametrize(
    "frame", [make_daily_frame(), make_daily_frame(shops=4), make_short_lived_groups()], ids=["panel", "few", "short"]
)
def test_grouped_time_split_trains_on_earlier_rows_of_disjoint_groups(tmp_path, frame):
    split = split_rows(*load_table(tmp_path, frame, time="day", group="shop"))
    pairs = [(split.get_fit_rows(index), rows) for index, rows in enumerate(split.test_periods)]
    pairs += [
        (split.train_rows[fit], split.train_rows[rows]) for fit, rows in make_folds(split.train, 4, 0).get_splits()
    ]
    assert not set(frame.shop[split.train_rows]) & set(frame.shop[split.test_rows])
    assert len(split.get_fit_rows(len(split.test_periods))) == len(frame)
    for fit_rows, scored_rows in pairs:
        assert frame.day[fit_rows].max() < frame.day[scored_rows].min()
        assert not set(frame.shop[fit_rows]) & set(frame.shop[scored_rows])


def test_grouped_order_split_holds_out_last_groups(tmp_path):
    frame = make_daily_frame()
    split = split_rows(*load_table(tmp_path, frame, split="order", group="shop"))
    assert set(frame.shop[split.test_rows]) == {"s16", "s17", "s18", "s19"}
    assert not set(frame.shop[split.train_rows]) & set(frame.shop[split.test_rows])


def test_time_split_rejects_a_single_group(tmp_path):
    with pytest.raises(InputError, match="no earlier row of another group"):
        split_rows(*load_table(tmp_path, make_daily_frame().assign(shop="s0"), time="day", group="shop"))


def test_grouped_time_split_scores_unseen_groups_and_refits_on_all_rows(tmp_path):
    first_run = PipelineRun(tmp_path, make_daily_frame(), time="day", group="shop")
    assert first_run.metrics["sklearn"]["test_rmse"] > 3  # The noise alone is 2.
    assert len(first_run.served["sklearn"].rows) == 4_000
    frame = pd.concat([make_daily_frame(), make_daily_frame(5, start=200)])
    assert PipelineRun(tmp_path, frame, first_run.saved, time="day", group="shop").decision.promoted
