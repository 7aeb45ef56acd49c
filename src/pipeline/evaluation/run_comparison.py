"""The comparison of training runs on the test rows that they share. It is also the schema of `compare --json`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from pipeline.config.model_settings import ModelSettings
from pipeline.errors import format_list
from pipeline.evaluation.run_history import RunSummary, StoredRun, find_differing_settings, has_same_data
from pipeline.evaluation.shared_rows import StoredTestRows, match_shared_rows
from pipeline.metrics.definitions import Metric, get_configured_metric
from pipeline.metrics.uncertainty import MIN_GROUPS, ScoringSet
from pipeline.parsing.strings import normalize_name

BEST = "best"  # stands for the family that each run chose by cross-validation; no estimator may have this name
MIN_SHARED_ROWS = 30
_CONFIDENCE = 0.95
_MIN_SHARED_FRACTION = 0.9  # of the smallest test set; below it, the splits differ
_METRIC_SETTINGS = ("metric", "quantile", "tweedie_power")


@dataclass(frozen=True)
class RunOutputs:
    run: StoredRun
    metrics: Mapping[str, Mapping[str, float | None]]  # as logged, by family
    test: StoredTestRows | None


class ComparedRun(RunSummary):
    number: int
    """The run's position in the comparison, from 1."""
    test_rows: int | None
    own_scores: dict[str, float]
    """Each family's logged score on all test rows of this run."""
    scores: dict[str, float]
    """Each family's score on the shared rows."""

    @property
    def title(self) -> str:
        return f"run {self.number}" + (f" ({self.label})" if self.label else "")


class Difference(BaseModel):
    """A family's score in the run `run_id` minus that in `reference_run_id`, with its paired bootstrap interval."""

    family: str
    run_id: str
    reference_run_id: str
    difference: float
    low: float
    high: float
    verdict: Literal["better", "worse", "not distinguishable"]


class Comparison(BaseModel):
    metric: str
    metric_label: str
    confidence: float = _CONFIDENCE
    runs: list[ComparedRun]
    settings: dict[str, list[str | None]]
    """The value in each run of each setting that differs."""
    shared_rows: int = 0
    differences: list[Difference] = []
    conclusion: str = ""
    warnings: list[str] = []

    @property
    def score_tables(self) -> dict[str, list[dict[str, float]]]:
        """Each run's scores by family, under a heading: on the shared rows, and on its own if those differ."""
        tables = {}
        if self.shared_rows:
            tables[f"{self.metric_label} on {self.shared_rows:,} shared test rows"] = [run.scores for run in self.runs]
        if any(run.own_scores and not (run.scores and run.test_rows == self.shared_rows) for run in self.runs):
            tables[f"{self.metric_label} on each run's own test rows"] = [run.own_scores for run in self.runs]
        return tables

    def get_run(self, run_id: str) -> ComparedRun:
        return next(run for run in self.runs if run.run_id == run_id)


def compare_runs(outputs: Sequence[RunOutputs]) -> Comparison:
    """Compare `outputs` by the metric of the first. The first that has test predictions is the reference."""
    first_settings = outputs[0].run.settings
    metric_settings = {name: first_settings[name] for name in _METRIC_SETTINGS if name in first_settings}
    metric = get_configured_metric(ModelSettings.model_validate(metric_settings))
    runs = [_summarize_run(output, number, metric_settings) for number, output in enumerate(outputs, start=1)]
    comparison = Comparison(
        metric=metric.name,
        metric_label=metric.label,
        runs=runs,
        settings=find_differing_settings([output.run for output in outputs]),
        warnings=list(_find_inconsistencies(outputs, runs, metric)),
    )
    paired = [(run, output.test) for run, output in zip(runs, outputs, strict=True) if output.test]
    if len(paired) < 2:
        comparison.conclusion = "Fewer than two runs have test predictions, so no difference can be measured."
    elif len({normalize_name(output.run.settings["target"]) for output in outputs if output.test}) > 1:
        comparison.conclusion = "The runs predict different targets, so their scores are not comparable."
    else:
        _compare_on_shared_rows(comparison, paired, metric)
    return comparison


def _summarize_run(output: RunOutputs, number: int, metric_settings: Mapping[str, str]) -> ComparedRun:
    metric_name = metric_settings["metric"]
    # Every run logs RMSE and MAE. Another metric of the same name may have another parameter.
    has_metric = metric_name in {"rmse", "mae"} or metric_settings.items() <= output.run.settings.items()
    logged = {family: metrics.get(f"test_{metric_name}") for family, metrics in output.metrics.items()}
    logged = {BEST: logged.get(output.run.tags.get("best_family", "")), **logged}
    row_count = output.run.metrics.get("rows_test")
    return ComparedRun.from_run_record(
        output.run,
        number=number,
        test_rows=row_count,
        scores={},
        own_scores={family: score for family, score in logged.items() if has_metric and score is not None},
    )


def _find_inconsistencies(outputs: Sequence[RunOutputs], runs: Sequence[ComparedRun], metric: Metric) -> Iterator[str]:
    """Yield a warning for each run that has no test predictions, or whose data or metric differs from the first's."""
    first = outputs[0].run
    for output, run in zip(outputs, runs, strict=True):
        if output.test is None:
            cause = "had no test rows" if run.test_rows == 0 else "stored no test predictions"
            cause = cause if output.run.status == "FINISHED" else f"did not finish ({run.decision})"
            yield f"Run {run.number} {cause}, so it is left out of the shared rows."
        elif "data_fingerprint" in first.tags and not has_same_data(first.tags, output.run.tags):
            yield f"The data of {run.title} differs from that of {runs[0].title}."
        if run.metric != metric.name:
            yield f"Run {run.number} minimized {run.metric}, and is scored by {metric.label} here."


def _compare_on_shared_rows(
    comparison: Comparison, paired: Sequence[tuple[ComparedRun, StoredTestRows]], metric: Metric
) -> None:
    """Fill in the scores of the runs in `paired`, and the differences and the conclusion of `comparison`."""
    indices = match_shared_rows([test for _, test in paired])
    targets = replace(paired[0][1].targets.take(indices[0]), metric=metric)
    comparison.shared_rows, smallest_count = len(targets), min(len(test.targets) for _, test in paired)
    predictions: dict[tuple[str, str], np.ndarray] = {}
    for (run, test), rows in zip(paired, indices, strict=True):
        for family, values in {BEST: test.predictions[str(run.best_family)], **test.predictions}.items():
            predictions[run.run_id, family] = values[rows]
            run.scores |= {family: targets.score(values[rows])} if len(targets) else {}
    if len(targets) < _MIN_SHARED_FRACTION * smallest_count:
        comparison.warnings.append(
            f"The runs have different test rows: {len(targets):,} of at least {smallest_count:,} are shared. To test "
            f"on the same rows, train each variation with --from-run {paired[0][0].run_id}."
        )
    if len(targets) < MIN_SHARED_ROWS or targets.group_count < MIN_GROUPS:
        comparison.conclusion = (
            f"Too few test rows are shared to compare the runs: {len(targets):,} in {targets.group_count:,} groups, "
            f"and an interval needs {MIN_SHARED_ROWS} in {MIN_GROUPS}."
        )
        return
    bootstrap = _PairedBootstrap(targets, predictions)
    reference, *others = runs = [run for run, _ in paired]
    comparison.differences = [
        bootstrap.measure_difference(family, run, reference)
        for run in others
        for family in run.scores
        if family in reference.scores
    ]
    lowest, *others = sorted(runs, key=lambda run: run.scores[BEST])
    unclear = [run.title for run in others if bootstrap.measure_difference(BEST, run, lowest).verdict != "worse"]
    comparison.conclusion = f"The lowest {metric.label} is that of {lowest.title}" + (
        f", but it is not distinguishable from {format_list(unclear)}."
        if unclear
        else ", and every other is significantly higher."
    )


class _PairedBootstrap:
    """The scores of `predictions`, which are by run ID and family, on the same resamples of `targets`."""

    def __init__(self, targets: ScoringSet, predictions: Mapping[tuple[str, str], np.ndarray]) -> None:
        self._scores = dict(zip(predictions, targets.bootstrap_scores(list(predictions.values())).T, strict=True))

    def measure_difference(self, family: str, run: ComparedRun, reference: ComparedRun) -> Difference:
        differences = self._scores[run.run_id, family] - self._scores[reference.run_id, family]
        low, high = np.quantile(differences, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
        return Difference(
            family=family,
            run_id=run.run_id,
            reference_run_id=reference.run_id,
            difference=run.scores[family] - reference.scores[family],
            low=low,
            high=high,
            verdict="better" if high < 0 else "worse" if low > 0 else "not distinguishable",
        )
