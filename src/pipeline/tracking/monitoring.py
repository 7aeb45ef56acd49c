"""What monitoring reads from the registry and logs to its run."""

from pipeline.model.serialization import Record
from pipeline.monitoring.drift import Drift, PredictionLog
from pipeline.tracking.registry import LoadedVersion, Registry
from pipeline.tracking.runs import Run


def get_prediction_log(loaded: LoadedVersion, id_column: str | None) -> PredictionLog:
    """Return the model's prediction log, which loads the record of another version when a row refers to it."""

    def find_record(version: int) -> Record | None:
        saved = Registry(loaded.client, loaded.name).find_saved_model(version)
        return saved.record if saved else None  # Without it, the metrics of the monitored version apply.

    return PredictionLog(loaded.name, find_record, id_column)


def log_drift(run: Run, drift: Drift) -> None:
    metrics = {
        "drifted_columns": len(drift.drifted),
        "rows": drift.rows,
        "rmse": drift.errors.rmse,
        "coverage": drift.errors.coverage,
        "degraded": drift.degraded,
        **{f"drift.{name}": comparison.distance for name, comparison in drift.comparisons.items()},
    }
    run.log(
        {name: float(value) for name, value in metrics.items() if value is not None}, tags={"verdict": drift.verdict}
    )
