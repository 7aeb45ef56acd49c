import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_linear_frame
from pipeline.evaluation.held_out import build_predictions_table
from pipeline.io.writers.files import write_chunks

ROW_INDEX = np.arange(300)
TYPED_COLUMNS = {
    "w": 1 + ROW_INDEX % 7 / 4,
    "line": ROW_INDEX,
    "constant": 2.5,
    "dropped_number": np.where(ROW_INDEX % 3, ROW_INDEX / 8, np.nan),
    "dropped_date": pd.Timestamp("2024-01-01") + pd.to_timedelta(ROW_INDEX * 7 % 300, "D"),
}
TEXT_COLUMNS = {
    "dropped_code": [f"{index:05}" for index in ROW_INDEX],
    "dropped_long_number": [str(2**53 + index) for index in ROW_INDEX],
    "dropped_mixed": ["pending" if index % 25 == 0 else f"{index}.5" for index in ROW_INDEX],
    "dropped_ambiguous_date": [f"0{index % 9 + 1}/0{index % 7 + 1}/2024" for index in ROW_INDEX],
}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Return the source's test rows and the Parquet file of test predictions."""
    directory = tmp_path_factory.mktemp("predictions")
    frame = make_linear_frame().assign(**TYPED_COLUMNS, **TEXT_COLUMNS)
    run = PipelineRun(directory, frame, weight="w", drop=[name for name in frame if name.startswith("dropped")])
    write_chunks(directory / "out.parquet", iter([build_predictions_table(run.data, run.split, run.evaluation, "w")]))
    written = pd.read_parquet(directory / "out.parquet")
    return frame.iloc[written["row"] - 2].reset_index(drop=True), written


@pytest.mark.parametrize("name", [*TYPED_COLUMNS, *TEXT_COLUMNS])
def test_unused_column_keeps_type_and_values(tables, name):
    expected, actual = (table[name] for table in tables)
    assert actual.dtype.kind == expected.dtype.kind
    pd.testing.assert_series_equal(actual, expected, check_dtype=False)
