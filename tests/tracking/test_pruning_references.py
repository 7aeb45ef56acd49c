import os

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from factories import QUICK, make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.io.frames import to_table
from pipeline.monitoring import retention
from pipeline.monitoring.prediction_log import hash_ids, look_up_logged_predictions, open_prediction_log
from pipeline.tasks.monitor import detect_drift
from pipeline.tracking.pruning import prune_runs
from pipeline.tracking.registry import Registry
from pipeline.tracking.runs import Caller, start_run


@pytest.fixture
def registry(client):
    mlflow.set_tracking_uri(client.tracking_uri)
    yield Registry(client, "houses")
    mlflow.set_tracking_uri(None)


def add_version(registry):
    """Create the records of a training run, with one file in place of a fitted model."""
    with start_run(registry.client, "houses", "train", Caller()) as run, run.start_child("sklearn", "family") as family:
        model = registry.client.create_logged_model(run.experiment, "sklearn", family.id)
        registry.client.log_model_artifact(model.model_id, __file__)
        return registry.get_version(registry.add_version(model.model_id, family.id, {"parent_run": run.id}, ""))


def get_model_id(version):
    return version.source.split("/")[-2]


REFERENCES = {
    "version URI": lambda client, version: mlflow.register_model("models:/houses/1", "prod"),
    "same name": lambda client, version: mlflow.register_model("models:/houses/1", "houses"),
    "copy under the same name": lambda client, version: client.copy_model_version("models:/houses/1", "houses"),
    "model ID": lambda client, version: mlflow.register_model(f"models:/{get_model_id(version)}", "prod"),
    "file URI": lambda client, version: mlflow.register_model(version.source, "prod"),
    "path": lambda client, version: mlflow.register_model(version.source.removeprefix("file://"), "prod"),
    "stage": lambda client, version: client.transition_model_version_stage("houses", "1", "Production"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reference", REFERENCES)
def test_referenced_version_keeps_its_files(registry, reference):
    first, *_ = (add_version(registry) for _ in range(3))
    REFERENCES[reference](registry.client, first)

    assert prune_runs(registry, 1).versions == [2]
    assert mlflow.artifacts.list_artifacts(first.source)


def test_prune_keeps_files_of_copy_whose_source_version_was_deleted(registry):
    first, _ = add_version(registry), add_version(registry)
    mlflow.register_model("models:/houses/1", "prod")
    registry.client.delete_model_version("houses", "1")

    assert prune_runs(registry, 1).runs == []
    assert mlflow.artifacts.list_artifacts(first.source)


def log_predictions(name, run_id, record, frame, predictions, version=1):
    with open_prediction_log(name, run_id, "id", record) as log_chunk:
        log_chunk(to_table(frame), pd.DataFrame({"prediction": predictions, "model_version": version}, frame.index))


def make_rows(seed):
    return make_linear_frame(40, seed).assign(id=[f"row-{seed}-{index}" for index in range(40)])


def test_prune_keeps_predictions_and_version_until_targets_arrive(registry, home, tmp_path):
    for _ in range(3):
        pipeline.train(make_linear_frame(), target="y", name="houses", **QUICK)
    champion, batches = registry.load(), [make_rows(seed) for seed in (1, 2)]
    for rows, version in zip(batches, (2, 1), strict=True):
        with start_run(registry.client, "houses", "score", Caller()) as run:
            log_predictions("houses", run.id, champion.saved.record, rows, rows.y + 1, version)

    def monitor_rows(rows):
        rows[["id", "y"]].to_csv(tmp_path / "targets.csv", index=False)
        return detect_drift(champion, str(tmp_path / "targets.csv"), ReadOptions(), "id").errors

    assert prune_runs(registry, 1).versions == []
    errors = monitor_rows(batches[0].assign(y=batches[0].y.where(batches[0].index < 25)))
    assert (errors.rows, errors.rmse) == (25, pytest.approx(1))

    assert vars(prune_runs(registry, 1, dry_run=True)) == vars(prune_runs(registry, 1))
    assert monitor_rows(batches[0]).rows == 15

    assert prune_runs(registry, 1).versions == [2]
    assert [path.stem for path in (home / "issued/houses").iterdir()] == [run.id]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return train_saved_model(tmp_path_factory.mktemp("model"), make_linear_frame()).record


ID_SETS = st.sets(st.sampled_from("abcdef"), min_size=1)


@pytest.mark.slow
@settings(max_examples=15)
@given(logs=st.lists(ID_SETS, min_size=1, max_size=3), received=ID_SETS)
def test_compaction_keeps_only_latest_prediction_of_each_pending_id(record, home, logs, received):
    name, expected = f"model-{len(list(home.glob('issued/*')))}", {}
    for index, ids in enumerate(logs):
        log_predictions(name, str(index), record, pd.DataFrame({"id": sorted(ids)}), float(index))
        os.utime(home / f"issued/{name}/{index}.parquet", (index + 1, index + 1))
        expected |= dict.fromkeys(ids - received, index)
    table = to_table(pd.DataFrame({"id": list("abcdef")}))
    with retention.record_targets(name, "id") as collect_ids:
        collect_ids(table, np.isin(list("abcdef"), list(received)))

    for path, is_pending in retention.find_pending_rows(name).items():
        retention.compact_log(path, is_pending, dry_run=False)

    predictions = look_up_logged_predictions(name, table, "id")["prediction"].set_axis(list("abcdef"))
    assert predictions.dropna().to_dict() == expected


def test_format_2_log_is_matched_by_format_2_hashes(home):
    table = to_table(pd.DataFrame({"id": ["A1", "B2"]}))
    (home / "issued/houses").mkdir(parents=True)
    pd.DataFrame({"id": hash_ids(table, "id", "format_2")[0]}).to_parquet(home / "issued/houses/old.parquet")
    with retention.record_targets("houses", "id") as collect_ids:
        collect_ids(table, np.array([True, False]))
    assert [mask.tolist() for mask in retention.find_pending_rows("houses").values()] == [[False, True]]
