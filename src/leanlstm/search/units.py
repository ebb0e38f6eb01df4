"""Chooses which units a layer keeps, and lets them stand in for those that go."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from leanlstm.compress.narrow import cut, cut_inputs, reading, side_by_side
from leanlstm.compress.prune import largest
from leanlstm.compress.svd import RIDGE, row_weights
from leanlstm.core import Affine, Network, Part, maps_of, qualified, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import cell_name
from leanlstm.search.basis import Basis
from leanlstm.search.readers import Layer
from leanlstm.search.sites import Site

REFIT_AFTER = 0.125  # of the units are dropped before the weights of the others are fitted again
REGROWN = 0.125  # the share of the width that is chosen by gradient

Pulls = Callable[[Mapping[str, Part]], Mapping[str, Array]]
"""For those parts, the size of the gradient on each input's weights, by map."""


class Reader:
    """A map that reads, at its `columns`, these `units` of a layer whose directions are numbered in a row."""

    def __init__(self, site: Site, units: Array, columns: Array) -> None:
        self.site, self.units, self.columns = site, units, columns
        gram = np.eye(len(columns)) if site.gram is None else site.gram[np.ix_(columns, columns)]
        self._gram = gram / (np.trace(gram) / len(gram) or 1) + RIDGE * np.eye(len(gram))
        weights = site.original.dense()[:, columns] * row_weights(site.importance, site.original.outputs)
        products = weights.T @ weights
        self._products = products / (np.sum(products * self._gram) or 1)

    def refit(self, kept: Array) -> None:
        """Starts again from the units of the layer that are `kept`."""
        own = kept[self.units]
        self._inverse = np.linalg.inv(self._gram[np.ix_(own, own)])
        standing_in = self._gram[:, own] @ self._inverse
        self._sizes = np.sum(standing_in * (self._products @ standing_in), axis=0)
        self._kept, self._diagonal = self.units[own], np.diag(self._inverse).copy()
        self._updates = np.empty((0, len(self._kept)))

    def add_worth(self, worth: Array) -> None:
        """Adds, for each unit, the share of this map's output that no other unit can give."""
        worth[self._kept] += self._sizes / np.maximum(self._diagonal, 1e-12)

    def drop(self, unit: int) -> None:
        """Two units that repeat each other both look useless, until one has gone."""
        for index in np.flatnonzero(self._kept == unit):
            column = self._inverse[index] - self._updates[:, index] @ self._updates
            update = column / np.sqrt(max(column[index], 1e-12))
            self._updates = np.vstack([self._updates, update])
            self._diagonal -= np.square(update)

    def without(self, matrix: Array, kept: Array) -> Array:
        """`matrix` with zeros for the other units, whose part the `kept` ones take over by least squares."""
        own, changed = kept[self.units], np.array(matrix)
        standing_in = np.linalg.solve(self._gram[np.ix_(own, own)], self._gram[own]).T
        changed[:, self.columns] = 0
        changed[:, self.columns[own]] = matrix[:, self.columns] @ standing_in
        return changed


class Choosing(NamedTuple):
    """`kept` has a row of flags for each direction."""

    layer: Layer
    cells: list[str]
    readers: list[Reader]
    kept: Array
    width: int


def narrow(
    basis: Basis, layers: Mapping[str, Layer], widths: Mapping[str, int], pulls: Pulls | None
) -> dict[str, Part]:
    """The parts of `basis`, with those layers at those widths. With `pulls` it cuts further, and then grows back."""
    choices = [_start(basis, layers[name], width) for name, width in widths.items() if width < basis.widths[name]]
    for choosing in choices:
        _drop(choosing, choosing.width - (0 if pulls is None else int(REGROWN * choosing.width)))
    if pulls is not None and choices:
        found = pulls(_unread(basis, choices))
        for choosing in choices:
            _regrow(choosing, found)
    parts = _unread(basis, choices)
    for choosing in choices:
        network = parts[choosing.layer.part]
        assert isinstance(network, Network)
        parts[choosing.layer.part] = cut(
            network, dict(zip(choosing.cells, map(np.flatnonzero, choosing.kept), strict=True))
        )
        for reader in choosing.readers:
            if isinstance(part := parts[reader.site.part], Affine):
                parts[reader.site.part] = cut_inputs(part, reader.columns[choosing.kept.ravel()])
    return parts


def _start(basis: Basis, layer: Layer, width: int) -> Choosing:
    network = basis.parts[layer.part]
    assert isinstance(network, Network)
    cells, above = network.layers[layer.number], network.layers[layer.number + 1 : layer.number + 2]
    names = [cell_name(layer.number, cell) for cell in cells]
    units = np.arange(len(cells) * cells[0].hidden).reshape(len(cells), -1)
    readers = [
        Reader(basis.sites[qualified(layer.part, name, "recurrent")], own, units[0])
        for name, own in zip(names, units, strict=True)
    ]
    inner = [qualified(layer.part, cell_name(layer.number + 1, cell), "input") for each in above for cell in each]
    readers += [Reader(basis.sites[name], units.ravel(), units.ravel()) for name in inner]
    padded = side_by_side([cell.places for cell in cells], cells[0].width)
    for name, owner in layer.readers.items():
        part = basis.parts[owner]
        columns = np.searchsorted(part.places, padded) if isinstance(part, Affine) else padded
        readers.append(Reader(basis.sites[name], units.ravel(), columns))
    return Choosing(layer, names, readers, np.ones(units.shape, bool), width)


def _drop(choosing: Choosing, width: int) -> None:
    kept = choosing.kept
    while (count := int(kept[0].sum())) > width:
        for reader in choosing.readers:
            reader.refit(kept.ravel())
        for _ in range(min(count - width, math.ceil(REFIT_AFTER * count))):
            for direction, flags in enumerate(kept):
                worth = np.zeros(kept.shape)
                for reader in choosing.readers:
                    reader.add_worth(worth.ravel())
                unit = int(np.where(flags, worth[direction], np.inf).argmin())
                flags[unit] = False
                for reader in choosing.readers:
                    reader.drop(direction * len(flags) + unit)


def _regrow(choosing: Choosing, pulls: Mapping[str, Array]) -> None:
    pull = np.zeros(choosing.kept.size)
    for reader in choosing.readers:
        pull[reader.units] += np.square(pulls[reader.site.name][reader.columns])
    ranked = np.where(choosing.kept, np.inf, pull.reshape(choosing.kept.shape))
    choosing.kept[:] = [largest(row, choosing.width) for row in ranked]


def _unread(basis: Basis, choices: list[Choosing]) -> dict[str, Part]:
    """The parts at their full width, but with nothing reading the units that are not kept."""
    parts = dict(basis.parts)
    for choosing in choices:
        for reader in choosing.readers:
            name, key = reader.site.part, reader.site.name
            changed = reading(maps_of(parts[name], name)[key], partial(reader.without, kept=choosing.kept.ravel()))
            parts[name] = with_maps(parts[name], {key: changed}, name)
    return parts
