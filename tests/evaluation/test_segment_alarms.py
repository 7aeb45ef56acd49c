import numpy as np
import pytest

from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.segments import compute_segments
from pipeline.metrics.definitions import RMSE
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.reports.model_diagnostics import diagnose_segment

SEGMENT_COUNT, SEGMENT_ROWS = 40, 30
NOISE_SAMPLERS = {
    "normal": lambda random, count: random.normal(1, 0.2, count),
    "lognormal": lambda random, count: random.lognormal(0, 1.3, count),
    "zero_inflated": lambda random, count: (random.random(count) < 0.1) * random.exponential(1, count),
}


def simulate_alarms(noise, bias_standard_errors=0, group_size=1):
    """Return the (repeats, segments) mask of flagged segments. Only segments 0 and 1 are biased, in opposite signs."""
    random, sampler = np.random.default_rng(0), NOISE_SAMPLERS[noise]
    population = sampler(random, 200_000)
    rows = np.arange(SEGMENT_COUNT * SEGMENT_ROWS)
    segment, groups = rows // SEGMENT_ROWS, rows // group_size
    shift = bias_standard_errors * population.std() / SEGMENT_ROWS**0.5 * ((segment == 0) * 1.0 - (segment == 1))
    alarms = []
    for _ in range(15):
        scale = random.lognormal(3, 0.7, SEGMENT_COUNT)[segment] * random.uniform(0.8, 1.2, len(rows))
        targets = ScoringSet(scale * sampler(random, groups[-1] + 1)[groups], groups)
        interval = np.outer(np.quantile(population, [0.05, 0.95]), scale)
        held_out = HeldOutRows("test", rows, targets, scale * (population.mean() + shift), *interval)
        alarms.append(
            [
                bool(diagnose_segment(each, RMSE))
                for each in compute_segments(segment.astype(str).astype(object), held_out)
            ]
        )
    return np.array(alarms)


@pytest.mark.parametrize("group_size", [1, 5])
@pytest.mark.parametrize("noise", NOISE_SAMPLERS)
def test_unbiased_model_has_few_false_alarms(noise, group_size):
    assert simulate_alarms(noise, group_size=group_size).mean() <= 0.01


@pytest.mark.parametrize("noise", NOISE_SAMPLERS)
def test_biased_segments_are_flagged(noise):
    assert simulate_alarms(noise, bias_standard_errors=6)[:, :2].mean() >= 0.85
