import numpy as np
import pytest

from factories import load_table, make_linear_frame
from pipeline.data.quality_checks import check_data_quality
from pipeline.data.split import split_rows

ROW_INDICES = np.arange(300)
COLUMNS = {
    "constant": ([None] + [7.0] * 299, "unused"),
    "empty": (None, "unused"),
    "order": ([f"ORD-{row:05}" for row in ROW_INDICES], "unused"),
    "Unnamed: 0": (ROW_INDICES, "unused"),
    "day": (ROW_INDICES, "number"),
    "area": ([f"{row % 30:04}" for row in ROW_INDICES], "category"),
    "zip": (["02134-1234"] + [f"{row % 30:05}" for row in ROW_INDICES[1:]], "category"),
    "version": ([f"1.{row % 5}.10" for row in ROW_INDICES], "category"),
    "store_id": (ROW_INDICES % 30, "category"),
    "rooms": ([("1", "2", "4+")[row % 3] if row % 20 == 0 else "2" for row in ROW_INDICES], "category"),
    "month": ([("mar", "may")[row % 2] for row in ROW_INDICES], "category"),
    "flag": (ROW_INDICES % 2 == 0, "category"),
    "sold": ([f"{row % 28 + 1}/03/2024" for row in ROW_INDICES], "date"),
    "note": ([f"a flat with {row} windows" for row in ROW_INDICES], "text"),
    "weight": (["?" if row % 9 == 0 else f"{row / 7:.2f}" for row in ROW_INDICES], "number"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_column_role_is_inferred_from_values_and_name(tmp_path, name):
    values, role = COLUMNS[name]
    assert load_table(tmp_path, make_linear_frame().assign(**{name: values}))[0].columns[-1].role == role


def test_roles_and_drop_settings_override_inferred_roles(tmp_path):
    data, _ = load_table(
        tmp_path, make_linear_frame().assign(floor=ROW_INDICES % 4), roles={"FLOOR": "category"}, drop=["kind"]
    )
    assert [column.role for column in data.columns] == ["number", "unused", "category"]


def test_rows_with_missing_target_are_excluded_with_warning(tmp_path):
    frame = make_linear_frame()
    frame.loc[[3, 4], "y"] = [np.nan, np.inf]
    data, _ = load_table(tmp_path, frame)
    assert len(data.y) == 298 and data.warnings == [
        "Rows with no value in the target column 'y' are excluded: 2 in total."
    ]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, None),
        (lambda f: f.assign(taxed=(f.y * 1.2).round(3)), "'taxed' is a likely copy"),
        (lambda f: f.assign(logged=np.log(f.y)), "'logged' is a likely copy"),
        (lambda f: f.assign(a=ROW_INDICES % 17, b=f.y - ROW_INDICES % 17), "weighted sum of 'a', 'b'"),
        (lambda f: f.assign(size=f["size"].mask(ROW_INDICES % 20 == 0, -200)), 'missing = ["-200"]'),
    ],
)
def test_quality_check_reports_leaks_and_missing_value_codes(tmp_path, transform, expected):
    warnings = check_data_quality(split_rows(*load_table(tmp_path, transform(make_linear_frame()))).train)
    assert expected in warnings[0] if expected else warnings == []


def test_time_column_is_not_dropped_as_row_number(tmp_path):
    assert load_table(tmp_path, make_linear_frame().assign(seq=ROW_INDICES), time="seq")[0].columns[-1].role == "number"


@pytest.mark.parametrize(
    ("target", "terms"),
    [
        (lambda f: (f.a * f.b).round(2), "'a', 'b'"),
        (lambda f: (f.a / f["size"] * 100).round(1), "'size', 'a'"),
        (lambda f: f.b / f["size"] ** 2, "'size', 'b'"),
        (lambda f: f.a * f.b * f.n, "'a', 'b', 'n'"),
        (lambda f: f.a * f.b * (1 + f.y % 1 / 5), None),
    ],
)
def test_quality_check_reports_product_or_ratio_leak(tmp_path, target, terms):
    frame = (
        make_linear_frame()
        .assign(a=ROW_INDICES % 17 + 3, b=ROW_INDICES % 23 * 1.5 + 1, n=ROW_INDICES % 5 - 1)
        .assign(y=target)
    )
    warnings = check_data_quality(
        split_rows(*load_table(tmp_path, frame.rename(columns={"y": "self"}), target="self")).train
    )
    assert f"product or ratio of {terms}:" in warnings[0] if terms else warnings == []


@pytest.mark.parametrize(
    ("settings", "role"),
    [
        ({"group": "site"}, "unused"),
        ({"group": "site", "split": "group", "time": "size"}, "unused"),
        ({"group": "site", "time": "size"}, "number"),
        ({"id": "site"}, "unused"),
        ({"id": "site", "roles": {"SITE": "category"}}, "category"),
    ],
)
def test_id_and_held_out_group_columns_are_unused(tmp_path, settings, role):
    assert (
        load_table(tmp_path, make_linear_frame().assign(site=ROW_INDICES % 40), **settings)[0].columns[-1].role == role
    )
