import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame
from pipeline.data.folds import make_folds
from pipeline.data.row_hashing import hash_rows
from pipeline.data.split import split_rows
from pipeline.errors import InputError


def split_column_values(directory, frame, earlier_keys=(), by="size", **settings):
    """Return the distinct values of the column `by` in the training rows and in the test rows, and the split."""
    data, settings = load_table(directory, frame, **settings)
    split = split_rows(data, settings, earlier_keys)
    return set(frame[by].iloc[split.train_rows]), set(frame[by].iloc[split.test_rows]), split


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_split_is_stable_under_new_rows_shuffling_new_columns_and_target_changes(tmp_path, seed):
    old = make_linear_frame(80, seed).drop_duplicates("size")
    train, test, first_split = split_column_values(tmp_path, old)
    new = pd.concat([old, make_linear_frame(40, seed + 1).assign(size=lambda f: f["size"] + 20)]).sample(
        frac=1, random_state=seed
    )
    new = new.assign(y=new.y + 1, extra=np.arange(len(new)) % 7)[["extra", "y", "kind", "size"]]
    later_train, later_test, _ = split_column_values(tmp_path, new, [first_split.key])
    assert train <= later_train and test <= later_test


def test_row_hash_equals_stored_format_value():
    values = {
        "a": np.array([1.5]),
        "b": np.array(["x"], object),
        "c": np.array(["2024-01-02"], "datetime64[us]"),
    }
    assert hash_rows(values).tolist() == [4440539597492682859]


@pytest.mark.parametrize("method", ["hash", "order"])
def test_duplicate_rows_share_split_partition_and_fold(tmp_path, method):
    train, test, split = split_column_values(
        tmp_path, pd.concat([make_linear_frame(100)] * 4).sample(frac=1, random_state=0), split=method
    )
    assert test and not train & test
    folds, size = make_folds(split.train, 4, 0), split.train.values["size"]
    assert all(not set(size[folds.fit[k]]) & set(size[folds.get_validation_rows(k)]) for k in range(4))


def test_row_key_includes_target_only_if_features_do_not_identify_rows(tmp_path):
    assert [column.name for column in split_column_values(tmp_path, make_linear_frame())[2].key] == [
        "size",
        "kind",
        "(float32)",
    ]
    split = split_column_values(tmp_path, make_linear_frame().drop(columns="size"), by="y")[2]
    assert [column.name for column in split.key] == ["kind", "(float32)", "y"] and 40 < len(split.test_rows) < 80


def test_group_split_has_disjoint_groups(tmp_path):
    train, test, _ = split_column_values(
        tmp_path, make_linear_frame().assign(shop=np.arange(300) % 40), by="shop", group="shop"
    )
    assert test and not train & test


def test_time_split_holds_out_latest_rows_and_uses_forward_folds(tmp_path):
    frame = (
        make_linear_frame()
        .assign(day=pd.date_range("2024-01-01", periods=100).repeat(3))
        .sample(frac=1, random_state=0)
    )
    train, test, split = split_column_values(tmp_path, frame, by="day", split="time", refit=False)
    assert max(train) < min(test) and len(test) == 20
    folds, day = make_folds(split.train, 4, 0), split.train.values["day"]
    assert all(day[folds.fit[k]].max() < day[folds.get_validation_rows(k)].min() for k in range(4))


def test_group_split_requires_group_setting(tmp_path):
    with pytest.raises(InputError, match="`group` is not set"):
        split_column_values(tmp_path, make_linear_frame(), split="group")


def test_tied_and_outlying_times_produce_test_rows_and_valid_folds(tmp_path):
    frame = make_linear_frame(1000).assign(year=[2001] + [2021 + row % 4 for row in range(999)])
    _, test, split = split_column_values(tmp_path, frame, by="year", time="year")
    assert test == {2024} and min(map(len, make_folds(split.train, 4, 0).fit)) > 200


def test_equal_rows_of_low_cardinality_table_are_split_independently(tmp_path):
    frame = make_linear_frame(2000).assign(y=lambda f: f["size"] // 3 + (f.kind == "B")).drop(columns="size")
    train, test, split = split_column_values(tmp_path, frame, by="y")
    assert train == test and len(split.test_rows) == pytest.approx(400, abs=50)
    extended_split = split_column_values(tmp_path, pd.concat([frame, frame.head(300)]), [split.key], by="y")[2]
    assert set(split.test_rows) == {row for row in extended_split.test_rows if row < 2000}
