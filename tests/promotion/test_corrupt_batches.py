import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_daily_frame


def make_days(day_count, start=0):
    """Return rows whose target depends on `price` and `temperature`, and not on `distance` or the two labels."""
    frame, random = make_daily_frame(day_count, shops=12, start=start), np.random.default_rng([1, start])
    return frame.assign(
        temperature=random.uniform(2, 8, len(frame)).round(2),
        distance=random.uniform(50, 90, len(frame)).round(1),
        color=random.choice(["red", "blue"], len(frame)),
        y=lambda f: f.y - 4 * f.temperature + 20,
    )


def append_rows(*frames):
    return pd.concat([HISTORY, *frames], ignore_index=True)


def swap_columns(frame, first, second):
    return frame.assign(**{first: frame[second], second: frame[first]})


HISTORY, BATCH, LATER = make_days(80), make_days(2, start=80), make_days(4, start=82)


CORRUPT_BATCHES = {
    "targets x100": (BATCH.assign(y=BATCH.y * 100), "times what the model predicts"),
    "targets x6": (BATCH.assign(y=BATCH.y * 6), "times what the model predicts"),
    "targets /10": (BATCH.assign(y=BATCH.y / 10), "times what the model predicts"),
    "price in cents": (BATCH.assign(price=BATCH.price * 100), "'price'"),
    "price in hundreds": (BATCH.assign(price=BATCH.price / 100), "'price'"),
    "Fahrenheit": (BATCH.assign(temperature=BATCH.temperature * 1.8 + 32), "'temperature'"),
    "idle column in meters": (BATCH.assign(distance=BATCH.distance * 1000), "'distance'"),
    "overlapping numbers swapped": (swap_columns(BATCH, "price", "temperature"), "'price' and 'temperature'"),
    "disjoint numbers swapped": (swap_columns(BATCH, "price", "distance"), "'price' and 'distance'"),
    "categories swapped": (swap_columns(BATCH, "shop", "color"), "'shop' and 'color'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", CORRUPT_BATCHES)
def test_corrupt_batch_is_held_also_after_valid_rows_follow(run_after_champion, fault):
    batch, expected = CORRUPT_BATCHES[fault]
    for table in (append_rows(batch), append_rows(batch, LATER)):
        decision = run_after_champion(table).decision
        assert decision.held
        assert expected in decision.reason


@pytest.mark.slow
def test_lasting_fivefold_jump_is_never_confirmed_by_later_runs(run_after_champion):
    first, second = (frame.assign(y=frame.y * 5.5) for frame in (BATCH, LATER))
    last_run = run_after_champion(append_rows(first)).saved
    assert run_after_champion(append_rows(first, second), last_run).decision.held


@pytest.mark.slow
def test_feature_shift_that_moves_the_target_is_not_held(run_after_champion):
    heat_wave = BATCH.assign(temperature=BATCH.temperature + 8, y=BATCH.y - 32)
    assert not run_after_champion(append_rows(heat_wave)).decision.held


def test_jump_on_newest_day_is_held_in_a_first_run(tmp_path):
    decision = PipelineRun(tmp_path, append_rows(make_days(1, start=80).assign(y=lambda f: f.y * 100))).decision
    assert decision.held
    assert "times what the model predicts" in decision.reason


@pytest.mark.slow
def test_seasonal_peak_that_the_table_has_had_before_is_not_held(tmp_path):
    history = HISTORY.assign(y=HISTORY.y * np.where(HISTORY.day.between("2024-01-10", "2024-01-11"), 2.5, 1))
    table = pd.concat([history, BATCH.assign(y=BATCH.y * 2.5)], ignore_index=True)
    assert not PipelineRun(tmp_path, table, PipelineRun(tmp_path, history).saved).decision.held


LEAKS = {
    "copy": lambda f: f.assign(gross=f.y * 1.19),
    "noisy copy": lambda f: f.assign(gross=f.y + np.random.default_rng(0).normal(0, 1, len(f))),
    "only in new rows": lambda f: f.assign(gross=f.y.where(f.day > HISTORY.day.max())),
    "sum": lambda f: f.assign(gross=f.y + f.distance),
}


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKS)
def test_new_leak_is_held_and_named(run_after_champion, leak):
    decision = run_after_champion(LEAKS[leak](append_rows(BATCH))).decision
    assert decision.held
    assert "'gross'" in decision.reason
    assert "leak" in decision.reason


@pytest.mark.slow
@pytest.mark.parametrize("split", ["time", "hash"])
def test_champion_cannot_win_by_a_dropped_column(tmp_path, split):
    champion = PipelineRun(tmp_path, LEAKS["copy"](HISTORY), split=split).saved
    table = append_rows(BATCH).assign(gross=lambda f: 1.19 * f.y.where(f.index < len(HISTORY)))
    decision = PipelineRun(tmp_path, table, champion, split=split, drop=["gross"]).decision
    assert decision.promoted
    assert "uses 'gross', now dropped" in decision.reason


@pytest.mark.slow
@pytest.mark.parametrize("factor", [100, 0.01])
def test_fault_that_arrives_one_row_at_a_time_is_held_from_the_third_row(tmp_path, factor):
    table = make_daily_frame(305, shops=1).assign(y=lambda f: f.y * np.where(f.index >= 300, factor, 1))
    champion, is_held = None, []
    for row_count in range(300, 306):
        run = PipelineRun(tmp_path, table.head(row_count), champion)
        champion = run.saved if run.decision.promoted else champion
        is_held.append(run.decision.held)
    assert is_held == [False, False, False, True, True, True]


def test_unit_change_in_one_series_is_held_and_named(run_after_champion):
    batch = make_days(12, start=80).assign(y=lambda f: f.y / np.where(f.shop == "s3", 100, 1))
    assert "Where 'shop' is s3," in run_after_champion(append_rows(batch)).decision.reason


def test_one_invalid_cell_does_not_hold_the_run(run_after_champion):
    batch = BATCH.assign(price=BATCH.price.astype(object).mask(BATCH.index == 3, "ask"))
    assert not run_after_champion(append_rows(batch)).decision.held


@pytest.mark.slow
def test_dropping_a_column_does_not_disable_validation(tmp_path):
    champion = PipelineRun(tmp_path, HISTORY, split="hash").saved
    table = append_rows(BATCH.assign(y=BATCH.y * 6))
    assert PipelineRun(tmp_path, table, champion, split="hash", drop=["color"]).decision.held


@pytest.mark.slow
def test_existing_column_that_becomes_a_leak_is_held(tmp_path):
    random = np.random.default_rng(0)
    history = HISTORY.assign(key=HISTORY.index, y=HISTORY.y + random.normal(0, 8, len(HISTORY)))
    champion = PipelineRun(tmp_path, history, id="key").saved
    leaked = history.assign(distance=history.y + random.normal(0, 1, len(history)))
    assert "'distance' now predicts the target" in PipelineRun(tmp_path, leaked, champion, id="key").decision.reason
