"""`pipeline.train` and `pipeline.load`: the tracked run and the registry, from Python and without Prefect."""

import os
from contextlib import nullcontext
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from pipeline.errors import InputError
from pipeline.evaluation.run_result import MultiTargetResult, RunResult
from pipeline.io.frames import is_frame
from pipeline.serving.loaded_model import LoadedModel
from pipeline.tracking.references import load_model
from pipeline.tracking.replay import load_run_settings
from pipeline.tracking.runs import Caller, record_failure
from pipeline.utils.autologging import suspend_autologging
from pipeline.utils.files import translate_disk_full
from pipeline.utils.retries import call_with_retries
from pipeline.utils.uris import FRAME_URI

# Loading a model needs none of the training code.
lazy from pipeline.flows.train import train_targets
lazy from pipeline.tasks.ingest import read_targets


class _KeyAccess(BaseModel):
    """Access to a result's fields by key, as in the output of `pipeline train --json`."""

    def __getitem__(self, key: str) -> Any:
        return self.model_dump()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def keys(self) -> list[str]:
        return [*type(self).model_fields, *type(self).model_computed_fields]


class TrainingResult(RunResult, _KeyAccess):
    """What `pipeline train --json` prints, by attribute or by key. A notebook shows its leaderboard."""

    __repr__ = __str__ = RunResult.format_text

    def _repr_html_(self) -> str:
        header, *rows = self.leaderboard
        table = pd.DataFrame(rows, columns=header).to_html(index=False, border=0)
        return table + "".join(f"<p>{escape(sentence)}</p>" for sentence in self.format_summary())


class MultiTargetTrainingResult(MultiTargetResult, _KeyAccess):
    """The `TrainingResult` of each target, under `targets`."""

    __repr__ = __str__ = MultiTargetResult.format_text


@suspend_autologging()
@translate_disk_full()
def train(
    source: Any = None, *, config: str | os.PathLike[str] | None = None, test_source: Any = None, **settings: Any
) -> TrainingResult | MultiTargetTrainingResult:
    """Train, compare, register and promote, as `pipeline train` does.

    `source` and `test_source` are pandas, Polars or Arrow frames, or anything that the command takes. `settings`,
    such as `target` and `name`, override those of the TOML file `config`.
    """
    uris = {"source": _get_uri("source", source), "test_source": _get_uri("test_source", test_source)}
    run_settings = load_run_settings(Path(config) if config else None, (), **uris, **settings)
    if run_settings.operations.dask_scheduler:
        raise InputError("`dask_scheduler` requires Prefect. Use the command `pipeline train`.")
    frame, test_frame = (value if is_frame(value) else None for value in (source, test_source))
    if frame is not None:
        run_settings = run_settings.with_values(table=None, query=None)
    is_unattended = run_settings.operations.if_changed and frame is None
    with record_failure(run_settings, Caller()) if is_unattended else nullcontext():
        targets = call_with_retries(partial(read_targets, run_settings, frame=frame, test_frame=test_frame))
    result = train_targets(targets, Caller(), nullcontext)
    if isinstance(result, RunResult):
        return TrainingResult(**dict(result))
    results = {target: TrainingResult(**dict(run_result)) for target, run_result in result.targets.items()}
    return MultiTargetTrainingResult(**{**dict(result), "targets": results})


def load(reference: str | os.PathLike[str]) -> LoadedModel:
    """Load NAME (its champion), NAME@ALIAS, NAME@VERSION, or the export in a directory."""
    return load_model(reference)


def _get_uri(name: str, source: Any) -> str | None:
    """Return the value of the setting `name` for the argument `source`."""
    if is_frame(source):
        return FRAME_URI
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(
            f"`{name}` must be a frame with named columns, a path or a URL, not a {type(source).__name__}."
        )
    return None if source is None else os.fspath(source)
