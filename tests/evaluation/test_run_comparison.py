import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.evaluation.run_comparison import RunOutputs, compare_runs
from pipeline.evaluation.run_history import StoredRun
from pipeline.evaluation.shared_rows import StoredTestRows, match_shared_rows
from pipeline.reports.rendering import render_page

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["x", "y"])


def make_outputs(run_id, rows, errors, groups=None, **params):
    """Return a run with the test rows `rows` and these `errors`. Its row hashes match no other run's."""
    predictions = rows.y + errors
    table = rows.assign(prediction=predictions, prediction_sklearn=predictions)
    table.insert(0, "row_hash", [f"{run_id}{index}" for index in range(len(rows))])
    table.insert(0, "row", range(len(rows)))
    scoring = None if groups is None else pd.DataFrame({"row": table.row, "target": rows.y, "group": groups})
    run = StoredRun(run_id, "table", 0, "FINISHED", {"target": "y", **params}, {"best_family": "sklearn"}, {})
    return RunOutputs(run, {}, StoredTestRows.from_tables(table, scoring, run.settings))


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=12), min_size=2, max_size=3))
def test_shared_rows_are_the_multiset_intersection(selections):
    tests = [
        make_outputs(f"run{index}-", ROWS.iloc[rows].reset_index(drop=True), 0).test
        for index, rows in enumerate(selections)
    ]
    shared = [
        np.array(rows)[indices].tolist() for rows, indices in zip(selections, match_shared_rows(tests), strict=True)
    ]
    expected = [row for row in range(9) for _ in range(min(rows.count(row) for rows in selections))]
    assert sorted(shared[0]) == expected
    assert all(rows == shared[0] for rows in shared)


def test_interval_of_equally_good_runs_spans_zero_in_most_samples():
    rng = np.random.default_rng(1)
    verdicts = [
        compare_runs([make_outputs(name, ROWS.head(100), rng.normal(size=100)) for name in "ab"]).differences[0].verdict
        for _ in range(30)
    ]
    assert verdicts.count("not distinguishable") >= 26


def test_pairing_detects_a_small_consistent_difference():
    errors = np.random.default_rng(1).normal(size=400)
    comparison = compare_runs([make_outputs("a", ROWS, errors), make_outputs("b", ROWS, 0.99 * errors)])
    assert comparison.differences[0].verdict == "better"
    assert comparison.differences[0].difference == pytest.approx(-0.01 * np.sqrt(np.mean(errors**2)))
    assert comparison.conclusion.startswith("The lowest RMSE is that of run 2, and every other")


def test_rows_of_one_group_are_resampled_together():
    rng, groups = np.random.default_rng(1), np.arange(400) // 40
    errors = rng.normal(size=(2, 10))[:, groups]

    def measure_width(groups):
        difference = compare_runs(
            [make_outputs("a", ROWS, errors[0], groups), make_outputs("b", ROWS, errors[1], groups)]
        ).differences[0]
        return difference.high - difference.low

    assert measure_width(groups) > 4 * measure_width(None)


@pytest.mark.parametrize(
    ("second_rows", "params", "conclusion"),
    [
        (ROWS.iloc[180:], {}, "Too few test rows are shared to compare the runs: 20 "),
        (ROWS.iloc[200:], {}, "Too few test rows are shared to compare the runs: 0 "),
        (ROWS.assign(y=ROWS.y + 1), {}, "Too few test rows are shared to compare the runs: 0 "),
        (ROWS, {"target": "x"}, "The runs predict different targets"),
    ],
)
def test_runs_without_enough_shared_rows_get_no_interval(second_rows, params, conclusion):
    comparison = compare_runs([make_outputs("a", ROWS.head(200), 1), make_outputs("b", second_rows, 2, **params)])
    assert comparison.conclusion.startswith(conclusion)
    assert not comparison.differences


def test_page_escapes_labels_and_settings(tmp_path):
    outputs = [make_outputs(name, ROWS, 1, label=f"<script>{name}", query=f"<script>{name}") for name in "ab"]
    render_page(tmp_path / "page.html", "compare.html", comparison=compare_runs(outputs))
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page
    assert "run 2 (&lt;script&gt;b)" in page
