"""The reference is the oracle for every kernel, so it is itself held against PyTorch and against sums done by hand."""

import numpy as np
import pytest
import torch
from random_networks import BOTH, FORWARD, REVERSE, assert_close, normal, random_map, random_network, random_state

from leanlstm.core import Affine, Dense, reference


def as_torch(network):
    first = network.layers[0][0]
    lstm = torch.nn.LSTM(
        network.inputs,
        first.hidden,
        len(network.layers),
        bidirectional=len(network.layers[0]) == 2,
        proj_size=first.outputs if first.projection else 0,
        dtype=torch.float64,
    )
    prefixes = {"input": "weight_ih", "recurrent": "weight_hh", "projection": "weight_hr"}
    weights = {}
    for name, cell in network.cells():
        weights |= {f"{prefixes[role]}_{name}": linear_map.dense() for role, linear_map in cell.maps().items()}
        weights |= {f"bias_ih_{name}": cell.bias, f"bias_hh_{name}": np.zeros_like(cell.bias)}
    lstm.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return lstm.requires_grad_(False)


def doubles(arrays):
    return tuple(torch.tensor(array, dtype=torch.float64) for array in arrays)


@pytest.mark.parametrize("projection", [None, 7])
@pytest.mark.parametrize("directions", [FORWARD, BOTH])
@pytest.mark.parametrize("lengths", [[6, 6, 6], [2, 6, 3]])
def test_equals_pytorch(rng, directions, projection, lengths):
    network = random_network(rng, directions=directions, projection=projection)
    x, state = normal(rng, 6, 3, 5), random_state(rng, network, 3)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x).double(), lengths, enforce_sorted=False)
    y, (h, c) = as_torch(network)(packed, doubles(state))
    expected = torch.nn.utils.rnn.pad_packed_sequence(y)[0].numpy(), (h.numpy(), c.numpy())
    assert_close(reference.run(network, x, state, np.arange(6)[:, None] < lengths), expected, 1e-12)


def test_a_lone_reverse_cell_is_a_forward_one_on_the_mirrored_input(rng):
    forward, reverse = (random_network(np.random.default_rng(1), directions=way) for way in (FORWARD, REVERSE))
    x = normal(rng, 6, 2, 5)
    y, state = reference.run(forward, x[::-1])
    assert_close(reference.run(reverse, x), (y[::-1], state), 1e-12)


def test_masked_steps_are_as_if_absent(rng):
    network, x = random_network(rng, directions=BOTH), normal(rng, 6, 1, 5)
    live = np.array([False, True, True, False, True, False])
    x[~live] = np.nan
    y, state = reference.run(network, x, mask=live[:, None])
    assert_close((y[live], state), reference.run(network, x[live]), 1e-12)
    assert not y[~live].any()


def test_activations_round_per_row_with_ties_to_even():
    levels, scales = reference.round_activations(np.array([[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [-254, 2, 5, 7]]))
    assert levels.tolist() == [[127, 0, 2, -2], [0, 0, 0, 0], [-127, 1, 2, 4]]
    assert scales[[0, 2], 0].tolist() == [1, 2]


def test_an_int8_factor_scales_its_integer_sums():
    factor = Dense(np.array([[1, -2], [127, -127]], np.int8), np.array([0.5, 2], np.float32))
    assert reference.apply_factor(factor, np.array([254, 20.2])).tolist() == [(127 - 20) * 2 * 0.5, 127 * 117 * 2 * 2]


def test_a_chain_equals_its_dense_equivalent(rng):
    affine, x = Affine(random_map(rng, 9, 7, rank=3), normal(rng, 9)), normal(rng, 4, 7)
    np.testing.assert_allclose(reference.apply_affine(affine, x), x @ affine.map.dense().T + affine.bias, atol=1e-6)
