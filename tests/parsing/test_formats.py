import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.parsing.dates import infer_day_first, parse_dates
from pipeline.parsing.numbers import AmbiguousError
from pipeline.parsing.quantities import parse_numbers
from pipeline.parsing.strings import to_categories


@given(st.integers(-(10**11), 10**11), st.sampled_from([".,", ",.", ", ", ".'", ",\u202f"]))
def test_number_round_trips_with_any_separators(cents, separators):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(".,", separators))
    assert parse_numbers(pd.Series([text]), None)[0].tolist() == [cents / 100]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$1,200.50", 1200.5),
        ("12,5 €", 12.5),
        ("(3.5)", -3.5),
        ("−2", -2),
        ("1'250.–", 1250),
        ("10,- €", 10),
        ("10-", -10),
        ("６．５", 6.5),
        ("7.5%", 0.075),
        ("1,5E-3", 0.0015),
        ("１８:３０", 18.5),
        ("6:30 pm", 18.5),
    ],
)
def test_currency_percent_sign_and_clock_formats_are_parsed(text, expected):
    assert parse_numbers(pd.Series([text]), None)[0].tolist() == [expected]


def test_na_values_and_infinities_are_nan_and_invalid_text_is_reported():
    values, invalid_values = parse_numbers(pd.Series(["?", "N/A", "inf", None, "-200,0", "abc", "4"]), ",", ["-200"])
    assert np.isnan(values[:6]).all() and values[6] == 4 and invalid_values == ["abc"]


def test_ambiguous_number_error_names_decimal_setting():
    with pytest.raises(AmbiguousError, match="`decimal`"):
        parse_numbers(pd.Series(["1,234"]), None)
    assert [parse_numbers(pd.Series(["1,234"]), separator)[0][0] for separator in ".,"] == [1234, 1.234]


@given(
    st.dates(datetime.date(1970, 1, 1), datetime.date(2060, 1, 1)),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%d %B %Y", "%b %d, %Y", "%d-%b-%Y", "%Y%m%d"]),
)
def test_date_round_trips_in_common_formats(date, date_format):
    assert parse_dates(pd.Series([date.strftime(date_format)]), True)[0][0] == np.datetime64(date)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Jan-23", "2023-01-01"),
        ("01/2023", "2023-01-01"),
        ("2023-Q2", "2023-04-01"),
        ("01Jan23:09:05:00", "2023-01-01T09:05"),
        ("04-Mar-23 at 17:05", "2023-03-04T17:05"),
        ("2023/01", "2023-01-01"),
        ("13.01.2023 09.05", "2023-01-13T09:05"),
        ("01Jan2023:09:05:00", "2023-01-01T09:05"),
        ("2023-01-01 09:05 GMT+2", "2023-01-01T07:05"),
        ("2023-01-01 09:05:00 EST", "2023-01-01T09:05"),
    ],
)
def test_partial_dates_and_timestamp_variants_are_parsed(text, expected):
    assert parse_dates(pd.Series([text]), None)[0][0] == np.datetime64(expected)


def test_spreadsheet_serial_number_is_parsed_as_date():
    assert parse_dates(pd.Series([45296.5]), None)[0][0] == np.datetime64("2024-01-05T12:00")


def test_day_month_order_is_inferred_or_requires_day_first_setting():
    assert infer_day_first(pd.Series(["01/02/2024", "13/02/2024"])) is True
    assert infer_day_first(pd.Series(["01/02/2024", "02/13/2024"])) is False
    with pytest.raises(AmbiguousError, match="`day_first`"):
        parse_dates(pd.Series(["01/02/2024"]), None)


def test_na_and_none_strings_remain_categories():
    categories = to_categories(pd.Series(["NA", "None", " a  b ", "?", 3.0, None]))
    assert categories.tolist() == ["NA", "None", "a b", None, "3", None]
