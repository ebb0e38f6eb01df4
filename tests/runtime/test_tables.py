"""A table changes no bit, whichever rows it has."""

import pickle

import numpy as np
import pytest
from engine_cases import BATCHES, SEEDS, networks, pack_with_any_schedule
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import assert_same, assert_same_part, normal, random_network, with_table

from leanlstm.runtime import PackedNetwork


@settings(max_examples=30)
@given(networks(), st.integers(1, 6), BATCHES, st.sampled_from([1, 2, 97]), st.sampled_from([0, 0.5, 1]), st.data())
def test_results_are_those_without_it(isa, network, steps, batch, entries, share_known, data):
    rng = np.random.default_rng(data.draw(SEEDS))
    table = normal(rng, entries, network.inputs)
    x = table[rng.integers(entries, size=(steps, batch))]
    strangers = rng.random((steps, batch)) >= share_known
    x[strangers, rng.integers(network.inputs)] *= np.float32(1.001)
    plain = PackedNetwork(network)
    packed = pack_with_any_schedule(with_table(network, table), data.draw(st.integers(1, 3)), data)
    assert_same(packed.run(x), plain.run(x))
    lengths = np.sort(rng.integers(1, steps + 1, batch))[::-1]
    assert_same(packed.run(x, lengths=lengths), plain.run(x, lengths=lengths))
    mask = np.arange(lengths[0])[:, None] < lengths
    ragged = x[: lengths[0]][mask], mask.sum(axis=1)
    assert_same(packed.run_packed(*ragged), plain.run_packed(*ragged))


@pytest.mark.parametrize("kind", ["random", "one-hot", "repeated"])
def test_every_row_is_found(isa, rng, kind):
    """With the stored results spoilt, a row that was looked up shows."""
    table = {"random": normal(rng, 300, 37), "one-hot": np.eye(37, dtype="f"), "repeated": np.zeros((9, 37), "f")}[kind]
    packed = PackedNetwork(with_table(random_network(rng, 37, 5, 1), table))
    packed._native.spoil_tables()
    assert np.isnan(packed.run(table[None])[0]).all()
    assert np.isfinite(packed.run(table[None] + 1)[0]).all()


def test_it_is_counted_and_kept(rng):
    network = random_network(rng, 16, 32, 1, precision="int8")
    tabled = with_table(network, normal(rng, 64, 16))
    packed = PackedNetwork(tabled)
    assert packed.nbytes - PackedNetwork(network).nbytes == 64 * (4 * 16 + 4 * 4 * 32 + 16)
    assert_same_part(pickle.loads(pickle.dumps(packed)).network, tabled)
