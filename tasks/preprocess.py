"""Encoding the features, removing outliers, and transforming the target."""

import logging

from pipeline.data.split import Split
from pipeline.estimators.proxy_models import predict_with_proxy_models
from pipeline.preprocessing import outliers
from pipeline.preprocessing.prepared import Prepared, encode_training_set
from pipeline.tasks.stage import declare_task
from pipeline.tracking.registry import CHAMPION
from pipeline.tracking.replay import log_resolved_config
from pipeline.tracking.runs import TrainingRun
from pipeline.training import stages
from pipeline.utils.execution import Resources

log = logging.getLogger("pipeline")


@declare_task("encode")
def encode_features(run: TrainingRun, split: Split) -> tuple[Prepared, list[str]]:
    """Return the encoded training rows, and warnings. With `reuse_search`, the champion's trials replace the search."""
    settings, warnings = run.settings, []
    if settings.promotion.reuse_search:
        if (champion := run.registry.find_saved_model(CHAMPION)) and champion.record.trials:
            search = settings.modeling.search.with_values(trials=0, include=champion.record.trials)
            settings = settings.with_values(search=search)
        else:
            warnings.append("`reuse_search` is set, but there is no champion with trials, so a full search ran.")
    log_resolved_config(run, settings, split)
    return encode_training_set(split.train, settings.modeling), warnings


@declare_task("remove outliers")
def remove_outliers(encoded: Prepared, resources: Resources) -> Prepared:
    return outliers.remove_outliers(encoded, predict_with_proxy_models, resources)


@declare_task("transform")
def transform_data(filtered: Prepared, resources: Resources) -> Prepared:
    """Transform the target, and derive features from the columns."""
    prepared = stages.transform_target_and_features(filtered, resources)
    removed_count = f"{prepared.data.removed.sum():,}"
    log.info("Outliers removed: %s rows. Target transform: %s", removed_count, prepared.choices.transform)
    return prepared
