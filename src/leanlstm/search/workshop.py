"""All that the stages of a search share: the samples, the maps, their costs, and the judge."""

import warnings
from collections.abc import Callable, Mapping

from leanlstm.core import Part
from leanlstm.machine import probe, race
from leanlstm.search import calibration
from leanlstm.search.basis import Basis, layer_widths
from leanlstm.search.clock import Clock
from leanlstm.search.comparison import Comparison
from leanlstm.search.host import Host
from leanlstm.search.job import Job
from leanlstm.search.judge import Judge, Trial
from leanlstm.search.readers import Layer, trace
from leanlstm.search.samples import divide
from leanlstm.search.sites import Selection
from leanlstm.search.wording import UNCHECKED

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
        original: the model's own parts.
        basis: those, or the narrowest so far that passed.
        layers: those that can be narrowed.
        width_reasons: for each layer, why it is no narrower.
        notes: what the user should know about the result, as sentences.
        race_seconds: the time for one race of whole models.
    """

    def __init__(self, host: Host, job: Job, clock: Clock, announce: Callable[[str], None]) -> None:
        self.host, self.job, self.clock, self.announce = host, job, clock, announce
        self.notes: list[str] = []
        copying = clock.elapsed
        self.samples = divide(host, job, READING_SHARE * clock.total)
        self.race_seconds = min(RACE_SHARE * clock.total, LONGEST_RACE)
        self.calibrated, self._rest_is_timed = 0, False

        announce("running the original model")
        with clock.timing("two calls"):
            self._captured = captured = host.capture(self.samples.request)
            self.shown = [Comparison(host, [sample], 0, job.error) for sample in self.timed_samples]
        if not any(captured[name] for name in host.parts):
            raise ValueError("the request reaches none of the model's LSTMs; pass call= if the way in is not forward")
        with clock.timing("original"):
            held_back = Comparison(host, self.samples.held_back, HELD_BACK_SHARE * clock.total, job.error)
            self.judge = Judge(host, job, held_back)
        self._few = Comparison(host, (self.samples.calibration or self.samples.held_back)[:FEW], self.race_seconds / 5)

        announce("measuring this machine")
        self.machine = job.machine or probe(job.threads)
        with clock.timing("packing"):
            host.use(host.parts)
        self.layers: dict[str, Layer] = {}
        self.width_reasons: dict[str, str] = {}
        self.original = self.basis = Basis(host.parts | self._trace(), self.machine, captured)
        calibration.mark_checked(host, self.basis.sites, held_back.samples)
        calibration.find_tables(host, self.basis.sites, self.basis.observer.rows(captured))
        for name, layer in list(self.layers.items()):
            if not any(site.checked for site in self.basis.sites.values() if site.part == layer.part):
                del self.layers[name]
                self.width_reasons[name] = UNCHECKED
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

    def derive(self, parts: Mapping[str, Part], *, trained: bool) -> Basis:
        """A basis of narrower `parts`, with a rough figure for its time."""
        basis, full = Basis(parts, self.machine, self._captured), self.original.widths
        basis.narrowed = {name: width for name, width in basis.widths.items() if width < full[name]}
        basis.trained = trained or self.basis.trained
        for name, site in basis.sites.items():
            site.table, site.checked = self.original.sites[name].table, self.original.sites[name].checked
        self.time_the_rest(basis, basis.exact)
        return basis

    def adopt(self, basis: Basis) -> None:
        self.basis = basis
        self.calibrate()

    def time_the_rest(self, basis: Basis, selection: Selection) -> None:
        """Sets `fixed_seconds`. It is what a timed request leaves over, so the faster `selection` is, the better."""
        if self.job.machine is None:
            self.host.use(basis.fitter.parts(selection))
            with self.host.threads():
                call = self.host.timed(self.samples.request)
                (whole,) = race({"": call}, seconds=self.race_seconds / 5, summary=min).values()
            found = max(whole - basis.map_seconds(selection), LEAST_FIXED_SHARE * whole)
            # A busy moment can double it, and no basis is wider than the one before, so an earlier figure is a bound.
            basis.fixed_seconds = min(found, self.basis.fixed_seconds if self._rest_is_timed else found)
            self._rest_is_timed = True

    def calibrate(self) -> None:
        self.announce("calibrating")
        basis, seconds = self.basis, CALIBRATION_SHARE * self.clock.left
        self.host.use(basis.parts)
        self.calibrated = calibration.calibrate(
            self.host, basis.observer, basis.sites, self.samples.calibration, seconds
        )
        if not self.calibrated and basis is self.original:
            self.notes.append("The one sample was kept for checking, so nothing was calibrated; give a few dozen.")

    def distance(self, seconds: float) -> Callable[[], float]:
        """A measure of the working model's distance from the basis, which takes about `seconds`."""
        self.host.use(self.basis.parts)
        samples = self.samples.calibration or self.samples.held_back
        comparison = Comparison(self.host, samples, seconds)
        if not comparison.has_floats and self.job.error is not None:
            comparison = Comparison(self.host, samples, seconds, self.job.error)
        return comparison.distance

    def plain_error(self) -> float:
        """The working model's relative error on a few samples, whatever measure the user chose."""
        return self._few.error().value

    def check(
        self, selection: Selection, trained: Mapping[str, Part] | None = None, basis: Basis | None = None
    ) -> Trial:
        basis = basis or self.basis
        with self.clock.timing("check"):
            parts = basis.fitter.parts(selection) if trained is None else trained
            was_trained = trained is not None or (basis.trained and selection == basis.exact)
            return self.judge.check(basis, selection, parts, trained=was_trained)

    def warn(self, message: str) -> None:
        """For what kept the search from doing as it was asked."""
        self.notes.append(f"{message}.")
        warnings.warn(f"leanlstm: {message}", stacklevel=2)

    def _trace(self) -> dict[str, Part]:
        """Fills in `layers`, if widths matter. Returns the small linear layers that the search needs to take."""
        host, plan = self.host, self.job.plan
        if plan.widths if plan is not None else self.job.allows("width"):
            if self._few.has_floats:
                self.layers, self.width_reasons = trace(host, self.samples.request, self.plain_error)
            else:
                reason = "the model has no floating-point output, by which to trace what reads it"
                self.width_reasons = dict.fromkeys(layer_widths(host.parts), reason)
        needed = {part for layer in self.layers.values() for part in layer.readers.values()}
        needed |= set(() if plan is None else plan.maps)
        return {name: part for name, part in host.small_parts.items() if name in needed}
