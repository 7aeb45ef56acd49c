"""The final training of the PyTorch networks that the search selected."""

from pipeline.estimators.base import Candidate
from pipeline.preprocessing.prepared import Prepared
from pipeline.tasks.stage import declare_task
from pipeline.training import stages
from pipeline.utils.execution import Resources


@declare_task("torch final training")
def train_networks(prepared: Prepared, search: Candidate | None, resources: Resources) -> Candidate | None:
    return stages.fit_networks(prepared, search, resources)
