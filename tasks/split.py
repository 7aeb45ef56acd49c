"""Splitting the dataset into training and test rows."""

import logging
from dataclasses import replace

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.external_test import append_test_source
from pipeline.data.row_keys import choose_row_key
from pipeline.data.split import Split, split_rows
from pipeline.errors import InputError
from pipeline.parsing.strings import normalize_name
from pipeline.tasks.stage import declare_task
from pipeline.tracking.history import load_split_keys, log_split_key
from pipeline.tracking.registry import CHALLENGER, CHAMPION
from pipeline.tracking.replay import load_split_record, log_split
from pipeline.tracking.runs import TrainingRun
from pipeline.training.extreme_rows import exclude_extreme_rows

log = logging.getLogger("pipeline")


@declare_task("split")
def split_dataset(run: TrainingRun, data: Dataset) -> tuple[Dataset, Split]:
    """Split `data` as the model's previous runs did, which must have the same target. Append any `test_source`."""
    champion = run.registry.find_saved_model(CHAMPION)
    previous = champion or run.registry.find_saved_model(CHALLENGER)
    if previous and normalize_name(previous.model.target.name) != normalize_name(data.target.name):
        raise InputError(
            f"The model {data.name!r} predicts {previous.model.target.name!r}, not {data.target.name!r}. "
            "Set --name to register this target as a separate model."
        )
    snapshot = champion.record.snapshot if champion else None
    time_column = snapshot.time_column if snapshot else None
    record = previous.record if previous else None
    known_ids = (record.snapshot.ids, record.held_out.ids) if record and record.snapshot and record.held_out else None

    if run.settings.data.split_from:
        split = split_rows(data, run.settings, record=load_split_record(run.settings.data.split_from))
    else:
        split = split_rows(data, run.settings, load_split_keys(run, champion), time_column, known_ids)
        split = _note_inherited_key(split, data, run)
    log_split_key(run, split.key)
    log_split(run, split)
    split = append_test_source(exclude_extreme_rows(split, run.settings.modeling), run.settings)
    log.info("%s", split.reason)
    return split.data, split


def _note_inherited_key(split: Split, data: Dataset, run: TrainingRun) -> Split:
    """Return `split`, with a sentence in its reason if a run under a new name would hold out other rows."""
    if split.method != "hash" or run.settings.data.id or not run.last_run:
        return split
    if np.array_equal(split.ids >> 32, choose_row_key(data)[1] >> 32):  # These bits decide the side.
        return split
    note = "Rows are identified as in this name's earlier runs; under another name, use --from-run for the same split."
    return replace(split, reason=f"{split.reason} {note}")
