"""The cost of monotone constraints: the run's model selection, repeated on the same folds without them."""

from pipeline.evaluation.run_result import ConstraintCost
from pipeline.training.candidates import TrainedCandidates
from pipeline.training.stages import train
from pipeline.utils.execution import Resources

_TIME_MARGIN = 2.0  # Under a shorter time limit than the constrained models had, the comparison would favor those.


def measure_constraint_cost(trained: TrainedCandidates, resources: Resources) -> ConstraintCost | None:
    """Return the cost, or None if `trained` has no constraints or `resources` has too little time left."""
    prepared, remaining_seconds = trained.prepared, resources.deadline.remaining_seconds
    fit_seconds = sum(candidate.seconds for candidate in trained.candidates.values() if candidate.family)
    if not prepared.data.features.monotone or remaining_seconds < _TIME_MARGIN * fit_seconds:
        return None
    time_limit = remaining_seconds if prepared.settings.time_limit else None
    settings = prepared.settings.model_copy(update={"monotone": {}, "time_limit": time_limit})
    unconstrained = train(prepared.data.training_set, settings)
    gain = prepared.out_of_fold.targets.compute_gain(
        unconstrained.get_cv_predictions(unconstrained.best), trained.get_cv_predictions(trained.best)
    )
    return ConstraintCost(
        constrained=trained.get_cv_score(trained.best),
        unconstrained=unconstrained.get_cv_score(unconstrained.best),
        increase=-gain.value,
        increase_low=-gain.high,
        increase_high=-gain.low,
    )
