"""A projection that two layers share, and CP's matrix that four gates share."""

from unittest import mock

import numpy as np
import pytest
from engine_cases import BATCHES, MIXES, SEEDS, WIDTHS, around, assert_matches_reference, pack_with_any_schedule
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import (
    FORWARD,
    REVERSE,
    assert_same,
    assert_same_part,
    normal,
    random_network,
    random_state,
    with_shared_projections,
)

from leanlstm.core import Dense, LinearMap, Network, shares_projection
from leanlstm.runtime import PackedNetwork


@settings(max_examples=30)
@given(WIDTHS, around(4, 8, 16, 64), st.none() | WIDTHS, MIXES, st.sampled_from([FORWARD, REVERSE]), BATCHES, st.data())
def test_sharing_a_projection_changes_no_bit(isa, hidden, rank, projection, precision, directions, batch, data):
    rng = np.random.default_rng(data.draw(SEEDS))
    options = {"precision": precision, "directions": directions, "projection": projection, "ranks": (rank,), "cp": 0.4}
    network = with_shared_projections(random_network(rng, 5, hidden, 3, **options))
    assert [network.takes_projection(layer) for layer in range(4)] == [False, True, True, False]
    once = pack_with_any_schedule(network, data.draw(st.integers(1, 3)), data)
    with mock.patch.object(Network, "takes_projection", return_value=False):
        twice = PackedNetwork(network)
    assert once.nbytes <= twice.nbytes - sum(layer[0].input.factors[0].nbytes for layer in network.layers[1:])
    assert_same_part(once.network, network)

    x, state, mask = normal(rng, 4, batch, 5), random_state(rng, network, batch), rng.random((4, batch)) < 0.7
    assert_same(once.run(x, state), twice.run(x, state))
    assert_same(once.run(x, state, mask=mask), twice.run(x, state, mask=mask))
    sizes = [batch, batch, (batch + 1) // 2, 1]
    rows = x.reshape(-1, 5)[: sum(sizes)]
    assert_same(once.run_packed(rows, sizes, state), twice.run_packed(rows, sizes, state))


def test_only_equal_first_factors_of_chains_are_shared():
    levels, scales, last = np.ones((2, 3), np.int8), np.ones(2, np.float32), Dense(np.ones((8, 2), np.float32))
    chain = LinearMap((Dense(levels, scales), last))
    assert shares_projection(chain, LinearMap((Dense(levels, scales), last)))
    for first in Dense(levels, 2 * scales), Dense(-levels, scales), Dense(levels.astype(np.float32)):
        assert not shares_projection(chain, LinearMap((first, last)))
    assert not shares_projection(chain, LinearMap(chain.factors[:1]))
    assert not shares_projection(chain, LinearMap(chain.factors, np.ones((1, 3), np.float32)))


@settings(max_examples=30)
@given(WIDTHS, WIDTHS, around(4, 8, 16, 64), MIXES, BATCHES, SEEDS)
def test_cp_against_the_reference(isa, inputs, hidden, rank, precision, batch, seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, inputs, hidden, 1, precision=precision, ranks=(rank,), cp=1)
    x, state = normal(rng, 2, batch, inputs), random_state(rng, network, batch)
    assert_matches_reference(PackedNetwork(network).run(x, state), network, x, state)


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])  # in int4, the shared factor stays int8
def test_cp_holds_half_the_bytes_of_svd(isa, rng, precision):
    svd, cp = (random_network(rng, 128, 128, 1, precision=precision, ranks=(32,), cp=cp) for cp in (0, 1))
    assert PackedNetwork(cp).nbytes < 0.5 * PackedNetwork(svd).nbytes
