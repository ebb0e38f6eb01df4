"""Learns from the samples what each map is given."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from leanlstm.calls.call import Call
from leanlstm.calls.observer import Observer
from leanlstm.core import LSTM
from leanlstm.core.arrays import Array
from leanlstm.search.clock import Clock, OutOfTimeError, within
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.sites import Site
from leanlstm.search.variations import share_of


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
                for name, gram, count in observer.grams(host.capture(sample)):
                    sums[name] = sums.get(name, 0) + gram
                    counts[name] += count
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
