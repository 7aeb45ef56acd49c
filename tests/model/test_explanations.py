import itertools
import math
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import ALL_FAMILIES, PipelineRun, make_daily_frame, make_linear_frame
from pipeline import TabularRegressor
from pipeline.errors import InputError
from pipeline.model.explanations import compute_shapley_values
from pipeline.model.serialization import SavedModel
from processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.estimator.DataWarning")


def compute_exact_shapley_values(predict_rows, row, background):
    """Return each column's marginal contribution to `row`, as a weighted mean over all coalitions."""
    names, size = list(row), len(next(iter(background.values())))

    def evaluate_coalition(coalition):
        return predict_rows({n: np.full(size, row[n]) if n in coalition else background[n] for n in names}).mean()

    return [
        sum(
            (evaluate_coalition({*coalition, name}) - evaluate_coalition(coalition))
            / (len(names) * math.comb(len(names) - 1, count))
            for count in range(len(names))
            for coalition in itertools.combinations(set(names) - {name}, count)
        )
        for name in names
    ]


@given(st.integers(1, 4), st.integers(0, 1000))
def test_pairwise_interactions_are_exact(columns, seed):
    random = np.random.default_rng(seed)
    products = random.normal(size=(columns, columns))
    rows, background = (dict(zip("abcd", random.integers(3, size=(columns, n)) * 1.0, strict=False)) for n in (3, 5))

    def predict_rows(values):
        table = np.column_stack(list(values.values()))
        return np.einsum("ri,ij,rj->r", table, products, np.cos(table))

    _, effects = compute_shapley_values(predict_rows, rows, background)
    for index, row_effects in enumerate(effects):
        assert row_effects == pytest.approx(
            compute_exact_shapley_values(predict_rows, {n: v[index] for n, v in rows.items()}, background)
        )


def test_higher_order_interactions_are_within_tolerance():
    random = np.random.default_rng(0)
    row, background = dict.fromkeys("abcde", 1.5), dict(zip("abcde", random.uniform(0.5, 1.5, (5, 128)), strict=True))

    def predict_rows(values):
        return np.prod(list(values.values()), axis=0)

    _, (effects,) = compute_shapley_values(
        predict_rows, {name: np.array([cell]) for name, cell in row.items()}, background
    )
    assert effects == pytest.approx(compute_exact_shapley_values(predict_rows, row, background), rel=0.03)


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    """A run on columns of every role, with missing values, a target transform and active bounds."""
    frame = make_daily_frame(30, 12).sample(frac=1, random_state=0, ignore_index=True)
    frame["note"] = [f"a long remark about parcel {row} and its {row % 7} owners" for row in frame.index]
    frame = frame.assign(**{name: frame[name].mask(frame.index % 11 == 0) for name in ("day", "shop", "price", "note")})
    settings = {"split": "hash", "target_transform": "log", "bounds": [70, 100], "roles": {"note": "text"}}
    return frame, PipelineRun(tmp_path_factory.mktemp("mixed"), frame, **ALL_FAMILIES, **settings)


@pytest.mark.slow
def test_effects_sum_to_prediction_for_every_family(mixed_run):
    frame, run = mixed_run
    for served in run.served.values():
        scored = served.model.predict(frame.head(12), explain=True)
        assert list(scored.columns[4:]) == ["base", "effect_day", "effect_shop", "effect_price", "effect_note"]
        assert scored.iloc[:, 4:].sum(axis=1).to_numpy() == pytest.approx(scored.prediction, rel=1e-12)
        assert scored.base[0] == pytest.approx(served.model.predict(frame).prediction.mean(), abs=0.1)
        assert served.model.explain(frame.head(0)).shape == (0, 5)


def test_effects_are_invariant_to_serialization_and_batch_size(mixed_run, tmp_path, monkeypatch):
    frame, run = mixed_run
    batch_effects = run.saved.model.explain(frame.head(12))
    run.saved.save(tmp_path)
    stored = SavedModel.load(tmp_path).model
    pd.testing.assert_frame_equal(stored.explain(frame.head(12)), batch_effects, check_exact=True)
    monkeypatch.setattr("pipeline.model.explanations._MAX_BLOCK_CELLS", 1_000)
    pd.testing.assert_frame_equal(stored.explain(frame.iloc[[11, 3]]), batch_effects.iloc[[11, 3]], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("weight_of_b", [1, 4])
def test_effects_are_relative_to_weighted_mean_row(weight_of_b):
    frame = make_linear_frame(1000)
    weights, rows = np.where(frame.kind == "B", weight_of_b, 1), frame[["size", "kind"]]
    model = TabularRegressor("sklearn", settings={"baselines": ["linear"]}).fit(rows, frame.y, sample_weight=weights)
    effects = model.explain(rows.head(20))
    for name, term in {"size": 3 * frame["size"], "kind": 5 * (frame.kind == "B")}.items():
        expected = term.head(20) - np.average(term, weights=weights)
        assert effects[f"effect_{name}"].to_numpy() == pytest.approx(expected, abs=0.15)


def test_format_1_model_rejects_unsupported_options(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/fixtures/format-1.zip") as archive:
        archive.extractall(tmp_path)
    model = SavedModel.load(next(tmp_path.rglob("model.safetensors")).parent).model
    for options in ({"level": 0.8}, {"explain": True}):
        with pytest.raises(InputError, match=r"format 1"):
            model.predict(pd.read_csv(tmp_path / "old.csv"), **options)
