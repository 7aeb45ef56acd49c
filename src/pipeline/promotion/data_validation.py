"""Validation of a table against the one that the champion was trained on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.row_hashing import hash_rows
from pipeline.data.series_inference import PAST_COVARIATE_REASON
from pipeline.data.split import Split
from pipeline.data.time_axis import get_trimmed_range
from pipeline.data.type_inference import GIVEN_REASON
from pipeline.errors import format_list
from pipeline.evaluation.lookahead import measure_typical_error
from pipeline.evaluation.results import Evaluation
from pipeline.model.model import Model
from pipeline.model.serialization import Record, SavedModel
from pipeline.model.snapshot import Snapshot, to_float32
from pipeline.parsing.strings import normalize_category, normalize_legacy_category, normalize_name
from pipeline.promotion.feature_validation import check_new_features, check_new_leaks
from pipeline.promotion.new_rows import NewRows, get_trailing_windows, sort_rows_by_arrival
from pipeline.promotion.row_matching import MatchedRows, look_up_values
from pipeline.promotion.target_validation import check_level_shift, check_new_targets

_MAX_REMOVED_FRACTION = 0.02  # Fewer lost rows are ordinary deletions.
_WINDOW_TOLERANCE = 0.1  # A rolling window may drop this fraction of the rows beyond what the new ones explain.
_MIN_ROWS = 10
_MAX_MISSING_INCREASE = 0.25
_OUTAGE_FRACTION = 0.9
_FORMULA_CORRELATION = 0.9999  # a correlation that only a formula reaches
_MIN_RELATIVE_CHANGE = 0.1
_MAX_RATIO = 2.0


def validate_data(
    champion: SavedModel, matched: MatchedRows, data: Dataset, split: Split, last_run: Record | None
) -> list[str]:
    """Return a message for each fault. A rolling window is valid, and so is a shift that later rows confirm."""
    record, in_order = champion.record, sort_rows_by_arrival(split)
    new = in_order[~matched.in_table[in_order]]
    structural = [
        *_check_missing_values(champion, new, data, split),
        *_check_row_count(record, matched, split),
        *(_check_categories(record.snapshot, data, split) if record.snapshot else ()),
        *(_check_duplicates(record.snapshot, matched, data) if record.snapshot else ()),
        *(_check_restated_targets(record.snapshot, matched, data) if record.snapshot else ()),
    ]
    if structural:  # These faults would distort the champion's predictions, which the checks below need.
        return structural
    rows = NewRows.from_champion(champion, matched, data, split)
    dropped = find_dropped_columns(champion.model, data)
    if dropped and any(pd.isna(rows.read_values(rows.new)[name]).any() for name in dropped):
        return check_new_leaks(rows)
    return check_new_leaks(rows) or check_new_features(rows) or check_new_targets(rows, last_run)


def validate_without_champion(evaluation: Evaluation, split: Split) -> list[str]:
    """Return a message if the test targets of a time axis have jumped away from the run's own predictions."""
    if not split.time_axis:
        return []
    predictions = np.full(len(split.all_data), np.nan)
    predictions[split.test_rows] = evaluation.test_predictions[evaluation.trained.best]
    in_order = sort_rows_by_arrival(split)
    newest = np.isin(in_order, split.test_rows)
    noise = measure_typical_error(evaluation, split)
    fault = check_level_shift(split, predictions, in_order[~newest], in_order[newest], noise)
    return [fault] if fault else []


def find_dropped_columns(champion: Model, data: Dataset) -> list[str]:
    """Return the features of `champion` that the settings now leave unused."""
    dropped = {
        normalize_name(c.name)
        for c in data.columns
        if c.role == "unused" and c.reason in {GIVEN_REASON, PAST_COVARIATE_REASON}
    }
    return [column.name for column in champion.features.columns if normalize_name(column.name) in dropped]


def _has_same_time_axis(snapshot: Snapshot, split: Split) -> bool:
    columns = snapshot.time_column, split.time_axis and split.time_axis.column
    return all(columns) and normalize_name(columns[0]) == normalize_name(columns[1])


def _check_row_count(record: Record, matched: MatchedRows, split: Split) -> Iterator[str]:
    """Yield a message if rows were removed. It compares counts, so corrected rows do not count as removed."""
    snapshot, current = record.snapshot, len(split.all_data)
    previous = len(snapshot.ids if snapshot else record.footprints[0].hashes)
    shrink_message = f"The table has shrunk from {previous:,} rows to {current:,}."
    if not (snapshot and split.time_axis and _has_same_time_axis(snapshot, split)):
        added_count = int((~matched.in_table).sum()) if snapshot else 0
        if previous - current > max(_MAX_REMOVED_FRACTION * previous, min(added_count, 0.25 * previous)):
            yield shrink_message
        return
    times = split.time_axis.times
    covered = np.searchsorted(snapshot.times, get_trimmed_range(times)[0])  # A rolling window drops earlier rows.
    expected = int(snapshot.rows_from[covered]) if covered < len(snapshot.times) else 0
    added_count = int((times > snapshot.times[-1]).sum())
    ends_earlier = snapshot.rows_from[snapshot.times > times.max()].max(initial=0)
    if expected - (current - added_count) > _MAX_REMOVED_FRACTION * previous:
        yield f"The period that had {expected:,} rows now has {current - added_count:,}."
    elif ends_earlier >= _MIN_ROWS:
        yield f"The table ends earlier than it did: its latest {ends_earlier:,} rows are missing."
    elif previous - current > added_count + _WINDOW_TOLERANCE * previous:
        yield shrink_message


def _check_categories(snapshot: Snapshot, data: Dataset, split: Split) -> Iterator[str]:
    """Yield a message for each column that has lost one of `snapshot`'s frequent categories."""
    start = (
        get_trimmed_range(split.time_axis.times)[0]
        if split.time_axis and _has_same_time_axis(snapshot, split)
        else -np.inf
    )
    for column in data.columns:
        earlier = snapshot.labels.get(column.name)
        if not earlier or column.role not in {"category", "unused"} or data.table.find_column(column.name) is None:
            continue
        categories = data.values.get(column.name)
        if categories is None:  # With one category left, it is no longer a feature.
            categories = column.model_copy(update={"role": "category"}).read(data.table)
        distinct = pd.unique(categories[pd.notna(categories)])
        present = {
            *map(normalize_category, distinct),
            *map(normalize_legacy_category, distinct),
        }  # keys of formats 3 and 2
        removed = {
            category: rows for category, rows in earlier.items() if category not in present and rows.last_time >= start
        }
        if removed and present:
            count = sum(rows.count for rows in removed.values())
            yield f"In {column.name!r}, {format_list(map(repr, removed))} had {count:,} rows and now has none."


def _check_missing_values(champion: SavedModel, new: np.ndarray, data: Dataset, split: Split) -> Iterator[str]:
    """Yield a message if a feature has more missing values than before, overall or in the `new` rows."""
    in_order = sort_rows_by_arrival(split)
    earlier, recently_missing = in_order[~np.isin(in_order, new)], []
    dropped = find_dropped_columns(champion.model, data)
    for column in (column for column in champion.model.features.columns if column.name not in dropped):
        values = data.values[column.name] if column.name in data.values else column.parse(data.table)[0]
        is_missing, previous = pd.isna(values), champion.record.profile[column.name].shares[-1]
        if is_missing.mean() > previous + _MAX_MISSING_INCREASE:
            yield f"{column.name!r} is missing in {is_missing.mean():.0%} of the rows, up from {previous:.0%}."
        elif is_missing[new].any():
            # An outage that is no longer than an earlier one is usual for this table.
            windows = get_trailing_windows(new, max(_MIN_ROWS, _get_longest_run_length(is_missing[earlier]) + 1))
            if any(
                is_missing[rows].mean() >= max(_OUTAGE_FRACTION, previous + _MAX_MISSING_INCREASE) for rows in windows
            ):
                recently_missing.append(column.name)
    if recently_missing:
        yield f"The newest rows have missing values in {format_list(map(repr, recently_missing))}."


def _get_longest_run_length(mask: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(~np.r_[False, mask, False])).max()) - 1


def _check_duplicates(snapshot: Snapshot, matched: MatchedRows, data: Dataset) -> Iterator[str]:
    """Yield a message if more of the added rows are duplicates than chance explains."""

    def count_duplicates(ids: np.ndarray, targets: np.ndarray) -> int:
        return len(ids) - len(pd.unique(ids + hash_rows({"target": targets.astype(float)})))

    is_retained = np.isin(snapshot.ids, matched.ids)
    previous, current = (
        count_duplicates(snapshot.ids[is_retained], snapshot.targets[is_retained]),
        count_duplicates(matched.ids, to_float32(data.y)),
    )
    added = max(len(matched.ids) - int(is_retained.sum()), 0)
    # Where rows repeat by chance, a new row does so about twice as often as the average one.
    expected = added * min(2 * count_duplicates(snapshot.ids, snapshot.targets) / len(snapshot.ids), 1)
    # The allowance is capped, so that many valid batches cannot hide one duplicated batch.
    allowance = min(0.2 * added, _MIN_ROWS + expected) + 3 * expected**0.5
    if current - previous - expected > max(_MIN_ROWS / 2, allowance):
        yield f"{current - previous:,} of the {added:,} added rows are duplicates, as if a load ran twice."


def _check_restated_targets(snapshot: Snapshot, matched: MatchedRows, data: Dataset) -> Iterator[str]:
    """Yield a message if known targets changed by a formula, a large factor or a shuffle, which no correction does."""
    is_unique = ~pd.Series(snapshot.ids).duplicated(keep=False).to_numpy()
    previous = look_up_values(matched.ids, snapshot.ids[is_unique], snapshot.targets[is_unique])
    changed = np.abs(data.y - previous) > 1e-3 * np.abs(previous) + 1e-3 * snapshot.targets.std(dtype=float)
    changed &= ~pd.Series(matched.ids).duplicated(keep=False).to_numpy()
    if changed.sum() < max(_MIN_ROWS, _MAX_REMOVED_FRACTION * len(snapshot.ids)):
        return
    old, new = pd.Series(previous[changed]), pd.Series(data.y[changed])
    if old.nunique() == 1:  # Placeholders have been filled in.
        return
    subject = f"The targets of {changed.sum():,} known rows"
    if new.nunique() == 1:
        yield f"{subject} have all become {new[0]:g}."
        return
    ratio, linear, ranked = new.abs().mean() / old.abs().mean(), old.corr(new), old.rank().corr(new.rank())
    material = (new - old).abs().mean() > _MIN_RELATIVE_CHANGE * old.abs().mean()
    if not 1 / _MAX_RATIO < ratio < _MAX_RATIO or (material and max(abs(linear), abs(ranked)) > _FORMULA_CORRELATION):
        yield f"{subject} were restated on another scale: their mean went from {old.mean():.4g} to {new.mean():.4g}."
    elif max(linear, ranked) < 0.5:
        yield f"{subject} have changed, and no longer correlate with their previous values (correlation {linear:.2f})."
