import numpy as np
import pandas as pd
import pytest

from factories import make_linear_frame, train_saved_model
from pipeline.data.row_hashing import hash_key
from pipeline.data.schema import Column
from pipeline.io.table import Table
from pipeline.monitoring.prediction_log import look_up_logged_predictions, open_prediction_log


def make_table(ids):
    return Table(pd.DataFrame({"ref": ids}))


def make_predictions(count):
    return pd.DataFrame({"prediction": np.arange(count) + 1.0, "lower": 0.0, "upper": 9.0, "model_version": 1.0})


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        (["Ab", "aB", "AB", None], [2, 1, np.nan, np.nan]),
        (["7", "12.0", "012"], [3, 5, 4]),
        (["7", "007"], [np.nan, 3]),
    ],
)
def test_lookup_matches_predictions_by_id(home, tmp_path, requested, expected):
    with open_prediction_log(
        "shop", "run", "ref", train_saved_model(tmp_path, make_linear_frame()).record
    ) as log_chunk:
        log_chunk(make_table(["aB", "Ab", "007", "012", "12"]), make_predictions(5))
    np.testing.assert_array_equal(look_up_logged_predictions("shop", make_table(requested), "ref").prediction, expected)


def test_log_of_format_2_matches_only_unambiguous_ids(home):
    ids = ["ORD-1", "ORD-2", "aB", "Ab"]
    (home / "issued/shop").mkdir(parents=True)
    hashes = hash_key([Column(name="ref", role="category")], make_table(ids))
    make_predictions(4).assign(id=hashes).to_parquet(home / "issued/shop/run.parquet")
    np.testing.assert_array_equal(
        look_up_logged_predictions("shop", make_table(ids), "ref").prediction, [1, 2, np.nan, np.nan]
    )
