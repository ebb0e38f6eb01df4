"""H-LSTM: the trainable layer, the engine and the file."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import reference
from leanlstm.nn import LSTM

OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"bias": False},
    {"proj_size": 5},
    {"rank": 3},
]


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def test_each_gate_is_a_network_of_its_own():
    layer, x, h, c = LSTM(6, 9, gate_hidden=7), torch.randn(1, 2, 6), torch.randn(1, 2, 9), torch.randn(1, 2, 9)
    hidden = (x @ layer.weight_ih_l0.T + h @ layer.weight_hh_l0.T + layer.bias_ih_l0 + layer.bias_hh_l0).relu()
    parts = zip(hidden.chunk(4, -1), layer.gate_weight_l0.chunk(4), layer.gate_bias_l0.chunk(4), strict=True)
    i, f, g, o = (own @ weight.T + bias for own, weight, bias in parts)
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    close(layer(x, (h, c))[1], (o.sigmoid() * new_c.tanh(), new_c))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_engine_gives_the_layers_outputs_and_gradients(options):
    layer, x = LSTM(6, 9, gate_hidden=7, **options).eval(), torch.randn(4, 3, 6)
    fast = leanlstm.accelerate(layer)
    assert leanlstm.inspect(fast).fast
    ragged = pack_sequence([x[0, :2], x[1], x[2, :1]], enforce_sorted=False)
    for each in (x, x[0], ragged):
        state = layer(each)[1]
        (y, end), (expected_y, expected_end) = fast(each, state), layer(each, state)
        close((y.data, end), (expected_y.data, expected_end))
    for model in (fast, layer):
        model(x)[0].square().sum().backward()
    close([p.grad for p in fast.parameters()], [p.grad for p in layer.parameters()], 1e-4)
    engine = Engine(layer)
    np.testing.assert_allclose(engine.run(x.numpy())[0], reference.run(engine.network, x.numpy())[0], atol=1e-5)


@pytest.mark.parametrize("recipe", [Recipe("int8"), Recipe("float16", 4, "cp"), Recipe(density=0.5)], ids=str)
def test_it_takes_recipes_and_comes_back_from_a_file(recipe, tmp_path):
    fast, x = leanlstm.accelerate(LSTM(24, 32, 2, gate_hidden=16).eval(), recipe), torch.randn(4, 3, 24)
    close(fast(x), leanlstm.nn.convert(fast)(x), 0.03)
    leanlstm.save(fast, path := tmp_path / "deep.safetensors")
    close(leanlstm.load(path, like=LSTM(24, 32, 2, gate_hidden=16))(x), fast(x), 0)
    np.testing.assert_array_equal(leanlstm.load(path).run(x.numpy())[0], fast(x)[0].detach())
    with pytest.raises(ValueError, match="layers of the model differ"):
        leanlstm.load(path, like=nn.LSTM(24, 32, 2))


def test_density_counts_the_blocks_that_the_gates_really_have():
    layer, x = LSTM(6, 9, gate_hidden=6).eval(), torch.randn(4, 3, 6)
    close(leanlstm.accelerate(layer, Recipe(density=0.999))(x), layer(x))


def test_copies_and_state_dicts_compute_the_same():
    layer, other, x = LSTM(6, 9, 2, gate_hidden=7), LSTM(6, 9, 2, gate_hidden=7), torch.randn(4, 3, 6)
    fast = leanlstm.accelerate(other)
    for each in (other, fast):
        each.load_state_dict(layer.state_dict())
    for each in (other, fast, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        close(each(x), layer(x))
    assert layer.double()(x.double())[0].dtype is torch.float64


def test_dropout_acts_on_the_hidden_layers_of_a_single_layer():
    layer, x = LSTM(6, 9, dropout=0.5, gate_hidden=7), torch.randn(4, 3, 6)
    fast = leanlstm.accelerate(layer)
    with pytest.warns(UserWarning, match="active dropout"):
        assert not torch.equal(fast(x)[0], fast(x)[0])
    close(fast.eval()(x), layer.eval()(x))


def test_fit_gives_it_factors_and_optimize_searches_it():
    inputs = [torch.randn(5, 4, 16) for _ in range(8)]
    loss = lambda output, target: (output[0] - target).square().mean()  # noqa: E731
    layer = leanlstm.nn.fit(LSTM(16, 16, gate_hidden=32), [(x, x.tanh()) for x in inputs], loss, epochs=2)
    assert "weight_hh_l0_up" in layer.state_dict()
    result = leanlstm.optimize(layer, inputs, max_error=0.05, minutes=0.1)
    assert "l0.gate" in result.plan.maps
    close(result.model(inputs[0])[0], layer(inputs[0])[0], 0.05)


def test_restore_refuses_it():
    with pytest.raises(ValueError, match="'0' is an H-LSTM, which has no stock equivalent"):
        leanlstm.restore(leanlstm.accelerate(nn.Sequential(LSTM(6, 9, gate_hidden=7))))


@pytest.mark.parametrize("width", [0, -1, 2.5, True, "8"])
def test_a_width_that_is_none_is_refused(width):
    with pytest.raises(ValueError, match="gate_hidden must be a whole number"):
        LSTM(6, 9, gate_hidden=width)
