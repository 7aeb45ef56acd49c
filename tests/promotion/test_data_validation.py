import numpy as np
import pandas as pd
import pytest

from factories import PipelineRun, make_daily_frame, make_linear_frame

HISTORY, BATCH = make_daily_frame(), make_daily_frame(1, start=200)


def concatenate_frames(*parts):
    return pd.concat(parts, ignore_index=True)


def shuffle_targets(frame):
    return frame.assign(y=np.random.default_rng(0).permutation(frame.y))


CORRUPT_TABLES = {
    "cut off": (HISTORY.head(1800), "shrunk|now has"),
    "cut off, newest first": (concatenate_frames(HISTORY, BATCH)[::-1].head(1800), "shrunk"),
    "a shop is gone": (concatenate_frames(HISTORY, BATCH).query("shop != 's3'"), "'s3' had 200 rows"),
    "a blank column": (concatenate_frames(HISTORY, BATCH).assign(price=None), "'price' is missing in 100%"),
    "new batch missing": (
        concatenate_frames(HISTORY, BATCH.assign(price=None)),
        "newest rows have missing values in 'price'",
    ),
    "all doubled": (concatenate_frames(HISTORY, HISTORY), "ran twice"),
    "new batch duplicated": (concatenate_frames(HISTORY, BATCH, BATCH), "ran twice"),
    "doubled after valid batches": (
        concatenate_frames(HISTORY, make_daily_frame(9, start=200), *[make_daily_frame(1, start=209)] * 2),
        "ran twice",
    ),
    "in cents": (concatenate_frames(HISTORY, BATCH).assign(y=lambda f: f.y * 100), "another scale"),
    "with tax": (concatenate_frames(HISTORY, BATCH).assign(y=lambda f: f.y * 1.19), "another scale"),
    "all scrambled": (shuffle_targets(HISTORY), "no longer correlate"),
    "new batch shuffled": (concatenate_frames(HISTORY, shuffle_targets(BATCH)), "do not correlate"),
    "scrambled after valid batches": (
        concatenate_frames(HISTORY, make_daily_frame(9, start=200), shuffle_targets(make_daily_frame(1, start=209))),
        "do not correlate",
    ),
    "new batch zero": (concatenate_frames(HISTORY, BATCH.assign(y=0)), "targets are 0"),
    "new batch in cents": (concatenate_frames(HISTORY, BATCH.assign(y=BATCH.y * 100)), "times what the model predicts"),
}
VALID_TABLES = {
    "one batch": concatenate_frames(HISTORY, BATCH),
    "a rolling window": concatenate_frames(HISTORY, make_daily_frame(30, start=200)).tail(4000),
    "corrections": concatenate_frames(HISTORY.assign(y=HISTORY.y + np.random.default_rng(0).normal(0, 2, 4000)), BATCH),
    "a new shop": concatenate_frames(HISTORY, BATCH, BATCH.head(1).assign(shop="new")),
    "a rise": concatenate_frames(HISTORY, BATCH.assign(y=BATCH.y * 1.3)),
    "a new pattern": concatenate_frames(
        HISTORY, make_daily_frame(4, start=200).assign(y=lambda f: f.y + 60 - 20 * f.price)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CORRUPT_TABLES)
def test_corrupt_table_is_held_with_reason(run_after_champion, kind):
    frame, reason = CORRUPT_TABLES[kind]
    decision = run_after_champion(frame).decision
    assert decision.held and not decision.promoted and pd.Series(decision.reason).str.contains(reason)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", VALID_TABLES)
def test_valid_table_is_not_held(run_after_champion, kind):
    assert not run_after_champion(VALID_TABLES[kind]).decision.held


@pytest.mark.slow
def test_moderate_level_shift_is_held_until_later_rows_confirm_it(run_after_champion):
    jumped = [make_daily_frame(1, shops, start=day).assign(y=lambda f: f.y * 3) for day, shops in ((200, 20), (201, 1))]
    first = run_after_champion(concatenate_frames(HISTORY, jumped[0]))
    assert first.decision.held and run_after_champion(concatenate_frames(HISTORY, jumped[0]), first.saved).decision.held
    assert not run_after_champion(concatenate_frames(HISTORY, *jumped), first.saved).decision.held


@pytest.mark.slow
def test_shuffled_targets_are_detected_while_champion_lags_concept_drift(tmp_path):
    flipped = make_daily_frame(41, start=200).assign(y=lambda f: f.y + 60 - 20 * f.price)
    table = concatenate_frames(make_daily_frame(40, start=160), flipped.head(800))
    champion = PipelineRun(tmp_path, table).saved
    batches = flipped.tail(20), shuffle_targets(flipped.tail(20))
    assert [PipelineRun(tmp_path, concatenate_frames(table, batch), champion).decision.held for batch in batches] == [
        False,
        True,
    ]


@pytest.mark.slow
def test_missing_values_are_held_only_beyond_longest_previous_outage(tmp_path):
    old = HISTORY.assign(price=HISTORY.price.mask(HISTORY.day.between("2024-02-01", "2024-02-03")))
    champion = PipelineRun(tmp_path, old).saved
    outages = [concatenate_frames(old, make_daily_frame(days, start=200).assign(price=np.nan)) for days in (2, 5)]
    assert [PipelineRun(tmp_path, frame, champion).decision.held for frame in outages] == [False, True]


@pytest.mark.slow
def test_all_zero_batch_of_sparse_target_is_not_held(tmp_path):
    rare = make_linear_frame(2000).assign(y=lambda f: f.y * (np.random.default_rng(0).random(2000) < f["size"] / 50))
    assert not PipelineRun(
        tmp_path, concatenate_frames(rare, make_linear_frame(20, seed=1).assign(y=0)), PipelineRun(tmp_path, rare).saved
    ).decision.held
