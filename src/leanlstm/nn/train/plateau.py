"""Tells whether the loss has settled by the end of the warm-up."""

from dataclasses import dataclass, field

STILL_FALLING = 0.5  # the share of the loss that must go between the second quarter of the warm-up and the last


@dataclass
class Plateau:
    """The sum and the number of the losses in each quarter."""

    sums: list[float] = field(default_factory=lambda: [0.0] * 4)
    counts: list[int] = field(default_factory=lambda: [0] * 4)

    def note(self, loss: float, step: int, steps: int) -> None:
        quarter = min(4 * step // max(steps, 1), 3)
        self.sums[quarter] += loss
        self.counts[quarter] += 1

    @property
    def reached(self) -> bool:
        if not (self.counts[1] and self.counts[3]):
            return False
        early, late = (self.sums[quarter] / self.counts[quarter] for quarter in (1, 3))
        return early - late < STILL_FALLING * abs(early)
