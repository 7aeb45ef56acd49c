import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pipeline.io.frames import is_frame, to_table
from pipeline.parsing.strings import to_categories

COLUMNS = {
    "code": [1700000000000000003, None],
    "kind": ["a", None],
    "day": [datetime.datetime(2024, 1, 5), None],
    "tags": [[1, 2], None],
}


@pytest.mark.parametrize(
    "frame",
    [
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"kind": pl.Categorical}),
    ],
)
def test_arrow_and_polars_frames_preserve_column_names_and_values(frame):
    cells = to_table(frame).frame
    assert is_frame(frame) and list(cells) == list(COLUMNS) and cells.iloc[1].isna().all()
    assert cells.iloc[0].tolist() == [1700000000000000003, "a", pd.Timestamp("2024-01-05"), "[1, 2]"]


def test_list_cell_converts_to_same_category_for_each_frame_type():
    table = pa.table(COLUMNS)
    for frame in (table, table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype), pd.DataFrame(COLUMNS)):
        assert to_categories(to_table(frame).get_cells("tags")).tolist() == ["[1, 2]", None]


def test_arrays_and_single_columns_are_not_frames():
    assert not any(map(is_frame, [[[1]], pd.Series([1]), pl.Series([1]), pa.chunked_array([[1]])]))


@pytest.mark.parametrize(
    ("names", "texts"),
    [([2021, "a"], ["2021", "a"]), (pd.MultiIndex.from_tuples([("x", "max"), ("y", "")]), ["x max", "y"])],
)
def test_column_names_convert_to_strings_independently_of_order(names, texts):
    frame = pd.DataFrame([[1, 2]], columns=names, index=["first"])
    assert to_table(frame.iloc[:, ::-1]).frame[texts].to_dict("index") == {
        "first": dict(zip(texts, [1, 2], strict=True))
    }
