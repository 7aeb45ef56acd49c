import math
import tomllib

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.loading import load_settings
from pipeline.config.serialization import flatten_settings, format_config
from pipeline.config.settings import Settings

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="?&;:"), min_size=1, max_size=8)
PARAMETERS = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats(allow_nan=False) | TEXT,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(TEXT, values, max_size=2),
    max_leaves=4,
)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "bounds": st.sampled_from([[0, math.inf], [-math.inf, 1], [-math.inf, math.inf]]),
        "roles": st.dictionaries(TEXT, st.just("category"), max_size=2),
        "target": TEXT | st.lists(TEXT, min_size=1, max_size=2),
        "monotone": st.dictionaries(TEXT, st.sampled_from(["increasing", "decreasing"]), max_size=2),
        "bands": st.dictionaries(TEXT, st.just([25, 40.5]), max_size=2),
        "exposure": TEXT,
        "query": TEXT,
        "derived_features": st.sampled_from(["none", {"neighbours": False}]),
        "search": st.sampled_from([{"hidden": [[]]}, {"trials": 0, "include": [{"epochs": None, "hidden": [8]}]}]),
        "estimators": st.builds(lambda value: {"own": {"import": "a.B", "params": {"value": value}}}, PARAMETERS),
    },
)


@hypothesis.settings(max_examples=20)
@given(VALUES)
def test_stored_config_loads_as_the_same_settings(tmp_path, values):
    settings = Settings(source="/data/table.csv", **values)
    (tmp_path / "config.toml").write_text(format_config(settings, {"run_id": "abc"}), "utf-8")
    assert load_settings(tmp_path / "config.toml") == settings.with_values(split_from="abc")


def test_stored_config_holds_every_default():
    stored = tomllib.loads(format_config(Settings(source="a.csv"), {}))
    assert {name for name, field in Settings.get_flat_fields().items() if field.default is not None} <= stored.keys()


def test_stored_config_and_params_hold_no_secret():
    settings = Settings(
        source="postgresql://me:s3cret@db/shop",
        test_source="https://files/test.csv?token=s3cret",
        notify="slack://s3cret",
        query="select * from dblink('postgresql://me:s3cret@other/x', 'select 1')",
        roles={"token": "category"},
        estimators={"own": {"import": "a.B", "params": {"api_key": "s3cret", "token_pattern": "x"}}},
    )
    text = format_config(settings, {})
    assert "s3cret" not in text
    assert tomllib.loads(text)["provenance"]["masked"] == [["query"], ["estimators", "own", "params", "api_key"]]
    assert "s3cret" not in flatten_settings(settings)["estimators.own"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("uci_url", {"source": "uci:1"}),
        ("synthetic.seed", {"source": "synthetic:line"}),
        ("quantile", {"metric": "quantile"}),
        ("search.optimizer", {"families": ["torch"]}),
        ("contamination", {"outliers": "lof"}),
        ("drop", {"drop": ["a"]}),
    ],
)
def test_params_list_a_setting_only_where_it_applies(name, values):
    base_values = {"source": "a.csv", "families": ["sklearn"], "outliers": "none"}
    assert name not in flatten_settings(Settings(**base_values))
    assert name in flatten_settings(Settings(**base_values | values))


def test_assignments_reach_the_keys_of_an_estimator():
    assignments = [
        "estimators.lgbm.import=lightgbm.LGBMRegressor",
        "estimators.lgbm.params.max_depth=3",
        "roles.a.b=text",
    ]
    modeling = load_settings(None, assignments, source="a.csv").modeling
    assert modeling.estimators["lgbm"].model_dump(exclude_unset=True) == {
        "import": "lightgbm.LGBMRegressor",
        "params": {"max_depth": 3},
    }
    assert modeling.roles == {"a.b": "text"}
