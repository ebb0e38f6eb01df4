import numpy as np
import pytest
from random_networks import BOTH, assert_same_map, normal, random_map, random_network

from leanlstm.compress import rewrite_map, rewrite_part
from leanlstm.core import Affine, LinearMap, Recipe, maps_of
from leanlstm.core.maps.factors import pair_sums

INT8 = Recipe(precision="int8")


def gram_of(x):
    return x.T.astype(np.float64) @ x / len(x)


def error_on(x, changed, original):
    return np.linalg.norm(x @ (changed.dense() - original.dense()).T) / np.linalg.norm(x @ original.dense().T)


def test_int8_rounds_each_row_to_nearest_on_its_own_scale(rng):
    weights = normal(rng, 5, 40) * np.float32([[1e-20], [1e-3], [1], [1e3], [1e20]])
    (factor,) = rewrite_map(LinearMap.of(weights), INT8).factors
    assert ((np.abs(factor.values).max(axis=1) == 127) | (pair_sums(factor.values).max(axis=1) == 128)).all()
    assert (np.abs(factor.matrix() - weights) <= 0.5001 * factor.scales[:, None]).all()


def test_rounding_what_was_rounded_gives_the_same_levels(rng):
    weights = np.concatenate([normal(rng, 2000, 9), np.float32([[63.5, 64.5, *[0] * 7], [-63.5, -64.5, *[0] * 7]])])
    once = rewrite_map(LinearMap.of(weights), INT8)
    twice = rewrite_map(LinearMap.of(once.dense()), INT8)
    np.testing.assert_array_equal(twice.factors[0].values, once.factors[0].values)


@pytest.mark.parametrize("gram", [None, np.eye(3), np.zeros((3, 3))])
def test_zero_and_denormal_rows_stay_next_to_zero(gram):
    weights = np.float32([[0, 0, 0], [1e-44, -1e-44, 0], [1, 2, -127]])
    np.testing.assert_allclose(rewrite_map(LinearMap.of(weights), INT8, gram).dense(), weights, atol=1e-37)


@pytest.mark.parametrize("rank", [None, 48])
@pytest.mark.parametrize("inputs", [60, 200])  # within one block of columns, and across several
def test_compensation_beats_nearest_on_correlated_inputs_that_it_never_saw(rng, inputs, rank):
    x = normal(rng, 2000, 12) @ normal(rng, 12, inputs) + 0.1 * normal(rng, 2000, inputs)
    original = random_map(rng, 64, inputs, rank=rank)
    nearest, compensated = rewrite_map(original, INT8), rewrite_map(original, INT8, gram_of(x[:1000]))
    assert error_on(x[1000:], compensated, original) < 0.6 * error_on(x[1000:], nearest, original)


def test_compensation_is_nearest_when_inputs_are_independent(rng):
    original = random_map(rng, 16, 70)
    assert_same_map(rewrite_map(original, INT8, np.diag(rng.uniform(1, 9, 70))), rewrite_map(original, INT8))


def test_few_samples_and_dead_inputs_do_little_harm(rng):
    original, seen, unseen = random_map(rng, 32, 100), normal(rng, 3, 100), normal(rng, 500, 100)
    seen[:, :20] = 0
    compensated = rewrite_map(original, INT8, gram_of(seen))
    assert error_on(unseen, compensated, original) < 1.5 * error_on(unseen, rewrite_map(original, INT8), original)


@pytest.mark.parametrize(("precision", "bound"), [("float32", 0), ("float16", 1e-3), ("int8", 1e-2)])
def test_a_recipe_reaches_every_factor_and_leaves_the_original(rng, precision, bound):
    network = random_network(rng, directions=BOTH, projection=7, ranks=(None, 6))
    rewritten = maps_of(rewrite_part(network, Recipe(precision=precision)))
    for name, original in maps_of(network).items():
        assert {factor.precision for factor in original.factors} == {"float32"}
        assert [factor.precision for factor in rewritten[name].factors] == [precision] * len(original.factors)
        assert error_on(np.eye(original.inputs), rewritten[name], original) <= bound


def test_a_weight_beyond_float16_is_refused_with_the_maps_name():
    with pytest.raises(ValueError, match=r"head: a weight of 1e\+05 is beyond the range of float16"):
        rewrite_part(Affine(LinearMap.of(np.float32([[1e5]]))), Recipe(precision="float16"), "head")


def test_a_string_is_no_recipe(rng):
    with pytest.raises(TypeError, match="must be a Recipe"):
        rewrite_part(random_network(rng), "int8")
