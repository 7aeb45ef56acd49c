import numpy as np
import pandas as pd
import pytest

from factories import ALL_FAMILIES, PipelineRun


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["poisson", "mape", "rmsle"])
def test_each_family_approaches_optimal_score(tmp_path, metric):
    random = np.random.default_rng(0)
    a, b = random.uniform(-1, 1, (2, 1_200))
    center, sigma = np.exp(2 + np.sin(3 * a) + a * b), 0.4
    noisy = center * random.lognormal(0, sigma, len(a))
    y, optimal = {
        "poisson": (random.poisson(center), center),
        "mape": (noisy, center * np.exp(-(sigma**2))),  # the median, with rows weighted by 1 / y
        "rmsle": (noisy, center),
    }[metric]
    run = PipelineRun(tmp_path, pd.DataFrame({"a": a, "b": b, "y": y}), **ALL_FAMILIES, metric=metric, test_size=0)
    optimal_score = run.prepared.metric.score(y, optimal)
    for family in ("sklearn", "torch", "blend"):
        assert 0.95 < run.trained.get_cv_score(family) / optimal_score < 1.25
