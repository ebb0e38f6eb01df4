"""Cuts a model's layers to given widths, by what calibration saw of the maps that read them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from leanlstm.compress.narrow import cut, cut_inputs, reading, side_by_side
from leanlstm.compress.svd import row_weights
from leanlstm.compress.units import Reader, drop_units, regrow_units
from leanlstm.core import Affine, Part, maps_of, qualified, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import cell_name, input_maps, networks_in
from leanlstm.search.sites import Site
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.tracing import Layer

REGROWN = 0.125  # the share of the width that is chosen by gradient

Pulls = Callable[[Mapping[str, Part]], Mapping[str, Array]]
"""For those parts, the size of the gradient on each input's weights, by map."""


class MapReader(Reader):
    """A map that reads those `units` at its `columns`."""

    def __init__(self, site: Site, units: Array, columns: Array) -> None:
        self.site, self.columns = site, columns
        gram = np.eye(len(columns)) if site.gram is None else site.gram[np.ix_(columns, columns)]
        weights = site.original.dense()[:, columns] * row_weights(site.importance, site.original.outputs)
        super().__init__(weights, gram, units)

    def without(self, matrix: Array, kept: Array) -> Array:
        """`matrix` with zeros for the other units, whose part the `kept` ones take over by least squares."""
        own, changed = kept[self.units], np.array(matrix)
        changed[:, self.columns] = 0
        changed[:, self.columns[own]] = matrix[:, self.columns] @ self.standing_in(kept)
        return changed


class Choosing(NamedTuple):
    """`kept` has a row of flags for each direction."""

    layer: Layer
    cells: list[str]
    readers: list[MapReader]
    kept: Array
    width: int


def narrow(
    sized: SizedModel, layers: Mapping[str, Layer], widths: Mapping[str, int], pulls: Pulls | None
) -> dict[str, Part]:
    """The parts of `sized`, with those layers at those widths. With `pulls` it cuts further, and then grows back."""
    choices = [_start(sized, layers[name], width) for name, width in widths.items() if width < sized.widths[name]]
    for choosing in choices:
        spare = 0 if pulls is None else int(REGROWN * choosing.width)
        drop_units(choosing.readers, choosing.kept, choosing.width - spare)
    if pulls is not None and choices:
        found = pulls(_unread(sized, choices))
        for choosing in choices:
            _regrow(choosing, found)
    parts = _unread(sized, choices)
    for choosing in choices:
        kept = dict(zip(choosing.cells, map(np.flatnonzero, choosing.kept), strict=True))
        parts[choosing.layer.part] = cut(networks_in(parts)[choosing.layer.part], kept)
    unread: dict[str, list[int]] = defaultdict(list)  # a linear layer may read several layers, or one in several places
    for choosing in choices:
        for reader in choosing.readers:
            unread[reader.site.part] += reader.columns[~choosing.kept.ravel()[reader.units]].tolist()
    for name, columns in unread.items():
        if isinstance(part := parts[name], Affine):
            parts[name] = cut_inputs(part, np.setdiff1d(np.arange(part.map.inputs), columns))
    return parts


def _start(sized: SizedModel, layer: Layer, width: int) -> Choosing:
    network = networks_in(sized.parts)[layer.part]
    cells, above = network.layers[layer.number], network.layers[layer.number + 1 : layer.number + 2]
    names = [cell_name(layer.number, cell) for cell in cells]
    units = np.arange(len(cells) * cells[0].hidden).reshape(len(cells), -1)
    readers = [
        MapReader(sized.sites[qualified(layer.part, name, "recurrent")], own, units[0])
        for name, own in zip(names, units, strict=True)
    ]
    inner = [qualified(layer.part, cell_name(layer.number + 1, cell), "input") for each in above for cell in each]
    readers += [MapReader(sized.sites[name], units.ravel(), units.ravel()) for name in inner]
    padded = side_by_side([cell.places for cell in cells], cells[0].width)
    for owner, offsets in layer.readers.items():
        part = sized.parts[owner]
        for name, read in product(input_maps(part, owner), [offset + padded for offset in offsets]):
            columns = np.searchsorted(part.places, read) if isinstance(part, Affine) else read
            readers.append(MapReader(sized.sites[name], units.ravel(), columns))
    return Choosing(layer, names, readers, np.ones(units.shape, bool), width)


def _regrow(choosing: Choosing, pulls: Mapping[str, Array]) -> None:
    pull = np.zeros(choosing.kept.size)
    for reader in choosing.readers:
        pull[reader.units] += np.square(pulls[reader.site.name][reader.columns])
    regrow_units(pull, choosing.kept, choosing.width)


def _unread(sized: SizedModel, choices: list[Choosing]) -> dict[str, Part]:
    """The parts at their full width, but with nothing reading the units that are not kept."""
    parts = dict(sized.parts)
    for choosing in choices:
        for reader in choosing.readers:
            name, key = reader.site.part, reader.site.name
            changed = reading(maps_of(parts[name], name)[key], partial(reader.without, kept=choosing.kept.ravel()))
            parts[name] = with_maps(parts[name], {key: changed}, name)
    return parts
