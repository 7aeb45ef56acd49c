"""The scikit-learn baselines and the custom estimators."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial

from pipeline.estimators.custom import build_custom_families
from pipeline.model.estimator_files import get_package, is_trustable, trust_packages
from pipeline.preprocessing.prepared import Prepared
from pipeline.tasks.stage import start_task
from pipeline.training import stages
from pipeline.training.candidates import Candidates
from pipeline.utils.execution import Resources


def start_sklearn_baseline(prepared: Prepared, resources: Resources) -> AbstractContextManager[Future[Candidates]]:
    """Fit the baselines during the block, so that they overlap the network search."""
    custom_families = build_custom_families(prepared.settings)
    trust_packages(get_package(family.estimator) for family in custom_families if is_trustable(family.estimator))
    overlaps = stages.should_overlap_branches(prepared.settings, bool(custom_families), resources)
    job = partial(stages.fit_baselines, prepared, custom_families, resources)
    return start_task("sklearn baseline", job, prepared, pinned=not overlaps)
