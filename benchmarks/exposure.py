"""Tweedie deviance and totals on simulated policies: `exposure` against LightGBM with a log offset.

python benchmarks/exposure.py [--rows 20000] [--preset default]
"""

import argparse

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance

from pipeline import TabularRegressor

POWER = 1.5
TEST_ROWS = 200_000  # so that the sampling error of the actual total is about 0.5%


def simulate_policies(row_count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the policies, their compound Poisson-gamma claim totals, and the true means of those."""
    rng = np.random.default_rng(seed)
    age, power, points = rng.uniform(18, 85, row_count), rng.gamma(9, 10, row_count), rng.poisson(1.5, row_count)
    region, exposure = rng.integers(0, 8, row_count), rng.uniform(0.05, 2, row_count)
    log_frequency = np.exp((18 - age) / 10) * power / 90 + 0.15 * points + 0.3 * np.sin(region) - 1.7
    frequency, severity = exposure * np.exp(log_frequency), 1_500 * (power / 90) ** 0.5
    columns = {"age": age, "power": power, "points": points, "noise": rng.random(row_count), "exposure": exposure}
    policies = pd.DataFrame(columns).assign(region=pd.Categorical.from_codes(region, list("ABCDEFGH")))
    return policies, rng.gamma(2 * rng.poisson(frequency), severity / 2), frequency * severity


def predict_with_lightgbm(train: pd.DataFrame, y: np.ndarray, test: pd.DataFrame) -> np.ndarray:
    """Return the predictions of small trees, whose count is chosen by 4-fold cross-validation."""
    base_rate = y.sum() / train["exposure"].sum()
    offset = np.log(base_rate * train["exposure"])
    data = lightgbm.Dataset(train.drop(columns="exposure"), y, init_score=offset, free_raw_data=False)
    params = {"objective": "tweedie", "tweedie_variance_power": POWER, "learning_rate": 0.05, "num_leaves": 8}
    params |= {"min_data_in_leaf": 100, "verbose": -1}
    curves = lightgbm.cv(
        params, data, 1_000, nfold=4, stratified=False, callbacks=[lightgbm.early_stopping(30, verbose=False)]
    )
    booster = lightgbm.train(params, data, len(curves["valid tweedie-mean"]))
    return base_rate * test["exposure"].to_numpy() * booster.predict(test.drop(columns="exposure"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    (train, y, train_means), (test, test_y, means) = (
        simulate_policies(arguments.rows, 0),
        simulate_policies(TEST_ROWS, 1),
    )
    model = TabularRegressor(preset=arguments.preset, metric="tweedie", settings={"exposure": "exposure"}).fit(train, y)
    predictions = {"ours": model.predict(test), "lightgbm": predict_with_lightgbm(train, y, test), "true mean": means}
    for name, values in predictions.items():
        deviance = mean_tweedie_deviance(test_y, values, power=POWER)
        print(f"{name}: deviance {deviance:.3f}, predicted over actual total {values.sum() / test_y.sum():.4f}")
    print(f"Training rows, predicted over actual total: {model.predict(train).sum() / y.sum():.4f}")
    print(f"Training rows, actual over true mean total: {y.sum() / train_means.sum():.4f}")
    ratios = model.predict(train.assign(exposure=2 * train["exposure"])) / model.predict(train)
    print(f"Doubled exposure: predictions times {ratios.min():.12g} to {ratios.max():.12g}")


if __name__ == "__main__":
    main()
