"""The scale on which models are fitted, and its inverse, which restores the target's units."""

import numpy as np

from pipeline.config.types import Transform
from pipeline.model.encoded import SeriesContext
from pipeline.utils.serialization import Stored


class TargetScale(Stored):
    """A power transform of the Box-Cox family (`power` 0 is the logarithm), followed by standardization."""

    transform: Transform = "none"
    power: float = 0.0
    unit: float = 1.0  # Box-Cox works on target / unit, so that its power cannot overflow.
    centre: float = 0.0
    spread: float = 1.0
    lowest: float = 0.0
    highest: float = 0.0
    is_relative: bool = False  # All of the above applies to the target relative to its series' level.

    def clip_to_range(self, y: np.ndarray) -> np.ndarray:
        return y.clip(self.lowest, self.highest)

    def forward(self, y: np.ndarray) -> np.ndarray:
        if self.transform == "yeo-johnson":
            y = np.where(
                y >= 0, _apply_box_cox(1 + np.abs(y), self.power), -_apply_box_cox(1 + np.abs(y), 2 - self.power)
            )
        elif self.transform != "none":
            y = _apply_box_cox(y / self.unit + (self.transform == "log1p"), self.power)
        return (y - self.centre) / self.spread

    def inverse(self, scaled: np.ndarray) -> np.ndarray:
        values = np.asarray(scaled, float) * self.spread + self.centre
        if self.transform == "none":
            return values
        with np.errstate(over="ignore"):
            if self.transform == "yeo-johnson":
                magnitudes = np.abs(values)
                y = np.where(
                    values >= 0,
                    _invert_box_cox(magnitudes, self.power) - 1,
                    1 - _invert_box_cox(magnitudes, 2 - self.power),
                )
            else:
                y = (_invert_box_cox(values, self.power) - (self.transform == "log1p")) * self.unit
        # The exponential amplifies a small extrapolation into an extreme value.
        margin = self.highest - self.lowest
        return np.clip(y, self.lowest - margin, self.highest + margin)

    def to_target_units(self, y: np.ndarray | float, series: SeriesContext | None) -> np.ndarray:
        """Return `y`, a result of `inverse` for the rows of `series`, in the target's units."""
        return series.offsets + series.units * y if series and self.is_relative else np.asarray(y)

    def apply_bias_correction(self, y: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
        """Return `y` scaled by `factor` about `origin`. The inverse transform estimates the median, not the mean."""
        return y + (factor - 1) * (y - self.origin)

    @property
    def origin(self) -> float:
        return min(self.lowest, 0.0)


def _apply_box_cox(positive: np.ndarray, power: float) -> np.ndarray:
    return np.expm1(power * np.log(positive)) / power if power else np.log(positive)


def _invert_box_cox(values: np.ndarray, power: float) -> np.ndarray:
    return np.exp(np.log1p(np.maximum(power * values, 1e-15 - 1)) / power if power else values)
