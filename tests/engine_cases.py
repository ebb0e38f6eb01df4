"""Sizes around the edges of the tiles, and comparison with the reference."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from hypothesis import strategies as st
from random_networks import (
    BOTH,
    FORWARD,
    REVERSE,
    assert_close,
    deepened,
    narrowed,
    random_network,
    rounded,
    rows_of,
    with_shared_projections,
)

from leanlstm.core import LSTM, PRECISIONS, reference
from leanlstm.core.cells import KINDS
from leanlstm.runtime import PackedNetwork, cores


def around(*edges):
    return st.sampled_from(sorted({1, *(edge + offset for edge in edges for offset in (-1, 0, 1))}))


WIDTHS = around(4, 8, 16, 32, 64, 128)  # vectors of 4, 8 and 16 lanes, four of them a panel; int8 groups of 4
BATCHES = around(3, 6, 12, 16, 32)  # tiles of up to 6 rows
RANKS = st.none() | st.integers(1, 70)
MIXES = st.sampled_from([*PRECISIONS, ("float32", "float16"), PRECISIONS])
EVERY_KIND = (LSTM, *KINDS.values())  # the LSTM twice, as it has the most options
SEEDS = st.integers(0, 2**32 - 1)

TOLERANCE = 1e-5
NEAR_A_TIE = 1e-3  # in int8 levels: float32's own error can round such an activation the other way
ONE_LEVEL_OFF = 0.03  # what that may do to an output


@st.composite
def networks(draw, directions=(FORWARD, REVERSE, BOTH), kinds=EVERY_KIND):
    kind = draw(st.sampled_from(kinds))
    network = random_network(
        np.random.default_rng(draw(SEEDS)),
        draw(WIDTHS),
        draw(WIDTHS),
        draw(st.integers(1, 3)),
        precision=draw(MIXES),
        directions=draw(st.sampled_from(directions)),
        projection=draw(st.none() | WIDTHS) if kind is LSTM else None,
        kind=kind,
        ranks=draw(st.lists(RANKS, min_size=1, max_size=3)),
        cp=draw(st.sampled_from([0, 0.5, 1])),
    )
    rng, changes = np.random.default_rng(draw(SEEDS)), draw(st.sets(st.sampled_from(["deep", "narrow", "sparse"])))
    if "deep" in changes and kind is LSTM:
        network = deepened(rng, network, draw(WIDTHS))
    if "narrow" in changes and network.layers[0][0].projection is None:
        network = narrowed(rng, network)
    if changes:
        network = rounded(rng, network, draw(MIXES), (None, 0.1, 0.6) if "sparse" in changes else (None,))
    return with_shared_projections(network) if draw(st.booleans()) else network


@contextmanager
def watching_for_ties(batch):
    """Yields a flag per row, set once the reference rounds an activation of that row which lies near a tie."""
    near, round_activations = np.zeros(batch, bool), reference.round_activations

    def watched(x, *limit):
        levels, scales = round_activations(x, *limit)
        near[(np.abs(x / scales - levels) > 0.5 - NEAR_A_TIE).any(axis=-1)] = True
        return levels, scales

    with mock.patch.object(reference, "round_activations", watched):
        yield near


def assert_matches_reference(found, network, x, state=None, mask=None):
    with watching_for_ties(x.shape[1]) as near:
        expected = reference.run(network, x, state, mask)
    assert_close(rows_of(found, ~near), rows_of(expected, ~near), TOLERANCE)
    assert_close(found, expected, ONE_LEVEL_OFF)


def pack_with_any_schedule(network, threads, data):
    """Networks this small would get one chunk on one thread, so the schedule and the number of cores are forced."""
    with mock.patch.object(cores, "usable_cores", return_value=threads):
        packed = PackedNetwork(network, threads=threads)
    packed._native.force_schedule(*(data.draw(st.integers(1, most)) for most in (40, 4, 16, 100)))
    return packed
