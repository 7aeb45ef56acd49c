import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, load_table, make_daily_frame, make_linear_frame
from pipeline.errors import InputError
from pipeline.evaluation.held_out import HeldOutRows, build_predictions_table
from pipeline.evaluation.segments import compute_segments, read_segment_columns
from pipeline.metrics.definitions import MAE, RMSE
from pipeline.metrics.uncertainty import ScoringSet, estimate_score


def make_held_out_rows(y, predictions, weights=None, metric=RMSE):
    rows = np.arange(len(y))
    return HeldOutRows(
        "test", rows, ScoringSet(y, rows, weights, metric), predictions, predictions - 1, predictions + 1
    )


def test_predictions_table_reproduces_test_metrics_and_source_values(tmp_path):
    frame = make_daily_frame().assign(prediction="=1+1").sample(frac=1, random_state=0, ignore_index=True)
    run = PipelineRun(tmp_path, frame, metric="mae")
    table = build_predictions_table(run.data, run.split, run.evaluation)
    source_columns = table.iloc[:, 3:8].set_axis(frame.columns, axis=1).reset_index(drop=True)
    pd.testing.assert_frame_equal(source_columns, frame.iloc[table.row - 2].reset_index(drop=True), check_dtype=False)
    assert table.row_hash.is_unique and table.groupby("test_period").day.min().is_monotonic_increasing
    for name in ("mean", "linear", "sklearn"):
        assert (table[f"prediction_{name}"] - table.y).abs().mean() == pytest.approx(run.metrics[name]["test_mae"])
    assert table.y.between(table.lower, table.upper).mean() == pytest.approx(run.metrics["sklearn"]["test_coverage"])


def test_segments_use_metric_and_sample_weights():
    cells = np.array(["a", "a", "b", None, "a"], object)
    held_out = make_held_out_rows(np.zeros(5), np.array([2, -0.5, 3, 0, 0.5]), np.array([2.0, 1, 1, 1, 1]), MAE)
    segments = [(s.label, s.rows, s.error, s.bias, s.coverage, s.error_se) for s in compute_segments(cells, held_out)]
    assert segments == [("a", 3, 1.25, 1, 0.5, None), ("b", 1, 3, 3, 0, None), ("(blank)", 1, 0, 0, 1, None)]


@pytest.mark.parametrize(
    ("cells", "first", "count"),
    [
        (1950.0 + np.arange(100), "1950 to 1969", 5),
        (np.arange(900.0) % 45, "0", 45),
        (47.6 + np.arange(100) / 1e4, "47.6 to 47.6019", 5),
        (np.arange(100).astype("datetime64[D]").astype("datetime64[us]"), "1970-01-01 to 1970-01-20", 5),
        (np.arange(100).astype(str).astype(object), "0", 61),
        (np.r_[np.zeros(90), np.arange(20.0), np.nan], "0", 3),
        (np.full(9, np.nan), "(blank)", 1),
    ],
)
def test_segments_partition_all_rows(cells, first, count):
    segments = compute_segments(cells, make_held_out_rows(np.zeros(len(cells)), np.ones(len(cells))))
    assert (segments[0].label, len(segments), sum(segment.rows for segment in segments)) == (first, count, len(cells))


@pytest.mark.parametrize("metric", [RMSE, MAE], ids=["rmse", "mae"])
def test_standard_error_matches_sampling_distribution_with_groups_and_weights(metric):
    random, groups = np.random.default_rng(0), np.arange(600) // 6
    targets = ScoringSet(np.zeros(600), groups, random.uniform(0.2, 3, 600), metric)
    scores, errors = np.array([estimate_score(random.normal(size=100)[groups], targets) for _ in range(400)]).T
    assert errors.mean() == pytest.approx(scores.std(), rel=0.1)


def test_read_segment_columns_accepts_dropped_column_and_rejects_unknown_name(tmp_path):
    data, settings = load_table(tmp_path, make_linear_frame(), drop=["kind"])
    assert set(read_segment_columns(data, settings.with_values(segments="KIND"))["kind"]) == {"A", "B"}
    with pytest.raises(InputError, match=r"No column 'knd' \(named in `segments`\).*'kind'"):
        read_segment_columns(data, settings.with_values(segments="knd"))
