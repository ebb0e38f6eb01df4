import copy
import pickle

import pytest
import torch
from factored_hosts import assert_state, ranks
from fresh_process import run_python
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import leanlstm
from leanlstm.nn import LSTM

OPTIONS = [
    {},
    {"bias": False, "batch_first": True},
    {"bidirectional": True, "dropout": 0.5},
    {"proj_size": 12, "bidirectional": True},
]


def stock_twin(layer, **options):
    twin = nn.LSTM(layer.input_size, layer.hidden_size, layer.num_layers, **options)
    twin.load_state_dict({key: getattr(layer, key) for key in twin.state_dict()})
    return twin


def seeded(layer, *inputs):
    torch.manual_seed(1)
    y, state = layer(*inputs)
    return y if isinstance(y, torch.Tensor) else y.data, *state


def test_torch_is_imported_only_with_the_subpackage():
    code = "import sys, leanlstm; assert 'torch' not in sys.modules; assert not hasattr(leanlstm, 'absent')"
    run_python(code + "; assert leanlstm.nn.__all__ == ['GRU', 'LSTM', 'convert', 'fit']")


@pytest.mark.parametrize("options", OPTIONS)
def test_without_a_rank_it_is_pytorchs_layer(options):
    torch.manual_seed(0)
    stock = nn.LSTM(10, 20, 2, **options)
    torch.manual_seed(0)
    layer = LSTM(10, 20, 2, **options)
    assert isinstance(layer, nn.LSTM)
    assert repr(layer) == repr(stock)
    assert_state(layer, stock.state_dict())
    x = torch.randn(5, 3, 10)
    assert_close(seeded(layer, x), seeded(stock, x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", OPTIONS)
def test_factors_compute_as_their_product_and_get_its_gradient(options):
    layer = LSTM(10, 20, 2, rank=4, **options)
    twin, x = stock_twin(layer, **options), torch.randn(3, 3, 10)
    state = tuple(torch.randn_like(half) for half in twin(x)[1])
    packed = pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False)
    for inputs in [(x,), (x, state), (x[0],), (packed, state)]:
        ours, theirs = seeded(layer, *inputs), seeded(twin, *inputs)
        assert_close(ours, theirs)
        sum(output.square().sum() for output in (*ours, *theirs)).backward()
    for name in ranks(layer):
        down, up, gradient = getattr(layer, f"{name}_down"), getattr(layer, f"{name}_up"), getattr(twin, name).grad
        assert_close((down.grad, up.grad), (up.T @ gradient, gradient @ down.T), rtol=1e-4, atol=1e-4)


def test_only_matrices_that_shrink_become_factors():
    layer = LSTM(3, 32, rank=8)
    assert list(layer.state_dict()) == [
        "weight_ih_l0",
        "weight_hh_l0_down",
        "weight_hh_l0_up",
        "bias_ih_l0",
        "bias_hh_l0",
    ]
    assert_close(layer.weight_hh_l0, layer.weight_hh_l0_up @ layer.weight_hh_l0_down)
    assert [weight.shape for weight in layer.all_weights[0]] == [(128, 3), (128, 32), (128,), (128,)]
    assert "'weight_hh_l0': 8" in repr(layer)
    with pytest.raises(AttributeError, match="assign to those"):
        layer.weight_hh_l0 = nn.Parameter(torch.zeros(128, 32))


def test_the_product_starts_at_the_scale_of_a_stock_weight():
    assert LSTM(64, 128, rank=16).weight_hh_l0.std().item() == pytest.approx((3 * 128) ** -0.5, rel=0.05)


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "at least 1"), (2.5, "whole number"), (True, "whole number"), (16, "possible is 15")]
)
def test_impossible_ranks(rank, message):
    with pytest.raises(ValueError, match=message):
        LSTM(10, 20, rank=rank)


@pytest.mark.parametrize("rank", [None, 2, 12])
@pytest.mark.parametrize("saved_rank", [None, 4, 12])
def test_loading_adopts_the_ranks_found(rank, saved_rank):
    saved, layer, x = LSTM(10, 20, 2, rank=saved_rank), LSTM(10, 20, 2, rank=rank), torch.randn(4, 2, 10)
    layer.load_state_dict(saved.state_dict())
    assert_state(layer, saved.state_dict())
    assert_close(layer(x), saved(x), rtol=0, atol=0)


def test_factors_of_another_layer_are_refused():
    with pytest.raises(RuntimeError, match="size mismatch for weight_hh_l0_up"):
        LSTM(10, 20, rank=4).load_state_dict(LSTM(10, 24, rank=4).state_dict())


def test_copies_types_and_functional_calls():
    layer, x = LSTM(10, 20, rank=4), torch.randn(4, 2, 10)
    expected = layer(x)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(duplicate) is LSTM
        assert_close(duplicate(x), expected, rtol=0, atol=0)
    other = LSTM(10, 20, rank=4)
    assert_close(torch.func.functional_call(other, dict(layer.named_parameters()), x), expected)
    blank = LSTM(10, 20, rank=2, device="meta")
    blank.load_state_dict(layer.state_dict(), assign=True)
    assert_close(blank(x), expected)
    assert_close(layer.double()(x.double()), expected, check_dtype=False, rtol=1e-4, atol=1e-6)


def test_bad_arguments_get_pytorchs_errors():
    with pytest.raises(RuntimeError, match="input_size"):
        LSTM(10, 20, rank=4)(torch.randn(4, 2, 9))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_works_and_scripting_points_to_restore():
    model, x = nn.Sequential(LSTM(10, 20, rank=4)), torch.randn(4, 2, 10)
    assert_close(torch.jit.trace(model, -x)(x), model(x))
    with pytest.raises(RuntimeError, match="restore"):
        torch.jit.script(model)
    assert_close(torch.jit.script(leanlstm.restore(model))(x), model(x))
