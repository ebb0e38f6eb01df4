"""All the timing of a search: of this machine, of single maps, and of whole models."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from leanlstm.core import Part
from leanlstm.core.plan import Choice
from leanlstm.machine import Machine, laps, probe
from leanlstm.machine.timing import LONG_CALL, Laps
from leanlstm.machine.widths import next_good_width
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.costs import Costs, sketch_of
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.judge import Trial
from leanlstm.search.sites import Selection, Site
from leanlstm.search.sized_model import SizedModel

K = TypeVar("K")

THOROUGH_FROM = 45  # seconds; a shorter search cannot spare a few to profile the machine, or to capture the model
CALLS_PER_GRAPH = 400  # that must fit too, as capture runs the model some dozens of times
ROUNDS, WANTED_ROUNDS = 21, 7  # slow calls get the time for the second, if there is that much
LEAST_FIXED_SHARE = 0.1  # of a request; the maps are timed alone, so their sum can exceed the whole
GRACE = 0.04  # of the whole time; the last timing is worth running this much over


class Timer:
    """
    Attributes:
        race_seconds: the time for one race of whole models.
        has_graph: whether the host has captured the whole model for a search, so that its time counts.
    """

    def __init__(self, evaluator: Evaluator, clock: Clock) -> None:
        self._host, self._request, self._clock = evaluator.host, evaluator.samples.request, clock
        self.call_seconds = statistics.median(evaluator.original_seconds or [clock.longest("first call")])
        self.race_seconds, self.has_graph = max(clock.allowance("race"), 1e-3), False
        self._follows_a_plan = evaluator.job.plan is not None
        self.machine = self._probe(evaluator.job.threads)

    def keep_time_for_the_end(self, copying: float) -> None:
        """For the last races, and to put the winner's parts into a copy, which takes `copying` seconds to make."""
        clock, packing = self._clock, seconds_to_pack(self._clock, self._host.parts)
        wanted = 3 * self.race_seconds + 10 * clock.longest("call") + 3 * packing
        clock.reserved = copying + packing + min(wanted, max(clock.total - copying - packing, 0) / 5)

    def release_that_time(self, copying: float, *, packs: bool) -> None:
        clock = self._clock
        clock.reserved = copying + packs * seconds_to_pack(clock, self._host.parts) - GRACE * clock.total

    def take_graph(self, announce: Callable[[str], None]) -> None:
        """Has the host capture the model, if there is time. A plan needs the graph only for its edges."""
        if self._clock.left > max(THOROUGH_FROM, CALLS_PER_GRAPH * self._clock.longest("call")):
            announce("capturing the whole model")
            self.has_graph = self._host.take_graph(self._request) and not self._follows_a_plan

    def good_width(self, least: int, most: int) -> int | None:
        """The first from `least` up that no wider one matches in speed. None if there is no time to find out."""
        return next_good_width(least, most) if self._clock.total > THOROUGH_FROM * max(most / 512, 1) else None

    def time_forms(
        self, costs: Costs, choices: Mapping[Site, Sequence[Choice]], most_seconds: float = math.inf
    ) -> None:
        """On the real kernels, as far as time allows. `costs` then go by those times."""
        for index, (site, own) in enumerate(choices.items()):
            work = sum(sketch_of(site, choice).multiply_adds for choice in own)
            if costs.is_used(site) and self._clock.expected("making up", work) < self._clock.left:
                costs.measure(site, own, min(self._clock.left / (len(choices) - index), most_seconds))

    def time_the_rest(self, sized: SizedModel, selection: Selection) -> None:
        """Sets `fixed_seconds`. It is what a timed request leaves over, so the faster `selection` is, the better."""
        whole = min(self.requests([(sized, selection)]).seconds[0])
        sized.workload.fixed_seconds = max(whole - sized.map_seconds(selection), LEAST_FIXED_SHARE * whole)

    def requests(self, models: Sequence[tuple[SizedModel, Selection]]) -> Laps[int]:
        """Side by side, since a shared machine drifts. Each runs as a `Model` if the host has the graph."""
        host, parts = self._host, [sized.fitter.parts(selection) for sized, selection in models]
        self._clock.require((2 + 2 * len(parts)) * self._clock.longest("call"))
        calls: dict[int, Any] = {
            index: host.timed_whole(each) if self.has_graph else host.timed(self._request)
            for index, each in enumerate(parts)
        }
        return self.laps(calls, self.race_seconds / 5, None if self.has_graph else parts.__getitem__, rounds=5)

    def race(self, sample: object, trials: list[Trial], seconds: float, rounds: int) -> Laps[Trial | None]:
        """Against the original, which is None, and each just as it would be returned.

        It goes on beyond `seconds` if so many `rounds` need that, and leaves out the later `trials` if time is short.
        """
        host, clock, call = self._host, self._clock, self.call_seconds
        entrants: dict[Trial | None, Mapping[str, Part]] = {None: {}}
        one_round = call
        with suppress(OutOfTimeError):
            for trial in trials:
                with clock.keeping(1.2 * (call + one_round + call * trial.pace)):
                    clock.require(0)
                    host.use_as_result(trial.parts)
                entrants[trial] = trial.parts
                one_round += call * trial.pace
        clock.require(math.inf if trials and len(entrants) == 1 else 1.2 * (call + one_round))
        seconds = min(max(seconds, rounds * one_round * (2 if call < LONG_CALL else 1)), max(clock.left / 2, 1e-3))
        with host.threads(), clock.keeping(-math.inf):
            return laps(
                dict.fromkeys(entrants, host.timed(sample)),
                seconds=seconds,
                rounds=ROUNDS,
                prepare=lambda trial: host.use_as_result(entrants[trial]),
                warm=call >= LONG_CALL,
            )

    def race_as_models(self, trials: list[Trial]) -> Laps[Trial | None] | None:
        """If the host has the graph, and there is time."""
        if not self.has_graph or self._clock.left < self.race_seconds + len(trials) * self._clock.longest("packing"):
            return None
        calls: dict[Trial | None, Any] = {trial: self._host.timed_whole(trial.parts) for trial in trials}
        return self.laps(calls, self.race_seconds / 2) if calls else None

    def laps(
        self,
        calls: Mapping[K, Callable[[], object]],
        seconds: float,
        parts: Callable[[K], Mapping[str, Part]] | None = None,
        rounds: int = ROUNDS,
    ) -> Laps[K]:
        """Before each turn, the host takes that contestant's `parts`."""
        prepare = None if parts is None else lambda key: self._host.use(parts(key))
        with self._host.threads(), self._clock.keeping(-math.inf):
            return laps(calls, seconds=seconds, rounds=rounds, prepare=prepare)

    def _probe(self, threads: int) -> Machine:
        return probe(threads, brief=self._clock.left < THOROUGH_FROM)
