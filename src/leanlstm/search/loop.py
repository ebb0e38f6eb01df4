"""The one loop of the search, for sizes and for forms, with training and without.

It keeps the fastest candidate that has passed, and works downward from there. Each round goes to whichever promises the
most gain for its time: a new candidate halfway to the nearest failure, or a failure that more training should mend.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from leanlstm.search.clock import Clock, timed
from leanlstm.search.judge import Judge, Trial

MOST_ROUNDS = 5  # for one candidate. Each is twice as long as the last, so a sixth would hardly fit
SETTLED = 3  # rounds, after which the score of a student of the labels hardly moves
POWERS = 0.1, 2.0  # of time, by which an excess may fall
ODDS = 2  # new candidates for each that passes, as each is halfway to a failure
HOPELESS = 1e9  # an excess, of which any of those powers is still a float


@dataclass(eq=False)
class Candidate:
    """It takes no work until its first round.

    Attributes:
        cost: its time for a request, in any unit.
        advance: trains it for some seconds, if it trains, and checks it. None means that it is not worth having.
        trains_on: whether it may have another round.
    """

    cost: float
    advance: Callable[[float], Trial | None]
    trains_on: bool = False
    trials: list[Trial] = field(default_factory=list)
    spent: float = 0.0


@dataclass(frozen=True)
class Best:
    """`trial` is None while nothing has passed, and the cost is then that of the start."""

    cost: float
    trial: Trial | None = None


Ladder: TypeAlias = Callable[[Best], Sequence[Candidate]]
"""The candidates that are within reach of the best so far, from the safest to the fastest."""


class Loop:
    """A candidate passes with `error_share` of `max_error`. `best` stays valid if `run` is broken off."""

    def __init__(self, judge: Judge, clock: Clock, start: Best, error_share: float = 1.0) -> None:
        self._judge, self._clock, self._start, self._error_share = judge, clock, start, error_share
        self._tried: dict[Candidate, Ladder] = {}

    @property
    def best(self) -> Best:
        """Judged afresh, since every trial tells of its neighbours."""
        return min((Best(each.cost, trial) for each, trial in self._passed()), key=_cost, default=self._start)

    def run(
        self,
        ladders: Sequence[Ladder],
        *,
        rounds: int = 0,
        patience: float = 1.0,
        step: float = 0.0,
        small: float = 0.0,
    ) -> None:
        """
        Args:
            rounds: a first round of training takes the time that is left, divided by this. 0 means no training.
            patience: the share of the time left at the last success that may go by without another.
            step: the seconds that a step of training takes, with its setting up.
            small: the cost up to which later stages have little to gain, and so need no time.
        """
        clock, cost, reserve, polished = self._clock, math.inf, 0.0, False
        least = max(clock.longest("check"), step) if rounds else 0.0
        first = max(clock.left / rounds, 2 * least) if rounds else 0.0
        while True:
            if (best := self.best).cost < cost:
                is_last_training = best.trial is not None and best.trial.sized.by_labels  # as its forms get none
                cost, reserve = best.cost, 0.0 if is_last_training else (1 - patience) * clock.left
            left = clock.left - clock.longest("check") - step
            chosen, proposed = None, {}
            if left - reserve > least:
                proposed = {each: ladder for ladder in ladders if (each := self._proposal(ladder, best))}
                # Where later stages want the time too, there are no long shots.
                most = (left - reserve) / 2 if patience < 1 and best.cost > small else math.inf
                chosen = self._learning_fast(best) or self._most_promising(proposed, best, first, most)
            if chosen is not None:
                left -= reserve
            elif not polished and left > least:  # the best gets one more round, for a wider margin
                polished = True
                chosen = next(
                    (each for each, trial in self._passed() if trial is best.trial and self._may_go_on(each)), None
                )
            if chosen is None:
                return
            seconds = first * 2 ** len(chosen.trials)
            self._tried.setdefault(chosen, proposed.get(chosen, ladders[0]))
            trial, took = timed(chosen.advance, left if left < 1.5 * seconds else seconds)
            chosen.spent += took
            if trial is None:
                chosen.trains_on = False
            else:
                chosen.trials.append(trial)

    def _learning_fast(self, best: Best) -> Candidate | None:
        """A student of the labels that has not settled, after its first round or one that halved its excess.

        It starts slowly, and a wider one more slowly still. So its early misses tell nothing of its size.
        """
        for each in filter(self._may_go_on, self._tried):
            if each.cost < best.cost and 0 < _rounds_on_labels(each) < SETTLED:
                *_, before, after = math.inf, *(self._judge.excess(trial, self._error_share) for trial in each.trials)
                if 2 * after < before:
                    return each
        return None

    def _most_promising(self, new: Iterable[Candidate], best: Best, first: float, most: float) -> Candidate | None:
        """Of those that should pass in their next round, or within `most` seconds."""
        needs = dict.fromkeys(new, first) | {
            each: self._needed(each, first) for each in filter(self._may_go_on, self._tried)
        }
        prices = {
            each: need * (1 if each.trials else ODDS) / math.log(best.cost / each.cost)
            for each, need in needs.items()
            if each.cost < best.cost and need <= max(most, first * 2 ** len(each.trials))
        }
        return min(prices, key=prices.__getitem__, default=None)

    def _passed(self) -> list[tuple[Candidate, Trial]]:
        """The later rounds of a candidate come first."""
        pairs = ((each, trial) for each in self._tried for trial in reversed(each.trials))
        return [(each, trial) for each, trial in pairs if self._judge.passes(trial, self._error_share)]

    def _may_go_on(self, candidate: Candidate) -> bool:
        return candidate.trains_on and len(candidate.trials) < MOST_ROUNDS

    def _proposal(self, ladder: Ladder, best: Best) -> Candidate | None:
        own = self._of(ladder)
        # A student of the labels that earned so many rounds has missed by the luck of its start, and not by its size.
        misses = [each.cost for each in own if each.trials and _rounds_on_labels(each) < SETTLED]
        failed = max((cost for cost in misses if cost < best.cost), default=0)
        between = [each for each in ladder(best) if failed < each.cost < best.cost]
        between = [each for each in between if each.cost not in map(_cost, own)]
        return between[(len(between) - 1) // 2] if between else None

    def _needed(self, candidate: Candidate, first: float) -> float:
        """Further seconds until it should pass, if its excess falls as a power of its training time.

        One round tells nothing of that power. It is then the best that its ladder has shown, or else the fastest.
        """
        alike = [candidate] if len(candidate.trials) > 1 else self._of(self._tried[candidate])
        power = max((self._power(each) for each in alike if len(each.trials) > 1), default=POWERS[1])
        excess = min(max(self._judge.excess(candidate.trials[-1], self._error_share), 1.0), HOPELESS)
        return max(candidate.spent * (excess ** (1 / power) - 1), first * 2 ** len(candidate.trials))

    def _of(self, ladder: Ladder) -> list[Candidate]:
        return [each for each, origin in self._tried.items() if origin is ladder]

    def _power(self, candidate: Candidate) -> float:
        """In its last round."""
        rounds, (before, after) = len(candidate.trials), map(self._judge.harm, candidate.trials[-2:])
        if not (0 < before < math.inf and 0 < after < math.inf):
            return POWERS[1]
        longer = (2**rounds - 1) / (2 ** (rounds - 1) - 1)
        return min(max(math.log(before / after, longer), POWERS[0]), POWERS[1])


def _cost(each: Candidate | Best) -> float:
    return each.cost


def _rounds_on_labels(candidate: Candidate) -> int:
    return sum(trial.sized.by_labels for trial in candidate.trials)
