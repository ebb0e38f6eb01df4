"""Learns from the samples what each map is given."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from leanlstm.calls.observer import Observer
from leanlstm.core import LSTM
from leanlstm.core.arrays import Array
from leanlstm.search.clock import Clock, OutOfTimeError, within
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.log import Log
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.variations import share_of


def calibrate(sized: SizedModel, evaluator: Evaluator, clock: Clock, log: Log) -> None:
    """Gives each site its Gram matrix. The variations add as much energy again, in fixed shares, or loud ones would
    have all. A fit spends no accuracy on directions that the matrix lacks, and at another level other units are active.
    """
    log.announce("calibrating")
    sites, observer, seconds = sized.sites, sized.observer, clock.allowance("calibration")
    evaluator.host.use(sized.parts)
    found, sized.calibrated = grams(evaluator.host, observer, evaluator.samples.calibration, seconds, clock)
    energies = {name: np.trace(gram) for name, gram in found.items()}
    for name, call in observer.longest.items():
        # A host that carries the state hands back a bare pair, which would restart the detector at every call.
        site = sites[name]
        if site.kind is LSTM and site.gates and site.part not in observer.given_state and len(call.x) > 1:
            site.watched = call
    with clock.stage("calibration"):
        for variation, samples in (varied := evaluator.varied_calibration()).items():
            share = share_of(variation, varied)
            with suppress(Exception):  # the model need not take every one
                for name, gram in grams(evaluator.untimed, observer, samples, share * seconds / 2, clock)[0].items():
                    if name in energies and 0 < (energy := np.trace(gram)) < np.inf:
                        found[name] += share * energies[name] / energy * gram
    for name, gram in found.items():
        sites[name].gram = gram
    sized.refit()


def grams(
    host: Host, observer: Observer, samples: Iterable[Any], seconds: float, clock: Clock
) -> tuple[dict[str, Array], int]:
    """By map, and how many of the samples there was time for."""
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


def find_tables(host: Host, sized: SizedModel, clock: Clock) -> None:
    """Gives a site the embedding that all its inputs in the request came from. The engine checks each again."""
    if not (embeddings := host.embeddings()):
        return
    with clock.step("observing", guess=2 * clock.longest("packing", "call")):
        for name, seen in sized.observer.rows(sized.workload.captured).items():
            site = sized.sites[name]
            for table in embeddings if site.role == "input" else ():
                if np.isfinite(table).all() and set(map(bytes, seen)) <= set(map(bytes, table)):
                    site.table = table


def mark_reached(host: Host, sized: SizedModel, held_back: list[Any]) -> None:
    with suppress(OutOfTimeError):
        for captured in chain([sized.workload.captured], map(host.capture, held_back)):
            for site in sized.sites.values():
                site.reached |= bool(captured[site.part])
            if all(site.reached for site in sized.sites.values()):
                return
