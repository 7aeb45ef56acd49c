import pytest

from factories import PipelineRun


@pytest.fixture(autouse=True)
def skip_error_model(without_error_model):
    """The gate reads no intervals, and their error model takes most of a run's time."""


@pytest.fixture(scope="module", params=["time", "hash"])
def run_after_champion(request, tmp_path_factory):
    """Return a function that runs a frame against a champion trained on the test module's `HISTORY`."""
    directory = tmp_path_factory.mktemp("runs")
    champion = PipelineRun(directory, request.module.HISTORY, split=request.param).saved
    return lambda frame, last_run=None: PipelineRun(directory, frame, champion, last_run, split=request.param)
