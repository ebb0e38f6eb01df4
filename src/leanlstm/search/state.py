"""All that the stages of a search share: the samples, the maps, their costs, and the judge."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TypeVar, cast

from leanlstm.calls.call import Call
from leanlstm.core import Network, Part
from leanlstm.machine import Machine, probe, race
from leanlstm.search import samples
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.comparison import Comparison
from leanlstm.search.hosts.deadline import HostWithDeadline, seconds_to_pack
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.job import Job
from leanlstm.search.judge import REQUEST, VARIED_LIMIT, Judge, Trial
from leanlstm.search.sites import Selection
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages import calibration
from leanlstm.search.stages.tracing import Layer
from leanlstm.search.variations import EXTREMES, Variations, share_of

# The most of the whole time that each stage may take.
READING_SHARE = 0.1
HELD_BACK_SHARE, SLOW_HELD_BACK_SHARE = 0.06, 0.1  # the second, where the first leaves fewer than `ENOUGH_SAMPLES`
CALIBRATION_SHARE = 0.1
VARYING_SHARE, LEAST_CALLS = 0.25, 10  # the second is about what it takes to find the axis of time
RACE_SHARE, LONGEST_RACE = 0.03, 1.5  # the second in seconds
VARIED_SHARE, LONGEST_VARIED = 0.025, 1.5  # likewise, for the variations in each check
ENOUGH_SAMPLES = 8
FEW = 4
LEAST_FIXED_SHARE = 0.1
THOROUGH_FROM = 30  # seconds; a shorter search cannot spare a few to measure the machine well

K = TypeVar("K")


class SearchState:
    """Making one runs the original model, so it raises for anything wrong with the model or the samples.

    Attributes:
        original: the model's own parts.
        sized: those, or the narrowest so far that passed.
        layers: those that can be narrowed.
        shallow: the networks that can do without their last layers.
        embeddings: by network, the embedding that feeds it alone.
        has_graph: whether the host has captured the whole model, whose time then counts.
        width_reasons: for each layer, why it is no narrower.
        stepped: the networks that a request calls for a single step, with nothing to carry their state on.
        planned: the trials of the user's own plan.
        notes: what the user should know about the result, as sentences.
        race_seconds: the time for one race of whole models.
    """

    def __init__(self, host: Host, job: Job, clock: Clock, announce: Callable[[str], None]) -> None:
        self._without_deadline = host
        self.host = host = cast(Host, HostWithDeadline(host, clock))
        self.job, self.clock, self.announce = job, clock, announce
        self.notes: list[str] = []
        self.planned: list[Trial] = []
        self.layers: dict[str, Layer] = {}
        self.shallow: set[str] = set()
        self.embeddings: dict[str, str] = {}
        self.has_graph = False
        self._variations: Variations | None = None
        self._varied_seconds = min(VARIED_SHARE * clock.total, LONGEST_VARIED)
        self.width_reasons: dict[str, str] = {}
        self.race_seconds = min(RACE_SHARE * clock.total, LONGEST_RACE)
        self.calibrated, self._rest_is_timed, self._copying = 0, False, clock.elapsed
        self._given, request = samples.read(self._without_deadline, job, READING_SHARE * clock.total)

        announce("running the original model")
        self.captured = captured = host.first_call(request)
        self.notes += host.notes
        if not any(captured[name] for name in host.parts):
            raise ValueError(
                "the request reaches none of the recurrent layers; pass call= if the way in is not forward"
            )
        self.stepped = {
            name
            for name, part in host.parts.items()
            if isinstance(part, Network) and not host.remembers and sum(len(call.x) for call in captured[name]) == 1
        }
        self.samples = samples.divide(host, self._given, request, job.seed)
        wanted = max(HELD_BACK_SHARE * clock.total, ENOUGH_SAMPLES * clock.longest("first call"))
        held_back = Comparison(
            host,
            self.samples.held_back,
            min(wanted, SLOW_HELD_BACK_SHARE * clock.total),
            job.error,
            lead_in=self.samples.calibration if host.remembers else (),
        )
        self.judge = Judge(host, job, held_back)
        if job.score is None or job.request is not None:  # a score speaks for the samples
            self.judge.check_also(REQUEST, Comparison(host, [request], 0, job.error))

        announce("measuring this machine")
        self.machine = job.machine or probe(job.threads, brief=clock.left < THOROUGH_FROM)
        self.original = self.sized = SizedModel(host.parts, self.machine, captured, clock)
        with clock.at_most(READING_SHARE):
            calibration.mark_reached(host, self.sized.sites, captured, held_back.samples)

    @property
    def timed_samples(self) -> list[object]:
        """The request, and the largest sample unless that is the request."""
        request, largest = self.samples.request, self.samples.largest
        return [request] if largest is request else [request, largest]

    @property
    def has_training_data(self) -> bool:
        return self.job.train is not None or bool(self.samples.calibration)

    @property
    def finishing_seconds(self) -> float:
        """To copy the model and put the winner's parts in."""
        return self._copying + seconds_to_pack(self.clock, self.host.parts) * bool(self.judge.trials)

    def keep_time_for_the_end(self) -> None:
        clock, packing = self.clock, seconds_to_pack(self.clock, self.host.parts)
        needed = self._copying + packing
        wanted = 3 * self.race_seconds + 10 * clock.longest("call") + 3 * packing
        clock.reserved = needed + min(wanted, max(clock.total - needed, 0) / 5)

    def vary_samples(self) -> None:
        """From here on, plans are checked and calibrated on variations of the samples too, as far as time allows."""
        clock, held_back, seconds = self.clock, self.judge.held_back, self._varied_seconds
        with suppress(OutOfTimeError), clock.at_most(VARYING_SHARE):
            self.host.use(self.original.parts)
            with clock.step("varying", guess=LEAST_CALLS * max(held_back.seconds)):
                self._variations = Variations(self._without_deadline, self._given, seconds)
            for name, varied in (found := self._variations.of(held_back.samples)).items():
                with suppress(Exception), clock.step("variation"):  # the model may refuse it, or `error` may
                    self._check_on(name, varied, seconds * share_of(name, found))

    def _check_on(self, name: str, varied: Iterable[object], seconds: float) -> None:
        """Float32 in the engine stands in for the original, being faster.

        Where the two disagree, the model has no definite answer: it overflows, or is chaotic. That is left out.
        """
        host, held_back = self.host, self.judge.held_back
        host.use(self.original.parts)
        comparison = Comparison(self._without_deadline, varied, seconds, self.job.error)
        times = host.size(comparison.samples[0]) / (host.size(held_back.samples[0]) or 1)
        host.use({})
        if times * held_back.seconds[0] > self.clock.left / 2 or comparison.error(1).value <= self.job.max_error:
            self.judge.check_also(name, comparison)

    def _varied(self, samples: list[object]) -> dict[str, Iterable[object]]:
        """In the ways that the check has."""
        found = {} if self._variations is None or not samples else self._variations.of(samples)
        return {name: each for name, each in found.items() if name in self.judge.beyond}

    def take_up(self, parts: Mapping[str, Part]) -> None:
        """Adds those to the model's own parts."""
        if parts:
            earlier, self.original = self.original, SizedModel(self.original.parts | dict(parts), *self._setting)
            self.sized = self.original
            self.sized.inherit(earlier)
            calibration.mark_reached(self.host, self.sized.sites, self.captured, [])
            for trial in self.judge.trials:
                trial.sized = self.sized

    def derive(self, parts: Mapping[str, Part], *, trained: bool) -> SizedModel:
        """A sized model of narrower `parts`, with a rough figure for its time."""
        sized, full = SizedModel(parts, *self._setting), self.original.widths
        sized.narrowed = {name: width for name, width in sized.widths.items() if width < full[name]}
        sized.trained = trained or self.sized.trained
        sized.from_scratch = self.sized.from_scratch
        sized.inherit(self.original)
        self.time_the_rest(sized, sized.exact)
        return sized

    def adopt(self, sized: SizedModel) -> None:
        self.sized = sized
        self.calibrate()

    def time_the_rest(self, sized: SizedModel, selection: Selection) -> None:
        """Sets `fixed_seconds`. It is what a timed request leaves over, so the faster `selection` is, the better."""
        if self.job.machine is None:
            whole = self.time_request(sized.fitter.parts(selection))
            found = max(whole - sized.map_seconds(selection), LEAST_FIXED_SHARE * whole)
            # A busy moment can double it, and no model is wider than the one before, so an earlier figure is a bound.
            sized.fixed_seconds = min(found, self.sized.fixed_seconds if self._rest_is_timed else found)
            self._rest_is_timed = True

    def time_request(self, parts: Mapping[str, Part]) -> float:
        """With those parts: as a `Model` if the host has the graph, and otherwise as the host runs it."""
        self.host.use(parts)
        return self.time_calls({"": self.host.timed_whole(parts) or self.host.timed(self.samples.request)})[""]

    def time_calls(self, calls: Mapping[K, Callable[[], object]]) -> dict[K, float]:
        """In one short race."""
        with self.clock.step("rest", guess=(2 + len(calls)) * self.clock.longest("call")), self.host.threads():
            return race(calls, seconds=self.race_seconds / 5, summary=min)

    def calibrate(self) -> None:
        self.announce("calibrating")
        sized, seconds = self.sized, CALIBRATION_SHARE * self.clock.left
        self.host.use(sized.parts)
        self.calibrated = calibration.calibrate(
            self.host, sized.observer, sized.sites, self.samples.calibration, seconds, self.clock
        )
        with self.clock.at_most(CALIBRATION_SHARE):
            varied = self._varied(self.samples.calibration)
            calibration.widen(self._without_deadline, sized.observer, sized.sites, varied, self.clock)
        sized.refit()

    def comparison(self, seconds: float, most: int | None = None) -> Comparison:
        """With what the host is running, on samples that are not held back, by the plain measure where there is one."""
        chosen = (self.samples.calibration or self.samples.held_back)[:most]
        comparison = Comparison(self.host, chosen, seconds)
        if not comparison.has_outputs and self.job.error is not None:
            comparison = Comparison(self.host, chosen, seconds, self.job.error)
        if not comparison.samples:
            raise OutOfTimeError
        comparison.magnified = self.judge.held_back.magnified
        return comparison

    def distance(self, seconds: float) -> Callable[[], float]:
        """A measure of the working model's distance from the sized model, which takes about `seconds`."""
        self.host.use(self.sized.parts)
        judge, parts = self.judge, [(1.0, self.comparison(seconds))]
        # All would take too long. Between the extremes, only those take part that have turned a plan down.
        others = self._varied(self.samples.calibration) | {REQUEST: [self.samples.request]}
        for name in others.keys() & {*EXTREMES, *map(judge.failed_on, judge.trials)}:
            comparison = Comparison(self._without_deadline, others[name], seconds, parts[0][1].measure)
            comparison.magnified = judge.held_back.magnified
            parts.append((1.0 if name == REQUEST else VARIED_LIMIT, comparison))
        return lambda: max(comparison.distance() / limit**2 for limit, comparison in parts)

    @cached_property
    def few(self) -> Comparison:
        """With the original, on a few samples."""
        self.host.use({})
        return self.comparison(self.race_seconds / 5, None if self.host.remembers else FEW)

    def plain_error(self, parts: Mapping[str, Part]) -> float:
        """Of those parts on a few samples, whatever measure the user chose."""
        few = self.few
        self.host.use(parts)
        return few.error().guarded

    def check(
        self, selection: Selection, trained: Mapping[str, Part] | None = None, sized: SizedModel | None = None
    ) -> Trial:
        sized = sized or self.sized
        with self.clock.timing("check"):
            parts = sized.fitter.parts(selection) if trained is None else trained
            was_trained = trained is not None or (sized.trained and selection == sized.exact)
            self.host.use_as_result(parts)
            return self.judge.check(sized, selection, parts, trained=was_trained)

    def note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def warn(self, message: str) -> None:
        """For what kept the search from doing as it was asked, or makes its result less than sure."""
        self.notes.append(f"{message}.")
        warnings.warn(f"leanlstm: {message}", stacklevel=2)

    @property
    def _setting(self) -> tuple[Machine, Mapping[str, list[Call]], Clock]:
        return self.machine, self.captured, self.clock
