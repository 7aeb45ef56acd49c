"""The settings of a training job, and their defaults. The docstrings become the help in Prefect's run form."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PlainSerializer
from pydantic.json_schema import SkipJsonSchema

from pipeline.config.base import ComposedSettings, Section
from pipeline.config.durations import Timeout, validate_horizon
from pipeline.config.job_settings import MonitoringSettings, ScoringSettings
from pipeline.config.model_settings import ModelSettings
from pipeline.config.types import (
    Count,
    Fraction,
    NonNegative,
    NotEmpty,
    OneOrMore,
    Positive,
    Strings,
    Uri,
)

NAME_PATTERN = r"^\w[\w .-]{0,99}$"


class ReadOptions(Section):
    """Options for reading a source. For a file, each is inferred unless it is set."""

    table: str | None = None
    """The database table or view to read, as NAME or SCHEMA.NAME."""
    query: str | None = None
    """One SQL statement that returns the rows, instead of `table`."""
    encoding: str | None = None
    """Text encoding, for files that are not UTF-8, UTF-16 or Windows-1252."""
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The field delimiter."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator, for ambiguous numbers such as 1,234."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    first_year: Annotated[int, Field(ge=1600, le=2100)] | None = None
    """The earliest year that a two-digit year can mean: with 1930, 29 is 2029 and 30 is 1930."""
    assume_timezone: str | None = None
    """The time zone of times that are written with no UTC offset, such as "Europe/Paris"."""
    clock: Literal["h:m", "m:s"] | None = None
    """Whether 12:30 is hours and minutes, or minutes and seconds."""
    header_row: Count | None = None
    """The 1-based number of the row that holds the column names."""
    column_names: Strings = ()
    """Column names for a file that has no header row."""
    sheet: str | None = None
    """The worksheet to read; by default the first visible one that has the required columns."""
    missing: Strings = ()
    """Additional values to treat as missing, such as "-200"."""


class SyntheticSettings(Section):
    """Overrides for a synthetic source."""

    rows: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """The number of rows."""
    features: Annotated[int, Field(ge=1, le=2_000)] | None = None
    """The number of features."""
    noise: NonNegative | None = None
    """Standard deviation of the noise on the target."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """The random seed of the generated data."""


class GateSettings(Section):
    """The thresholds that a challenger must meet to replace the champion."""

    min_gain: Fraction = 0.01
    """The minimum relative decrease in the metric."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """One-sided confidence of the paired bootstrap."""
    min_rows: Count = 30
    """The minimum number of test rows that neither model was trained on."""
    min_r2_share: Fraction = 0.5
    """A challenger with less than this fraction of the champion's test R² is held for manual review."""


DEFAULT_RUN_TIMEOUT = "6h"


class InputSettings(Section):
    """The source of the training table."""

    source: Uri
    """A file, a directory, a glob, the URL of a file or a database, uci:ID or synthetic:NAME."""
    refresh: bool = False
    """Download a UCI source again."""
    cache_if_down: bool = False
    """Fall back to the cache, with a warning, if that download fails."""
    uci_url: Annotated[str, Field(pattern=r"^https?://[^@]+$")] = "https://archive.ics.uci.edu/api/dataset"
    """The URL of UCI's API."""
    uci_timeout: Positive = 60.0
    """The download timeout, in seconds."""
    synthetic: SyntheticSettings = SyntheticSettings()


def _unwrap_single_target(target: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """Return a list of one target as its name, so that both spellings give one fingerprint."""
    return target[0] if isinstance(target, tuple) and len(target) == 1 else target


class DataSettings(Section):
    """Which columns have a special meaning, and how the rows are split."""

    target: Annotated[str | Annotated[tuple[str, ...], NotEmpty], AfterValidator(_unwrap_single_target)] | None = None
    """The column to predict, or several; UCI and synthetic sources have a default."""
    split: Literal["hash", "group", "time", "order"] | None = None
    """The train/test split method; by default by `time` or `group` if set, by a detected time axis, else by hash."""
    group: str | None = None
    """A column whose rows stay on one side of the split."""
    time: str | None = None
    """The column that orders a split by time."""
    horizon: Annotated[str, AfterValidator(validate_horizon)] | None = None
    """The forecast horizon, such as "14d"; by default about a fortieth of the table's time span."""
    series: Strings | None = None
    """The columns that identify a time series; by default those that, with the time, make each row unique."""
    past_covariates: Strings = ()
    """Columns that are not known in advance. Only their history is used, and scored rows need not have them."""
    id: str | None = None
    """A column that identifies each row; by default rows are identified by their features."""
    weight: str | None = None
    """A column of sample weights for fitting and scoring. It is not used as a feature."""
    test_size: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    """The fraction of rows held out; a split by time may hold out fewer. With 0, no model is promoted."""
    test_source: Uri | None = None
    """A source whose rows are the test rows, instead of a fraction of `source`. No model is fitted on them."""
    test_table: str | None = None
    """The table or view to read, if `test_source` is a database."""
    test_query: str | None = None
    """One SQL statement that returns the test rows, instead of `test_table`."""
    split_from: str | None = None
    """The ID of a run whose row key and time column are used, instead of those of this name's earlier runs."""
    segments: Strings = ()
    """Columns by which the held-out error, bias and coverage are broken down."""
    bands: dict[str, Annotated[tuple[float, ...], OneOrMore, NotEmpty]] = {}
    """Band edges of numeric segments, such as {age = [25, 40, 65]}. Each edge is the start of a band."""

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target or ()


class PromotionSettings(Section):
    """Settings for promotion and for reusing the champion's search."""

    promote: Literal["auto", "manual"] = "auto"
    """With "manual", runs set only `challenger`."""
    reuse_search: bool = False
    """Retrain with the champion's hyperparameters instead of searching."""
    gate: GateSettings = GateSettings()


class ParallelSettings(Section):
    """How a run uses the machine. It does not change a model."""

    workers: Count | None = None
    """The number of processes that compute at once; by default the CPUs that the process may use."""


class OperationSettings(ParallelSettings):
    """When and where a run executes, and what it keeps. None of these changes a model."""

    name: Annotated[str, Field(pattern=NAME_PATTERN)] | None = None
    """The MLflow experiment and registered model; by default the source's name."""
    label: Annotated[str, Field(pattern=r"^\S[^\r\n]*$", max_length=200)] | None = None
    """The name of the run in MLflow, Prefect and the report."""
    from_run: SkipJsonSchema[str | None] = None  # It is resolved before a flow starts, so the run form omits it.
    """The ID of a run whose settings and split are used, unless they are set here."""
    report: bool = True
    """Write the HTML report."""
    report_rows: bool = True
    """Show individual rows in the report; with false, it has only aggregates."""
    if_changed: bool = False
    """Skip training if the data, settings and code equal those of the last finished run."""
    dask_scheduler: str | None = None
    """The address of a Dask scheduler, to distribute jobs over its workers."""
    # A secret: it is kept out of the run form, and masked wherever settings are shown.
    notify: Annotated[
        SkipJsonSchema[str | None], PlainSerializer(lambda _: "***", when_used="json-unless-none"), Field(repr=False)
    ] = None
    """An Apprise URL that is notified when a scheduled run fails, is held, promotes, or detects drift."""
    keep: Count | None = None
    """After each run, remove all but this many runs of each kind; by default all are kept."""
    cron: str | None = "0 2 * * *"
    """The training schedule of `pipeline up`, as a cron expression."""
    timezone: str = "UTC"
    """The time zone of every cron expression in this config."""
    run_timeout: Timeout = DEFAULT_RUN_TIMEOUT
    """The timeout after which a deployment's run is killed, such as "90min"."""
    score: ScoringSettings | None = None
    monitor: MonitoringSettings | None = None


class Settings(ComposedSettings):
    """One training job."""

    input: InputSettings
    reading: ReadOptions
    data: DataSettings
    modeling: ModelSettings
    promotion: PromotionSettings
    operations: OperationSettings
