"""The torch family: the search, the choice of an ensemble, and final training on all rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from pipeline.errors import InputError
from pipeline.estimators.base import CrossValidation
from pipeline.estimators.neural.devices import is_using_gpu, select_precision, use_one_thread
from pipeline.estimators.neural.monotone import MONOTONE_ACTIVATION
from pipeline.estimators.neural.network import Inputs
from pipeline.estimators.neural.results import SearchResult, SelectedCheckpoint, TrialRecord
from pipeline.estimators.neural.scaling import fit_scaler, get_input_directions, select_inputs
from pipeline.estimators.neural.search import SearchProblem, TrainingRequest, TrialResult, run_search, train_requests
from pipeline.estimators.neural.trainer import Member, Tensors
from pipeline.estimators.neural.trials import Trial, draw_trials
from pipeline.model.model import EnsembleComponent
from pipeline.model.network_shape import Shape
from pipeline.model.predictors import Networks
from pipeline.model.scaling import Scaler
from pipeline.preprocessing.prepared import Prepared
from pipeline.utils.execution import Resources

_SCALING_BLOCK_ROWS = 50_000  # bounds the memory of the float64 copies
_PRESET_STEPS_ROW_COUNT = 50_000  # Above this, steps grow with the square root of the rows.
_LAG_STEP_RATIO = 0.4  # With more steps, networks identify single periods by their lag features.
_FINAL_SEED_KEY = 2**20  # separates the seeds of final training from those of the search
_WARM_START_STEP_RATIO, _WARM_START_RATE_RATIO = 0.45, 0.6  # for a fold's network that continues on all rows
_MIN_WARM_START_STEPS = 200  # for a refit or a time axis; with fewer, a network would hardly see the added rows
_FORWARD_WARM_START_FOLDS = 2  # the latest ones, which were fitted on the most rows


class NetworkFamily:
    cost = 150.0

    @property
    def is_pinned(self) -> bool:
        return is_using_gpu()

    @use_one_thread()
    def cross_validate(self, prepared: Prepared, resources: Resources) -> CrossValidation[SearchResult]:
        """Run successive halving on the folds of `prepared`, and select an ensemble from all checkpoints."""
        settings, out_of_fold = prepared.settings, prepared.out_of_fold
        scaler = _fit_input_scaler(prepared)
        # Features that use the target differ from fold to fold, so each fold then gets its own copy of the rows.
        has_fold_copies = prepared.data.derived_by_fold is not None
        problem = _build_problem(prepared, scaler, range(len(prepared.folds)) if has_fold_copies else [None])
        offset = len(prepared.data.encoded) if has_fold_copies else 0
        folds = [
            (torch.from_numpy(fit + fold * offset), torch.from_numpy(validation + fold * offset))
            for fold, (fit, validation) in enumerate(prepared.folds.get_splits())
        ]
        steps = round(settings.budget.max_steps * max(1.0, len(prepared.data.kept) / _PRESET_STEPS_ROW_COUNT) ** 0.5)
        steps = round(steps * _LAG_STEP_RATIO) if prepared.data.features.has_lags else steps
        results = run_search(problem, _draw_search_trials(prepared), folds, steps, resources)

        # Each key is a trial's number and one of its checkpoints.
        restored = {
            (number, checkpoint): out_of_fold.restore_predictions(
                result.concatenate_outputs(checkpoint), prepared.scale
            )
            for number, result in enumerate(results)
            for checkpoint in result.checkpoints
        }
        scores = {key: out_of_fold.targets.score(predictions) for key, (predictions, _) in restored.items()}
        scores = {key: score for key, score in scores.items() if math.isfinite(score)}
        if not scores:
            raise InputError(
                "Every trial diverged. Lower `search.learning_rate`, or scale the inputs (`search.scaling`)."
            )
        candidates, factors = zip(*(restored[key] for key in scores), strict=True)
        size = settings.search.ensemble or settings.budget.ensemble_size
        weights, predictions = out_of_fold.select_ensemble(np.array(candidates), size)
        selected = [
            _build_selected_checkpoint(number, results[number], checkpoint, problem, weight, factor)
            for (number, checkpoint), weight, factor in zip(scores, weights, factors, strict=True)
            if weight
        ]
        search = SearchResult(
            scaler=scaler,
            trials=[_build_trial_record(number, result, scores) for number, result in enumerate(results)],
            selected=selected,
            fold_rows=max(map(len, prepared.folds.fit)),
            predictions=predictions,
        )
        return build_cross_validation(search)

    @use_one_thread()
    def fit(self, prepared: Prepared, tuning: SearchResult, resources: Resources) -> list[EnsembleComponent]:
        """Train the selected trials on all rows. Without `final_networks` or time left, reuse the fold networks."""
        settings = prepared.settings
        has_budget = settings.budget.final_networks > 0 and resources.deadline.remaining_seconds > 0
        should_train = settings.search.ensemble == 1 or has_budget or not prepared.keeps_fold_models
        scaler = _fit_input_scaler(prepared) if prepared.is_refit else tuning.scaler
        problem = _build_problem(prepared, scaler, [None])
        indices = range(len(tuning.selected) if should_train else 0)
        requests = {index: _build_final_request(index, tuning, problem, prepared) for index in indices}
        title = None if prepared.is_refit else "Final training"
        histories = dict(zip(requests, train_requests(title, problem, list(requests.values()), resources), strict=True))

        by_shape: dict[Shape, list[tuple[np.ndarray, float, float]]] = defaultdict(list)  # parameters, weight, factor
        for index, selection in enumerate(tuning.selected):
            final_networks = [
                history.checkpoints[-1].weights.numpy() for history in histories.get(index, []) if not history.diverged
            ]
            members = final_networks or ([] if prepared.is_refit else list(selection.networks))
            for flat in members:
                by_shape[problem.get_shape(selection.trial)].append(
                    (flat, selection.weight / len(members), selection.factor)
                )
        if not by_shape:
            raise InputError("Every network diverged in the refit. Lower `search.learning_rate`.")
        _, ensemble_weights, factors = zip(
            *(network for networks in by_shape.values() for network in networks), strict=True
        )
        predictor = Networks(
            scaler=scaler,
            shapes=list(by_shape),
            weights=[_stack_weights(shape, [flat for flat, _, _ in networks]) for shape, networks in by_shape.items()],
        )
        weights = np.array(ensemble_weights)
        if not math.isclose(weights.sum(), 1):  # A network diverged in the refit.
            weights /= weights.sum()
        return [
            EnsembleComponent(predictor=predictor, scale=prepared.scale, weights=weights, factors=np.array(factors))
        ]


def _build_final_request(
    index: int, search: SearchResult, problem: SearchProblem, prepared: Prepared
) -> TrainingRequest:
    """Return the request for the selected checkpoint at `index`, warm-started from the fold networks if allowed."""
    selection, settings, kept = search.selected[index], prepared.settings, torch.from_numpy(prepared.data.kept)
    trial, is_single = selection.trial, settings.search.ensemble == 1
    copies = range(1 if is_single else max(round(selection.weight * settings.budget.final_networks), 1))
    initial_weights: list[torch.Tensor | None] = [None for _ in copies]
    # More rows take more steps for the same epochs, unless every step is a whole epoch.
    batch_size = search.selected[0].trial.batch_size
    step_ratio = math.ceil(len(kept) / batch_size) / math.ceil(search.fold_rows / batch_size)
    is_compatible = prepared.can_warm_start and problem.get_shape(trial) == selection.shape
    min_steps = 0 if prepared.keeps_fold_models else _MIN_WARM_START_STEPS
    if is_compatible and selection.step >= min_steps and not is_single and trial.steps is None:
        networks = selection.networks[-_FORWARD_WARM_START_FOLDS if prepared.all_folds.forward else 0 :]
        initial_weights = [torch.tensor(networks[(index + copy) % len(networks)]) for copy in copies]
        step_ratio, averaging = _WARM_START_STEP_RATIO, min(trial.averaging / _WARM_START_STEP_RATIO, 0.9)
        trial = trial.with_values(learning_rate=trial.learning_rate * _WARM_START_RATE_RATIO, averaging=averaging)
    last_step = math.ceil(selection.step * step_ratio)
    members = [
        Member(
            trial,
            problem.draw_member_seed(_FINAL_SEED_KEY, index, copy),
            kept,
            kept[:0],
            last_step,
            initial_weights[copy],
        )
        for copy in copies
    ]
    return TrainingRequest(members, math.ceil(selection.steps * step_ratio), (last_step,))


def build_cross_validation(search: SearchResult) -> CrossValidation[SearchResult]:
    composition: dict[str, float] = defaultdict(float)
    for selection in search.selected:
        composition[f"trial {selection.number}"] += selection.weight
    return CrossValidation(search.predictions, search, composition=dict(composition))


def _stack_weights(shape: Shape, networks: list[np.ndarray]) -> np.ndarray:
    """Return `networks` stacked, in float16 unless they overflow it or are standard MLPs, whose weights may be
    unscaled.

    The rounding error of float16 is far below the noise of training.
    """
    weights = np.stack(networks)
    return (
        weights.astype(np.float16)
        if shape.gated_matrices and np.abs(weights).max() < np.finfo(np.float16).max
        else weights
    )


def _fit_input_scaler(prepared: Prepared) -> Scaler:
    """Return a scaler for all but the noise columns. A search that includes standard MLPs uses no derived features."""
    features, search = prepared.data.features, prepared.settings.search
    mask = np.array([name not in prepared.choices.noise_columns for name in (*features.all_names, *features.levels)])
    mask[len(features.names) : len(features.all_names)] = all(search.embedding) and search.derived != (False,)
    rows = prepared.data.encoded
    return fit_scaler(rows, search.scaling, select_inputs(rows, mask), prepared.examples.directions)


def _build_problem(prepared: Prepared, scaler: Scaler, folds: Sequence[int | None]) -> SearchProblem:
    """Return a problem with one copy of all rows for each of `folds`, concatenated. Fold None is the final fit."""
    examples = prepared.examples
    row_blocks = np.split(np.arange(len(examples)), range(_SCALING_BLOCK_ROWS, len(examples), _SCALING_BLOCK_ROWS))
    first_row = scaler.build_inputs(examples.x.take(slice(1)))
    inputs = [np.empty((len(folds), len(examples), array.shape[1]), array.dtype) for array in first_row]
    for (index, fold), rows in product(enumerate(folds), row_blocks):
        for array, block in zip(inputs, scaler.build_inputs(examples.take(rows, fold).x), strict=True):
            array[index, rows] = block

    def repeat_for_folds(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat(len(folds))

    tensors = Tensors(
        inputs=Inputs(*(torch.from_numpy(array).flatten(0, 1) for array in inputs)),
        target=repeat_for_folds(examples.y),
        weights=None if examples.weights is None else repeat_for_folds(examples.weights),
        loss=prepared.loss,
    )
    precision = prepared.settings.search.precision
    derived = scaler.selection.derived if scaler.selection else 0
    directions = get_input_directions(scaler, examples.directions)
    return SearchProblem(
        tensors, select_precision() if precision == "auto" else precision, prepared.settings.seed, derived, *directions
    )


def _draw_search_trials(prepared: Prepared) -> list[Trial]:
    search, budget, rows = prepared.settings.search, prepared.settings.budget, len(prepared.data.kept)
    space = search.with_values(
        hidden=search.hidden or (budget.large_shapes if prepared.data.is_large else budget.small_shapes)
    )
    if not prepared.data.encoded.derived:
        space = space.with_values(derived=None)
    elif search.derived is None and prepared.data.features.has_lags:
        space = space.with_values(derived=(True,))
    elif search.derived is None:
        # The errors of networks without derived features are less correlated with the trees', which helps the blend.
        space = space.with_values(derived=(True, False) if prepared.data.is_large else (False, True, False))
    if search.loss is None and prepared.choices.history and prepared.loss.kind == "squared":
        space = space.with_values(loss="huber" if prepared.loss.is_robust else "mse")
    elif search.loss is None:
        space = space.with_values(
            loss={"squared": ("mse", "huber"), "pinball": "l1", "poisson": "mse"}[prepared.loss.kind]
        )
    trials = draw_trials(space, budget.trials if search.trials is None else search.trials, rows, prepared.settings.seed)
    if not trials:
        raise InputError("The search has no trial: raise `search.trials` or add one to `search.include`.")
    trials = [trial.with_values(batch_size=min(trial.batch_size, rows)) for trial in trials]
    if prepared.data.features.monotone:
        trials = [trial.with_values(activation=MONOTONE_ACTIVATION) for trial in trials]
    if not search.epochs:
        return trials
    fold_rows = max(map(len, prepared.folds.fit))
    return [
        trial.with_values(steps=trial.steps or search.epochs * math.ceil(fold_rows / trial.batch_size))
        for trial in trials
    ]


def _build_selected_checkpoint(
    number: int, result: TrialResult, checkpoint: int, problem: SearchProblem, weight: float, factor: float
) -> SelectedCheckpoint:
    points = [history.checkpoints[checkpoint] for history in result.folds]
    return SelectedCheckpoint(
        number=number,
        trial=result.trial,
        shape=problem.get_shape(result.trial),
        steps=result.steps,
        step=points[0].step,
        weight=weight,
        factor=factor,
        networks=np.stack([point.weights.numpy() for point in points]),
    )


def _build_trial_record(number: int, result: TrialResult, scores: dict[tuple[int, int], float]) -> TrialRecord:
    points = list(zip(*(history.checkpoints for history in result.folds), strict=False))
    points = [folds for folds in points if all(math.isfinite(point.validation_loss) for point in folds)]
    return TrialRecord(
        number=number,
        trial=result.trial,
        cv_score=min((score for (trial_number, _), score in scores.items() if trial_number == number), default=None),
        steps=[folds[0].step for folds in points],
        train_loss=[float(np.mean([point.train_loss for point in folds])) for folds in points],
        validation_loss=[float(np.mean([point.validation_loss for point in folds])) for folds in points],
    )


NETWORKS = NetworkFamily()
