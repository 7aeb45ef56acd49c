"""The result of a training run, which is also the schema of the `--json` output."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

from pipeline.config.presets import NAIVE_FAMILIES
from pipeline.utils.formatting import format_estimate, format_table


class Segment(BaseModel):
    """Error metrics of a subset of the held-out rows. Each `_se` is a standard error, or None with too few rows."""

    label: str
    rows: int
    error: float
    """The score by the run's metric."""
    error_se: float | None
    bias: float
    """The mean of predicted minus actual."""
    bias_se: float | None
    coverage: float
    coverage_se: float | None


class ConstraintCost(BaseModel):
    """The cross-validated score of the best model with and without the monotone constraints."""

    constrained: float
    unconstrained: float
    increase: float
    """The relative increase of the score, followed by the bounds of its 90% interval."""
    increase_low: float
    increase_high: float


class SeriesSummary(BaseModel):
    """The regular time series of a table."""

    columns: list[str]
    """The columns that identify a series; none for a single series."""
    count: int
    time: str
    frequency: str
    horizon_steps: int


class RunResult(BaseModel):
    name: str
    status: Literal["trained", "unchanged"]
    run_id: str
    label: str | None = None
    split: str
    split_reason: str
    series: SeriesSummary | None = None
    metric: str
    metric_label: str
    rows: dict[str, int]
    models: dict[str, dict[str, int | float | None]]
    baselines: dict[str, dict[str, float]]
    standard_errors: dict[str, dict[str, float | None]]
    """The standard errors of each model's "cv" and "test" score; None with too few rows."""
    mean_test_rmse: float | None
    challenger: int | None
    champion: int | None
    promoted: bool
    held: bool
    """Whether data validation failed, so that the challenger is held for manual review."""
    reason: str
    report: str | None
    test_predictions: str | None = None
    """The file of the test rows and their predictions."""
    segments: dict[str, list[Segment]] = {}
    constraint_cost: ConstraintCost | None = None
    warnings: list[str]
    lines: dict[str, dict[str, float]]
    """For a synthetic source: the true weights and bias, and those that linear models recovered."""

    @property
    def trivial_baseline(self) -> str:
        """The best of the mean and the naive forecasts in cross-validation."""
        names = [name for name in ("mean", *NAIVE_FAMILIES) if name in self.baselines]
        return min(names, key=lambda name: self.baselines[name][f"cv_{self.metric}"])

    @property
    def headline(self) -> str:
        if self.promoted:
            return f"Version {self.champion} is the new champion."
        return f"Version {self.champion} stays champion." if self.champion else "There is no champion."

    @property
    def leaderboard(self) -> list[tuple[object, ...]]:
        baselines: dict[str, Any] = {
            name: self.baselines[name] for name in self.standard_errors if name not in self.models
        }
        label = self.metric_label
        rows: list[tuple[object, ...]] = [("model", "version", f"cv {label} ± SE", f"test {label} ± SE", "fit")]
        for name, metrics in (baselines | self.models).items():
            standard_errors = self.standard_errors[name]
            scores = [
                format_estimate(metrics.get(f"{side}_{self.metric}"), standard_errors[side]) for side in ("cv", "test")
            ]
            rows.append((name, metrics.get("version") or "", *scores, f"{metrics['fit_seconds']:.1f} s"))
        return rows

    def format_summary(self) -> list[str]:
        """Return the lines that follow the leaderboard: the warnings, the decision, the run and its report."""
        warnings = [f"warning: {warning}" for warning in self.warnings]
        report = [f"Report: {self.report}"] if self.report else []
        return [*warnings, f"{self.headline} {self.reason}", f"Run ID: {self.run_id}", *report]

    def format_text(self) -> str:
        """Return the leaderboard, any recovered coefficients and the summary, for a terminal."""
        coefficient_lines = [
            f"{model}: " + ", ".join(f"{name} {value:.5g}" for name, value in coefficients.items())
            for model, coefficients in self.lines.items()
        ]
        return "\n".join([format_table(self.leaderboard), "", *coefficient_lines, *self.format_summary()])


class MultiTargetResult(BaseModel):
    """The results of the runs of several targets. `name` is their common name."""

    name: str
    targets: dict[str, RunResult]
    warnings: list[str] = []
    """Those that concern no single target."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def promoted(self) -> bool:
        """Whether any target has a new champion."""
        return any(result.promoted for result in self.targets.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def held(self) -> bool:
        """Whether any target is held for manual review."""
        return any(result.held for result in self.targets.values())

    def format_text(self) -> str:
        sections = [f"{target} (model {run.name})\n{run.format_text()}" for target, run in self.targets.items()]
        return "\n\n".join([*sections, *(f"warning: {warning}" for warning in self.warnings)])
