"""An output layer with a preview: the right outputs are exact, and the others are the preview's."""

import pickle
from unittest import mock

import numpy as np
import pytest
from engine_cases import MIXES, RANKS, SEEDS, TOLERANCE, WIDTHS, around
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import assert_same_part, normal, random_map

from leanlstm.core import Affine, LinearMap, Preview, Units, reference
from leanlstm.runtime import PackedAffine, cores


@settings(max_examples=50)
@given(WIDTHS, WIDTHS | around(256, 512, 2048), around(6, 96), around(8, 128), MIXES, RANKS, st.booleans(), SEEDS)
def test_the_largest_are_computed_again(isa, inputs, outputs, rows, exact, precision, rank, biased, seed):
    rng = np.random.default_rng(seed)
    cheap, bias = random_map(rng, outputs, inputs, precision, rank), normal(rng, outputs) if biased else None
    affine = Affine(random_map(rng, outputs, inputs), bias, Preview(cheap, min(exact, outputs)))
    x, packed = normal(rng, rows, inputs), PackedAffine(affine)
    found, rough = packed.run(x), PackedAffine(Affine(cheap, bias)).run(x)
    chosen = np.argsort(-rough, kind="stable").argsort() < exact
    np.testing.assert_array_equal(found[~chosen], rough[~chosen])
    expected = reference.apply_affine(Affine(affine.map, bias), x)
    np.testing.assert_allclose(found[chosen], expected[chosen], rtol=TOLERANCE, atol=TOLERANCE)

    np.testing.assert_array_equal(packed.run(x[-1]), found[-1])
    with mock.patch.object(cores, "usable_cores", return_value=3):
        shared = PackedAffine(affine, threads=3)
    shared._native.parallel_rows = 1
    np.testing.assert_array_equal(shared.run(x), found)
    assert_same_part(pickle.loads(pickle.dumps(packed)).affine, affine)


ROWS = {
    "equal": np.zeros(1001),
    "few values": np.arange(1001) * 7 % 5 - 2,
    "rising": np.arange(1001),
    "falling": -np.arange(1001),
    "all magnitudes": (-1.19) ** np.arange(-500, 501),
}


@pytest.mark.parametrize("exact", [1, 17, 300, 1001])
@pytest.mark.parametrize("kind", ROWS)
def test_ties_and_awkward_orders(isa, kind, exact):
    rough = ROWS[kind].astype(np.float32)[:, None]
    affine = Affine(LinearMap.of(np.full_like(rough, 0.3)), None, Preview(LinearMap.of(rough), exact))
    x = np.array([[1], [-1]], np.float32)
    np.testing.assert_allclose(PackedAffine(affine).run(x), reference.apply_affine(affine, x), atol=1e-37)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("outputs", [9, 512, 700])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(isa, rng, precision, outputs):
    preview = Preview(random_map(rng, outputs, 20, precision), 8)
    packed, x = PackedAffine(Affine(random_map(rng, outputs, 20), None, preview)), normal(rng, 3, 20)
    x[0, 3], x[1, :2] = np.nan, np.inf
    y = packed.run(x)
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[1]).any()
    np.testing.assert_array_equal(y[2], packed.run(x[2]))


@pytest.mark.parametrize("exact", [None, 3])
def test_a_layer_that_reads_some_units_ignores_the_others(isa, rng, exact):
    units = Units(np.array([1, 2, 7, 8, 30], np.int32), 33)
    preview = exact and Preview(random_map(rng, 40, 5, rank=2), exact)
    affine, x = (
        Affine(random_map(rng, 40, 5), normal(rng, 40), preview, units),
        np.full((2, 70, 33), np.nan, np.float32),
    )
    x[..., units.places] = normal(rng, 2, 70, 5)
    packed = pickle.loads(pickle.dumps(PackedAffine(affine)))
    np.testing.assert_allclose(packed.run(x), reference.apply_affine(affine, x), atol=1e-5, equal_nan=False)
