"""The settings of scoring and monitoring, which apply a stored model."""

from typing import Annotated, Self

from pydantic import AliasChoices, Field, model_validator

from pipeline.config.base import Section
from pipeline.config.types import IfExists, Uri

DEFAULT_LEVEL = 0.9  # of prediction intervals


class PredictOptions(Section):
    """Options for the output columns that accompany each prediction."""

    level: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_LEVEL
    """The nominal coverage of the prediction intervals."""
    explain: bool = False
    """Add `base` and each column's effect on the prediction."""


class JobSettings(Section):
    """Rows that a stored model is applied to on a schedule."""

    source: Uri | None = Field(None, validation_alias=AliasChoices("source", "file"))
    """The URI of the rows; by default, with `table` or `query`, the training source's database."""
    table: str | None = None
    """The database table or view to read."""
    query: str | None = None
    """One SQL statement that returns the rows, instead of `table`."""
    cron: str | None = None
    """The schedule, as a cron expression; without one, the job runs only on demand."""

    @property
    def has_source(self) -> bool:
        return bool(self.source or self.table or self.query)


class ScoringSettings(PredictOptions, JobSettings):
    """Rows to score on a schedule."""

    output: Uri | None = None
    """The URI that predictions are written to; by default, with `output_table`, the source's database."""
    output_table: str | None = None
    """The database table that predictions are written to."""
    if_exists: IfExists | None = None
    """The action if the output exists; by default "fail" for a table and "replace" for a file."""
    forecast: bool = False
    """Predict the next horizon of every active series, instead of the rows of a source."""
    after_training: bool = False
    """Run after each run of the training deployment."""

    @model_validator(mode="after")
    def _require_input_and_output(self) -> Self:
        if self.has_source == self.forecast:
            raise ValueError("it requires either `forecast`, or a `source`, a `table` or a `query`")
        if not (self.output or self.output_table):
            raise ValueError("it requires an `output` or an `output_table`")
        return self


class MonitoringSettings(JobSettings):
    """Rows to check for drift on a schedule."""

    retrain: bool = False
    """Start the training deployment when there is drift."""

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not self.has_source:
            raise ValueError("it requires a `source`, a `table` or a `query`")
        return self
