"""The rate at which the report flags a segment, for an unbiased model and for one with a biased segment.

python benchmarks/segment_alarms.py [--repeats N]

Targets are simulated around a known mean, and intervals are exact. A biased segment is shifted by five true standard
errors of its mean.
"""

import argparse
from collections.abc import Callable

import numpy as np

from pipeline.evaluation.held_out import HeldOutRows
from pipeline.evaluation.segments import compute_segments
from pipeline.metrics.definitions import RMSE
from pipeline.metrics.uncertainty import ScoringSet
from pipeline.reports.model_diagnostics import diagnose_segment
from pipeline.utils.formatting import format_table

SEGMENT_COUNT = 30
BIAS_STANDARD_ERRORS = 5
Sampler = Callable[[np.random.Generator, int], np.ndarray]
NOISE_SAMPLERS: dict[str, Sampler] = {
    "normal": lambda random, count: random.normal(1, 0.2, count),
    "exponential": lambda random, count: random.exponential(1, count),
    "lognormal, sigma 1": lambda random, count: random.lognormal(0, 1, count),
    "lognormal, sigma 1.5": lambda random, count: random.lognormal(0, 1.5, count),
    "90% zeros": lambda random, count: (random.random(count) < 0.1) * random.gamma(1, 1, count),
}


def measure_alarm_rates(sampler: Sampler, row_count: int, group_size: int, repeats: int) -> list[float]:
    """Return the flagged fractions of unbiased, overpredicted and underpredicted segments of `row_count` rows."""
    random = np.random.default_rng(0)
    population = sampler(random, 1_000_000)
    quantiles = np.quantile(population, [0.05, 0.95]) / population.mean()
    rows = np.arange(SEGMENT_COUNT * row_count)
    segment, groups = rows // row_count, rows // group_size
    categories, alarms = segment.astype(str).astype(object), []
    for _ in range(repeats):
        means = random.lognormal(4, 0.7, SEGMENT_COUNT)[segment] * random.uniform(0.8, 1.2, len(rows))
        y = means * sampler(random, groups[-1] + 1)[groups] / population.mean()
        relative_error = population.std() / population.mean() / (row_count / group_size) ** 0.5
        bias = BIAS_STANDARD_ERRORS * relative_error * means * ((segment == 0) * 1.0 - (segment == 1))
        held_out = HeldOutRows("test", rows, ScoringSet(y, groups), means + bias, *np.outer(quantiles, means))
        alarms.append(
            [bool(diagnose_segment(segment_result, RMSE)) for segment_result in compute_segments(categories, held_out)]
        )
    rates = np.mean(alarms, axis=0)
    return [rates[2:].mean(), rates[0], rates[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    repeats = parser.parse_args().repeats
    table: list[tuple[object, ...]] = [("noise", "rows", "groups", "unbiased", "too high", "too low")]
    for name, sampler in NOISE_SAMPLERS.items():
        for row_count, group_size in ((25, 1), (100, 1), (30, 5)):
            rates = measure_alarm_rates(sampler, row_count, group_size, repeats)
            table.append((name, row_count, row_count // group_size, *(f"{rate:.1%}" for rate in rates)))
    print(format_table(table))


if __name__ == "__main__":
    main()
