"""Finds all that reads a layer's units, and so whether the layer can safely be narrowed.

Where a graph runs the candidates, its edges tell. Elsewhere it takes an experiment, which sees through any code. A
layer's units are shuffled, and so are the columns of the maps whose inputs then arrive shuffled. If the model's outputs
stay the same, nothing else tells one unit from another. That speaks only for the calls that are checked, so the host
must know of no other way in.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from leanlstm.compress.narrow import cut, reading, side_by_side, why_not_narrowed, widened
from leanlstm.core import Affine, Network, Part, maps_of, qualified, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import cell_name
from leanlstm.graph import Graph
from leanlstm.graph.readers import UnitsShowError, readers_of
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.hosts.protocol import Host

UNCHANGED = 1e-3  # the relative error that another order of additions may cause
SHOWN = "its output or state is returned, is given to it, or is read by more than linear layers and recurrent ones"
NOT_TRACED = "there was no time to trace what reads it"


class Layer(NamedTuple):
    """`readers` names the maps of other parts that read its output, each with its part.

    `offsets` has, for each of them, the inputs at which that output begins.
    """

    part: str
    number: int
    readers: dict[str, str]
    offsets: dict[str, list[int]]


def trace(host: Host, sample: Any, error: Callable[[], float]) -> tuple[dict[str, Layer], dict[str, str]]:
    """The layers that can be narrowed, and why each other cannot. `error` is that of the host's working model."""
    parts = host.parts | host.small_parts
    names = {
        qualified(name, f"l{index}"): Layer(name, index, {}, {})
        for name, network in parts.items()
        for index in range(len(network.layers) if isinstance(network, Network) else 0)
    }
    found: dict[str, Layer | str] = dict.fromkeys(names, NOT_TRACED)
    with suppress(OutOfTimeError):
        host.use(parts)
        before = {name: calls[0].x for name, calls in host.capture(sample).items() if calls}
        edges = host.edges(sample) if names else None
        for name, layer in names.items():
            found[name] = (
                _obstacle(parts[layer.part], layer, before)
                or (_follow(*edges, layer) if edges else _shuffle(host, sample, error, parts, before, layer))
                or _shown_otherwise(host, layer)
                or layer
            )
    layers = {name: each for name, each in found.items() if isinstance(each, Layer)}
    return layers, {name: each for name, each in found.items() if isinstance(each, str)}


def _obstacle(network: Part, layer: Layer, used: Container[str]) -> str | None:
    assert isinstance(network, Network)
    if layer.part not in used:
        return "the request does not use it"
    if reason := next(filter(None, map(why_not_narrowed, network.layers[layer.number])), None):
        return reason
    if any(found.density is not None for key, found in maps_of(network).items() if not key.endswith("gate")):
        return "it is already pruned in blocks, which narrowing would break up"
    return None


def _follow(graph: Graph, call: Mapping[int, Array], layer: Layer) -> str | None:
    """Notes the layer's readers, or says why it cannot be narrowed."""
    try:
        found = readers_of(graph, call, layer.part, layer.number)
    except UnitsShowError:
        return SHOWN
    for name, offsets in found.items():
        first = [key for key in maps_of(graph.parts[name], name) if _reads_input(key, name)]
        layer.readers.update(dict.fromkeys(first, name))
        layer.offsets.update(dict.fromkeys(first, offsets))
    return None


def _shuffle(
    host: Host,
    sample: Any,
    error: Callable[[], float],
    parts: Mapping[str, Part],
    before: Mapping[str, Array],
    layer: Layer,
) -> str | None:
    """Likewise."""
    network = parts[layer.part]
    assert isinstance(network, Network)
    cells = network.layers[layer.number]
    # Rotations move every unit. The directions turn opposite ways, so that a sum of the two would show.
    width = cells[0].hidden
    orders = [np.roll(np.arange(width), shift) for shift in (1, -1)[: len(cells)]]
    names = [cell_name(layer.number, cell) for cell in cells]
    shuffled = {**parts, layer.part: cut(network, dict(zip(names, orders, strict=True)))}
    if layer.number == len(network.layers) - 1:
        for name, part in parts.items():
            if name not in before and part.inputs == network.outputs:
                return f"{name} may read it, in a call that the request does not make"
        columns = np.arange(network.outputs)
        places = side_by_side([cell.places for cell in cells], cells[0].width)
        columns[places] = places[side_by_side(orders, width)]
        # Behind attention, a reader's input is a mere shuffle only once the reader that scores the steps is mended.
        while found := _new_readers(host, sample, shuffled, before, columns, layer):
            for name, offsets in found.items():
                if isinstance(shuffled[name], Affine):
                    shuffled[name] = widened(shuffled[name])
                first = {key: each for key, each in maps_of(shuffled[name], name).items() if _reads_input(key, name)}
                order = _moved_at(offsets, columns, shuffled[name].inputs)
                moved = {key: reading(each, partial(np.take, indices=order, axis=1)) for key, each in first.items()}
                shuffled[name] = with_maps(shuffled[name], moved, name)
                layer.readers.update(dict.fromkeys(first, name))
                layer.offsets.update(dict.fromkeys(first, offsets))
    host.use(shuffled)
    return None if error() <= UNCHANGED else SHOWN


def _shown_otherwise(host: Host, layer: Layer) -> str | None:
    if computed := host.computed & {layer.part, *layer.readers.values()}:
        return f"a weight of {min(computed) or 'the model'} is computed or rearranged, as for a norm, and cannot be cut"
    ways = host.other_ways
    if exposed := ways.exposed.keys() & {layer.part, *layer.readers.values()}:
        return f"{ways.exposed[min(exposed)]} may show its units, and the samples do not check that"
    ways.readers.setdefault(layer.part, set()).update(layer.readers.values())
    return ways.unknown


def _reads_input(key: str, part: str) -> bool:
    return key in (part, qualified(part, "l0.input"), qualified(part, "l0_reverse.input"))


def _new_readers(
    host: Host, sample: Any, shuffled: Mapping[str, Part], before: Mapping[str, Array], columns: Array, layer: Layer
) -> dict[str, list[int]]:
    host.use(shuffled)
    grouped = {name for name, part in shuffled.items() if isinstance(part, Affine) and part.groups > 1}
    unknown = before.keys() - layer.readers.values() - grouped
    now = {name: calls[0].x for name, calls in host.capture(sample).items() if calls and name in unknown}
    return {name: offsets for name, x in now.items() if (offsets := _shuffled_at(x, before[name], columns))}


def _shuffled_at(now: Array, before: Array, columns: Array) -> list[int]:
    """Where the shuffled units begin among the inputs, if nothing else about those has changed."""
    if now.shape != before.shape or now.shape[-1] < len(columns):
        return []
    now, before = (each.reshape(-1, each.shape[-1]) for each in (now, before))
    change, offsets, offset = np.linalg.norm(now - before), [], 0
    totals = [np.random.default_rng(0).standard_normal(len(each)) @ each for each in (now, before)]  # a quick sieve
    while offset + len(columns) <= now.shape[1]:
        own, was = (each[offset : offset + len(columns)] for each in totals)
        fits = np.linalg.norm(own - was[columns]) < UNCHANGED * np.linalg.norm(own - was)
        offsets += [offset] if fits else []
        offset += len(columns) if fits else 1
    left = np.linalg.norm(now - before[:, _moved_at(offsets, columns, now.shape[1])])
    return offsets if left < UNCHANGED * change else []


def _moved_at(offsets: list[int], columns: Array, inputs: int) -> Array:
    order = np.arange(inputs)
    for offset in offsets:
        order[offset : offset + len(columns)] = offset + columns
    return order
