"""Trains several smaller models against each other, and gives the time to those that are likely to pass.

Each starts with a short round. Its harm then falls as a power of its training time, which tells how long it would need.
A score that fails by bad luck costs one more round, and stops nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from leanlstm.core import Network, Part
from leanlstm.core.plan import Choice
from leanlstm.search.candidates import TABLE, has_table
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.judge import Trial
from leanlstm.search.sized_model import layer_widths
from leanlstm.search.stages.depth import layers_of
from leanlstm.search.stages.embeddings import with_embeddings
from leanlstm.search.stages.recovery import training_step
from leanlstm.search.stages.sizing import ERROR_SHARE, described, fresh, good_width, narrowed
from leanlstm.search.state import SearchState

# Of each layer's width. The first two are always tried, and the next of each kind while the last looks hopeful.
CUT_SHARES, FRESH_SHARES = (1 / 4, 1 / 8), (1 / 8, 1 / 16)
CAUTIOUS_CUT, CAUTIOUS_FRESH = 1 / 2, 1 / 4  # likewise, if the first of that kind may be too small
FIRST_ROUND = 0.035  # of the whole time
# The shares of the time by which it ends. Wide layers still gain from rank, which needs training of its own.
WIDE_END, NARROW_END, NARROW = 0.6, 0.85, 64
WORTHWHILE = 1.15  # times as fast as the best so far; a smaller model risks more on new data
CUT_POWER, FRESH_POWER, POWERS = 0.25, 0.4, (0.05, 0.6)  # at which the distance falls with time
LONG_SHOT = 10.0  # times the time that is left, which a near miss may seem to need
SETTLED = 0.97  # a round that leaves more of the distance than this has gained nothing
CUT_RATE_SCALE = 0.6  # of the rate at which a fresh student starts

Start = tuple[dict[str, Part], bool]
"""Parts, and whether their weights are random."""


@dataclass(eq=False)
class Student:
    """`seconds` are for a request in int8, by the latest race. `rounds` have its training time and its trial.

    It `is_fresh` if it started from random weights, and `from_scratch` if it or a model that it was cut from did.
    `request` runs it as a `Model`, if the host has the graph.
    """

    parts: dict[str, Part]
    is_fresh: bool
    from_scratch: bool
    seconds: float = math.inf
    request: Callable[[], object] | None = None
    is_fallback: bool = False
    rounds: list[tuple[float, Trial]] = field(default_factory=list)

    @property
    def spent(self) -> float:
        return self.rounds[-1][0] if self.rounds else 0.0

    @property
    def is_narrow(self) -> bool:
        return max(layer_widths(self.parts).values()) <= NARROW


class Contest:
    def __init__(self, search: SearchState, trainer: Trainer) -> None:
        self._search, self._trainer = search, trainer
        self._students: list[Student] = []
        self._start = search.sized
        self._incumbent = Student(search.sized.parts, is_fresh=False, from_scratch=False)
        self._time(self._incumbent)
        self._tried: set[tuple[object, ...]] = set()

    def run(self) -> None:
        """Leaves the fastest model that passed in the search."""
        try:
            self._compete()
        finally:
            self._adopt()

    def _compete(self) -> None:
        self._enter_first()
        while self._left > self._shortest_round:
            if (student := self._most_promising(self._left)) is not None:
                if (rival := self._enter(next(self._fallbacks(student), None))) is not None:
                    rival.is_fallback = True
                else:
                    self._train(student, min(max(self._needed(student), student.spent), 3 * student.spent))
            elif self._is_hopeless():
                return
            elif (child := next(self._children(), None)) is not None:
                self._enter(child)
            elif (student := self._most_promising(LONG_SHOT * self._left)) is not None:
                self._train(student, max(self._left / 3, student.spent))
            elif (best := self._best()[0]) is not None and not self._has_settled(best):
                self._train(best, max(self._left / 2, best.spent))  # for a wider margin
            else:
                return

    @property
    def _left(self) -> float:
        clock, best = self._search.clock, self._best()[0]
        narrow, wide = (clock.left - (1 - end) * clock.total - clock.longest("check") for end in (NARROW_END, WIDE_END))
        hopeful = [each for each in self._students if each is best or self._needed(each) < max(narrow, clock.left / 2)]
        return narrow if any(each.is_narrow for each in hopeful) else wide

    def _is_hopeless(self) -> bool:
        """With no model yet, a long shot at a wide one would gain no more than rank does, which needs the time too."""
        if not self._students or self._best()[0] is not None:
            return False
        rivals = [each for each in self._students if each.is_narrow or not self._search.job.allows("svd")]
        return all(self._needed(each) > LONG_SHOT * self._left for each in rivals)

    @property
    def _shortest_round(self) -> float:
        return max(self._search.clock.longest("narrow", "check"), 2 * training_step(self._search))

    def _enter_first(self) -> None:
        if not self._search.job.allows("width"):
            self._enter(next(self._fresh_students(self._shrunk(1)), None))
            return
        cuts = (start for share in CUT_SHARES for start in self._cut_students(self._shrunk(share)))
        afresh = (start for share in FRESH_SHARES for start in self._fresh_students(self._shrunk(share)))
        going = [cuts, afresh]
        while going and self._left > self._shortest_round:
            kind = going.pop(0)
            student = self._enter(next(kind, None))
            # A cut that has passed makes a better start for smaller ones.
            if student is not None and self._needed(student) < self._left and not (kind is cuts and self._best()[0]):
                going.append(kind)
        needed = min((self._needed(each) for each in self._students if each.is_fresh), default=0)
        if self._left / 4 < needed < LONG_SHOT * self._left:
            self._enter(next(self._fresh_students(self._shrunk(CAUTIOUS_FRESH)), None))
        if self._best()[0] is None and self._most_promising(self._left / 2) is None:
            self._enter(next(self._cut_students(self._shrunk(CAUTIOUS_CUT)), None))

    def _cut_students(self, widths: Mapping[str, int]) -> Iterator[Start]:
        if widths != self._shrunk(1) and self._left > self._shortest_round and self._is_new(widths):
            yield narrowed(self._search, widths, self._trainer), False

    def _fresh_students(self, widths: Mapping[str, int]) -> Iterator[Start]:
        """With a layer fewer where that can be."""
        search, depths = self._search, {}
        for name in {layer.part for layer in search.layers.values()}:
            network = search.sized.parts[name]
            assert isinstance(network, Network)
            own = [widths.get(key) for key in layer_widths({name: network})]
            if None not in own and len(set(own)) == 1 and all(cell.gate is None for _, cell in network.cells()):
                depths[name] = max(len(network.layers) - (name in search.shallow), 1)
        useful = search.job.allows("width") or any(
            depth < len(layer_widths({n: search.sized.parts[n]})) for n, depth in depths.items()
        )
        if depths and useful and self._left > self._shortest_round and self._is_new(widths, *depths.items()):
            yield fresh(search, narrowed(search, widths, None), depths), True

    def _fallbacks(self, student: Student) -> Iterator[Start]:
        """One twice as wide, if it has missed twice and nothing has passed. A near miss may stay one to the end.

        A fallback gets none: if twice the width misses too, it is more likely time that both lack.
        """
        if len(student.rounds) < 2 or student.is_fallback or self._best()[0] is not None:
            return
        self._adopt()  # what it went on from may have been overturned since
        full, own = self._shrunk(1), layer_widths(student.parts)
        widths = self._shrunk(min(2 * max(own.get(name, 0) / width for name, width in full.items()), 1))
        yield from self._fresh_students(widths) if student.from_scratch else self._cut_students(widths)

    def _children(self) -> Iterator[Start]:
        """Of the best so far: half as wide, three quarters as wide, with one layer narrower, and shallower."""
        self._adopt()
        search, own = self._search, self._shrunk(1)
        if search.job.allows("width"):
            single = [own | {name: width} for name, width in self._shrunk(1 / 2).items()] if len(own) > 1 else []
            for widths in [self._shrunk(1 / 2), self._shrunk(3 / 4), *single]:
                yield from self._cut_students(widths)
        if search.shallow - {name for name, depth in search.sized.depths.items() if depth == 1}:
            yield from self._fresh_students(own)

    def _shrunk(self, share: float) -> dict[str, int]:
        search, widths = self._search, self._search.sized.widths
        names = layers_of(search.sized.parts, search.layers)
        return {name: widths[name] if share == 1 else good_width(search, widths[name], share) for name in names}

    def _is_new(self, widths: Mapping[str, int], *more: object) -> bool:
        """It is tried once from each size of parent."""
        key = (*self._search.sized.widths.values(), *widths.items(), *more)
        known = key in self._tried
        self._tried.add(key)
        return not known

    def _enter(self, start: Start | None) -> Student | None:
        """Gives it its first round, unless it would gain too little."""
        if start is None:
            return None
        (parts, is_fresh), search = start, self._search
        parts = with_embeddings(search.host, parts, search.embeddings)
        student = Student(parts, is_fresh, is_fresh or search.sized.from_scratch)
        self._time(student)
        if self._gain(student) <= WORTHWHILE:
            return None
        self._train(student, max(FIRST_ROUND * search.clock.total, self._shortest_round))
        self._students.append(student)
        return student

    def _train(self, student: Student, seconds: float) -> None:
        search, start = self._search, self._search.clock.elapsed
        search.announce(f"training {described(layer_widths(student.parts))}")
        seconds = self._left if self._left < 1.3 * seconds else seconds
        rate_scale = (
            1.0 if student.is_fresh and student.spent < 4 * FIRST_ROUND * search.clock.total else CUT_RATE_SCALE
        )
        student.parts = self._trainer.distil(student.parts, seconds, rate_scale=rate_scale)
        spent = student.spent + search.clock.elapsed - start
        sized = search.derive(student.parts, trained=True)
        sized.from_scratch = student.from_scratch
        student.rounds.append((spent, search.check(sized.exact, sized=sized)))

    def _best(self) -> tuple[Student | None, Trial | None]:
        passes = partial(self._search.judge.passes, error_share=ERROR_SHARE)
        passed = [(student, trial) for student in self._students for _, trial in student.rounds if passes(trial)]
        drop = self._search.judge.credible_drop
        return min(
            passed, key=lambda pair: (pair[0].seconds, drop(pair[1]), self._distance(pair[1])), default=(None, None)
        )

    def _adopt(self) -> None:
        trial = self._best()[1]
        if (sized := self._start if trial is None else trial.sized) is not self._search.sized:
            self._search.adopt(sized)

    def _gain(self, student: Student) -> float:
        return (self._best()[0] or self._incumbent).seconds / student.seconds

    def _most_promising(self, seconds: float) -> Student | None:
        """Of those that should pass in that time, the one that gains the most for its time."""
        needs = {each: self._needed(each) for each in self._students if self._gain(each) > WORTHWHILE}
        hopeful = [each for each, needed in needs.items() if needed <= seconds and not self._has_settled(each)]
        return max(hopeful, key=lambda each: math.log(self._gain(each)) / max(needs[each], each.spent), default=None)

    def _needed(self, student: Student) -> float:
        """Further seconds of training, until it should pass."""
        judge, (spent, trial) = self._search.judge, student.rounds[-1]
        power = FRESH_POWER if student.is_fresh else CUT_POWER
        if student.rounds[1:]:
            before, earlier = student.rounds[-2]
            seen = math.log(self._distance(earlier) / self._distance(trial)) / math.log(spent / before)
            power = min(max((power + max(seen, 0)) / 2, POWERS[0]), POWERS[1])
        if judge.holds_error:
            excess = math.log(self._distance(trial) / max(ERROR_SHARE * self._search.job.max_error, 1e-12))
        else:  # the drop goes with the distance's square
            excess = math.log(max(min(judge.hopeful_excess(each) for _, each in student.rounds[-2:]), 1e-12)) / 2
        return spent * math.expm1(min(max(excess / power, 0), 50))

    def _has_settled(self, student: Student) -> bool:
        distances = [self._distance(trial) for _, trial in student.rounds[-3:]]
        return len(distances) == 3 and distances[-1] > SETTLED * distances[0]

    def _distance(self, trial: Trial) -> float:
        found = trial.error_bound if self._search.judge.holds_error else trial.distance
        return min(max(found, 1e-12), 1e12) if found == found else 1e12

    def _time(self, student: Student) -> None:
        """Beside its rivals where that can be, since a shared machine's speed drifts by more than `WORTHWHILE`."""
        search = self._search
        sized = search.derive(student.parts, trained=False)
        if search.job.machine is not None:
            student.seconds = sized.seconds(sized.exact)
            return
        rounded = Choice("int8" if search.job.allows("precision") else "float32")
        parts = sized.fitter.parts({name: TABLE if has_table(site) else rounded for name, site in sized.sites.items()})
        student.request = search.host.timed_whole(parts)
        if student.request is None:
            student.seconds = search.time_request(parts)
            return
        calls = {each: each.request for each in (self._incumbent, *self._students, student) if each.request is not None}
        for each, seconds in search.time_calls(calls).items():
            each.seconds = seconds
