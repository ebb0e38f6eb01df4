"""Learns from the samples what each map is given."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from leanlstm.adapters.calls import Call
from leanlstm.compress.narrow import side_by_side
from leanlstm.core import LSTM, Affine, Cell, Network, Part, qualified
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedNetwork
from leanlstm.search.clock import Clock, OutOfTimeError, within
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.sites import Site
from leanlstm.search.variations import share_of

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


def calibrate(
    host: Host, observer: Observer, sites: Mapping[str, Site], samples: list[Any], seconds: float, clock: Clock
) -> int:
    """Gives each site its Gram matrix. Returns how many of the samples there was time for."""
    grams, used = _grams(host, observer, samples, seconds, clock)
    for name, gram in grams.items():
        sites[name].gram = gram
    for name, call in observer.longest.items():
        # A host that carries the state hands back a bare pair, which would restart the detector at every call.
        site = sites[name]
        if site.kind is LSTM and site.gates and site.part not in observer.given_state and len(call.x) > 1:
            site.watched = call
    return used


def widen(
    host: Host, observer: Observer, sites: Mapping[str, Site], varied: Mapping[str, Iterable[Any]], clock: Clock
) -> None:
    """Adds as much energy again to each Gram matrix from the variations, in fixed shares, or loud ones would have all.

    A fit spends no accuracy on the directions that its Gram matrix lacks, and at another level other units are active.
    """
    seconds = clock.left / 2  # the rest is for the one sample that each takes in any case
    energies = {name: np.trace(site.gram) for name, site in sites.items() if site.gram is not None}
    for variation, samples in varied.items():
        share = share_of(variation, varied)
        with suppress(Exception):  # the model need not take every one
            for name, gram in _grams(host, observer, samples, share * seconds, clock)[0].items():
                if name in energies and 0 < (energy := np.trace(gram)) < np.inf:
                    sites[name].gram += share * energies[name] / energy * gram


def _grams(
    host: Host, observer: Observer, samples: Iterable[Any], seconds: float, clock: Clock
) -> tuple[dict[str, Array], int]:
    sums: dict[str, Array] = {}
    counts: dict[str, int] = defaultdict(int)
    used, guess = 0, 2 * clock.longest("packing", "call")
    with suppress(OutOfTimeError), host.streaming():
        for sample in within(seconds, samples):
            size = host.size(sample) or 1
            with clock.step("calibrating", size, clock.expected("calibrating", guess=guess / size)):
                for name, rows in observer.rows(host.capture(sample)).items():
                    if rows.shape[1] <= MOST_GRAM_INPUTS:
                        finite = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
                        sums[name] = sums.get(name, 0) + finite.T @ finite
                        counts[name] += len(finite)
            used += 1
    return {name: total / max(counts[name], 1) for name, total in sums.items()}, used


def find_tables(host: Host, sites: Mapping[str, Site], rows: Mapping[str, Array]) -> None:
    """Gives a site the embedding that all its `rows` came from. The engine checks every row again as it runs."""
    embeddings = host.embeddings()
    for name, seen in rows.items():
        site = sites[name]
        for table in embeddings if site.role == "input" else ():
            if np.isfinite(table).all() and set(map(bytes, seen)) <= set(map(bytes, table)):
                site.table = table


def mark_reached(
    host: Host, sites: Mapping[str, Site], request: Mapping[str, list[Call]], held_back: list[Any]
) -> None:
    """`request` is what it captured."""
    with suppress(OutOfTimeError):
        for captured in chain([request], map(host.capture, held_back)):
            for site in sites.values():
                site.reached |= bool(captured[site.part])
            if all(site.reached for site in sites.values()):
                return
