"""Finds all that reads a layer or an embedding, and so what can safely be narrowed, dropped or trained along.

The edges of the model's graph tell. Where a module has no graph, or that leaves a doubt, `experiments.py` decides.
Either speaks only for the calls that are checked, so the host must know of no other way in.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from leanlstm.compress.narrow import why_not_narrowed
from leanlstm.core import Part, maps_of, qualified
from leanlstm.core.network import networks_in
from leanlstm.graph.readers import Edges, Readers, UnitsReturnedError, UnitsShowError
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.stages.experiments import Experiments

T = TypeVar("T")

SHOWN = "its output or state is returned, is given to it, or is read by more than linear layers and recurrent ones"
NOT_TRACED = "there was no time to trace what reads it"


class Layer(NamedTuple):
    """The layer with that number in the network `part`, and the other parts that read its output."""

    part: str
    number: int
    readers: Readers


class Tracer:
    """`error` is that of the host's working model."""

    def __init__(self, host: Host, sample: Any, error: Callable[[], float]) -> None:
        self._host, self._parts = host, host.parts | host.small_parts
        self._networks, self._experiments = networks_in(self._parts), Experiments(host, sample, error)
        self._unused = {name: part for name, part in self._parts.items() if name not in self._experiments.inputs}
        self._edges = None if (found := host.edges(sample)) is None else Edges(*found)

    def layers(self) -> tuple[dict[str, Layer], dict[str, str]]:
        """Those that can be narrowed, and why each other cannot."""
        places = {
            qualified(name, f"l{number}"): (name, number)
            for name, network in self._networks.items()
            for number in range(len(network.layers))
        }
        found: dict[str, Layer | str] = dict.fromkeys(places, NOT_TRACED)
        with suppress(OutOfTimeError):
            for name, place in places.items():
                found[name] = self._obstacle(*place) or self._traced(*place)
        layers = {name: each for name, each in found.items() if isinstance(each, Layer)}
        return layers, {name: each for name, each in found.items() if isinstance(each, str)}

    def shallow(self, layers: Mapping[str, Layer]) -> set[str]:
        """The networks that can do without their last layers: all are among `layers`, and no state is read."""
        return {name for name in self._networks if self._can_drop(name, layers)}

    def embeddings(self, layers: Mapping[str, Layer]) -> dict[str, str]:
        """For each network whose first layer is among `layers`, the embedding that feeds it and nothing else."""
        found = dict[str, str]()
        for name in (layer.part for layer in layers.values() if layer.number == 0):
            for embedding in self._host.free_embeddings:
                if name not in found and self._feeds_only(embedding, name):
                    found[name] = embedding
        return found

    def _ask(self, question: Callable[[Edges | Experiments], T]) -> T:
        if self._edges is not None:
            try:
                return question(self._edges)
            except UnitsShowError as error:
                if self._host.whole or isinstance(error, UnitsReturnedError):
                    raise
        return question(self._experiments)

    def _obstacle(self, name: str, number: int) -> str | None:
        network = self._networks[name]
        if name in self._unused:
            return "the request does not use it"
        if reason := next(filter(None, map(why_not_narrowed, network.layers[number])), None):
            return reason
        if any(found.density is not None for key, found in maps_of(network).items() if not key.endswith("gate")):
            return "it is already pruned in blocks, which narrowing would break up"
        if number == len(network.layers) - 1 and not self._host.whole:
            for other, part in self._unused.items():
                if part.inputs == network.outputs:
                    return f"{other} may read it, in a call that the request does not make"
        return None

    def _traced(self, name: str, number: int) -> Layer | str:
        try:
            readers = self._ask(lambda source: source.readers(name, number))
        except UnitsShowError:
            return SHOWN
        changed, ways = {name, *readers}, self._host.other_ways
        if computed := self._host.computed & changed:
            owner = min(computed) or "the model"
            return f"a weight of {owner} is computed or rearranged, as for a norm, and cannot be cut"
        if not changed <= self._parts.keys():  # a reader that the search may not change
            return SHOWN
        if exposed := ways.exposed.keys() & changed:
            return f"{ways.exposed[min(exposed)]} may show its units, and the samples do not check that"
        ways.readers.setdefault(name, set()).update(readers)
        return ways.unknown or Layer(name, number, readers)

    def _can_drop(self, name: str, layers: Mapping[str, Layer]) -> bool:
        network = self._networks[name]
        *lower, last = (layers.get(qualified(name, f"l{number}")) for number in range(len(network.layers)))
        if name in self._host.fixed_depth or any(cell.gate is not None for _, cell in network.cells()):
            return False
        if lower and all(lower) and last is not None and last.readers:
            with suppress(UnitsShowError):
                return self._ask(lambda source: source.reads_only_outputs(name, last.readers))
        return False

    def _feeds_only(self, embedding: str, name: str) -> bool:
        width = self._host.free_embeddings[embedding].shape[1]
        # A part that the request does not reach may read it too.
        if width == self._networks[name].inputs > 1 and all(part.inputs != width for part in self._unused.values()):
            with suppress(UnitsShowError):
                return self._ask(lambda source: source.feeds_only(embedding, name))
        return False


def layers_of(parts: Mapping[str, Part], traced: Mapping[str, Layer]) -> dict[str, Layer]:
    """The `traced` layers that `parts` still have. A network's last one has the readers of the original's last."""
    found, networks = {}, networks_in(parts)
    for layer in traced.values():
        top = len(networks[layer.part].layers) - 1
        if layer.number < top or layer.number == top + networks[layer.part].spare_layers:
            found[qualified(layer.part, f"l{min(layer.number, top)}")] = layer._replace(number=min(layer.number, top))
    return found
