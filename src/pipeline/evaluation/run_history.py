"""Past training runs as the store records them, and what changed from one to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from pipeline.config.serialization import get_default_params, select_applicable_params

_BOOKKEEPING_PARAMS = {"name", "label", "from_run", "split_from", "if_changed"}  # They are not variations.


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    name: str  # of the registered model
    start_time: int  # milliseconds since 1970
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]
    artifact_uri: str = ""

    @cached_property
    def settings(self) -> dict[str, str]:
        """The params, with the default for each setting that did not apply or did not exist yet."""
        params = get_default_params() | select_applicable_params(self.params)
        return {name: value for name, value in params.items() if name not in _BOOKKEEPING_PARAMS}

    @property
    def decision(self) -> str:
        if self.status != "FINISHED":
            return self.status.lower()
        if self.tags.get("promoted") == "true":
            return "promoted"
        return "held" if self.tags.get("held") == "true" else "not promoted"


class RunSummary(BaseModel):
    run_id: str
    name: str
    label: str | None
    time: str
    decision: str
    best_family: str | None
    metric: str
    cv: float | None
    """The best family's cross-validated score."""
    test: float | None
    """Its score on the run's own test rows."""
    from_run: str | None

    @classmethod
    def from_run_record(cls, run: StoredRun, **fields: Any) -> Self:
        metric = run.settings["metric"]
        return cls(
            run_id=run.run_id,
            name=run.name,
            label=run.params.get("label"),
            time=datetime.fromtimestamp(run.start_time / 1000, UTC).isoformat(timespec="seconds"),
            decision=run.decision,
            best_family=run.tags.get("best_family"),
            metric=metric,
            cv=run.metrics.get(f"cv_{metric}"),
            test=run.metrics.get(f"test_{metric}"),
            from_run=run.params.get("from_run"),
            **fields,
        )

    @property
    def time_text(self) -> str:
        return self.time[:19].replace("T", " ")


class HistoryEntry(RunSummary):
    changes: dict[str, list[str | None]]
    """The previous run's value and this run's, for each setting that differs."""
    data_changed: bool


def build_history(runs: Sequence[StoredRun]) -> list[HistoryEntry]:
    """Return an entry for each of `runs` of one model, oldest first."""
    entries, previous, last_tags = [], None, None
    for run in sorted(runs, key=lambda run: run.start_time):
        changes: dict[str, list[str | None]] = find_differing_settings([previous, run]) if previous else {}
        has_data = "data_fingerprint" in run.tags  # A run that failed to read its source has none.
        data_changed = has_data and last_tags is not None and not has_same_data(last_tags, run.tags)
        entries.append(HistoryEntry.from_run_record(run, changes=changes, data_changed=data_changed))
        previous, last_tags = run, run.tags if has_data else last_tags
    return entries


def find_differing_settings(runs: Sequence[StoredRun]) -> dict[str, list[str | None]]:
    """Return the value in each of `runs`, or None if it is unset, of each setting that they do not all share."""
    first = runs[0].settings
    names = {name for run in runs[1:] for name, _ in run.settings.items() ^ first.items()}
    return {name: [run.settings.get(name) for run in runs] for name in sorted(names)}


def has_same_data(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two runs' tags, or provenances, show equal parsed values or equal unparsed cells."""
    return any(key in first and first[key] == second.get(key) for key in ("data_fingerprint", "source_fingerprint"))
