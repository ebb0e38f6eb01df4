"""Holds the default rate of learning down while the loss stalls.

On a plateau the gradient is nearly all noise, and at the full rate that wipes out whatever is slowly being learnt.
"""

from dataclasses import dataclass, field
from statistics import fmean

MOST_STRETCHES = 30  # of whole epochs, in a run; the mean loss of a shorter one is too noisy to compare
LEAST_FALL = 0.003  # from the best stretch so far; less is a stall
STALLED_SHARE, RECOVERY = 0.1, 2.0  # of the optimiser's rate after a stall; its growth after each stretch without one


@dataclass
class Stalls:
    """`ceiling` is the largest share of the optimiser's rate that may be used."""

    ceiling: float = 1.0
    best: float | None = None
    losses: list[float] = field(default_factory=list)

    def note_epoch(self, loss: float, share_of_run: float, *, may_stall: bool) -> None:
        self.losses.append(loss)
        if len(self.losses) * share_of_run * MOST_STRETCHES < 0.999:
            return
        loss, self.losses = fmean(self.losses), []
        if self.best is not None and may_stall:
            fell = loss < self.best - LEAST_FALL * abs(self.best)
            self.ceiling = min(RECOVERY * self.ceiling, 1.0) if fell else STALLED_SHARE
        self.best = loss if self.best is None else min(self.best, loss)
