"""Pruning in blocks, from the matrix to the file and the engine."""

import numpy as np
import pytest
from engine_cases import BATCHES, MIXES, SEEDS, WIDTHS, assert_matches_reference, pack_with_any_schedule
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import assert_same, assert_same_part, normal, random_map, random_network, random_state, rounded

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress import prune_map, quantise_map, rewrite_map
from leanlstm.compress.prune import prune, rewire
from leanlstm.core import PRECISIONS, Affine, Cell, Dense, LinearMap, Sparse, maps_of, reference, with_maps
from leanlstm.runtime import PackedAffine, PackedNetwork


def test_the_largest_blocks_stay_and_start_afresh_at_each_gate():
    matrix = np.ones((4 * 20, 6), np.float32)
    matrix[36:40, 4:] = 9  # the second gate's last, ragged block
    matrix[60:76, :4] = 2
    expected = np.where(matrix > 1, matrix, 0)
    np.testing.assert_array_equal(prune(Dense(matrix), 2 / 16, gates=4).values, expected)


def test_with_samples_the_weights_that_stay_take_over(rng):
    x, matrix = normal(rng, 500, 12) @ normal(rng, 12, 64), normal(rng, 32, 64)
    plain, aware = (rewrite_map(LinearMap.of(matrix), Recipe("int8", density=0.5), gram) for gram in (None, x.T @ x))
    errors = [np.linalg.norm(x @ (each.dense() - matrix).T) for each in (plain, aware)]
    assert aware.density == 0.5
    assert errors[1] < 0.1 * errors[0]


def test_blocks_regrow_where_the_gradient_pulls_until_the_end():
    sizes, pulls = np.arange(40.0)[::-1], np.eye(40)[-1] + np.eye(40)[-2]
    assert np.flatnonzero(rewire(sizes, pulls, 20, 0)).tolist() == [*range(18), 38, 39]
    assert np.flatnonzero(rewire(sizes, pulls, 20, 1)).tolist() == list(range(20))


def test_weights_that_are_already_sparse_lose_only_the_rounding(rng):
    sparse = rounded(rng, random_network(rng, 70, 90), "float32", (0.1,))
    whole = with_maps(sparse, {k: LinearMap.of(m.dense()) for k, m in maps_of(sparse).items()})
    x = normal(rng, 5, 3, 70)
    assert_same(Engine(whole, Recipe("int8", density=0.1)).run(x), Engine(sparse, Recipe("int8")).run(x))
    np.testing.assert_allclose(
        Engine(whole, Recipe("int8", density=0.1)).run(x)[0], Engine(whole, Recipe("int8")).run(x)[0], atol=1e-5
    )


def test_the_file_and_the_engine_shrink_with_the_density(rng, tmp_path):
    network, sizes = random_network(rng, 512, 512, 1), []
    for density in (1, 0.1):
        engine = Engine(network, Recipe("int8", density=density))
        leanlstm.save(engine, path := tmp_path / "engine.safetensors")
        assert_same_part(leanlstm.load(path).network, engine.network)
        sizes.append(np.array([path.stat().st_size, engine.nbytes]))
    assert (sizes[0] / sizes[1] > 8).all()


@pytest.mark.parametrize("density", [0, -0.1, 1.01, 10, float("nan"), True, "0.5"])
def test_a_density_that_is_no_share_is_refused(density):
    with pytest.raises(ValueError, match="density is the share kept"):
        Recipe(density=density)


def test_a_factor_laid_out_for_gates_is_refused_elsewhere_and_the_reverse():
    values, bias = np.ones((8, 2), np.float32), np.zeros(8, np.float32)
    with pytest.raises(ValueError, match="puts out no gates"):
        Affine(LinearMap((Sparse(values, gates=4),)))
    with pytest.raises(ValueError, match="the input map puts out the gates"):
        Cell(LinearMap((Sparse(values),)), LinearMap.of(values), bias)


@settings(max_examples=40)
@given(WIDTHS, WIDTHS, BATCHES, MIXES, st.sampled_from([0.001, 0.3, 0.9]), st.data())
def test_sparse_cells_against_the_reference_whatever_the_batch_and_threads(
    isa, inputs, hidden, batch, precision, density, data
):
    rng = np.random.default_rng(data.draw(SEEDS))
    network = rounded(rng, random_network(rng, inputs, hidden, 1), precision, (density,))
    x, (h, c) = normal(rng, 3, batch, inputs), random_state(rng, network, batch)
    packed = PackedNetwork(network)
    found = packed.run(x, (h, c))
    assert_matches_reference(found, network, x, (h, c))
    assert_same_part(packed.network, network)
    assert_same(pack_with_any_schedule(network, 3, data).run(x, (h, c)), found)
    np.testing.assert_array_equal(packed.run(x[:, :1], (h[:, :1], c[:, :1]))[0], found[0][:, :1])


@settings(max_examples=40)
@given(WIDTHS, WIDTHS, BATCHES, st.sampled_from(PRECISIONS), SEEDS)
def test_sparse_linear_layers_read_nothing_beyond_their_input(isa, inputs, outputs, rows, precision, seed):
    rng = np.random.default_rng(seed)
    sparse = quantise_map(prune_map(random_map(rng, outputs, inputs), 0.5, gates=0), precision)
    affine, room = Affine(sparse, normal(rng, outputs)), np.full((rows, inputs + 3), np.nan, np.float32)
    room[:, :inputs] = x = normal(rng, rows, inputs)
    np.testing.assert_allclose(PackedAffine(affine).run(room[:, :inputs]), reference.apply_affine(affine, x), atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_matrix_of_zeros_keeps_no_block_and_still_runs(rng, precision, tmp_path):
    old = random_network(rng, 5, 19, 1)
    network = with_maps(old, {"l0.recurrent": LinearMap.of(np.zeros((76, 19), np.float32))})
    leanlstm.save(Engine(network, Recipe(precision, density=0.5)), tmp_path / "zeros.safetensors")
    engine, x = leanlstm.load(tmp_path / "zeros.safetensors"), normal(rng, 3, 2, 5)
    assert engine.network.layers[0][0].recurrent.density == 0
    assert_matches_reference(engine.run(x), engine.network, x)
