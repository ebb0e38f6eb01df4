"""The float32 parts whose maps a search rewrites: the model's own, or narrower ones."""

from collections.abc import Mapping
from dataclasses import dataclass

from leanlstm.calls.call import Call
from leanlstm.calls.observer import Observer
from leanlstm.core import Part, qualified
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.core.network import networks_in
from leanlstm.machine import Machine
from leanlstm.search.clock import Clock
from leanlstm.search.costs import Costs
from leanlstm.search.fitting import Fitter
from leanlstm.search.sites import EXACT, Selection, Site, find_sites
from leanlstm.search.stages.sensitivity import Sensitivities


@dataclass
class Workload:
    """A request on a machine, which is the same at every size.

    Attributes:
        captured: what reached each part.
        fixed_seconds: the part of it that no choice of a form changes: activations, other layers, Python.
    """

    machine: Machine
    captured: Mapping[str, list[Call]]
    fixed_seconds: float


class SizedModel:
    """
    Attributes:
        exact: float32 for every map.
        narrowed: the width of each layer that is narrower than in the user's model.
        trained: whether the parts have been fine-tuned.
        from_scratch: whether they go back to random weights, and not to the original's.
        by_labels: whether they learnt from the labels alone, so that their distance from the original says nothing.
        calibrated: on how many samples, or None if it has not been.
    """

    def __init__(self, parts: Mapping[str, Part], workload: Workload, clock: Clock) -> None:
        self.workload, self._clock = workload, clock
        self.parts: dict[str, Part] = {}
        self.sites: dict[str, Site] = {}
        self.sensitivities: Sensitivities | None = None
        self.narrowed: dict[str, int] = {}
        self.calibrated: int | None = None
        self.trained = self.from_scratch = self.by_labels = False
        self.add(parts)

    def add(self, parts: Mapping[str, Part]) -> None:
        self.parts, self.sites = self.parts | dict(parts), self.sites | find_sites(parts)
        self.exact: Selection = dict.fromkeys(self.sites, EXACT)
        self.observer = Observer(self.parts)
        self.costs = Costs(self.workload.machine, self.sites, self.workload.captured)
        self.refit()

    def refit(self) -> None:
        """Forgets the maps that were fitted before the sites were calibrated."""
        self.fitter = Fitter(self.sites, self.parts, self._clock)

    def resized(
        self, parts: Mapping[str, Part], *, trained: bool = False, fresh: bool = False, by_labels: bool = False
    ) -> "SizedModel":
        """One of smaller `parts`, which takes over what is known of each map's place in the model."""
        sized, before = SizedModel(parts, self.workload, self._clock), self.widths
        sized.narrowed = {n: width for n, width in sized.widths.items() if width < before[n] or n in self.narrowed}
        sized.trained, sized.from_scratch = trained or self.trained, fresh or self.from_scratch
        sized.by_labels = by_labels or self.by_labels
        for name in sized.sites.keys() & self.sites.keys():
            own, known = sized.sites[name], self.sites[name]
            own.table, own.reached, own.checked, own.exposed = known.table, known.reached, known.checked, known.exposed
            if own.table is not None and isinstance(part := parts[own.part], EmbeddedNetwork):
                own.table = part.rows
        return sized

    @property
    def widths(self) -> dict[str, int]:
        return layer_widths(self.parts)

    @property
    def depths(self) -> dict[str, int]:
        """The layers of each network that has dropped some."""
        return {name: len(each.layers) for name, each in networks_in(self.parts).items() if each.spare_layers}

    @property
    def is_resized(self) -> bool:
        return bool(self.narrowed or self.depths)

    @property
    def stepped(self) -> list[str]:
        """The networks that a request calls for a single step."""
        captured = self.workload.captured
        return [name for name in networks_in(self.parts) if sum(len(call.x) for call in captured[name]) == 1]

    def seconds(self, selection: Selection) -> float:
        """What a request is expected to take."""
        fast = [self.sites[name] for name, choice in selection.items() if choice.activations == "fast"]
        saved = sum(self.costs.saved_by_fast_activations(site) for site in fast if site.role == "recurrent")
        fixed = self.workload.fixed_seconds
        return max(fixed - saved, fixed / 2) + self.map_seconds({**self.exact, **selection})

    def map_seconds(self, selection: Selection) -> float:
        return sum(self.costs.seconds(self.sites[name], choice) for name, choice in selection.items())


def layer_widths(parts: Mapping[str, Part]) -> dict[str, int]:
    """The units in each direction of every layer, by names such as "lstm.l0"."""
    return {
        qualified(name, f"l{index}"): layer[0].hidden
        for name, network in networks_in(parts).items()
        for index, layer in enumerate(network.layers)
    }
