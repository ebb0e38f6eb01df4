"""Faults of arithmetic that other LSTM software has had, each with the right behaviour."""

from dataclasses import replace

import numpy as np
import pytest
from random_networks import (
    BOTH,
    FORWARD,
    assert_close,
    assert_same,
    flat,
    normal,
    random_map,
    random_network,
    random_state,
    rows_of,
)

from leanlstm import Engine, Recipe
from leanlstm.core import PRECISIONS, Affine, Cell, LinearMap, Network, reference
from leanlstm.runtime import PackedAffine

every_precision = pytest.mark.parametrize("precision", PRECISIONS)
LARGEST = float(np.finfo(np.float32).max)


@every_precision
def test_a_loud_row_does_not_change_the_others(isa, rng, precision):
    engine, x = Engine(random_network(rng, precision=precision, directions=BOTH)), normal(rng, 8, 7, 5)
    loud, others = x.copy(), np.arange(7) != 2
    loud[:, 2] *= 100
    assert_same(rows_of(engine.run(loud), others), rows_of(engine.run(x), others))


@every_precision
@pytest.mark.parametrize("place", ["x", "h", "c"])
@pytest.mark.parametrize("column", [0, 15, 18])
def test_a_nan_shows_in_its_row_and_in_no_other(isa, rng, precision, place, column):
    network = random_network(rng, 19, 19, precision=precision, ranks=(None, 6))
    engine, x, (h, c) = Engine(network), normal(rng, 4, 7, 19), random_state(rng, network, 7)
    clean, others = engine.run(x, (h, c)), np.arange(7) != 2
    {"x": x, "h": h, "c": c}[place][0, 2, column] = np.nan
    found = engine.run(x, (h, c))
    assert all(np.isnan(array).all() for array in flat(rows_of(found, 2)))
    assert_same(rows_of(found, others), rows_of(clean, others))


@every_precision
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_standalone_map_never_makes_a_finite_answer_of_what_is_not(isa, rng, precision, value):
    packed, x = PackedAffine(Affine(random_map(rng, 21, 37, precision))), normal(rng, 38, 37)
    x[np.arange(37), np.arange(37)] = value
    y = packed.run(x)
    assert not np.isfinite(y[:37]).any()
    np.testing.assert_array_equal(y[37], packed.run(x[37]))


def test_activations_hold_for_every_finite_value(isa):
    """The input map is the identity, so each gate gets its value directly."""
    sizes = np.array([0, 1e-30, 1e-4, 0.3, 1, 3, 8, 17, 44, 88, 89, 104, 200, 1e4, 1e19, 1e30, LARGEST])
    values = np.concatenate([sizes, -sizes, np.linspace(-20, 20, 401)]).astype(np.float32)
    gates, c = (np.random.default_rng(seed).choice(values, (1, 40_000, width)) for seed, width in enumerate([4, 1]))
    zeros = np.zeros(4, np.float32)
    network = Network(((Cell(LinearMap.of(np.eye(4, dtype=np.float32)), LinearMap.of(zeros[:, None]), zeros),),))
    state = np.zeros_like(c), c.clip(-20, 20)
    assert_close(Engine(network).run(gates, state), reference.run(network, gates, state))
    y, (_, far) = Engine(network).run(gates, (np.zeros_like(c), c))
    assert np.isfinite(far).all()
    assert (np.abs(y) <= 1 + 1e-6).all()


@every_precision
def test_a_cell_that_never_forgets_counts_for_thousands_of_steps(isa, rng, precision):
    ((cell,),) = random_network(rng, layers=1, precision=precision).layers
    signs = np.where(np.arange(19) % 2, 1, -1)
    bias = np.concatenate([np.full(19, 30), np.full(19, 30), 30 * signs, np.full(19, 30)]).astype(np.float32)
    y, (_, c) = Engine(Network(((replace(cell, bias=bias),),))).run(normal(rng, 5000, 1, 5))
    np.testing.assert_allclose(c[0, 0], 5000 * signs, rtol=1e-3)
    np.testing.assert_allclose(y[-1, 0], signs, atol=1e-6)


@pytest.mark.parametrize(("precision", "budget"), [("float32", 1e-5), ("float16", 1e-3), ("int8", 2e-2)])
def test_a_long_stream_ignores_chunking_and_does_not_drift(rng, precision, budget):
    network, x = random_network(rng, 8, 32, 1), normal(rng, 10_000, 1, 8)
    engine = Engine(network, Recipe(precision=precision))
    stream = engine.stream()
    y = np.concatenate([stream.run(block) for block in np.split(x, np.sort(rng.integers(0, len(x), 200)))])
    assert_same((y, stream.state), engine.run(x))
    expected = reference.run(network, x)[0][-200:]
    assert np.linalg.norm(y[-200:] - expected) <= budget * np.linalg.norm(expected)


@every_precision
@pytest.mark.parametrize("directions", [FORWARD, BOTH])
def test_a_row_has_the_same_bits_at_any_batch_on_any_threads(isa, rng, precision, directions):
    network = random_network(rng, 40, 200, 1, precision=precision, directions=directions)
    x = normal(rng, 6, 64, 40)
    one, two = Engine(network), Engine(network, threads=2)
    for engine in (one, two):
        batch = engine.run(x)
        for row in (0, 37, 63):
            assert_same(rows_of(batch, [row]), one.run(x[:, [row]]))
            assert_same(rows_of(batch, [row]), two.run(x[:, [row]]))


def test_a_call_leaves_the_callers_floating_point_mode(isa, rng):
    Engine(random_network(rng)).run(normal(rng, 3, 1, 5))
    assert (np.float32([1e-38]) / np.float32(4)).view(np.uint32) != 0
