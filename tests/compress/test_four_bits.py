"""Rounding to int4, and to the two planes of dynamic precision."""

import numpy as np
import pytest
from random_networks import normal, random_network

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress.quantise import quantise
from leanlstm.core import Affine, Dense, Dynamic, LinearMap, reference
from leanlstm.runtime import PackedAffine


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_a_quiet_group_gets_a_finer_step(rng):
    matrix = normal(rng, 64, 96)
    matrix[:, 32:64] /= 6
    rounded = quantise(Dense(matrix), "int4").matrix()
    assert error(rounded, matrix) < 0.1
    assert error(rounded[:, 32:64], matrix[:, 32:64]) < 0.12


def test_compensation_lowers_the_error_on_correlated_inputs(rng):
    x, factor = normal(rng, 1000, 16) @ normal(rng, 16, 70), Dense(normal(rng, 40, 70))
    plain, aware = (
        error(x @ quantise(factor, "int4", gram).matrix().T, x @ factor.values.T) for gram in (None, x.T @ x)
    )
    assert aware < 0.5 * plain


@pytest.mark.parametrize(("level", "step"), [(-8, 15), (-8, -15), (7, 15)])
def test_the_largest_sums_do_not_saturate(isa, level, step):
    factor = Dense(
        np.full((70, 4096), level * step, np.int8), np.ones(70, np.float32), steps=np.full((70, 128), step, np.int8)
    )
    affine, x = Affine(LinearMap((factor,))), np.array([[1.0], [-1.0], [1.0]], np.float32).repeat(4096, axis=1)
    for rows in (x, x[:1]):
        np.testing.assert_allclose(PackedAffine(affine).run(rows), reference.apply_affine(affine, rows), rtol=1e-6)


def test_engine_and_file_take_at_most_60_percent_of_int8s_bytes(rng, tmp_path):
    network, sizes = random_network(rng, 256, 256, 1), []
    for precision in ("int8", "int4"):
        leanlstm.save(engine := Engine(network, Recipe(precision)), path := tmp_path / "engine.safetensors")
        sizes.append(np.array([engine.nbytes, path.stat().st_size]))
    assert (sizes[1] / sizes[0] <= 0.6).all()


@pytest.mark.parametrize(
    ("value", "step", "message"),
    [(3, 2, "its step times a level"), (16, 2, "from -8 to 7"), (0, 0, "not be zero"), (16, 16, "within ±15")],
)
def test_weights_that_int4_cannot_hold_are_refused(value, step, message):
    with pytest.raises(ValueError, match=message):
        Dense(np.full((1, 1), value, np.int8), np.ones(1, np.float32), steps=np.full((1, 1), step, np.int8))


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_base_plane_is_int4_itself_and_the_residual_helps_every_row(rng, calibrated):
    x, factor = normal(rng, 1000, 50) @ normal(rng, 50, 70), Dense(normal(rng, 40, 70))
    four, both = (quantise(factor, each, x.T @ x if calibrated else None) for each in ("int4", "dynamic"))
    np.testing.assert_array_equal(both.planes()[0].matrix(), four.matrix())
    coarse, fine = (np.linalg.norm(x @ (each.matrix() - factor.values).T, axis=0) for each in (four, both))
    assert (fine < coarse / 2).all()


def test_the_first_releases_planes_add_up_and_the_upper_one_is_rounded():
    factor = Dynamic(np.arange(-127, 120, dtype=np.int8)[None], np.ones(1, np.float32))
    upper, lower = (plane.matrix() for plane in factor.planes())
    np.testing.assert_array_equal(upper + lower, factor.values)
    assert np.abs(lower).max() == 8
