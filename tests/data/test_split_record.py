import numpy as np
import pandas as pd

from factories import load_table, make_daily_frame
from pipeline.data.split import split_rows


def make_near_copies():
    rng = np.random.default_rng(0)
    originals = pd.DataFrame(rng.normal(size=(200, 5)), columns=[*"abcd", "y"])
    return pd.concat([originals + rng.normal(0, 1e-4, originals.shape) for _ in range(3)], ignore_index=True)


def test_recorded_split_keeps_near_copies_on_their_side_with_other_features(tmp_path):
    frame = make_near_copies()
    split = split_rows(*load_table(tmp_path, frame))
    replayed = split_rows(*load_table(tmp_path, frame, drop=[*"abc"]), record=split.to_record())
    assert len(np.unique(split.all_data.groups)) == 200
    np.testing.assert_array_equal(replayed.all_data.groups, split.all_data.groups)


def test_new_near_copies_join_the_recorded_side(tmp_path):
    frame = make_near_copies()
    split = split_rows(*load_table(tmp_path, frame.head(400)))
    grown = split_rows(*load_table(tmp_path, frame), record=split.to_record())
    np.testing.assert_array_equal(grown.all_data.groups, np.tile(split.all_data.groups[:200], 3))


def test_recorded_split_without_time_axis_detects_none(tmp_path):
    frame = make_daily_frame(days=60, shops=3)
    record = split_rows(*load_table(tmp_path, frame, split="hash")).to_record()
    assert split_rows(*load_table(tmp_path, frame)).method == "time"
    assert split_rows(*load_table(tmp_path, frame), record=record).method == "hash"
