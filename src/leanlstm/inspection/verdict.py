"""Where the time of one call goes, and what could be gained, before any search."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from leanlstm.core.text import columns

RECURRENT, LINEAR, CONVOLUTIONS = "recurrent layers", "linear layers", "convolutions"
ARITHMETIC, MOVEMENT, OTHER = "other arithmetic", "moving data", "other operators and the call itself"


class Cost(NamedTuple):
    """The time of one kind of operator, in any unit."""

    kind: str
    time: float
    in_engine: bool


@dataclass(frozen=True)
class Verdict:
    """Print it.

    Attributes:
        seconds: of one call, as the model is now.
        shares: of that time, by kind of operator.
        engine_shares: how much of each of those the engine can run.
        obstacle: why it cannot run the whole model, or None.
        bound: the speed-up if all that it can run took no time; None if that is everything.
        int8_speedup: measured with every weight matrix in int8, whatever the error; None if there is no such layer.
        only_as_a_model: whether the module itself cannot be made faster, and that gain is a Model's.
    """

    seconds: float
    shares: dict[str, float]
    engine_shares: dict[str, float]
    obstacle: str | None
    bound: float | None
    int8_speedup: float | None
    only_as_a_model: bool = False

    @classmethod
    def of(cls, seconds: float, costs: Iterable[Cost], obstacle: str | None, int8_speedup: float | None) -> "Verdict":
        costs = [each for each in costs if each.time > 0]
        total = sum(each.time for each in costs)
        shares, ours = (dict.fromkeys((each.kind for each in costs), 0.0) for _ in range(2))
        for kind, time, in_engine in costs:
            shares[kind] += time / total
            ours[kind] += time / total * (in_engine or obstacle is None)
        left = sum(shares.values()) - sum(ours.values())
        # A profile is rough, and a gain that was measured shows that at least so much is possible.
        bound = max(1 / left, int8_speedup or 1) if obstacle is not None and left > 0 else None
        return cls(
            seconds, dict(sorted(shares.items(), key=lambda pair: -pair[1])), ours, obstacle, bound, int8_speedup
        )

    def __str__(self) -> str:
        rows = [[kind, f"{share:.0%}", f"{self.engine_shares[kind]:.0%}"] for kind, share in self.shares.items()]
        lines = [columns([[f"One call takes {self.seconds * 1e6:,.1f} us", "share", "the engine can run"], *rows])]
        if self.obstacle is None:
            lines.append("The engine can run the whole model, so no part of it bounds the gain.")
        else:
            lines.append(f"The engine cannot run the whole model: {self.obstacle}.")
        if self.bound is not None:
            lines.append(f"What is left bounds the gain: it can be at most about {self.bound:.1f}x.")
        if self.int8_speedup is not None:
            lines.append(f"In int8 it ran at {self.int8_speedup:.1f}x. That is unchecked; optimize finds what is safe.")
        if self.only_as_a_model:
            took = self.seconds / (self.int8_speedup or 1) * 1e6
            lines.append(f"Its cell runs in Python, so the gain is in leanlstm.Model(result): about {took:,.1f} us.")
        return "\n".join(lines)
