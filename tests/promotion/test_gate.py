import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_daily_frame, make_linear_frame


@pytest.fixture
def run_after_champion(tmp_path):
    """The run on a table that follows a champion trained on an earlier one."""

    def run_pipeline(earlier, frame, first=None, **settings):
        return PipelineRun(
            tmp_path, frame, PipelineRun(tmp_path, earlier, **(settings if first is None else first)).saved, **settings
        )

    return run_pipeline


def concatenate_frames(*parts):
    return pd.concat(parts, ignore_index=True)


def test_first_model_is_promoted_only_with_skill(tmp_path):
    assert PipelineRun(tmp_path, make_linear_frame()).decision.promoted
    noise = PipelineRun(tmp_path, make_linear_frame().assign(y=np.random.default_rng(5).normal(size=300))).decision
    assert not noise.promoted and "does not beat the mean" in noise.reason
    assert not PipelineRun(tmp_path, make_linear_frame(), test_size=0).decision.promoted


def test_tie_keeps_champion_without_time_axis(run_after_champion):
    run = run_after_champion(make_linear_frame(600), make_linear_frame(600), baselines=["boosting"], preset="fast")
    assert not run.decision.promoted and run.decision.reason.startswith("The two are not distinguishable")
    assert run.decision.champion_score == pytest.approx(run.champion.record.metrics["test_rmse"])
    assert run.decision.rows == len(run.split.test_rows)


@pytest.mark.slow
def test_challenger_is_promoted_after_concept_drift(run_after_champion):
    assert run_after_champion(
        make_linear_frame(400), concatenate_frames(make_linear_frame(400), make_linear_frame(1200, seed=1, slope=4))
    ).decision.promoted


def test_informative_new_column_is_promoted_on_same_test_rows(run_after_champion):
    frame = make_linear_frame(600).assign(bonus=np.arange(600) % 5, y=lambda f: f.y + f.bonus)
    run = run_after_champion(frame.drop(columns="bonus"), frame)
    assert run.decision.promoted and run.decision.rows == len(run.champion.record.held_out.ids)


@pytest.mark.slow
@pytest.mark.parametrize("refit", [True, False])
def test_comparison_excludes_training_rows_after_split_change(run_after_champion, refit):
    run = run_after_champion(make_linear_frame(1000), make_linear_frame(1000), first={"split": "order", "refit": refit})
    assert run.decision.rows == (run.split.test_rows >= 800).sum() < 60


def test_too_few_comparable_rows_keep_champion(run_after_champion):
    decision = run_after_champion(
        make_linear_frame(400), make_linear_frame(400, slope=5), first={"split": "order", "test_size": 0.1}
    ).decision
    assert not decision.promoted and decision.reason.startswith("Too few comparable rows")


def test_unscorable_champion_holds_run(run_after_champion):
    decision = run_after_champion(make_linear_frame(), make_linear_frame().drop(columns="kind")).decision
    assert decision.held and "cannot be scored" in decision.reason and "'kind'" in decision.reason


def test_too_few_test_groups_keep_champion(run_after_champion):
    shop = np.arange(600) % 12
    run = run_after_champion(
        make_linear_frame(600).assign(shop=shop), make_linear_frame(600, slope=5).assign(shop=shop), group="shop"
    )
    assert "the gate needs 5" in run.split.warnings[0] and "groups are new" in run.decision.reason


@pytest.mark.slow
def test_r2_collapse_is_held_when_all_rows_are_new(run_after_champion):
    noisy = make_linear_frame(2000, seed=1).assign(y=lambda f: f.y / 2 + np.random.default_rng(0).normal(10, 5, 2000))
    decision = run_after_champion(make_linear_frame(2000), noisy).decision
    assert decision.held and not decision.promoted


@pytest.mark.slow
def test_tie_promotes_newer_model_on_time_axis(run_after_champion):
    decision = run_after_champion(
        make_daily_frame(), concatenate_frames(make_daily_frame(), make_daily_frame(1, start=200))
    ).decision
    assert decision.promoted and "was trained on newer rows" in decision.reason and decision.rows > 300
    assert not run_after_champion(make_daily_frame(), make_daily_frame()).decision.promoted


def test_worse_newer_model_is_rejected_on_time_axis(run_after_champion):
    decision = run_after_champion(
        make_daily_frame(),
        concatenate_frames(make_daily_frame(), make_daily_frame(1, start=200)),
        first={},
        baselines=["mean"],
    ).decision
    assert not decision.promoted and not decision.held and decision.reason.startswith("The champion is better")


@pytest.mark.slow
@pytest.mark.parametrize("typo", ["2042-01-01", "2024-09-01", "2014-01-01", None])
def test_misdated_row_does_not_affect_comparison_or_rolling_window(run_after_champion, typo):
    old = make_daily_frame().assign(day=lambda f: f.day.mask(f.index == 2000, typo and pd.Timestamp(typo)))
    decision = run_after_champion(
        old, concatenate_frames(old, make_daily_frame(60, start=200)).tail(4000), first={}, baselines=["mean"]
    ).decision
    assert decision.reason.startswith("The champion is better") and decision.rows > 300


def test_rolling_window_on_trend_is_not_reported_as_re_export(run_after_champion):
    table = make_daily_frame(430, 1).assign(y=lambda f: f.y / 10 + f.index)
    assert not run_after_champion(table.head(400), table.tail(400)).decision.warnings


def test_missing_dates_do_not_change_split_method(run_after_champion):
    assert (
        run_after_champion(
            make_daily_frame(), make_daily_frame().assign(day=lambda f: f.day.mask(f.index % 10 == 0))
        ).split.method
        == "time"
    )


@pytest.mark.slow
def test_hash_split_champion_is_compared_only_on_later_rows(run_after_champion):
    run = run_after_champion(
        make_daily_frame(),
        concatenate_frames(make_daily_frame(), make_daily_frame(3, start=200)),
        first={"split": "hash", "refit": False},
    )
    assert run.split.method == "time" and run.decision.rows == 60 and run.decision.promoted


@pytest.mark.slow
def test_changed_metric_applies_to_both_models(run_after_champion):
    skewed = make_linear_frame(2000).assign(y=lambda f: f.y + np.random.default_rng(0).lognormal(0, 1.3, 2000))
    decision = run_after_champion(skewed, skewed, first={}, metric="quantile").decision
    assert decision.promoted and "pinball loss at 0.9" in decision.reason


def test_float32_row_ids_match_between_csv_and_parquet(tmp_path):
    frame = make_linear_frame().assign(size=lambda f: f["size"] / 7)
    champion = PipelineRun(tmp_path, frame).saved
    narrow = frame.astype({"size": "float32"})
    narrow.to_parquet(tmp_path / "t.parquet")
    for run in (PipelineRun(tmp_path, narrow, champion), PipelineRun(tmp_path, None, champion, name="t.parquet")):
        assert set(run.split.ids[run.split.test_rows]) == set(champion.record.held_out.ids)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_rounded_re_export_is_detected_and_excluded_from_comparison(run_after_champion, shuffled):
    rounded = make_linear_frame(1000).round({"size": 2})
    run = run_after_champion(make_linear_frame(1000), rounded.sample(frac=1, random_state=0) if shuffled else rounded)
    assert "re-export" in run.decision.warnings[0] and run.decision.rows < 0.4 * len(run.split.test_rows)
    assert not run.decision.held


@pytest.mark.slow
def test_id_column_keeps_split_assignment_after_rounding(run_after_champion):
    frame = make_linear_frame(1000).assign(ref=[f"r{n}" for n in range(1000)])
    run = run_after_champion(frame, frame.round({"size": 1}), id="ref")
    assert run.decision.rows == len(run.split.test_rows) and not run.decision.warnings
