"""Finds what reads a layer by running the model with changed weights, where there is no graph or it cannot tell.

An experiment sees through any code, but speaks only for the calls that it makes.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.compress.narrow import cut, first_layers, reading, side_by_side, widened
from leanlstm.core import Affine, Part, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.core.network import cell_name, input_maps, networks_in
from leanlstm.graph.readers import Readers, UnitsShowError
from leanlstm.search.hosts.protocol import Host

UNCHANGED = 1e-3  # the relative error that another order of additions may cause


class Experiments:
    """`error` is that of the host's working model.

    Attributes:
        inputs: the first that the sample gives each of the original parts, if it calls it.
    """

    def __init__(self, host: Host, sample: Any, error: Callable[[], float]) -> None:
        self._host, self._sample, self._error = host, sample, error
        self._parts = host.parts | host.small_parts
        self._networks = networks_in(self._parts)
        self.inputs = self._inputs_with(self._parts)

    def readers(self, name: str, layer: int) -> Readers:
        """The layer's units are shuffled, and so are the columns of the maps whose inputs then arrive shuffled.

        If the model's outputs stay the same, nothing else tells one unit from another.
        """
        network, readers = self._networks[name], Readers()
        cells = network.layers[layer]
        # Rotations move every unit. The directions turn opposite ways, so that a sum of the two would show.
        width = cells[0].hidden
        orders = [np.roll(np.arange(width), shift) for shift in (1, -1)[: len(cells)]]
        names = [cell_name(layer, cell) for cell in cells]
        shuffled = {**self._parts, name: cut(network, dict(zip(names, orders, strict=True)))}
        if layer == len(network.layers) - 1:
            columns = np.arange(network.outputs)
            places = side_by_side([cell.places for cell in cells], cells[0].width)
            columns[places] = places[side_by_side(orders, width)]
            # Behind attention, a reader's input is a mere shuffle only once the reader that scores the steps is mended.
            while found := self._new_readers(shuffled, columns, readers):
                readers |= found
                for reader, offsets in found.items():
                    part = shuffled[reader]
                    order = _moved_at(offsets, columns, part.inputs)
                    shuffled[reader] = _reading_in(order, widened(part) if isinstance(part, Affine) else part)
        if not self._is_unchanged_with(shuffled):
            raise UnitsShowError
        return readers

    def reads_only_outputs(self, name: str, readers: Readers) -> bool:
        """Whether those readers of a network still get values without its last layer, whose state is then zeros."""
        network = self._networks[name]
        inputs = self._inputs_with(self._parts | {name: first_layers(network, len(network.layers) - 1)})
        return all(
            np.any(inputs[reader][..., at : at + network.outputs]) for reader in readers for at in readers[reader]
        )

    def feeds_only(self, embedding: str, name: str) -> bool:
        """Whether that network alone reads it. As for units, the columns are shuffled to find out."""
        network, roll = self._networks[name], partial(np.roll, shift=1, axis=1)
        first = tuple(replace(cell, input=reading(cell.input, roll)) for cell in network.layers[0])
        rolled, rows = replace(network, layers=(first, *network.layers[1:])), self._host.free_embeddings[embedding]
        return self._is_unchanged_with(self._parts | {name: EmbeddedNetwork.of(rolled, embedding, roll(rows))})

    def _new_readers(self, shuffled: Mapping[str, Part], columns: Array, known: Container[str]) -> Readers:
        grouped = {name for name, part in shuffled.items() if isinstance(part, Affine) and part.groups > 1}
        return {
            name: offsets
            for name, x in self._inputs_with(shuffled).items()
            if name in self.inputs and name not in known and name not in grouped
            if (offsets := _shuffled_at(x, self.inputs[name], columns))
        }

    def _inputs_with(self, parts: Mapping[str, Part]) -> dict[str, Array]:
        self._host.use(parts)
        return {name: calls[0].x for name, calls in self._host.capture(self._sample).items() if calls}

    def _is_unchanged_with(self, parts: Mapping[str, Part]) -> bool:
        self._host.use(parts)
        return self._error() <= UNCHANGED


def _reading_in(order: Array, part: Part) -> Part:
    take = partial(np.take, indices=order, axis=1)
    return with_maps(part, {key: reading(each, take) for key, each in input_maps(part).items()})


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
