"""All that the stages of a search share: the samples, the maps, their costs, and the judge."""

import warnings
from collections.abc import Callable, Mapping

from leanlstm.core import Part
from leanlstm.machine import probe, race
from leanlstm.search import calibration
from leanlstm.search.clock import Clock
from leanlstm.search.comparison import Comparison
from leanlstm.search.costs import Costs
from leanlstm.search.fitting import Fitter
from leanlstm.search.host import Host
from leanlstm.search.job import Job
from leanlstm.search.judge import Judge, Trial
from leanlstm.search.samples import divide
from leanlstm.search.sites import EXACT, Selection, find_sites

# The most of the whole time that each stage may take.
READING_SHARE = 0.1
HELD_BACK_SHARE = 0.06
CALIBRATION_SHARE = 0.1
RACE_SHARE, LONGEST_RACE = 0.03, 1.5  # the second in seconds
FEW = 4
LEAST_FIXED_SHARE = 0.1


class Workshop:
    """Making one runs the original model, so it raises for anything wrong with the model or the samples.

    Attributes:
        exact: float32 for every map.
        fixed_seconds: the part of a request that no choice changes: activations, other layers, Python.
        notes: what the user should know about the result, as sentences.
        race_seconds: the time for one race of whole models.
    """

    def __init__(self, host: Host, job: Job, clock: Clock, announce: Callable[[str], None]) -> None:
        self.host, self.job, self.clock, self.announce = host, job, clock, announce
        self.notes: list[str] = []
        copying = clock.elapsed
        self.samples = divide(host, job, READING_SHARE * clock.total)
        self.sites = find_sites(host.parts)
        self.exact: Selection = dict.fromkeys(self.sites, EXACT)
        self.fitter = Fitter(self.sites, host.parts)
        self.race_seconds = min(RACE_SHARE * clock.total, LONGEST_RACE)
        self.calibrated = 0

        announce("running the original model")
        with clock.timing("two calls"):
            captured = host.capture(self.samples.request)
            self.shown = [Comparison(host, [sample], 0, job.error) for sample in self.timed_samples]
        if not any(captured.values()):
            raise ValueError("the request reaches none of the model's LSTMs; pass call= if the way in is not forward")
        with clock.timing("original"):
            held_back = Comparison(host, self.samples.held_back, HELD_BACK_SHARE * clock.total, job.error)
            self.judge = Judge(host, job, held_back)
        self._few = Comparison(host, (self.samples.calibration or self.samples.held_back)[:FEW], self.race_seconds / 5)

        announce("measuring this machine")
        self.machine = job.machine or probe(job.threads)
        self.costs = Costs(self.machine, self.sites, captured)
        with clock.timing("packing"):
            host.use(host.parts)
        self.observer = calibration.Observer(host.parts)
        calibration.mark_checked(host, self.sites, held_back.samples)
        calibration.find_tables(host, self.sites, self.observer.rows(captured))
        self.fixed_seconds = self.machine.seconds_per_call
        ending = 3 * self.race_seconds + 6 * clock.longest("two calls") + 5 * clock.longest("packing") + copying
        clock.reserved = min(ending, clock.total / 2)

    @property
    def timed_samples(self) -> list[object]:
        """The request, and the largest sample unless that is the request."""
        request, largest = self.samples.request, self.samples.largest
        return [request] if largest is request else [request, largest]

    @property
    def has_training_data(self) -> bool:
        return self.job.train is not None or bool(self.samples.calibration)

    def time_the_rest(self, selection: Selection) -> None:
        """Sets `fixed_seconds`. It is what a timed request leaves over, so the faster `selection` is, the better."""
        if self.job.machine is None:
            self.host.use(self.fitter.parts(selection))
            with self.host.threads():
                call = self.host.timed(self.samples.request)
                (whole,) = race({"": call}, seconds=self.race_seconds / 5, summary=min).values()
            self.fixed_seconds = max(whole - self._map_seconds(selection), LEAST_FIXED_SHARE * whole)

    def seconds(self, selection: Selection) -> float:
        """What a request is expected to take."""
        return self.fixed_seconds + self._map_seconds({**self.exact, **selection})

    def calibrate(self) -> None:
        self.announce("calibrating")
        self.host.use(self.host.parts)
        seconds = CALIBRATION_SHARE * self.clock.left
        self.calibrated = calibration.calibrate(self.host, self.observer, self.sites, self.samples.calibration, seconds)
        if not self.calibrated:
            self.notes.append("The one sample was kept for checking, so nothing was calibrated; give a few dozen.")

    def distance(self, seconds: float) -> Callable[[], float]:
        """A measure of the working model's distance from the original, which takes about `seconds`."""
        self.host.use(self.host.parts)
        samples = self.samples.calibration or self.samples.held_back
        comparison = Comparison(self.host, samples, seconds)
        if not comparison.has_floats and self.job.error is not None:
            comparison = Comparison(self.host, samples, seconds, self.job.error)
        return comparison.distance

    def plain_error(self) -> float:
        """The working model's relative error on a few samples, whatever measure the user chose."""
        return self._few.error().value

    def check(self, selection: Selection, trained: Mapping[str, Part] | None = None) -> Trial:
        with self.clock.timing("check"):
            parts = self.fitter.parts(selection) if trained is None else trained
            return self.judge.check(selection, parts, recovered=trained is not None)

    def warn(self, message: str) -> None:
        """For what kept the search from doing as it was asked."""
        self.notes.append(f"{message}.")
        warnings.warn(f"leanlstm: {message}", stacklevel=2)

    def _map_seconds(self, selection: Selection) -> float:
        return sum(self.costs.seconds(self.sites[name], choice) for name, choice in selection.items())
