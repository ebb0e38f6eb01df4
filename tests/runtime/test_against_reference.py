"""Every instruction set against the float64 reference, at sizes around the edges of the tiles."""

from dataclasses import replace

import numpy as np
import pytest
from engine_cases import (
    BATCHES,
    MIXES,
    ONE_LEVEL_OFF,
    RANKS,
    SEEDS,
    TOLERANCE,
    WIDTHS,
    around,
    assert_matches_reference,
    networks,
    pack_with_any_schedule,
    watching_for_ties,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import (
    BOTH,
    FORWARD,
    assert_close,
    assert_same,
    assert_same_part,
    normal,
    random_map,
    random_network,
    random_state,
)

from leanlstm.core import Affine, Dense, LinearMap, Sparse, reference
from leanlstm.core.maps.factors import INT8_MAX_INPUTS
from leanlstm.runtime import PackedAffine, PackedNetwork


@settings(max_examples=60)
@given(networks(), st.integers(1, 5), BATCHES, st.booleans(), st.integers(1, 3), SEEDS)
def test_networks(isa, network, steps, batch, with_state, threads, seed):
    rng = np.random.default_rng(seed)
    x, state = normal(rng, steps, batch, network.inputs), random_state(rng, network, batch) if with_state else None
    packed = PackedNetwork(network, threads=threads)
    assert packed.isa == isa
    assert_matches_reference(packed.run(x, state), network, x, state)


@settings(max_examples=40)
@given(WIDTHS, WIDTHS, BATCHES, MIXES, SEEDS)
def test_one_step_from_given_values_has_no_excuse_in_ties(isa, inputs, hidden, batch, precision, seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, inputs, hidden, 1, precision=precision, directions=BOTH)
    x, state = normal(rng, 1, batch, inputs), random_state(rng, network, batch)
    assert_close(PackedNetwork(network).run(x, state), reference.run(network, x, state), TOLERANCE)


@settings(max_examples=40)
@given(networks(), st.integers(1, 6), BATCHES, st.sampled_from(["lengths", "mask"]), st.integers(1, 2), SEEDS)
def test_lengths_and_masks(isa, network, steps, batch, kind, threads, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, steps + 1, batch)
    mask = np.arange(steps)[:, None] < lengths if kind == "lengths" else rng.random((steps, batch)) < 0.6
    x, state = normal(rng, steps, batch, network.inputs), random_state(rng, network, batch)
    x[~mask] = np.nan
    found = PackedNetwork(network, threads=threads).run(x, state, **{kind: lengths if kind == "lengths" else mask})
    assert_matches_reference(found, network, x, state, mask)
    assert not found[0][~mask].any()


@settings(max_examples=25)
@given(networks(), BATCHES, st.integers(1, 2), SEEDS)
def test_packed_input(isa, network, batch, threads, seed):
    rng = np.random.default_rng(seed)
    lengths = np.sort(rng.integers(1, 7, batch))[::-1]
    mask = np.arange(lengths[0])[:, None] < lengths
    x, state = normal(rng, *mask.shape, network.inputs), random_state(rng, network, batch)
    packed = PackedNetwork(network, threads=threads)
    data, final = packed.run_packed(x[mask], mask.sum(axis=1), state)
    y = np.zeros((*mask.shape, network.outputs), np.float32)
    y[mask] = data
    assert_matches_reference((y, final), network, x, state, mask)
    assert_same((y, final), packed.run(x, state, lengths))


@settings(max_examples=40)
@given(networks(), st.integers(1, 9), BATCHES, st.integers(1, 4), st.data())
def test_no_way_of_sharing_out_the_work_changes_a_bit(isa, network, steps, batch, threads, data):
    rng = np.random.default_rng(data.draw(SEEDS))
    x, state = normal(rng, steps, batch, network.inputs), random_state(rng, network, batch)
    mask = rng.random((steps, batch)) < 0.7 if data.draw(st.booleans()) else None
    shared = pack_with_any_schedule(network, threads, data)
    assert_same(shared.run(x, state, mask=mask), PackedNetwork(network).run(x, state, mask=mask))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("steps", "batch"), [(700, 1), (150, 7)])
def test_sequences_longer_than_a_chunk(isa, rng, precision, steps, batch):
    network = random_network(rng, 9, 67, precision=precision, directions=BOTH, ranks=(None, 20))
    x, lengths = normal(rng, steps, batch, 9), rng.integers(steps // 2, steps, batch)
    expected = reference.run(network, x, mask=np.arange(steps)[:, None] < lengths)
    assert_close(PackedNetwork(network, threads=2).run(x, lengths=lengths), expected, TOLERANCE)


@settings(max_examples=80)
@given(WIDTHS | around(256, 1024), WIDTHS | around(192, 512), BATCHES | around(96), MIXES, RANKS, st.booleans(), SEEDS)
def test_standalone_maps(isa, inputs, outputs, rows, precision, rank, biased, seed):
    rng = np.random.default_rng(seed)
    affine = Affine(random_map(rng, outputs, inputs, precision, rank), normal(rng, outputs) if biased else None)
    x = normal(rng, rows, inputs)
    with watching_for_ties(rows) as near:
        expected = reference.apply_affine(affine, x)
    found, exact = PackedAffine(affine).run(x), ~near if rank else slice(None)
    np.testing.assert_allclose(found[exact], expected[exact], rtol=TOLERANCE, atol=TOLERANCE)
    np.testing.assert_allclose(found, expected, atol=ONE_LEVEL_OFF)
    np.testing.assert_array_equal(PackedAffine(affine, threads=2).run(x[None]), found[None], strict=True)


@settings(max_examples=25)
@given(networks(), st.booleans())
def test_packing_loses_nothing(isa, network, biased):
    assert_same_part(PackedNetwork(network).network, network)
    cell = network.layers[-1][-1]
    *earlier, last = cell.recurrent.factors[: 1 if cell.recurrent.by_gate else None]
    linear_map = LinearMap((*earlier, replace(last, gates=0) if isinstance(last, Sparse) else last))
    affine = Affine(linear_map, np.resize(cell.bias, linear_map.outputs) if biased else None)
    assert_same_part(PackedAffine(affine).affine, affine)


def test_every_float16_weight_is_read_exactly(isa):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    found = PackedAffine(Affine(LinearMap.of(values[:, None]))).run(np.ones(1, np.float32))
    np.testing.assert_array_equal(found, values.astype(np.float32))


@pytest.mark.parametrize("rows", [1, 5, 19])
@pytest.mark.parametrize("inputs", [2, 7, 64, 259, 1040, INT8_MAX_INPUTS])
def test_integer_sums_are_exact_at_the_extremes(isa, rng, inputs, rows):
    """With scales of one, an output is its integer sum: exact below 2**24, and rounded once beyond."""
    index = np.arange(inputs)
    patterns = [np.ones(inputs), (-1) ** index, (-1) ** (index // 2), rng.choice([-1, 1], inputs)]
    extremes = 127 * np.stack(patterns + [-pattern for pattern in patterns]).astype(np.int64)
    x = extremes[np.arange(rows) % len(extremes)]
    paired = np.abs(extremes + extremes[:, np.minimum(index ^ 1, inputs - 1)]) > 0
    weights = np.concatenate(
        [np.where(paired, np.sign(extremes) * np.where(index % 2, *pair), extremes) for pair in ((64, 64), (1, 127))]
    )
    factor = Dense(weights.astype(np.int8), np.ones(len(weights), np.float32))
    found = PackedAffine(Affine(LinearMap((factor,)))).run(x.astype(np.float32))
    np.testing.assert_array_equal(found, (x @ weights.T).astype(np.float32))


def test_activations_round_with_ties_to_even(isa):
    x = np.append(np.arange(-126.5, 127), 127).astype(np.float32)
    identity = Dense(np.eye(len(x), dtype=np.int8), np.ones(len(x), np.float32))
    np.testing.assert_array_equal(PackedAffine(Affine(LinearMap((identity,)))).run(x), np.rint(x))


@pytest.mark.parametrize("size", [0, 1e-42, 1e-35, 1e-20, 1e20, 1e35])
def test_int8_takes_rows_of_any_size(isa, rng, size):
    affine, x = Affine(random_map(rng, 20, 37, "int8")), normal(rng, 3, 37) * np.float32(size)
    expected = reference.apply_affine(affine, x)
    np.testing.assert_allclose(PackedAffine(affine).run(x), expected, atol=1e-5 * size + 1e-33)


@settings(max_examples=25)
@given(networks(directions=(FORWARD,)), BATCHES, st.lists(st.integers(0, 5), min_size=1, max_size=4), SEEDS)
def test_a_stream_in_any_chunks_gives_the_bits_of_one_call(isa, network, batch, chunks, seed):
    rng = np.random.default_rng(seed)
    x, state = normal(rng, sum(chunks), batch, network.inputs), random_state(rng, network, batch)
    packed = PackedNetwork(network)
    stream = packed.stream(state)
    blocks = np.split(x, np.cumsum(chunks)[:-1])
    y = np.concatenate([stream.step(block[0])[None] if len(block) == 1 else stream.run(block) for block in blocks])
    assert_same((y, stream.state), packed.run(x, state))
