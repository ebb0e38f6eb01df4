"""Fast activations, and the loop of a narrow layer."""

from dataclasses import replace

import numpy as np
import pytest
from random_networks import random_network

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import Activation, Cell, LinearMap, Network, Variant, reference
from leanlstm.core.cells import KINDS
from leanlstm.machine.shapes import Shape

FAST = Recipe(activations="fast")


def network_of(rng, kind, units, layers=1):
    return Shape(5, units, layers, 1, 1).random_network(rng, KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_they_err_by_about_a_ten_thousandth(kind, rng, isa):
    network, x = network_of(rng, kind, 37), rng.standard_normal((9, 3, 5), np.float32) * np.float32([[1], [6], [1e4]])
    x[:, 2] /= 1e3 if kind == "rnn_relu" else 1
    exact, fast = reference.run(network, x)[0], Engine(network, FAST).run(x)[0]
    assert abs(fast - exact)[:, :2].max() < 4e-4
    assert abs(fast - exact)[:, 2].max() < 3e-3  # where float32 itself cancels
    assert kind == "rnn_relu" or abs(fast - exact)[:, :2].max() > 1e-5


@pytest.mark.parametrize("kind", ["lstm", "gru", "gru_reset_first"])
@pytest.mark.parametrize("bias", [7, 10, 14, 30, 1e30])
def test_a_gate_near_one_keeps_its_memory(kind, bias, isa):
    gates = {"lstm": [-30, bias, 0, 30]}.get(kind, [0, bias, 0])
    zeros = LinearMap.of(np.zeros((len(gates), 1), np.float32))
    own_bias = np.zeros(1, np.float32) if kind == "gru" else None
    network = Network(((Cell(zeros, zeros, np.float32(gates), kind=KINDS[kind], recurrent_bias=own_bias),),))
    state = [np.full((1, 1, 1), 0.75, np.float32)] * len(network.kind.state)
    _, last = Engine(network, FAST).run(np.zeros((5000, 1, 1), np.float32), state)
    assert last.arrays[-1].item() == pytest.approx(0.75 * (1 + np.exp(-bias)) ** -5000, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_shows_and_infinity_saturates(kind, rng, isa):
    x = np.zeros((1, 2, 5), np.float32)
    x[0, :, 0] = np.nan, np.inf
    network = network_of(rng, kind, 9)
    found, exact = (Engine(network, recipe).run(x)[0] for recipe in (FAST, None))
    assert np.isnan(found[0, 0]).all()
    np.testing.assert_allclose(found, exact, atol=2e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe("float16"), Recipe("int8"), FAST, Recipe("int8", activations="fast")], ids=str
)
def test_a_lone_row_gets_the_bits_that_it_has_in_a_batch(kind, recipe, rng, isa):
    for units in (1, 7, 16, 20, 24, 32, 40, 47, 64, 65, 128):
        network = network_of(rng, kind, units)
        (cell,) = network.layers[0]
        engine = Engine(Network(((cell, replace(cell, reverse=True)),)), recipe)
        x = rng.standard_normal((7, 2, 5), np.float32)
        (y, state), (lone, own) = engine.run(x), engine.run(x[:, 1:])
        np.testing.assert_equal([lone, *own.arrays], [each[:, 1:] for each in (y, *state.arrays)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("other", [{}, {"precision": "int8"}, {"fast_activations": True}])
def test_directions_that_take_turns_get_the_bits_that_each_has_alone(kind, other, rng, isa):
    """Over several chunks of steps, and also where the two are not stored alike."""
    for units in (7, 16, 24):
        (one,), (two,) = (
            random_network(rng, 5, units, 1, kind=KINDS[kind], precision=precision).layers[0]
            for precision in ("float32", other.get("precision", "float32"))
        )
        cells = one, replace(two, reverse=True, fast_activations="fast_activations" in other)
        x = rng.standard_normal((2500, 1, 5), np.float32)
        y, state = Engine(Network((cells,))).run(x)
        ys, states = zip(*(Engine(Network(((cell,),))).run(x) for cell in cells), strict=True)
        np.testing.assert_array_equal(y, np.concatenate(ys, -1))
        np.testing.assert_array_equal(state.arrays, np.concatenate([each.arrays for each in states], 1))


def test_they_are_saved_and_go_only_with_their_recipe(rng, tmp_path):
    network, x = network_of(rng, "lstm", 8, 2), rng.standard_normal((4, 1, 5), np.float32)
    leanlstm.save(fast := Engine(network, FAST), tmp_path / "fast")
    np.testing.assert_array_equal(leanlstm.load(tmp_path / "fast").run(x)[0], fast.run(x)[0])
    np.testing.assert_array_equal(Engine(fast, Recipe()).run(x)[0], Engine(network).run(x)[0])
    assert str(Recipe("int8", activations="fast")) == "int8, fast activations"
    with pytest.raises(ValueError, match="activations must be one of exact, fast"):
        Recipe(activations="quick")


def test_a_variant_keeps_its_own(rng):
    (cell,) = network_of(rng, "rnn_tanh", 4).layers[0]
    network = Network(((replace(cell, variant=Variant((Activation("softsign"),))),),))
    assert not Engine(network, FAST).network.layers[0][0].fast_activations
