"""Makes float32 models of other sizes from the search's own: by cutting units, or afresh."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from leanlstm.compress.narrow import afresh
from leanlstm.core import Network, Part
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.machine.widths import next_good_width
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.stages.depth import layers_of
from leanlstm.search.stages.embeddings import with_embeddings
from leanlstm.search.stages.units import narrow
from leanlstm.search.state import SearchState

LEAST_WIDTH = 8  # one vector; fewer units take as long
SMALL_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128)
# The size of a fresh student's embedding. Rows that began as noise keep most of it, and a student would learn that too.
FAINT = 0.04
PULL_SECONDS = 1.0
PROFILED_FROM = 60  # seconds, more beyond 512 units; a shorter search cannot spare the profile, and takes whole vectors
SECONDS_PER_CUBE = 3e-9  # a guess at the time to choose a layer's units, by the cube of its width
ERROR_SHARE = 0.5  # of max_error, for sizes. Errors add in squares, so most is left for precision, which gains more


def narrowed(search: SearchState, widths: Mapping[str, int], trainer: Trainer | None) -> dict[str, Part]:
    with search.clock.step("narrow", guess=seconds_to_narrow(search.sized.widths[name] for name in widths)):
        seconds = min(PULL_SECONDS, search.clock.total / 100)
        pulls = None if trainer is None else partial(trainer.pulls, seconds=seconds)
        return narrow(search.sized, layers_of(search.sized.parts, search.layers), widths, pulls)


def fresh(search: SearchState, parts: Mapping[str, Part], depths: Mapping[str, int]) -> dict[str, Part]:
    """`parts` with random weights in those networks, at those depths. Their layers must be of one width."""
    rng, changed = np.random.default_rng(search.job.seed), with_embeddings(search.host, parts, search.embeddings)
    for name, depth in depths.items():
        network = changed[name]
        assert isinstance(network, Network)
        if isinstance(network, EmbeddedNetwork):
            rows = network.rows * np.float32(FAINT / (np.sqrt(np.square(network.rows).mean()) or 1))
            network = replace(network, rows=rows)
        changed[name] = afresh(network, depth, rng)
    return changed


def good_width(search: SearchState, width: int, share: float) -> int:
    """The first from that share of `width` up that is worth having on this machine."""
    least = max(math.ceil(share * width), LEAST_WIDTH)
    if least <= SMALL_WIDTHS[-1]:  # the profile cannot tell these apart from its noise
        return min(width, next(each for each in SMALL_WIDTHS if each >= least))
    if search.job.machine is not None or search.clock.total < PROFILED_FROM * max(width / 512, 1):
        return min(width, least + -least % LEAST_WIDTH)
    return next_good_width(least, width)


def seconds_to_narrow(widths: Iterable[int]) -> float:
    return sum(SECONDS_PER_CUBE * width**3 for width in widths)


def described(widths: Mapping[str, int]) -> str:
    return f"a width of {' and '.join(map(str, dict.fromkeys(widths.values())))}"
