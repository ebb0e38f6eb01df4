from functools import partial

import numpy as np
import pytest

from leanlstm import Engine, Recipe
from leanlstm.compress.cp import fit_cp
from leanlstm.compress.svd import Spectrum
from leanlstm.core import Cell, LinearMap, Network, maps_of


def relative(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def of_rank(rng, outputs, inputs, rank):
    product = rng.standard_normal((outputs, rank)) @ rng.standard_normal((rank, inputs))
    return (product / np.sqrt(rank * inputs)).astype(np.float32)


def network_of_rank(rng, units, rank):
    maps = [LinearMap.of(of_rank(rng, 4 * units, units, rank)) for _ in range(2)]
    return Network(((Cell(*maps, np.zeros(4 * units, np.float32)),),))


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
def test_plain_truncation_is_the_best_that_there_is(rng, shape):
    matrix = rng.standard_normal(shape, np.float32)
    values, spectrum = np.linalg.svd(matrix, compute_uv=False), Spectrum(matrix)
    least = np.linalg.norm(values[7:]) / np.linalg.norm(values)
    assert relative(spectrum.truncated(7).dense(), matrix) == pytest.approx(least, rel=1e-4)
    assert spectrum.values == pytest.approx(values, rel=1e-5)


@pytest.mark.parametrize(
    "fit", [partial(fit_cp, gates=4), lambda matrix, rank, gram: Spectrum(matrix, gram).truncated(rank)]
)
def test_knowing_the_inputs_lowers_the_error_on_new_ones(rng, fit):
    matrix, sizes = rng.standard_normal((32, 40), np.float32), np.geomspace(1, 1e-4, 40)
    seen, new = rng.standard_normal((2, 500, 40)) * sizes
    plain, aware = (relative(new @ fit(matrix, 12, g).dense().T, new @ matrix.T) for g in (None, seen.T @ seen / 500))
    assert aware < 0.75 * plain


def test_important_outputs_are_kept_best(rng):
    matrix, importance = rng.standard_normal((64, 32), np.float32), np.repeat([100.0, 1], [4, 60])
    found = Spectrum(matrix, None, importance).truncated(8).dense()
    assert relative(found[:4], matrix[:4]) < 0.1 * relative(found[4:], matrix[4:])


@pytest.mark.parametrize("important", [np.arange(64) < 16, np.arange(64) % 16 < 2], ids=["a gate", "two units"])
def test_cp_keeps_important_outputs_best(rng, important):
    matrix = rng.standard_normal((64, 32), np.float32)
    found = fit_cp(matrix, 16, None, np.where(important, 100.0, 1), gates=4).dense()
    assert relative(found[important], matrix[important]) < 0.4 * relative(found[~important], matrix[~important])


def test_cp_finds_a_matrix_that_has_its_form(rng):
    gates, rows, columns = (rng.standard_normal((count, 6)) for count in (4, 30, 20))
    matrix = np.einsum("gr,jr,kr->gjk", gates, rows, columns).reshape(120, 20).astype(np.float32)
    found = fit_cp(matrix, 8, gates=4)
    assert relative(found.dense(), matrix) < 0.01
    assert found.nbytes == 4 * 8 * (4 + 30 + 20)
    # Uneven weights make a local minimum likelier, and spare components a way out of it.
    assert relative(fit_cp(matrix, 12, None, np.geomspace(1, 20, 120), gates=4).dense(), matrix) < 0.01


@pytest.mark.parametrize("decomposition", ["svd", "cp"])
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_a_matrix_of_zeros_stays_one(decomposition, precision):
    zeros = LinearMap.of(np.zeros((64, 16), np.float32))
    network = Network(((Cell(zeros, zeros, np.ones(64, np.float32)),),))
    for found in maps_of(Engine(network, Recipe(precision, 4, decomposition)).network).values():
        assert found.rank == 4
        assert not found.dense().any()


def test_weights_that_really_have_the_rank_lose_only_the_error_of_int8(rng):
    network, x = network_of_rank(rng, 300, 75), rng.standard_normal((35, 1, 300), np.float32)
    exact, _ = Engine(network).run(x)
    recipes = Recipe(rank=75), Recipe("int8"), Recipe("int8", 75)
    factored, rounded, both = (relative(Engine(network, recipe).run(x)[0], exact) for recipe in recipes)
    assert factored < 1e-5
    assert both < 1.6 * rounded  # two factors are rounded in place of one


def test_a_rank_that_shrinks_nothing_is_refused_with_the_highest_that_does(rng):
    with pytest.raises(ValueError, match="the highest rank that does is 15"):
        Engine(network_of_rank(rng, 20, 20), Recipe(rank=16))
