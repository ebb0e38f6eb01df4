"""A rank for each band of an output layer."""

import numpy as np
import pytest

from leanlstm.compress import quantise_map
from leanlstm.compress.bands import fit_bands
from leanlstm.compress.svd import Spectrum
from leanlstm.core import Affine, Banded, Dense, LinearMap, Plan, reference
from leanlstm.core.files import Archive, read_archive, write_archive
from leanlstm.core.plan import Choice
from leanlstm.runtime import PackedAffine


@pytest.fixture
def layer(rng):
    """Its matrix, and how likely each output is."""
    return rng.standard_normal((203, 30), np.float32), rng.permutation(1 / np.arange(1, 204) ** 1.5)


def test_frequent_outputs_stay_exact_and_the_whole_beats_one_rank(layer, rng):
    (matrix, likely), x = layer, rng.standard_normal((500, 30)) * np.linspace(0.2, 2, 30)
    banded = fit_bands(matrix, 4, [(20, 30), (40, 13)], x.T @ x / 500, likely)
    frequent = np.argsort(-likely)[:20]
    np.testing.assert_allclose(banded.dense()[frequent], matrix[frequent], atol=1e-4)
    plain = Spectrum(matrix, x.T @ x / 500, likely).truncated(12)
    errors = [np.square(x @ (each.dense() - matrix).T).mean(0) @ likely for each in (banded, plain)]
    assert banded.multiply_adds < plain.multiply_adds
    assert errors[0] < errors[1]


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("rows", [1, 7, 200])
def test_the_engine_gives_every_output_in_its_place(layer, precision, rows, rng, isa, tmp_path):
    banded = quantise_map(fit_bands(layer[0], 5, [(19, 30), (41, 14)], None, layer[1]), precision, np.eye(30))
    affine, x = Affine(banded, rng.standard_normal(203, np.float32)), rng.standard_normal((rows, 30), np.float32)
    write_archive(Archive({"": affine}), tmp_path / "layer")
    packed = PackedAffine(read_archive(tmp_path / "layer").parts[""], threads=2)
    wrong = abs(packed.run(x) - reference.apply_affine(affine, x)).max(axis=1) > 1e-4
    assert wrong.sum() <= rows // 50  # a last bit may round an activation to the next level
    np.testing.assert_array_equal(packed.affine.map.dense(), banded.dense())
    np.testing.assert_array_equal(packed.affine.map.banded.ranks, banded.banded.ranks)


def in_bands(ranks, rng):
    width = ranks.max()
    values = rng.standard_normal((len(ranks), width), np.float32) * (np.arange(width) < ranks[:, None])
    return LinearMap((Dense(rng.standard_normal((width, 9), np.float32)), Banded(values, ranks=ranks.astype(np.int32))))


@pytest.mark.parametrize(("outputs", "bands"), [(2, 2), (17, 16), (333, 16), (16_384, 3), (33_001, 5)])
@pytest.mark.parametrize("order", ["shuffled", "rising", "falling"])
def test_bands_may_lie_anywhere_among_the_outputs(outputs, bands, order, rng, isa):
    ranks = np.sort(np.arange(outputs) % bands + 1)
    ranks = {"shuffled": rng.permutation(ranks), "rising": ranks, "falling": ranks[::-1]}[order]
    affine, x = Affine(in_bands(ranks, rng), rng.standard_normal(outputs, np.float32)), rng.random((8, 9), np.float32)
    packed = PackedAffine(affine)
    np.testing.assert_allclose(packed.run(x), reference.apply_affine(affine, x), atol=1e-4)
    np.testing.assert_array_equal(packed.affine.map.banded.values, affine.map.banded.values)


def test_more_than_sixteen_bands_are_refused(rng):
    with pytest.raises(ValueError, match="at most 16 bands"):
        in_bands(np.arange(1, 18), rng)
    with pytest.raises(ValueError, match="at most 16 bands"):
        Choice(rank=1, bands=tuple((1, rank) for rank in range(17, 1, -1)))


def test_weights_beyond_a_rank_are_refused():
    with pytest.raises(ValueError, match="beyond the rank"):
        Banded(np.ones((2, 3), np.float32), ranks=np.int32([3, 1]))


def test_a_plan_holds_bands():
    plan = Plan({"head": Choice("int8", 8, bands=((100, 64), (200, 16)))})
    assert Plan.from_json(plan.to_json()).maps == plan.maps
    for bands, message in {
        ((100, 8),): "above the matrix's own",
        (100, 64): "pairs of a count",
        ((0, 64),): "pairs",
    }.items():
        with pytest.raises(ValueError, match=message):
            Choice(rank=8, bands=bands)
