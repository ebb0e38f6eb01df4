"""int16: its arithmetic, its limits, and its place in files and searches."""

import numpy as np
import pytest
from random_networks import random_network

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress import rewrite_part
from leanlstm.core import Affine, Dense, LinearMap, reference
from leanlstm.runtime import pack


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (70, 251), (40, 5000)])
def test_a_product_is_the_references_and_near_float32(shape, rng, isa):
    exact = Affine(LinearMap.of(rng.normal(size=shape).astype("f")), rng.normal(size=shape[0]).astype("f"))
    rounded, x = rewrite_part(exact, Recipe("int16")), rng.normal(size=(9, shape[1])).astype("f")
    found, wanted = pack(rounded).run(x), reference.apply_affine(exact, x)
    np.testing.assert_allclose(found, reference.apply_affine(rounded, x), 1e-5, 1e-5)
    assert np.linalg.norm(found - wanted) < 2e-3 * np.linalg.norm(wanted)
    np.testing.assert_array_equal(pack(rounded).run(x[4:5]), found[4:5])


def test_the_largest_sum_does_not_overflow(isa):
    affine = rewrite_part(Affine(LinearMap.of(np.ones((3, 999), "f"))), Recipe("int16"))
    np.testing.assert_allclose(
        pack(affine).run(np.outer([1, -1], np.ones(999)).astype("f")), [[999] * 3, [-999] * 3], 1e-3
    )
    with pytest.raises(ValueError, match="must sum to at most"):
        Dense(np.full((1, 33), 32767, np.int16), np.ones(1, "f"))


@pytest.mark.parametrize("rank", [None, 3])
def test_a_network_runs_alike_alone_in_a_batch_and_from_a_file(rank, rng, isa, tmp_path):
    network = rewrite_part(random_network(rng), Recipe("int16", rank))
    leanlstm.save(Engine(network), tmp_path / "fine.safetensors")
    engine, x = leanlstm.load(tmp_path / "fine.safetensors"), rng.normal(size=(6, 3, network.inputs)).astype("f")
    np.testing.assert_allclose(y := engine.run(x)[0], reference.run(network, x)[0], atol=2e-3)
    np.testing.assert_array_equal(engine.run(x[:, :1])[0], y[:, :1])


def test_what_has_no_kernel_is_refused_or_takes_float16(rng):
    with pytest.raises(ValueError, match="int16 precision combines with SVD"):
        Recipe("int16", density=0.5)
    pruned = rewrite_part(Affine(LinearMap.of(rng.normal(size=(64, 64)).astype("f"))), Recipe(density=0.5))
    assert rewrite_part(pruned, Recipe("int16")).map.factors[0].precision == "float16"
