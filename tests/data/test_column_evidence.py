"""A value changes only on evidence from its own column, or from that column in training."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.data.schema import Column
from pipeline.data.type_inference import read_typed_column
from pipeline.errors import InputError
from pipeline.io.table import FormatHints, Table
from pipeline.model.features import Topics, tokenize_words

ROW_INDICES = np.arange(300)
BIRTH_DATES = pd.date_range("1950-01-03", "2000-01-01", freq="97D")


def make_table(cells, delimiter=",", name="x", **other_columns):
    return Table(pd.DataFrame({name: cells, **other_columns}), format_hints=FormatHints(ReadOptions(), delimiter))


def infer_column(cells, delimiter=",", name="x", **other_columns):
    """Return the stored form of the column, its values and its warnings."""
    column, values, warnings = read_typed_column(make_table(cells, delimiter, name, **other_columns), name, None, ())
    return Column.model_validate_json(column.model_dump_json()), values, warnings


@pytest.mark.parametrize(
    "other", [["1,2", "red", "blue"], ["1,2", "1", "3"], ["1,2 High St", "3,4 Low St", "5,6 Mid St"]]
)
def test_text_column_does_not_affect_decimal_separator(other):
    assert infer_column(["7.636", "1.816", "2.500"], note=other)[1].tolist() == [7.636, 1.816, 2.5]


@pytest.mark.parametrize(
    ("cells", "delimiter", "other"),
    [
        (["7.636", "1.816", "2.500"], ",", ["1,2", "2,3", "1,4"]),
        (["7.636", "1.816", "2,5"], ",", ["a", "b", "c"]),
        (["7.636", "1.816", "2.500"], "\t", ["1,2", "red", "blue"]),
    ],
)
def test_weak_evidence_for_thousands_separator_raises_input_error(cells, delimiter, other):
    with pytest.raises(InputError, match="`decimal`"):
        infer_column(cells, delimiter, other=other)


def test_numeric_column_determines_decimal_separator():
    assert infer_column(["7.636", "950"], ";", other=["1,25", "2,5"])[1].tolist() == [7636, 950]


@pytest.mark.parametrize("delimiter", [",", ";", "\t", None])
@pytest.mark.parametrize("other", [["1,2", "red"], ["1,2", "3,4"], ["1.5", "2.5"]])
@pytest.mark.parametrize(("training", "expected"), [([1.5, 9.25], [1.816, 2.5]), ([900, 4000], [1816, 2500])])
def test_training_scale_resolves_conflicting_batch_separator(delimiter, other, training, expected):
    column = infer_column(training)[0]
    separator = "." if (expected[0] < 1000) == (other[0] == "1.5") else ","
    if other[1] == "red":
        separator = "." if expected[0] < 1000 else ","
    cells = [f"1{separator}816", f"2{separator}500"]
    assert column.read(make_table(cells, delimiter, other=other)).tolist() == expected


@pytest.mark.parametrize("batch", [{"x": ["1.816", "2.500"], "other": ["1,2", "3,4"]}, {"x": ["1.816", "1,2"]}])
def test_training_separator_takes_precedence_over_batch(batch):
    table = Table(pd.DataFrame(batch), format_hints=FormatHints(ReadOptions(), ","))
    assert infer_column([1.5, 9.25])[0].read(table)[0] == 1.816


def test_format_2_column_keeps_training_thousands_separator():
    column = Column(name="x", role="number", decimal=",")
    assert column.read(make_table(["1.816", "2.500"], other=["1,2", "red"])).tolist() == [1816, 2500]
    assert column.read(make_table(["1.816", "2.500"])).tolist() == [1.816, 2.5]


@pytest.mark.slow
@given(st.lists(st.integers(20, 150), min_size=1, max_size=5), st.sampled_from(["{}%", "{}", "fraction"]))
def test_percent_column_parses_percentage_points_and_fractions(tenths, style):
    column = infer_column([f"{number / 10}%" for number in range(20, 151)])[0]
    cells = [number / 1000 if style == "fraction" else style.format(number / 10) for number in tenths]
    np.testing.assert_allclose(column.read(make_table(cells)), np.array(tenths) / 1000)


def test_ambiguous_unitless_number_in_percent_column_raises_input_error():
    with pytest.raises(InputError, match=r"0\.4 could be a fraction or percentage points"):
        infer_column(["5%", "10%", "15%"])[0].read(make_table([0.4]))


@pytest.mark.parametrize(("training", "expected"), [([5.5, 9.0, 12.0], 7.5), ([0.055, 0.09, 0.12], 0.075)])
def test_percent_value_is_rescaled_to_unitless_training_column(training, expected):
    assert infer_column(training)[0].read(make_table(["7.5%"]))[0] == pytest.approx(expected)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize(
    "training", [BIRTH_DATES, BIRTH_DATES + pd.Timedelta("7:13:05"), BIRTH_DATES.as_unit("ms").asi8]
)
def test_unix_time_unit_is_inferred_for_column_before_1971(training, unit):
    column = infer_column(training, name="birth_date")[0]
    expected = pd.to_datetime(["1990-01-01", "1985-06-07", "1999-03-04", "1960-02-03"])
    table = make_table(expected.as_unit(unit).asi8, name="birth_date")
    np.testing.assert_array_equal(column.read(table), expected)


def test_single_unix_time_is_resolved_by_training_or_rejected():
    assert infer_column(BIRTH_DATES)[0].read(make_table([631152000]))[0] == np.datetime64("1990-01-01")
    with pytest.raises(InputError, match="unit of Unix time"):
        infer_column(BIRTH_DATES + pd.Timedelta("7:13:05"))[0].read(make_table([631152000]))


@pytest.mark.parametrize("style", ["{}.0", "{},0", "{}.00"])
def test_code_with_zero_fraction_is_category(style):
    cells = [None if row == 5 else style.format(2600 + row % 30) for row in ROW_INDICES]
    assert infer_column(cells, name="postcode")[0].role == "category"


@pytest.mark.parametrize("invalid", ["tbd", "no {}"])
def test_mostly_numeric_column_stays_numeric_with_warning(invalid):
    rows = np.arange(900)
    cells = [invalid.format(row) if row % 25 == 1 else str(2005 + row % 14) for row in rows]
    column, values, warnings = infer_column(cells, name="year")
    np.testing.assert_array_equal(values, np.where(rows % 25 == 1, np.nan, 2005 + rows % 14))
    np.testing.assert_array_equal(column.read(make_table(cells, name="year")), values)
    assert "count as missing" in warnings[0]


@pytest.mark.parametrize(("level_count", "period"), [(4, 25), (40, 5)])
def test_numbers_parsed_as_category_produce_warning(tmp_path, level_count, period):
    cells = ["tbd" if row % period == 1 else str(2000 + row % level_count) for row in ROW_INDICES]
    data, _ = load_table(tmp_path, make_linear_frame().assign(year=cells))
    assert data.columns[-1].role == "category"
    assert "'tbd'" in data.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("separator", ["", "，"])
def test_text_without_spaces_is_used_as_feature(tmp_path, separator):
    rng = np.random.default_rng(0)
    words = ["学校", "新小区", "公园", "南北通透", "豪华装修", "阳台", "安静", "车位", "地铁", "电梯"]
    texts = [separator.join(rng.choice(words, 5, replace=False)) for _ in ROW_INDICES]
    frame = make_linear_frame().assign(note=texts, y=lambda f: f.y + 20 * f.note.str.contains("地铁"))
    saved = train_saved_model(tmp_path, frame, baselines=None, preset="fast")
    assert saved.model.features.columns[-1].role == "text"
    assert saved.record.metrics["test_rmse"] < 3  # 10 without the text


def test_stored_topics_of_format_2_match_whole_words_only():
    assert tokenize_words("近学校 near") == ["near", "近学", "学校"]
    assert Topics(words=["学校"], vectors=np.eye(1)).encode(np.array(["近学校", "学校"], object))[1].tolist() == [0, 1]
