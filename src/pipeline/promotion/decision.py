"""The gate's verdict on a challenger."""

from dataclasses import dataclass, replace

from pipeline.metrics.uncertainty import Gain


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str
    rows: int | None = None  # the count of rows on which both models were compared
    challenger_score: float | None = None
    champion_score: float | None = None
    gain: Gain | None = None
    held: bool = False  # The data appears corrupt, so the challenger awaits manual review.
    warnings: tuple[str, ...] = ()

    def block_promotion(self, cause: str) -> Decision:
        """Return this decision as not promoted because of `cause`, with the gate's verdict appended."""
        if self.held:
            return self
        verdict = "It would have passed the gate" if self.promoted else "It would not have passed the gate"
        return replace(self, promoted=False, reason=f"{cause} {verdict}: {self.reason[0].lower()}{self.reason[1:]}")

    def hold_for_review(self, fault: str) -> Decision:
        """Return this decision as held because of `fault`."""
        return replace(self, promoted=False, held=True, reason=f"Held for manual review. {fault}")
