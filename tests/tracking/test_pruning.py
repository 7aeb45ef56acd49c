import itertools
import json
from pathlib import Path

import pytest
from mlflow.entities import ViewType

import pipeline
from factories import QUICK, make_linear_frame
from pipeline.cli import main
from pipeline.tracking import internals
from pipeline.tracking.pruning import prune_runs
from pipeline.tracking.registry import Registry
from pipeline.tracking.runs import Caller, start_run


def train_model(slope=3.0, **settings):
    return pipeline.train(make_linear_frame(slope=slope), target="y", name="houses", **QUICK, **settings)


def get_version_numbers(registry):
    return [int(version.version) for version in registry.list_versions()]


def get_run_ids(client, kind):
    experiment = client.get_experiment_by_name("houses").experiment_id
    return {run.info.run_id for run in client.search_runs([experiment], f"tags.kind = '{kind}'", ViewType.ALL)}


def list_files(home):
    return {path for directory in ("artifacts", "reports", "issued") for path in (home / directory).rglob("*")}


def test_prune_keeps_aliased_former_champion_and_referenced_versions(client, home, capsys):
    results = [train_model(slope) for slope in (3, 3, 5, 5, 5, 5, 5)]
    registry = Registry(client, "houses")
    registry.set_alias("audited", 4)
    fifth = registry.get_version(5)
    client.create_registered_model("copy")
    client.create_model_version("copy", fifth.source, fifth.run_id)
    history, before = registry.get_history(), list_files(home)

    main(["prune", "houses", "--keep", "1", "--dry-run", "--json"])
    planned = json.loads(capsys.readouterr().out)
    assert planned["versions"] == [2, 6] and list_files(home) == before and len(get_version_numbers(registry)) == 7
    size = sum(path.stat().st_size for path in before if path.is_file())
    assert vars(prune_runs(registry, 1)) == planned
    assert (
        sum(path.stat().st_size for path in list_files(home) if path.is_file()) == size - planned["bytes"] < 0.8 * size
    )
    assert get_version_numbers(registry) == [1, 3, 4, 5, 7] and registry.get_history() == history
    assert get_run_ids(client, "train") == {results[number - 1].run_id for number in get_version_numbers(registry)}
    assert not [path for path in list_files(home) if results[1].run_id in str(path)]

    assert train_model(5, if_changed=True).status == "unchanged"
    assert train_model(8, keep=1).champion == 8 and get_version_numbers(registry) == [1, 3, 4, 5, 8]
    assert (registry.roll_back_champion(), registry.roll_back_champion()) == (3, 1)


def test_prune_counts_each_kind_separately_and_keeps_active_and_user_get_run_ids(client, home):
    trained = train_model()
    user_run_id = client.create_run(client.get_experiment_by_name("houses").experiment_id).info.run_id
    client.set_terminated(user_run_id)
    (home / "issued/houses").mkdir(parents=True)
    with start_run(client, "houses", "score", Caller()) as active_run:
        for _ in range(3):
            with start_run(client, "houses", "score", Caller()) as scored:
                (home / f"issued/houses/{scored.id}.parquet").touch()
        for kind in ("train", "train", "score"):
            with pytest.raises(ZeroDivisionError), start_run(client, "houses", kind, Caller()):
                _ = 1 / 0
        assert len(prune_runs(Registry(client, "houses"), 1).runs) == 3
    assert {active_run.id, scored.id} < get_run_ids(client, "score") and trained.run_id in get_run_ids(client, "train")
    assert [path.stem for path in (home / "issued/houses").iterdir()] == [scored.id]
    assert client.get_run(user_run_id) and Path(trained.test_predictions).exists()


def test_interrupted_prune_leaves_loadable_versions_and_resumes(client, home, monkeypatch):
    results = [train_model() for _ in range(3)]
    registry = Registry(client, "houses")

    def interrupt_after(step):
        def call_then_interrupt(*args):
            step(*args)
            raise KeyboardInterrupt

        return call_then_interrupt

    with monkeypatch.context() as patch:
        for owner, name in (
            (client, "delete_model_version"),
            (internals, "hard_delete_logged_model"),
            (internals, "hard_delete_run"),
        ):
            patch.setattr(owner, name, interrupt_after(getattr(owner, name)))
        for interruption_count in itertools.count():  # noqa: B007
            try:
                prune_runs(registry, 1)
                break
            except KeyboardInterrupt:
                assert all(registry.load(number) for number in get_version_numbers(registry))
    assert interruption_count >= 4 and get_version_numbers(registry) == [1, 3]
    assert get_run_ids(client, "train") == {results[0].run_id, results[2].run_id}
    assert len(get_run_ids(client, "family")) == 2
    assert len(list(home.rglob("MLmodel"))) == 2
