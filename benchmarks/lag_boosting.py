"""The reference forecaster: one untuned LightGBM on lag features, with each series scaled by its trailing mean."""

import lightgbm
import numpy as np
import pandas as pd

REPEATED_ROWS = 40_000  # A smaller table is repeated, up to four times, with other distances.


def forecast(frame, time, target, keys, steps, periods, horizon, is_train, origins):
    """Fit on the rows of `is_train`, and return predictions of the others, each as of its step in `origins`."""
    series = frame.groupby(keys).ngroup().to_numpy() if keys else np.zeros(len(frame), int)
    steps, origins = (steps - steps.min()).astype(int), (origins - steps.min()).astype(int)
    covariates = [name for name in frame.select_dtypes("number") if name not in (target, time, *keys)]

    def to_grid(name):
        grid = np.full((steps.max() + 1, series.max() + 1), np.nan)
        grid[steps, series] = frame[name]
        return pd.DataFrame(grid)

    def compute_means(grid, window):
        return grid.rolling(window, min_periods=1).mean().ffill().to_numpy()

    def look_up(grid, at):
        return np.where(at >= 0, grid[at.clip(0), series[rows]], np.nan)

    train = np.tile(np.flatnonzero(is_train), np.clip(REPEATED_ROWS // is_train.sum(), 1, 4))
    rows = np.r_[train, np.flatnonzero(~is_train)]
    origins = np.r_[steps[train] - np.random.default_rng(0).integers(1, horizon + 1, len(train)), origins]
    y, distances, period = to_grid(target), steps[rows] - origins, periods[0]
    level_window = max(2 * period if period < 52 else period // 4, horizon) if len(periods) < 3 else periods[1]
    level = np.fmax(look_up(compute_means(y.abs(), level_window), origins), 1e-3 * frame[target].abs().mean())
    features, windows = {"distance": distances}, sorted({1, 3, horizon, period, 4 * period})
    means = {window: compute_means(y, window) for window in windows}
    features |= {f"mean {window}": look_up(grid, origins) / level for window, grid in means.items()}
    for period in periods:
        latest = steps[rows] - period * -(-distances // period)
        values = pd.DataFrame([look_up(y.to_numpy(), latest - count * period) / level for count in range(8)]).T
        features |= {f"last {period}": values[0], f"four {period}": values.iloc[:, :4].mean(axis=1)}
        features[f"eight {period}"] = values.median(axis=1)
        for window in windows[:3]:
            earlier = look_up(means[window], origins - period)
            features[f"growth {window} {period}"] = look_up(means[window], origins) / np.where(earlier, earlier, np.nan)
    for name in covariates:
        trailing = look_up(compute_means(to_grid(name), level_window), origins)
        features[f"{name} change"] = frame[name].to_numpy()[rows] - trailing
    inputs = frame.drop(columns=[time, target]).iloc[rows].reset_index(drop=True)
    inputs = inputs.astype({name: "category" for name in inputs if name not in covariates}).assign(**features)
    for part in ("day_of_year", "month", "day", "day_of_week", "hour"):
        inputs[f"calendar {part}"] = getattr(frame[time].dt, part).to_numpy()[rows]
    inputs, fit = inputs.set_axis([f"x{index}" for index in range(inputs.shape[1])], axis=1), slice(len(train))
    model = lightgbm.LGBMRegressor(n_estimators=300, learning_rate=0.05, verbose=-1, n_jobs=1)
    weights = level[fit] ** 2
    model.fit(inputs[fit], frame[target].to_numpy()[train] / level[fit], sample_weight=weights / weights.mean())
    return model.predict(inputs[len(train) :]) * level[len(train) :]
