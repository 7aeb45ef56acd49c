"""Logging a run's evaluation, and registering its models."""

import hashlib
from collections.abc import Mapping

from pipeline.config.serialization import mask_secret_parameters
from pipeline.data.split import Split
from pipeline.evaluation.results import Evaluation
from pipeline.model.serialization import SavedModel
from pipeline.tracking.logged_models import log_saved_model
from pipeline.tracking.runs import Run, TrainingRun
from pipeline.utils.environment import redact_secrets
from pipeline.utils.formatting import format_number


def log_evaluation(run: TrainingRun, split: Split, evaluation: Evaluation) -> None:
    """Log the run's metrics, and a child run for each trial and for each model that will not be registered."""
    trained, metric = evaluation.trained, run.settings.modeling.metric
    prepared = trained.prepared
    metrics: dict[str, float] = {
        "rows_train": len(split.train_rows),
        "rows_test": len(split.test_rows),
        "rows_outliers": int(prepared.data.removed.sum()),
        **evaluation.metrics[trained.best],
    }
    for index, step in enumerate(prepared.choices.steps):
        name = f"rule {index + 1}" if step.name in run.settings.modeling.rules else step.name
        step_metrics = {
            "kept": step.kept,
            "rows": step.flagged_rows,
            f"{metric}_without": step.score_without,
            f"{metric}_with": step.score_with,
        }
        metrics |= {f"cleaning.{name}.{key}": float(value) for key, value in step_metrics.items() if value is not None}
    metrics |= {
        f"{model}.{name}": value
        for model, coefficients in evaluation.recovered_coefficients.items()
        for name, value in coefficients.items()
    }
    tags = {"best_family": trained.best, "split": split.method, "split_reason": split.reason}
    run.log(metrics, tags={**tags, "transform": prepared.choices.transform})

    for name, candidate in trained.candidates.items():
        if name not in (*trained.storable, "torch"):
            with run.start_child(name, "baseline") as child:
                child.log(evaluation.metrics[name], {"model": name, **candidate.cv.params})
    for record in trained.search.trials if trained.search else ():
        status = "FAILED" if record.cv_score is None else "FINISHED"
        with run.start_child(f"trial {record.number}", "trial", status) as child:
            child.log(
                {} if record.cv_score is None else {f"cv_{metric}": record.cv_score},
                {**record.trial.model_dump(exclude_none=True), "depth": len(record.trial.hidden)},
                curves={
                    "train_loss": list(zip(record.steps, record.train_loss, strict=True)),
                    "validation_loss": list(zip(record.steps, record.validation_loss, strict=True)),
                },
            )


def register_versions(
    run: TrainingRun, saved_models: Mapping[str, SavedModel], evaluation: Evaluation
) -> dict[str, int]:
    """Register a version for each family. Each has a child run, because MLflow compares versions by their runs."""
    versions = {}
    for family, saved in saved_models.items():
        cv, spec = evaluation.trained.candidates[family].cv, run.settings.modeling.estimators.get(family)
        params = {"family": family, "made_of": cv.composition, **cv.params}
        params |= {"import": spec.path, "params": mask_secret_parameters(spec.params)} if spec else {}
        checksum = hashlib.sha256(saved.model.to_bytes() + run.fingerprint.encode()).hexdigest()[:32]
        with run.start_child(family, "family") as child:
            version = _adopt_orphaned_version(run, family, checksum)
            model_id = None if version else log_saved_model(run.client, run.experiment, child.id, saved)
            child.log(saved.record.metrics, params, model_id=model_id)
        versions[family] = version or _add_version(run, child, str(model_id), saved, checksum)
        run.registry.set_alias(family, versions[family])
    return versions


def _add_version(run: TrainingRun, child: Run, model_id: str, saved: SavedModel, checksum: str) -> int:
    record = saved.record
    names = dict.fromkeys(f"{side}_{metric}" for metric in ("rmse", record.metric) for side in ("test", "cv"))
    errors = {name: record.metrics[name] for name in names if name in record.metrics}
    tags = {"family": record.family, **{name: repr(value) for name, value in errors.items()}}
    tags |= {"label": redact_secrets(label)} if (label := run.settings.operations.label) else {}
    description = ", ".join([record.family, *(f"{name} {format_number(value)}" for name, value in errors.items())])
    return run.registry.add_version(
        model_id, child.id, tags | {"checksum": checksum, "parent_run": run.id}, description
    )


def _adopt_orphaned_version(run: TrainingRun, family: str, checksum: str) -> int | None:
    """Reuse the version with this `checksum` if an unfinished run registered it, to avoid a duplicate."""
    for version in run.registry.list_versions(f" and tags.checksum = '{checksum}' and tags.family = '{family}'"):
        parent_runs = run.client.search_runs([run.experiment], f"run_id = '{version.tags['parent_run']}'")
        if parent_runs and parent_runs[0].info.status != "FINISHED":
            run.client.set_model_version_tag(version.name, version.version, "parent_run", run.id)
            return int(version.version)
    return None
