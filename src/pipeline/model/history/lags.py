"""Lag features: summaries of a series' earlier targets and covariates, relative to its recent level."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.model.history.observations import VisibleHistory
from pipeline.utils.serialization import Stored

# How a target relates to the level. The logarithmic ones suit a log link, and the `log1p` transform of RMSLE.
LevelScaling = Literal["difference", "ratio", "log_ratio", "log1p_ratio"]
NamedFeatures = Iterator[tuple[str, np.ndarray]]

_ALL = 2**30  # a window over the whole history
_MIN_LEVEL_FRACTION = 0.1  # of the series' overall mean, so that a run of zeros does not inflate the ratios
_LOG_OFFSET = 0.05  # keeps the logarithm of a zero ratio finite
_MAX_GROWTH = 5.0
_YEARS_AVERAGED = 3
_ADJACENT_MEDIAN_COUNT = 5


class LagFeatures(Stored):
    """Windows and periods count observations, so a gap in a series only makes them reach further back."""

    scaling: LevelScaling
    level_window: int
    windows: tuple[int, ...]
    short_periods: tuple[int, ...]
    year_period: int  # 0 unless the history spans more than a year
    default_level: float  # for a history that is empty or all zero
    max_distance: int  # the greatest in training
    has_level_feature: bool  # With one series, the level is only a trend, which models would extrapolate.
    ratio_covariates: tuple[str, ...]  # positive ones; the others are compared by difference
    past_covariates: tuple[str, ...]
    has_seasonal_forecasts: bool = False

    def compute_level(self, history: VisibleHistory) -> Level:
        mean = history.latest.compute_mean(self.level_window)
        if self.scaling in {"difference", "log1p_ratio"}:
            mean = np.where(np.isnan(mean), self.default_level, mean)
            return Level(self.scaling, mean, np.ones(len(mean)) if self.scaling == "difference" else 1 + mean)
        mean = np.maximum(mean, _MIN_LEVEL_FRACTION * history.latest.compute_mean(_ALL))
        return Level(self.scaling, np.zeros(len(mean)), np.where(mean > 0, mean, self.default_level))

    def derive(self, history: VisibleHistory, level: Level, columns: Mapping[str, np.ndarray]) -> NamedFeatures:
        """Yield the name and values of each feature, given the rows' base feature `columns`."""
        yield "distance", np.log((history.steps - history.origins).clip(1, self.max_distance))
        if self.has_level_feature:
            yield "level", level.offset if self.scaling == "difference" else np.log(level.unit)
        for window in self.windows:
            yield f"mean of {window}", level.normalize(history.latest.compute_mean(window))
        yield "overall mean", level.normalize(history.latest.compute_mean(_ALL))
        yield "median of 13", level.normalize(history.latest.compute_median(13))
        yield from self._derive_short_seasonal(history, level)
        if self.year_period:
            yield from self._derive_yearly(history, level)
        if history.observations.condition_values:
            for period in dict.fromkeys([1, *self.short_periods[-1:]]):
                matching = history.select_matching(period, columns)
                for count in (4, 16):
                    name = f"mean of {count} in the same condition, period {period}"
                    yield name, level.normalize(matching.compute_mean(count))
        yield from self._derive_covariates(history, columns)

    def _derive_short_seasonal(self, history: VisibleHistory, level: Level) -> NamedFeatures:
        for period in self.short_periods:
            matching = history.select_matching(period)
            for count in (1, 4, 26):
                yield f"mean of {count}, period {period}", level.normalize(matching.compute_mean(count))
            yield f"median of 8, period {period}", level.normalize(matching.compute_median(8))
            earlier = history.select_earlier(period)
            for window in self.windows[:2]:
                growth = level.compare(history.latest.compute_mean(window), earlier.compute_mean(window))
                yield f"growth of {window}, period {period}", growth
        if self.short_periods:
            sequences = history.observations.get_seasonal_expectations(self.short_periods[-1])
            expected = replace(history.latest, sequences=sequences)
            anomalies = {
                window: level.compare(history.latest.compute_mean(window), expected.compute_mean(window))
                for window in self.windows[:4]
            }
            yield from ((f"anomaly of {window}", anomaly) for window, anomaly in anomalies.items())
            if self.has_seasonal_forecasts:
                yield from self._derive_seasonal_forecasts(history, level, anomalies)

    def _derive_seasonal_forecasts(
        self, history: VisibleHistory, level: Level, anomalies: Mapping[int, np.ndarray]
    ) -> NamedFeatures:
        """Yield simple forecasts from each row's phase. A tree would need many splits to form their products."""
        for period in self.short_periods:
            growth = level.compare(history.latest.compute_mean(3), history.select_earlier(period).compute_mean(3))
            latest = history.select_matching(period).compute_mean(1)
            yield f"mean of 1 with growth, period {period}", level.normalize(level.apply_growth(latest, growth))
        period = self.short_periods[-1]
        matching = history.select_matching(period)
        for count in (3, 26):
            yield f"median of {count}, period {period}", level.normalize(matching.compute_median(count))
        median = matching.compute_median(8)
        for window, anomaly in list(anomalies.items())[1:]:
            yield f"median of 8 with anomaly of {window}", level.normalize(level.apply_growth(median, anomaly))
        adjacent = [replace(history, steps=history.steps + offset).select_matching(period) for offset in (-1, 1)]
        medians = [each.compute_median(_ADJACENT_MEDIAN_COUNT) for each in adjacent]
        yield f"adjacent steps, period {period}", level.normalize(np.mean(medians, axis=0))

    def _derive_yearly(self, history: VisibleHistory, level: Level) -> NamedFeatures:
        matching, earlier = history.select_matching(self.year_period), history.select_earlier(self.year_period)
        yield "a year earlier", level.normalize(matching.compute_mean(1))
        yield "mean of 4 years", level.normalize(matching.compute_mean(4))
        width = max([3, *self.short_periods])
        centered = history.select_earlier(
            np.maximum(history.origins - history.steps + self.year_period - width // 2, 0)
        )
        yield "level a year earlier", level.normalize(centered.compute_mean(width))
        years = [matching.skip_latest(count) for count in range(_YEARS_AVERAGED)]
        origins_by_year = [history.select_earlier(np.maximum(history.steps - year.last_steps, 0)) for year in years]
        for window in dict.fromkeys([self.level_window, width]):
            recent = history.latest.compute_mean(window)
            yield f"growth of {window} in a year", level.compare(recent, earlier.compute_mean(window))
            adjusted = np.array(
                [
                    level.apply_growth(year.compute_mean(1), level.compare(recent, origin.compute_mean(window)))
                    for year, origin in zip(years, origins_by_year, strict=True)
                ]
            )
            yield f"a year earlier with growth of {window}", level.normalize(adjusted[0])
            mean = np.nansum(adjusted, axis=0) / np.where(np.isnan(adjusted[0]), np.nan, (adjusted == adjusted).sum(0))
            yield f"earlier years with growth of {window}", level.normalize(mean)

    def _derive_covariates(self, history: VisibleHistory, columns: Mapping[str, np.ndarray]) -> NamedFeatures:
        for index, name in enumerate(history.observations.covariates, start=1):
            recent = history.latest.compute_mean(self.level_window, index)
            if name in self.past_covariates:
                for window in self.windows[:3]:
                    yield f"{name}, mean of {window}", history.latest.compute_mean(window, index) - recent
            elif name in self.ratio_covariates:
                yield f"{name} against its level", _compute_log_ratio(columns[name], recent)
            else:
                yield f"{name} against its level", columns[name] - recent


@dataclass(frozen=True, repr=False)
class Level:
    """Each row's recent level. Models predict `(target - offset) / unit`."""

    scaling: LevelScaling
    offset: np.ndarray
    unit: np.ndarray

    def normalize(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` relative to the level, which maps to 0."""
        relative = (targets - self.offset) / self.unit
        if self.scaling == "log_ratio":
            return np.log((np.maximum(relative, 0) + _LOG_OFFSET) / (1 + _LOG_OFFSET))
        if self.scaling == "log1p_ratio":
            return np.log1p(relative)
        return relative - (self.scaling == "ratio")

    def compare(self, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Return the growth from `earlier` to `later`, which is 0 if either is missing."""
        return np.nan_to_num(later - earlier if self.scaling == "difference" else _compute_log_ratio(later, earlier))

    def apply_growth(self, targets: np.ndarray, growth: np.ndarray) -> np.ndarray:
        return targets + growth if self.scaling == "difference" else targets * np.exp(growth)


def _compute_log_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log((numerators / denominators).clip(1 / _MAX_GROWTH, _MAX_GROWTH))
