"""Matching of categories and IDs, and its compatibility with formats 1 and 2."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame, train_saved_model
from pipeline.data.row_hashing import SINGLE_PRECISION, hash_key, hash_rows, infer_id_column
from pipeline.data.schema import Column
from pipeline.data.split import split_rows
from pipeline.io.table import Table
from pipeline.model.levels import Levels

IDS = st.lists(st.text("aAbB01", min_size=1, max_size=3), min_size=1, max_size=30, unique=True)


def hash_ids(column, ids):
    return hash_key([column], Table(pd.DataFrame({column.name: ids})))


def fit_levels(directory, categories):
    return train_saved_model(
        directory, make_linear_frame().assign(code=np.resize(categories, 300))
    ).model.features.levels["code"]


@pytest.mark.slow
@pytest.mark.parametrize("pair", [("100", "100,000"), ("1", "1.000"), ("007", "07")])
def test_distinct_categories_get_distinct_codes(tmp_path, pair):
    codes = fit_levels(tmp_path, [*pair, "other"]).encode(np.array(pair, object))
    assert len({0, -1, *codes}) == 4


@pytest.mark.slow
def test_unseen_variant_matches_only_equivalent_category(tmp_path):
    levels = fit_levels(tmp_path, ["100", "other"])
    code, other = levels.encode(np.array(["100", "other"], object))
    variants = np.array(["100.0", "0100", "OTHER", "100,000"], object)
    assert levels.encode(variants).tolist() == [code, code, other, -1]


def test_thousands_group_changes_row_hash():
    assert len(set(hash_rows({"plan": np.array(["100", "100,000", "100.0"], object)}))) == 2


@pytest.mark.slow
@given(IDS)
def test_distinct_ids_get_distinct_hashes(ids):
    assert len(set(hash_ids(infer_id_column("ref", np.array(ids, object)), ids))) == len(ids)


@given(IDS)
def test_split_bits_equal_format_2_hash_bits(ids):
    current = hash_ids(infer_id_column("ref", np.array(ids, object)), ids)
    np.testing.assert_array_equal(current >> 32, hash_ids(Column(name="ref", role="category"), ids) >> 32)


def test_padded_id_matches_its_numeric_export():
    column = infer_id_column("ref", np.array(["007", "012"], object))
    np.testing.assert_array_equal(hash_ids(column, ["007", "012"]), hash_ids(column, ["7.0", "12"]))


def test_id_setting_is_case_sensitive(tmp_path):
    ids = [f"{prefix}{number}" for number in range(100) for prefix in ("ab", "aB", "AB")]
    assert len(set(split_rows(*load_table(tmp_path, make_linear_frame().assign(ref=ids), id="ref")).ids)) == 300


def test_format_2_key_produces_released_hashes():
    table = Table(pd.DataFrame({"ref": ["aB", "Ab", "100,000", "100", "007"], "n": [1.5, 2, 3, 4, 5]}))
    key = [Column(name="ref", role="category"), Column(name="n", role="number"), SINGLE_PRECISION]
    expected = [
        5720230387005966539,
        18213477954986175166,
        2939069049078888784,
        13777756298071960107,
        18217446705392791302,
    ]
    assert hash_key(key, table).tolist() == expected


def test_format_2_levels_produce_released_codes():
    assert Levels(frequent=["100"], others={}).encode(np.array(["100,000"], object)).tolist() == [1]
