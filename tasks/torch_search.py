"""The random search over PyTorch networks, with a checkpoint for the next run in case a later task fails."""

from contextlib import suppress

from pipeline.estimators.base import Candidate
from pipeline.estimators.neural.results import SearchResult
from pipeline.model.serialization import load_stored_object, save_stored_object
from pipeline.preprocessing.prepared import Prepared
from pipeline.tasks.stage import declare_task
from pipeline.tracking.runs import TrainingRun
from pipeline.training import stages
from pipeline.utils.execution import Resources
from pipeline.utils.serialization import Stored, UnreadableError

# torch is imported while a worker fits the baselines.
lazy from pipeline.estimators.neural.family import NETWORKS, build_cross_validation


class FinishedSearch(Stored):
    search: SearchResult
    seconds: float


@declare_task("torch random search")
def search_networks(run: TrainingRun, prepared: Prepared, resources: Resources) -> tuple[Candidate | None, list[str]]:
    """Return the search result, or None if no family needs networks, and warnings."""
    path = run.checkpoint_directory / f"{run.fingerprint}-{prepared.fingerprint}.safetensors"
    with suppress(UnreadableError):
        checkpoint = load_stored_object(FinishedSearch, path)
        restored = Candidate("torch", NETWORKS, build_cross_validation(checkpoint.search), checkpoint.seconds)
        return restored, ["Restored the network search from the checkpoint of an unfinished run."]
    if candidate := stages.search_networks(prepared, resources):
        save_stored_object(FinishedSearch(search=candidate.cv.tuning, seconds=candidate.seconds), path)
    return candidate, []
