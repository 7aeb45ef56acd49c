import gc
import math
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

gc.set_threshold(50_000)  # as support/startup/sitecustomize.py does for subprocesses

# Before the libraries are imported, so that tests never touch the user's stores or the network.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
    os.environ.pop(name, None)
SCRATCH = tempfile.mkdtemp(prefix="pipeline-tests-")
os.environ |= {
    "PIPELINE_OFFLINE": "1",
    "PIPELINE_HOME": SCRATCH,
    "PREFECT_HOME": SCRATCH,
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/startup")])
    ),
}

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import pipeline.flows  # noqa: E402  (switches telemetry off)
from factories import QUICK  # noqa: E402

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


SLOW_FIXTURES = {"empty_database", "prefect_api", "fork_server", "postgres_server", "mariadb_server", "database"}
# These start first, so that no xdist worker is left with a long file while the other is idle.
LONGEST_FILES = {"test_up.py", "test_faults.py", "test_commands.py", "test_machines.py"}


@pytest.hookimpl(tryfirst=True)  # Runs before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the imported modules.


def pytest_unconfigure():
    gc.freeze()
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def without_error_model(monkeypatch):
    """Calibrates intervals as for a small table. Predictions and gate decisions do not depend on the error model."""
    monkeypatch.setattr("pipeline.training.error_model._MIN_ROWS", math.inf)


@pytest.fixture(scope="session")
def empty_database():
    from mlflow import MlflowClient

    MlflowClient(f"sqlite:///{SCRATCH}/empty.db").search_experiments()
    return f"{SCRATCH}/empty.db"


@pytest.fixture
def client(home, empty_database):
    """A real store; copying an empty one is quicker than migrating."""
    from pipeline.tracking.store import open_store

    home.mkdir(exist_ok=True)
    shutil.copy(empty_database, home / "mlflow.db")
    return open_store()


@pytest.fixture(scope="session")
def postgres_server():
    from databases import run_postgres

    with run_postgres() as url:
        yield url


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database, with its password."""
    from databases import create_database

    return create_database(postgres_server)


@pytest.fixture(scope="session")
def mariadb_server():
    from databases import run_mariadb

    with run_mariadb() as url:
        yield url


@pytest.fixture
def mariadb(mariadb_server):
    """The URL of an empty database, with its password."""
    from databases import create_database

    return create_database(mariadb_server)


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/shop.db"


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def fork_server():
    """Runs a command in a real process, without the cost of importing the libraries."""
    from fork_server import start_fork_server

    with start_fork_server() as server:
        yield server


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """The URL of a temporary Prefect server, which this process's flows and clients use."""
    from prefect.context import refresh_global_settings_context

    from pipeline.services.ports import find_free_port
    from pipeline.services.prefect_internals import flush_events_and_logs
    from pipeline.services.servers import start_prefect_server

    directory = str(tmp_path_factory.mktemp("prefect"))
    server_variables = {
        "PIPELINE_HOME": directory,
        "PREFECT_HOME": directory,
        # The pipeline uses no automations or stored events, and a block registers its type when it is saved.
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    }
    with ExitStack() as stack:
        with patch.dict(os.environ, server_variables):
            server = stack.enter_context(start_prefect_server(find_free_port(), temporary=True))
            url = os.environ["PREFECT_API_URL"]
        server.wait_until_ready()
        with patch.dict(os.environ, PREFECT_API_URL=url):
            refresh_global_settings_context()
        yield url
        flush_events_and_logs(20)


@pytest.fixture
def train_via_api(client, tmp_path):
    """Like `train`, but through `pipeline.train`: for tests that do not depend on Prefect, which doubles the cost."""

    def run_training(frame=None, **settings):
        if frame is not None:
            frame.to_csv(tmp_path / "table.csv", index=False)
        return pipeline.train(tmp_path / "table.csv", **{"target": "y", **QUICK, **settings})

    return run_training


@pytest.fixture
def train(client, prefect_api, tmp_path, monkeypatch):
    """Runs the flow on a frame, quickly. Commands that the test starts use the same Prefect server."""
    from pipeline.config.settings import Settings
    from pipeline.flows.train import train as flow

    monkeypatch.setenv("PREFECT_API_URL", prefect_api)

    def run(frame=None, **settings):
        if frame is not None:
            frame.to_csv(tmp_path / "table.csv", index=False)
        return flow(Settings(**{"source": str(tmp_path / "table.csv"), "target": "y", **QUICK, **settings}))

    return run
