from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from factories import ALL_FAMILIES, PipelineRun, make_linear_frame, make_nonlinear_frame, serialize_fit
from pipeline.errors import InputError
from pipeline.training.stages import prepare_refit, refit_candidates
from pipeline.utils.execution import Resources


@pytest.mark.slow
def test_each_family_beats_linear_baseline_and_is_deterministic(tmp_path):
    first, second = (PipelineRun(tmp_path, make_nonlinear_frame(), **ALL_FAMILIES) for _ in range(2))
    for family in ("sklearn", "torch", "blend"):
        assert first.metrics[family]["test_rmse"] < 0.3 * first.metrics["linear"]["test_rmse"]
        assert first.served[family].model.to_bytes() == second.served[family].model.to_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("without_error_model")
def test_blend_is_selected_unless_another_family_is_significantly_better(tmp_path):
    trained = PipelineRun(tmp_path, make_nonlinear_frame(), **ALL_FAMILIES).trained
    blend, y = trained.candidates["blend"], trained.prepared.out_of_fold.targets.y

    def select_best(predictions):
        competitor = replace(blend, name="sklearn", cv=replace(blend.cv, predictions=predictions))
        return replace(trained, candidates={**trained.candidates, "sklearn": competitor, "torch": competitor}).best

    one_row_better = np.where(np.arange(len(y)) == 0, y, blend.cv.predictions)
    assert select_best(one_row_better) == "blend" and select_best((y + blend.cv.predictions) / 2) == "sklearn"


def test_small_noise_table_selects_best_score_instead_of_blend(tmp_path):
    trained = PipelineRun(
        tmp_path, make_linear_frame(60).assign(y=np.random.default_rng(5).normal(size=60)), **ALL_FAMILIES
    ).trained
    assert trained.best == "sklearn" and trained.get_cv_score("sklearn") < trained.get_cv_score("blend")


@pytest.mark.slow
@pytest.mark.usefixtures("without_error_model")
def test_networks_warm_start_unless_refit_lacks_rows_of_fold_networks(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.estimators.neural.family._MIN_WARM_START_STEPS", 0)
    trained = PipelineRun(
        tmp_path, make_nonlinear_frame(), families="torch", search={"trials": 1, "hidden": [[16, 16]]}
    ).trained
    folds, rows = np.vstack([trial.networks for trial in trained.search.selected]), trained.prepared.data.training_set

    def correlate_with_folds(candidates):
        final = candidates["torch"].parts[0].predictor.weights[0]
        return np.corrcoef(final, folds)[: len(final), len(final) :].max(axis=1)

    on_all_rows, on_subset = (
        refit_candidates(trained, each, ["torch"], Resources())[1]
        for each in (rows, rows.take(np.arange(1, len(rows))))
    )
    for candidates in (trained.candidates, on_all_rows):
        assert 0.8 < correlate_with_folds(candidates).min() <= correlate_with_folds(candidates).max() < 0.9999
    assert correlate_with_folds(on_subset).max() < 0.6


def test_refit_does_not_warm_start_if_a_code_has_another_category(tmp_path):
    frame = make_linear_frame(200).assign(shop=["a", "b"] * 100)
    prepared = PipelineRun(tmp_path, frame, baselines=["mean"]).prepared
    rows = prepared.data.training_set
    renamed = replace(
        rows, values=rows.values | {"shop": np.where(rows.values["shop"] == "a", "c", "b").astype(object)}
    )
    assert prepare_refit(rows, prepared).can_warm_start and not prepare_refit(renamed, prepared).can_warm_start


def test_refit_keeps_category_codes_when_frequencies_change(tmp_path):
    frame = make_linear_frame(200).assign(shop=["a"] * 70 + ["b"] * 30 + ["a", "b"] * 50)
    prepared = PipelineRun(tmp_path, frame, baselines=["mean"]).prepared
    rows = prepared.data.training_set
    mostly_b = rows.take(np.flatnonzero((rows.values["shop"] == "b") | (np.arange(len(rows)) % 5 == 0)))
    assert prepare_refit(mostly_b, prepared).data.features.levels["shop"].frequent == ["a", "b"]


@pytest.mark.slow
def test_fitted_models_are_independent_of_test_rows(tmp_path):
    settings = {**ALL_FAMILIES, "split": "order", "outliers": "auto"}
    frame = make_linear_frame().assign(y=lambda f: np.exp(f.y / 8))
    before = PipelineRun(tmp_path, frame, **settings)
    split = before.split
    frame.loc[split.test_rows, ["size", "y"]] *= -7
    frame.loc[split.test_rows, "kind"] = "Z"
    after = PipelineRun(tmp_path, frame, **settings)
    assert after.trained.best == before.trained.best and after.metrics["torch"]["test_rmse"] > 100
    for name in before.evaluation.leaderboard:
        assert serialize_fit(before.trained.build_model(name)) == serialize_fit(after.trained.build_model(name))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("without_error_model")
def test_no_family_outperforms_mean_on_duplicated_noise_rows(tmp_path, seed):
    frame = pd.concat([make_linear_frame(300, seed).assign(y=np.random.default_rng(seed + 9).normal(size=300))] * 4)
    run = PipelineRun(tmp_path, frame, **ALL_FAMILIES)
    assert "beats the mean" in run.evaluation.warnings[0] and not run.decision.promoted


@pytest.mark.slow
@pytest.mark.usefixtures("without_error_model")
def test_auto_keeps_transform_only_if_score_improves_and_reports_original_units(tmp_path):
    frame = make_linear_frame(600).assign(y=lambda f: np.exp(f.y / 8))
    run = PipelineRun(tmp_path, frame)
    step = run.prepared.choices.steps[-1]
    assert (step.name, step.kept) == ("log", True) and step.score_with < step.score_without
    assert run.metrics["mean"]["test_rmse"] == pytest.approx(frame.y.std(), rel=0.25)
    additive = make_linear_frame(600).assign(size=lambda f: np.exp(f["size"] / 2), y=lambda f: f["size"] + f.y % 1)
    step = PipelineRun(tmp_path, additive).prepared.choices.steps[-1]
    assert (step.name, step.kept) == ("log", False)


@pytest.mark.slow
@pytest.mark.usefixtures("without_error_model")
def test_retransformation_bias_is_corrected(tmp_path):
    frame = make_linear_frame(4000).assign(
        y=lambda f: np.exp(f["size"] / 9 + np.random.default_rng(1).normal(0, 0.8, 4000))
    )
    means = [
        PipelineRun(tmp_path, frame, target_transform="log", bias_correction=enabled)
        .evaluation.test_predictions["sklearn"]
        .mean()
        for enabled in (False, True)
    ]
    assert means == pytest.approx([frame.y.mean() * np.exp(-0.32), frame.y.mean()], rel=0.05)


def test_forced_log_transform_reports_rows_with_zero_target(tmp_path):
    frame = make_linear_frame()
    frame.loc[[4, 9], "y"] = 0
    with pytest.raises(InputError, match="in rows 6, 11"):
        PipelineRun(tmp_path, frame, target_transform="log", test_size=0, extreme_rows="keep")


def test_auto_filter_keeps_nonzero_rows_of_sparse_column(tmp_path):
    claims = np.where(np.arange(300) % 12 == 0, np.arange(300) % 7 + 1, 0)
    run = PipelineRun(
        tmp_path, make_linear_frame().assign(claims=claims, y=lambda f: f.y + 10 * claims), outliers="auto"
    )
    assert run.metrics["sklearn"]["test_rmse"] < 1


def test_filters_remove_no_validation_or_test_rows(tmp_path):
    run = PipelineRun(tmp_path, make_linear_frame(), rules=["size < 5"])
    prepared = run.prepared
    assert all(run.split.train.values["size"][rows].max() < 5 for rows in prepared.folds.fit)
    assert len(prepared.out_of_fold.targets) + len(run.split.test_rows) == 300


@pytest.mark.slow
@pytest.mark.usefixtures("without_error_model")
def test_text_and_high_cardinality_columns_are_predictive(tmp_path):
    random = np.random.default_rng(0)
    town, mood = random.integers(150, size=2000), random.integers(2, size=2000)
    note = [f"flat number {row} is {('grim', 'lovely')[m]}" for row, m in enumerate(mood)]
    y = random.normal(size=150)[town] + 2 * mood + random.normal(0, 0.1, 2000)
    results = PipelineRun(
        tmp_path, pd.DataFrame({"town": [f"t{t}" for t in town], "note": note, "y": y}), **ALL_FAMILIES
    ).metrics
    assert max(results[family]["test_rmse"] for family in ("sklearn", "torch")) < 0.5


@pytest.mark.slow
def test_diverged_trial_has_no_score_and_search_continues(tmp_path):
    search = {
        "trials": 0,
        "optimizer": "sgd",
        "loss": "mse",
        "include": [{"learning_rate": 1e4}, {"learning_rate": 0.02}],
    }
    searched = PipelineRun(tmp_path, make_linear_frame(), families="torch", preset="fast", search=search).trained.search
    assert searched.trials[0].cv_score is None and searched.trials[1].cv_score < 2
    assert {trial.number for trial in searched.selected} == {1}


@pytest.mark.slow
def test_expired_time_limit_still_fits_every_family(tmp_path):
    run = PipelineRun(tmp_path, make_nonlinear_frame(), **{**ALL_FAMILIES, "preset": "best"}, time_limit=1e-3)
    assert all(np.isfinite(run.evaluation.test_predictions[family]).all() for family in ("sklearn", "torch", "blend"))
    assert max(record.steps[-1] for record in run.trained.search.trials) < 5


def test_served_model_is_trained_on_all_rows_unless_refit_is_disabled(tmp_path):
    frame = make_linear_frame().assign(
        kind=lambda f: f.kind.mask(f.index >= 270, "late"), y=lambda f: f.y + 20 * (f.kind == "late")
    )
    late = frame.tail(30)
    refitted, evaluated = (PipelineRun(tmp_path, frame, split="order", refit=enabled) for enabled in (True, False))
    assert refitted.metrics["sklearn"]["test_rmse"] == evaluated.metrics["sklearn"]["test_rmse"] > 10
    assert [len(run.served["sklearn"].rows) for run in (refitted, evaluated)] == [300, 240]
    assert refitted.saved.model.predict(late).prediction.mean() == pytest.approx(late.y.mean(), abs=0.3)
    assert set(evaluated.saved.model.predict(late).warnings) == {"unseen category in kind"}


def test_degraded_refit_falls_back_to_evaluated_model(tmp_path, monkeypatch):
    run = PipelineRun(tmp_path, make_linear_frame())
    monkeypatch.setattr("pipeline.estimators.linear.LinearRegression.fit", _fit_zero_coefficients)
    assert len(run.served["sklearn"].rows) == len(run.split.train_rows) and "did worse" in run.served["sklearn"].warning


def _fit_zero_coefficients(model, x, y, sample_weight):
    model.coef_, model.intercept_ = np.zeros(x.shape[1]), 0.0


def test_predictions_are_clipped_to_bounds(tmp_path):
    frame, out_of_range = (
        make_linear_frame().assign(y=lambda f: (f.y - 15).clip(0)),
        pd.DataFrame({"size": [-9, 99], "kind": "A"}),
    )
    columns = ["prediction", "lower"]
    assert PipelineRun(tmp_path, frame).saved.model.predict(out_of_range)[columns].iloc[0].tolist() == [0, 0]
    fractions = PipelineRun(tmp_path, frame.assign(y=(frame.y / 15).clip(upper=1))).saved.model.predict(out_of_range)
    assert fractions.prediction.tolist() == [0, 1] and (fractions.lower[0], fractions.upper[1]) == (0, 1)
    unbounded = (
        PipelineRun(tmp_path, frame, bounds=[-np.inf, 30], target_transform="none")
        .saved.model.predict(out_of_range)
        .prediction
    )
    assert unbounded[0] < 0 and unbounded[1] == 30
