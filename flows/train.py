"""The training flow: the chain of tasks from a table to a promoted model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from pipeline.config.loading import resolve_source_path
from pipeline.config.settings import Settings
from pipeline.data.dataset import Dataset
from pipeline.data.targets import TargetJobs
from pipeline.evaluation.refit import RefitResult, get_selection_time_fraction
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.run_result import MultiTargetResult, RunResult
from pipeline.tasks.eda import explore_data
from pipeline.tasks.evaluate import add_constraint_cost, blend_candidates, evaluate_models, refit_models
from pipeline.tasks.ingest import ingest_source
from pipeline.tasks.preprocess import encode_features, remove_outliers, transform_data
from pipeline.tasks.registry import (
    check_target_count,
    promote_challenger,
    prune_old_runs,
    register_common_name,
    register_models,
)
from pipeline.tasks.report import publish_result, write_report
from pipeline.tasks.sklearn_baseline import start_sklearn_baseline
from pipeline.tasks.split import split_dataset
from pipeline.tasks.stage import get_caller
from pipeline.tasks.torch_search import search_networks
from pipeline.tasks.torch_training import train_networks
from pipeline.tracking.replay import find_replay_differences
from pipeline.tracking.run_results import find_unchanged_result
from pipeline.tracking.runs import Caller, TrainingRun, acquire_training_lock, record_failure, start_training_run
from pipeline.training.candidates import Candidates
from pipeline.training.stages import exclude_failing_estimators, start_time_limit
from pipeline.utils.execution import Executor
from pipeline.utils.parallel.jobs import use_workers
from pipeline.utils.parallel.worker_count import choose_worker_count


def run_tasks(run: TrainingRun, data: Dataset, executor: Executor | None) -> RunResult:
    """Compare scikit-learn with PyTorch on `data`, register the models, and promote the best if it passes the gate."""
    data, split = split_dataset(run, data)
    summary, eda_warnings = explore_data(data, split, run.settings)

    resources = start_time_limit(run.settings.modeling, executor)
    selection_resources = resources.allocate_fraction(get_selection_time_fraction(split, run.settings.modeling))
    encoded, reuse_warnings = encode_features(run, split)
    filtered = remove_outliers(encoded, selection_resources)
    prepared = transform_data(filtered, selection_resources)

    with start_sklearn_baseline(prepared, selection_resources) as baselines:
        search, search_warnings = search_networks(run, prepared, selection_resources)
        networks = train_networks(prepared, search, selection_resources)

    def evaluate_and_refit(candidates: Candidates) -> tuple[Evaluation, dict[str, RefitResult]]:
        trained = blend_candidates(prepared, candidates, networks, selection_resources)
        evaluation = evaluate_models(run, data, split, trained, resources)
        return evaluation, refit_models(split, evaluation, resources)

    evaluation, refits = exclude_failing_estimators(evaluate_and_refit, baselines.result())
    versions = register_models(run, split, evaluation, refits)
    decision = promote_challenger(run, data, split, evaluation, versions)
    if summary and run.settings.modeling.monotone:
        evaluation = add_constraint_cost(evaluation, resources)

    warnings = [*run.warnings, *find_replay_differences(run), *data.warnings, *split.warnings]
    warnings += [*eda_warnings, *reuse_warnings, *search_warnings]
    return write_report(run, data, split, summary, evaluation, refits, versions, decision, warnings)


def train_and_promote(
    data: Dataset, settings: Settings, caller: Caller, executor_context: AbstractContextManager[Executor | None]
) -> RunResult:
    """Run the tasks as one MLflow run under the model's lock, unless `if_changed` is set and nothing has changed."""
    with acquire_training_lock(data.name) as lock:
        result = find_unchanged_result(lock, data, settings) if settings.operations.if_changed else None
        if result is None:
            with (
                start_training_run(lock, data, settings, caller) as run,
                executor_context as executor,
                use_workers(settings.operations.workers or choose_worker_count(data.table.frame.size)),
            ):
                result = run_tasks(run, data, executor)
        return prune_old_runs(result, settings.operations.keep) if settings.operations.keep else result


def train_targets(
    targets: TargetJobs, caller: Caller, make_executor: Callable[[], AbstractContextManager[Executor | None]]
) -> RunResult | MultiTargetResult:
    """Run `train_and_promote` for each target, on the split of the first."""
    check_target_count(targets.name, len(targets.jobs))
    (data, settings), *other_jobs = targets.jobs
    first = train_and_promote(data, settings, caller, make_executor())
    if not other_jobs:
        return first
    results = {data.target.name: first}
    for data, settings in other_jobs:
        same_split = settings.with_values(split_from=first.run_id)
        results[data.target.name] = train_and_promote(data, same_split, caller, make_executor())
    result = register_common_name(targets.name, results)
    return prune_old_runs(result, settings.operations.keep) if settings.operations.keep else result


train: Any  # the Prefect flow, which `__getattr__` declares


@cache
def __getattr__(name: str) -> Any:
    """Declare the flow `train` on first access, so that `pipeline.train` can run the tasks without importing Prefect.

    That import reconfigures the caller's logging and creates Prefect's home directory.
    """
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.flows.final_states import FinalState, build_training_state
    from pipeline.flows.lifecycle import declare_flow, rename_flow_run, start_sibling_deployment
    from pipeline.tasks.cluster import open_executor

    @declare_flow("train")
    def train(settings: Settings) -> FinalState:
        """Compare scikit-learn with PyTorch on a table, register the models, and promote the best if it qualifies."""
        settings = resolve_source_path(settings)
        if settings.operations.label:
            rename_flow_run(settings.operations.label)
        with record_failure(settings, get_caller()):
            targets = ingest_source(settings)
        result = train_targets(targets, get_caller(), partial(open_executor, settings.operations.dask_scheduler))
        for run_result in result.targets.values() if isinstance(result, MultiTargetResult) else [result]:
            if run_result.status == "trained":
                publish_result(run_result)
        if settings.operations.score and settings.operations.score.after_training:
            start_sibling_deployment("score")
        return build_training_state(result)

    return train
