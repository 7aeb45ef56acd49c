"""Blending the candidates, evaluating them on the test rows, and refitting them on all rows."""

import logging
from dataclasses import replace

from pipeline.data.dataset import Dataset
from pipeline.data.split import Split
from pipeline.estimators.base import Candidate
from pipeline.evaluation.constraint_cost import measure_constraint_cost
from pipeline.evaluation.refit import RefitResult, refit_on_all_rows
from pipeline.evaluation.results import Evaluation, evaluate_candidates
from pipeline.preprocessing.prepared import Prepared
from pipeline.tasks.stage import declare_task
from pipeline.tracking.results import log_evaluation
from pipeline.tracking.runs import TrainingRun
from pipeline.training import stages
from pipeline.training.candidates import Candidates, TrainedCandidates
from pipeline.utils.execution import Resources

log = logging.getLogger("pipeline")


@declare_task("blend")
def blend_candidates(
    prepared: Prepared, baselines: Candidates, networks: Candidate | None, resources: Resources
) -> TrainedCandidates:
    return stages.blend_candidates(prepared, baselines, networks, resources)


@declare_task("evaluate")
def evaluate_models(
    run: TrainingRun, data: Dataset, split: Split, trained: TrainedCandidates, resources: Resources
) -> Evaluation:
    evaluation = evaluate_candidates(trained, data, split, resources.allocate_fraction(1 - 1 / split.refit_count))
    log_evaluation(run, split, evaluation)
    return evaluation


@declare_task("constraint cost")
def add_constraint_cost(evaluation: Evaluation, resources: Resources) -> Evaluation:
    log.info("Repeating the model selection without `monotone`, for the report.")
    return replace(evaluation, constraint_cost=measure_constraint_cost(evaluation.trained, resources))


@declare_task("refit")
def refit_models(split: Split, evaluation: Evaluation, resources: Resources) -> dict[str, RefitResult]:
    return refit_on_all_rows(evaluation, split, resources.allocate_fraction(0.9))
