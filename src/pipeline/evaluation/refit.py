"""The refit of each family on all rows for registration, with a fallback to the evaluated model."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.config.model_settings import ModelSettings
from pipeline.data.schema import take_rows
from pipeline.data.split import Split
from pipeline.errors import format_list
from pipeline.evaluation.lookahead import Lookahead
from pipeline.evaluation.results import Evaluation
from pipeline.model.encoded import Encoded
from pipeline.model.model import Model
from pipeline.preprocessing.prepared import Prepared
from pipeline.preprocessing.series_history import replace_history
from pipeline.training.candidates import assemble_model
from pipeline.training.ensemble_selection import predict_candidates
from pipeline.training.stages import refit_candidates
from pipeline.utils.execution import Resources

_MAX_SCORE_REGRESSION = 0.05  # Networks differ by about this much from seed to seed.
_REFIT_COST = 0.3  # relative to the cost of model selection


@dataclass(frozen=True, repr=False)
class RefitResult:
    model: Model
    rows: np.ndarray  # indices of the rows that it was fitted on, before outlier filters
    warning: str = ""


def get_selection_time_fraction(split: Split, settings: ModelSettings) -> float:
    """Return the fraction of the time limit for model selection. Each test period requires one refit."""
    refit_count = split.refit_count - (0 if settings.refit and len(split.test_rows) else len(split.test_periods))
    return 1 / (1 + _REFIT_COST * refit_count)


def _assemble_evaluated_model(evaluation: Evaluation, name: str, split: Split, warning: str = "") -> RefitResult:
    """Return the model of family `name` as it was fitted on the training rows, but with the history of all rows."""
    trained, prepared = evaluation.trained, evaluation.trained.prepared
    if prepared.choices.history:
        rows = split.all_data.take(split.get_fit_rows(len(split.test_periods)))
        data = replace(prepared.data, training_set=rows, features=replace_history(prepared, rows))
        prepared = replace(prepared, data=data, settings=prepared.settings.with_values(bounds=prepared.bounds))
    model = assemble_model(prepared, trained.candidates[name], evaluation.calibrations[name].intervals)
    return RefitResult(model, split.train_rows, warning)


def refit_on_all_rows(evaluation: Evaluation, split: Split, resources: Resources) -> dict[str, RefitResult]:
    """Return each family refitted on all rows.

    A refit is trained on the test rows, so one that scores worse on them is rejected in favor of the evaluated model.
    """
    trained, results = evaluation.trained, {}
    rows, warning = split.get_fit_rows(len(split.test_periods)), ""
    if not trained.prepared.settings.refit or len(rows) == len(split.train_rows):
        return {name: _assemble_evaluated_model(evaluation, name, split) for name in trained.storable}
    fit_set = split.all_data if len(rows) == len(split.all_data) else split.all_data.take(rows)  # This avoids a copy.
    prepared, candidates = refit_candidates(trained, fit_set, trained.storable, resources)
    if split.time_axis and not split.without_test_source:
        lookahead = Lookahead.from_split(split, evaluation)
        predictions = lookahead.predict_candidate(prepared, candidates[trained.best])
        if len(suspects := lookahead.find_suspect_rows(predictions)):
            filtered_rows = np.setdiff1d(rows, suspects)
            filtered_refit = refit_candidates(trained, split.all_data.take(filtered_rows), trained.storable, resources)
            filtered_predictions = lookahead.predict_candidate(filtered_refit[0], filtered_refit[1][trained.best])
            if lookahead.is_corrected(predictions, filtered_predictions):
                rows, (prepared, candidates) = filtered_rows, filtered_refit
                warning = (
                    f"Rows {format_list(split.all_data.row_numbers[suspects])} are excluded from the refit: their "
                    "target values are outliers that would dominate its predictions after the newest date."
                )
    test_predictions = predict_candidates(candidates, _encode_test_rows(prepared, split, evaluation))
    for name in trained.storable:
        if failure := _check_refit(np.clip(test_predictions[name], *prepared.bounds), evaluation, name):
            fallback = f"The refit of {name!r} {failure}. The model fitted on the training rows is registered instead."
            results[name] = _assemble_evaluated_model(evaluation, name, split, fallback)
        else:
            model = assemble_model(prepared, candidates[name], evaluation.calibrations[name].intervals)
            results[name] = RefitResult(model, rows, warning if name == trained.best else "")
    return results


def _encode_test_rows(prepared: Prepared, split: Split, evaluation: Evaluation) -> Encoded:
    """Return the test rows as `prepared` encodes them, each as of the origin that it had in `evaluation`."""
    features, values = prepared.data.features, take_rows(split.all_data.values, split.test_rows)
    if not (features.series and evaluation.test_series):
        return features.encode(values)
    positions = features.series.index.locate_rows(values)
    return features.encode(values, replace(positions, origins=positions.steps - evaluation.test_series.distances))


def _check_refit(predictions: np.ndarray, evaluation: Evaluation, name: str) -> str:
    """Return why the refit of `name`, with `predictions` for the test rows, is rejected, or "" if it is valid."""
    if not np.isfinite(predictions).all():
        return "returned non-finite predictions"
    test, evaluated_predictions = evaluation.test, evaluation.test_predictions[name]
    gain = test.compute_gain(evaluated_predictions, predictions)
    is_negligible = test.score(predictions) < 1e-6 * test.score(evaluation.test_predictions["mean"])
    if gain.high < -_MAX_SCORE_REGRESSION and not is_negligible:
        return f"did worse than the evaluated model on the test rows, by {-gain.value:.1%}"
    return ""
