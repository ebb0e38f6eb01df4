"""Finds the rows that each map of a model reads, and their Gram matrices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from leanlstm.calls.call import Call
from leanlstm.compress.narrow import side_by_side
from leanlstm.core import Affine, Cell, Network, Part, qualified
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedNetwork

MOST_GRAM_INPUTS = 4096  # a wider map is rewritten without one, which would take gigabytes and minutes
WATCHED_STEPS, WATCHED_ROWS = 256, 4  # of a call, on which a detector is calibrated


class Observer:
    """A host sees only what enters a part. What its inner maps are given is found by running its layers in turn."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        networks = {name: part for name, part in parts.items() if isinstance(part, Network)}
        self._parts = parts
        self.longest: dict[str, Call] = {}  # by recurrent map, the longest call of its layer
        self.given_state: set[str] = set()  # the parts that their host hands a state
        self._cells = {name: [cell for cell, _ in network.cells()] for name, network in networks.items()}

    @cached_property
    def _layers(self) -> dict[str, list[tuple[tuple[Cell, ...], PackedNetwork]]]:
        return {
            name: [(layer, PackedNetwork(Network((layer,)))) for layer in network.layers]
            for name, network in self._parts.items()
            if isinstance(network, Network)
        }

    def rows(self, captured: Mapping[str, list[Call]]) -> dict[str, Array]:
        """The (rows, inputs) that each map read. A projection's never leave the kernel, so it has no entry."""
        found = defaultdict(list)
        for name, calls in captured.items():
            for call in calls if name in self._parts else ():
                for key, rows in self._rows(name, call):
                    found[key].append(rows)
        return {key: np.concatenate(pieces) for key, pieces in found.items()}

    def grams(self, captured: Mapping[str, list[Call]]) -> Iterator[tuple[str, Array, int]]:
        """For each map, the sum of x xᵀ over the finite ones among those rows, and their number."""
        for name, rows in self.rows(captured).items():
            if rows.shape[1] <= MOST_GRAM_INPUTS:
                finite = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
                yield name, finite.T @ finite, len(finite)

    def _rows(self, name: str, call: Call) -> Iterable[tuple[str, Array]]:
        part = self._parts[name]
        return [(name, call.x[:, part.places])] if isinstance(part, Affine) else self._network_rows(name, call)

    def _network_rows(self, name: str, call: Call) -> Iterable[tuple[str, Array]]:
        x, first = call.x, 0
        if call.state is not None and any(half.any() for half in call.state):
            self.given_state.add(name)
        live = np.arange(len(x))[:, None] < (np.full(x.shape[1], len(x)) if call.lengths is None else call.lengths)
        for layer, packed in self._layers[name]:
            count = len(layer)
            cells = slice(first, first + count)
            state = None if call.state is None else [each[cells] for each in call.state]
            y, _ = packed.run(x, state, call.lengths)
            if layer[0].units is not None:
                y = np.take(y, side_by_side([cell.places for cell in layer], layer[0].width), axis=-1)
            for cell, outputs in zip(self._cells[name][cells], np.split(y[live], count, axis=1), strict=True):
                known = self.longest.get(key := qualified(name, cell, "recurrent"))
                if known is None or len(known.x) < len(x):
                    lengths = live[:WATCHED_STEPS, :WATCHED_ROWS].sum(axis=0)
                    self.longest[key] = Call(x[:WATCHED_STEPS, :WATCHED_ROWS].copy(), None, lengths)
                yield qualified(name, cell, "input"), x[live]
                yield qualified(name, cell, "recurrent"), outputs  # each is read one step later
            x, first = y, first + count
