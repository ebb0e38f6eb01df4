"""The core types refuse what makes no sense, and cannot be changed afterwards."""

from dataclasses import replace

import numpy as np
import pytest
from random_networks import BOTH, normal, random_map, random_network

from leanlstm.core import Affine, Dense, LinearMap, Network, Recipe, State, maps_of, with_maps

ONES, BYTES = np.ones((2, 3), np.float32), np.ones((2, 3), np.int8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ONES.astype(np.float64),), TypeError, "not float64"),
        (([[1.0]],), TypeError, "not list"),
        ((ONES[0],), ValueError, "2 dimension"),
        ((ONES[:0],), ValueError, "not be empty"),
        ((ONES * np.nan,), ValueError, "NaN"),
        ((ONES * np.inf,), ValueError, "infinity"),
        ((BYTES,), ValueError, "need scales"),
        ((ONES, ONES[:, 0]), ValueError, "take none"),
        ((BYTES, ONES[0]), ValueError, "as many scales"),
        ((BYTES * -128, ONES[:, 0]), ValueError, "±127"),
        ((BYTES * 65, ONES[:, 0]), ValueError, "sum to within ±128"),
        ((np.ones((2, 131_073), np.int8), ONES[:, 0]), ValueError, "at most 131072"),
    ],
)
def test_bad_weights_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Dense(*arguments)


def test_weights_are_a_frozen_copy():
    source = ONES.copy()
    factor = Dense(source)
    source[:] = 5
    assert (factor.values == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        factor.values[:] = 5


def test_a_chain_counts_its_factors_and_not_its_dense_equivalent(rng):
    chain = random_map(rng, 40, 30, "int8", rank=4)
    assert (chain.inputs, chain.outputs, chain.dense().shape) == (30, 40, (40, 30))
    assert chain.multiply_adds == 4 * 30 + 40 * 4
    assert chain.nbytes == chain.multiply_adds + 4 * (4 + 40)


def test_pieces_that_do_not_fit_are_refused(rng):
    (cell,), (upper,) = random_network(rng).layers
    mistakes = {
        "at least one factor": lambda: LinearMap(()),
        "2 outputs cannot feed one with 3 inputs": lambda: LinearMap((Dense(ONES), Dense(ONES))),
        "cannot take a bias of 3": lambda: Affine(LinearMap.of(ONES), ONES[0]),
        "4 gate": lambda: replace(cell, bias=cell.bias[:-4]),
        "projection reads 3": lambda: replace(cell, projection=LinearMap.of(ONES)),
        "recurrent map reads 5": lambda: replace(cell, recurrent=cell.input),
        "at least one layer": lambda: Network(()),
        "layer 1 reads 5 values, but is given 19": lambda: Network(((upper,), (cell,))),
        "forward cell and then a reverse": lambda: Network(((cell, cell),)),
        "differs in width": lambda: Network(((cell,), random_network(rng, 19, 8).layers[0])),
        "precision must be one of": lambda: Recipe(precision="int3"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_maps_are_exchanged_by_name(rng):
    network = random_network(rng, layers=1, directions=BOTH, projection=3)
    before, new = maps_of(network, "lstm"), random_map(rng, 76, 3)
    roles = ("input", "recurrent", "projection")
    assert list(before) == [f"lstm.{cell}.{role}" for cell in ("l0", "l0_reverse") for role in roles]
    change = {"lstm.l0_reverse.recurrent": new}
    assert maps_of(with_maps(network, change, "lstm"), "lstm") == before | change
    assert maps_of(network, "lstm") == before


def test_states_are_split_joined_and_reset_by_row(rng):
    state = State((normal(rng, 2, 4, 3), normal(rng, 2, 4, 5)))
    joined = State.join([state.take(2), state.take([]), state.take([True, True, False, False])])
    for half, whole, cleared in zip(joined, state, state.reset([1, 3]), strict=True):
        np.testing.assert_array_equal(half, whole[:, [2, 0, 1]])
        np.testing.assert_array_equal(cleared, whole * np.array([1, 0, 1, 0])[:, None])
        assert whole.all()
    with pytest.raises(IndexError, match="4"):
        state.take(4)
    with pytest.raises(ValueError, match="no states"):
        State.join([])
