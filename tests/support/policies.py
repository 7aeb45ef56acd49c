"""Simulated insurance policies with an exposure."""

import numpy as np
import pandas as pd


def make_policy_frame(rows=3000, seed=0):
    """Return policies whose `y` is a compound Poisson total over `years`, at the rate of `compute_policy_rates`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "points": rng.integers(0, 8, rows),
            "age": rng.uniform(18, 80, rows).round(2),
            "area": rng.choice(["city", "country"], rows),
            "years": rng.uniform(0.05, 2, rows).round(3),
        }
    )
    counts = rng.poisson(frame["years"] * compute_policy_rates(frame) / 1000)
    return frame.assign(y=rng.gamma(4 * counts, 250).round(2))


def compute_policy_rates(frame):
    return 150 * np.exp(0.25 * frame["points"] - 0.01 * frame["age"] + 0.5 * (frame["area"] == "city"))
