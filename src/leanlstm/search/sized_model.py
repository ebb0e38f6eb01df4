"""The float32 parts whose maps a search rewrites: the model's own, or narrower ones."""

from collections.abc import Mapping

from leanlstm.calls.call import Call
from leanlstm.calls.observer import Observer
from leanlstm.core import Network, Part, qualified
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.machine import Machine
from leanlstm.search.clock import Clock
from leanlstm.search.costs import Costs
from leanlstm.search.fitting import Fitter
from leanlstm.search.sites import EXACT, Selection, find_sites
from leanlstm.search.stages.sensitivity import Sensitivities


class SizedModel:
    """`captured` is what reached each part during the request.

    Attributes:
        exact: float32 for every map.
        fixed_seconds: the part of a request that no choice of a form changes: activations, other layers, Python.
        narrowed: the width of each layer that is narrower than in the user's model.
        trained: whether the parts have been fine-tuned.
        from_scratch: whether they go back to random weights, and not to the original's.
    """

    def __init__(
        self, parts: Mapping[str, Part], machine: Machine, captured: Mapping[str, list[Call]], clock: Clock
    ) -> None:
        self.parts, self._clock = dict(parts), clock
        self.sites = find_sites(parts)
        self.exact: Selection = dict.fromkeys(self.sites, EXACT)
        self.fitter, self.observer = Fitter(self.sites, parts, clock), Observer(parts)
        self.costs = Costs(machine, self.sites, captured)
        self.sensitivities: Sensitivities | None = None
        self.fixed_seconds = machine.seconds_per_call
        self.narrowed: dict[str, int] = {}
        self.trained = self.from_scratch = False

    def refit(self) -> None:
        """Forgets the maps that were fitted before the sites were calibrated."""
        self.fitter = Fitter(self.sites, self.parts, self._clock)

    def inherit(self, other: "SizedModel") -> None:
        """Takes over what is known of each map's place in the model."""
        for name in self.sites.keys() & other.sites.keys():
            own, known = self.sites[name], other.sites[name]
            own.table, own.reached, own.checked, own.exposed = known.table, known.reached, known.checked, known.exposed
            if own.table is not None and isinstance(part := self.parts[own.part], EmbeddedNetwork):
                own.table = part.rows

    @property
    def widths(self) -> dict[str, int]:
        return layer_widths(self.parts)

    @property
    def depths(self) -> dict[str, int]:
        """The layers of each network that has dropped some."""
        return {
            n: len(part.layers) for n, part in self.parts.items() if isinstance(part, Network) and part.spare_layers
        }

    @property
    def is_resized(self) -> bool:
        return bool(self.narrowed or self.depths)

    def seconds(self, selection: Selection) -> float:
        """What a request is expected to take."""
        fast = [self.sites[name] for name, choice in selection.items() if choice.activations == "fast"]
        saved = sum(self.costs.saved_by_fast_activations(site) for site in fast if site.role == "recurrent")
        return max(self.fixed_seconds - saved, self.fixed_seconds / 2) + self.map_seconds({**self.exact, **selection})

    def map_seconds(self, selection: Selection) -> float:
        return sum(self.costs.seconds(self.sites[name], choice) for name, choice in selection.items())


def layer_widths(parts: Mapping[str, Part]) -> dict[str, int]:
    """The units in each direction of every layer, by names such as "lstm.l0"."""
    return {
        qualified(name, f"l{index}"): layer[0].hidden
        for name, part in parts.items()
        if isinstance(part, Network)
        for index, layer in enumerate(part.layers)
    }
