"""Removes whole units from a network's cells and from the maps that read them, and puts zeros back in their place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.core import Affine, Cell, Dense, Kind, LinearMap, Network, Part, Sparse, Units, Variant
from leanlstm.core.arrays import Array
from leanlstm.core.network import cell_name

Edit = Callable[[Array], Array]

CLOSED = -200.0  # a bias at which a sigmoid is exactly 0 in float32


def gate_rows(kind: Kind, units: Array, width: int) -> Array:
    """The rows of all those units' gates."""
    return (width * np.arange(kind.gate_count)[:, None] + units).ravel()


def closing_rows(kind: Kind, units: Array, width: int) -> Array:
    """The rows of those of their gates with which closed no state that is passed in can show."""
    return gate_rows(kind, units, width).reshape(kind.gate_count, -1)[np.isin(kind.gates, kind.closing)].ravel()


def side_by_side(units: list[Array], width: int) -> Array:
    """Where the units of a layer's cells, each `width` wide, lie in its output."""
    return np.concatenate([index * width + each for index, each in enumerate(units)])


def cut(network: Network, kept: Mapping[str, Array]) -> Network:
    """A float32 network in which each named cell has only those of its units.

    They must rise, unless they are all of them: the units then change places.
    """

    def edits(cell: Cell, name: str) -> tuple[Array, Units | None]:
        own = kept.get(name, np.arange(cell.hidden))
        return own, cell.units if len(own) == cell.hidden else Units(cell.places[own].astype(np.int32), cell.width)

    return _edited(network, edits, lambda places, _, array: array[places], lambda cell: cell.hidden)


def reading(linear_map: LinearMap, edit: Edit) -> LinearMap:
    """The float32 map whose first matrix is `edit` of this one's."""
    return _moved(linear_map, None, lambda turned: edit(turned.T).T)


def cut_inputs(affine: Affine, kept: Array) -> Affine:
    """A float32 layer that reads only those of its map's inputs."""
    units = Units(affine.places[kept].astype(np.int32), affine.inputs)
    return Affine(reading(affine.map, lambda matrix: matrix[:, kept]), affine.bias, None, units)


def cut_like(part: Part, narrow: Part) -> Part:
    """`part`, which is whole, with the units that `narrow` has."""
    if isinstance(part, Affine) and isinstance(narrow, Affine):
        return cut_inputs(part, narrow.places)
    assert isinstance(part, Network)
    assert isinstance(narrow, Network)
    return cut(part, {name: cell.places for name, cell in narrow.cells()})


def why_not_narrowed(cell: Cell) -> str | None:
    if cell.projection is not None:
        return "it has a projection"
    if cell.variant is not None and not cell.kind.rests_at_zero(cell.variant):
        return "its activations are not zero at zero, so a unit with no weights cannot stand for a removed one"
    return None


def is_narrowed(part: Part) -> bool:
    return (
        part.units is not None if isinstance(part, Affine) else any(cell.units is not None for _, cell in part.cells())
    )


def widened(part: Part, *, closed: bool = False) -> Part:
    """The dense equivalent of a narrowed part: float32, with zeros for the units that were removed.

    With `closed`, their biases mark them for `without_unused_units`.
    """
    if not is_narrowed(part):
        return part
    if isinstance(part, Affine):
        return Affine(_moved(part.map, None, partial(_spread, part.places, part.inputs)), part.bias)
    for name, cell in part.cells():
        if cell.units is not None and (reason := why_not_narrowed(cell)):
            raise ValueError(f"{name} has no equivalent at its full width: {reason}")
    wide = _edited(part, lambda cell, _: (cell.places, None), _spread, lambda cell: cell.width)
    if not closed:
        return wide
    narrow = (cell for _, cell in part.cells())
    layers = tuple(tuple(_closed(cell, next(narrow).places) for cell in layer) for layer in wide.layers)
    return replace(wide, layers=layers)


def _closed(cell: Cell, kept: Array) -> Cell:
    bias = np.array(cell.bias if cell.gate_bias is None else cell.gate_bias)
    bias[closing_rows(cell.kind, np.setdiff1d(np.arange(cell.hidden), kept), cell.hidden)] = CLOSED
    return replace(cell, bias=bias) if cell.gate_bias is None else replace(cell, gate_bias=bias)


def without_unused_units(network: Network) -> Network:
    """Cuts the units that are closed, and neither compute nor are read. That changes no result."""
    kept = {}
    for index, layer in enumerate(network.layers):
        if layer[0].projection is not None or any(cell.variant is not None for cell in layer):
            return network  # a variant's gates need not close at that bias
        read = [cell.input.dense().any(axis=0) for above in network.layers[index + 1 : index + 2] for cell in above]
        passed_on = np.any(read or [np.zeros(len(layer) * layer[0].hidden, bool)], axis=0).reshape(len(layer), -1)
        used = np.array([_is_used(cell) for cell in layer]) | passed_on
        count = used.sum(axis=1).max()  # both directions keep as many
        if 0 < count < layer[0].hidden:
            for cell, flags in zip(layer, used, strict=True):
                kept[cell_name(index, cell)] = np.sort(np.argsort(~flags, kind="stable")[:count])
    return cut(network, kept) if kept else network


def _is_used(cell: Cell) -> Array:
    maps, bias = ([cell.input, cell.recurrent], cell.bias) if cell.gate is None else ([cell.gate], cell.gate_bias)
    offsets = np.asarray(bias) - CLOSED * np.isin(cell.kind.gates, cell.kind.closing).repeat(cell.hidden)
    computes = np.column_stack([offsets, *(linear_map.dense() for linear_map in maps)]).any(axis=1)
    used = np.asarray(np.reshape(computes, (-1, cell.hidden)).any(axis=0) | cell.recurrent.dense().any(axis=0))
    return used if cell.recurrent_bias is None else used | (cell.recurrent_bias != 0)


def _spread(places: Array, width: int, array: Array) -> Array:
    wide = np.zeros((width, *array.shape[1:]), array.dtype)
    wide[places] = array
    return wide


def _edited(
    network: Network,
    edits: Callable[[Cell, str], tuple[Array, Units | None]],
    move: Callable[[Array, int, Array], Array],
    width_of: Callable[[Cell], int],
) -> Network:
    """`move(places, width, array)` goes between the rows at `places` and all `width` of them, one way or the other."""
    layers = []
    inputs: Edit | None = None
    for index, layer in enumerate(network.layers):
        if layer[0].projection is not None:
            raise ValueError("a layer with a projection cannot be narrowed")
        width, chosen = width_of(layer[0]), [edits(cell, cell_name(index, cell)) for cell in layer]
        cells = []
        for cell, (places, units) in zip(layer, chosen, strict=True):
            gates, own = cell.kind.gate_count, partial(move, places, width)
            rows = partial(move, gate_rows(cell.kind, places, width), gates * width)
            sums = rows if cell.gate is None else None
            changes: dict[str, Any] = {"input": _moved(cell.input, sums, inputs), "units": units}
            changes |= {"recurrent": _moved(cell.recurrent, sums, own), "variant": _moved_variant(cell.variant, own)}
            if cell.recurrent_bias is not None:
                changes["recurrent_bias"] = own(cell.recurrent_bias)
            if cell.gate is None or cell.gate_bias is None:
                changes["bias"] = rows(cell.bias)
            else:
                changes["gate"] = LinearMap((Sparse(rows(cell.gate.dense()), gates=gates),))
                changes["gate_bias"] = rows(cell.gate_bias)
            cells.append(replace(cell, **changes))
        layers.append(tuple(cells))
        inputs = partial(move, side_by_side([places for places, _ in chosen], width), len(layer) * width)
    return replace(network, layers=tuple(layers))


def _moved_variant(variant: Variant | None, units: Edit) -> Variant | None:
    if variant is None or variant.peepholes is None:
        return variant
    return replace(variant, peepholes=units(variant.peepholes.T).T)


def _moved(linear_map: LinearMap, rows: Edit | None, columns: Edit | None) -> LinearMap:
    matrices = linear_map.two_factors() if len(linear_map.factors) > 1 else [linear_map.dense()]
    if columns is not None:
        matrices[0] = columns(matrices[0].T).T
    if rows is not None:
        matrices[-1] = rows(matrices[-1])
    return replace(linear_map, factors=tuple(map(Dense, matrices)))


def first_layers(network: Network, count: int) -> Network:
    """Without the others, whose rows of the state stay as zeros."""
    return replace(
        network, layers=network.layers[:count], spare_layers=network.spare_layers + len(network.layers) - count
    )


def with_zero_layers(network: Network) -> Network:
    """A network of full width whose spare layers have weights of zero, as its host holds them. It computes no more."""

    def zero(cell: Cell) -> Cell:
        def zeros(inputs: int) -> LinearMap:
            return LinearMap.of(np.zeros((len(cell.bias), inputs), np.float32))

        own_bias = None if cell.recurrent_bias is None else 0 * cell.recurrent_bias
        maps = zeros(network.outputs), zeros(cell.hidden)
        return Cell(*maps, 0 * cell.bias, reverse=cell.reverse, kind=cell.kind, recurrent_bias=own_bias)

    spare = [tuple(map(zero, network.layers[-1]))] * network.spare_layers if network.spare_layers else []
    return replace(network, layers=(*network.layers, *spare), spare_layers=0)


def afresh(network: Network, depth: int, rng: np.random.Generator) -> Network:
    """Its first layers with random weights, but the last of them in the place of its own last. All must be as wide."""

    def drawn(cell: Cell, like: Cell) -> Cell:
        def random(old: LinearMap) -> LinearMap:
            values = rng.uniform(-1, 1, (old.outputs, old.inputs)) / np.sqrt(max(old.inputs, cell.hidden))
            return replace(old, factors=(Dense(values.astype(np.float32)),))

        # The gate that keeps the state starts ajar, unless the cell has no biases.
        ajar = np.isin(cell.kind.gates, cell.kind.closing[:1]).repeat(cell.hidden) * cell.bias.any()
        own_bias = None if cell.recurrent_bias is None else 0 * cell.recurrent_bias
        maps = {"input": random(cell.input), "recurrent": random(cell.recurrent)}
        return replace(cell, **maps, bias=ajar.astype(np.float32), recurrent_bias=own_bias, units=like.units)  # type: ignore[arg-type]

    places = (*network.layers[: depth - 1], network.layers[-1])
    layers = tuple(tuple(map(drawn, layer, like)) for layer, like in zip(network.layers, places, strict=False))
    return replace(first_layers(network, depth), layers=layers)
