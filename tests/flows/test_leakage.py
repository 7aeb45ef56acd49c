import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_linear_frame, serialize_fit

ROW_INDICES = np.arange(300)
# By split method: the setting and the column that keep a row on its side of the split when its values change.
SPLIT_COLUMNS = {
    "hash": ("id", [f"row-{index}" for index in ROW_INDICES]),
    "group": ("group", [f"shop-{index % 50}" for index in ROW_INDICES]),
    "time": ("time", pd.Timestamp("2024-01-01") + pd.to_timedelta(ROW_INDICES, "D")),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", SPLIT_COLUMNS)
def test_test_row_values_do_not_affect_fitted_models(tmp_path, method):
    setting, values = SPLIT_COLUMNS[method]
    settings = {setting: "key", "split": method, "preset": "fast", "baselines": ["boosting"], "outliers": "auto"}
    frame = make_linear_frame(len(ROW_INDICES)).assign(key=values, y=lambda rows: np.exp(rows.y / 8))
    original = PipelineRun(tmp_path, frame, **settings)

    frame.loc[original.split.test_rows, ["size", "y"]] *= -7
    frame.loc[original.split.test_rows, "kind"] = "Z"
    modified = PipelineRun(tmp_path, frame, **settings)

    assert modified.split.method == method
    assert np.array_equal(modified.split.train_rows, original.split.train_rows)
    assert modified.metrics["sklearn"]["test_rmse"] > 50
    for name in original.evaluation.leaderboard:
        assert serialize_fit(modified.trained.build_model(name)) == serialize_fit(original.trained.build_model(name))
