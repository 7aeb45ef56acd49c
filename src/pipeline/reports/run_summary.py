"""Building a training run's `RunResult` from the results of its stages."""

from collections.abc import Mapping, Sequence

from pipeline.data.split import Split
from pipeline.evaluation.refit import RefitResult
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.run_result import RunResult
from pipeline.metrics.uncertainty import estimate_score
from pipeline.promotion.decision import Decision
from pipeline.reports.inspection import summarize_series


def build_run_result(
    model_name: str,
    run_id: str,
    split: Split,
    evaluation: Evaluation,
    refits: Mapping[str, RefitResult],
    versions: Mapping[str, int],
    champion_version: int | None,
    decision: Decision,
    warnings: Sequence[str],
) -> RunResult:
    """Return the result without its segments and file paths. `warnings` are those from before the evaluation."""
    trained, metrics = evaluation.trained, evaluation.metrics
    metric = trained.prepared.settings.metric
    missing_test_metrics = dict.fromkeys(["test_rmse", f"test_{metric}", "test_coverage"])
    refit_warnings = [refit.warning for refit in refits.values() if refit.warning]
    return RunResult(
        name=model_name,
        status="trained",
        run_id=run_id,
        split=split.method,
        split_reason=split.reason,
        series=summarize_series(split),
        metric=metric,
        metric_label=evaluation.test.metric.label,
        rows={
            "train": len(split.train_rows),
            "test": len(split.test_rows),
            "outliers": int(trained.prepared.data.removed.sum()),
            "served": len(refits[trained.best].rows),
        },
        models={
            name: {"version": versions.get(name), **missing_test_metrics, **metrics[name]} for name in trained.families
        },
        baselines={name: values for name, values in metrics.items() if name not in (*trained.families, "torch")},
        standard_errors={name: _estimate_standard_errors(evaluation, name) for name in evaluation.leaderboard},
        mean_test_rmse=metrics["mean"].get("test_rmse"),
        challenger=versions[trained.best],
        champion=champion_version,
        promoted=decision.promoted,
        held=decision.held,
        reason=decision.reason,
        report=None,
        constraint_cost=evaluation.constraint_cost,
        warnings=[*warnings, *evaluation.warnings, *refit_warnings, *decision.warnings],
        lines=evaluation.recovered_coefficients,
    )


def _estimate_standard_errors(evaluation: Evaluation, name: str) -> dict[str, float | None]:
    trained, test = evaluation.trained, evaluation.test
    return {
        "cv": estimate_score(trained.get_cv_predictions(name), trained.prepared.out_of_fold.targets).standard_error,
        "test": estimate_score(evaluation.test_predictions[name], test).standard_error if len(test) else None,
    }
