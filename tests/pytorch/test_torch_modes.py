"""Gradients, and the modes in which PyTorch's own operators have to run."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch_hosts import INT8, Tagger, assert_close, assert_same, run_fast, words

import leanlstm.nn
from leanlstm import accelerate, inspect, restore


def gradients(model, loss, *inputs):
    return torch.autograd.grad(loss(model), [*inputs, *(each for each in model.parameters() if each.requires_grad)])


def assert_same_gradients(model, loss, *inputs):
    actual = gradients(accelerate(model), lambda fast: run_fast(loss, fast), *inputs)
    torch.testing.assert_close(actual, gradients(model, loss, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_of_a_whole_model(training):
    x = words()
    assert_same_gradients(Tagger(tied=True).train(training), lambda model: model(x).square().mean())


@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
@pytest.mark.parametrize("options", [{"batch_first": True, "bias": False}, {"bidirectional": True, "proj_size": 3}])
def test_gradients_of_input_and_state(options, form):
    lstm, rows = nn.LSTM(5, 6, 2, dropout=0.5, **options).eval(), () if form == "unbatched" else (3,)
    cells = 2 * (1 + lstm.bidirectional)
    shapes = (3, *rows, 5), (cells, *rows, lstm.proj_size or 6), (cells, *rows, 6)
    x, h, c = (torch.randn(shape, requires_grad=True) for shape in shapes)

    def loss(model):
        input = pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False) if form == "packed" else x
        y, state = model(input, model(input, (h, c))[1])
        return (y.data if form == "packed" else y).sin().sum() + state[1][..., 0, :].sum() + model(input)[1][0].sum()

    assert_same_gradients(lstm, loss, x, h, c)


@pytest.mark.parametrize("rows", [(), (2,)])
def test_gradients_of_a_cell_with_a_frozen_weight(rows):
    cell, x = nn.LSTMCell(5, 6).eval(), torch.randn(*rows, 5)
    cell.weight_ih.requires_grad_(False)
    assert_same_gradients(cell, lambda model: model(x, model(x, model(x)))[0].square().sum())


def test_second_derivative():
    x = torch.randn(2, 5, requires_grad=True)

    def penalty(model):
        return torch.autograd.grad(model(x, model(x))[0].square().sum(), x, create_graph=True)[0].square().sum()

    assert_same_gradients(nn.LSTMCell(5, 6).eval(), penalty)


def test_weight_changed_before_backward_is_an_error():
    fast = accelerate(nn.LSTM(5, 6).eval())
    y, _ = fast(torch.randn(3, 2, 5))
    fast.weight_hh_l0.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_train_mode_without_gradients_or_dropout_is_fast():
    model, x = Tagger(), words()
    with torch.no_grad():
        assert_close(run_fast(accelerate(model), x), model(x))


def test_training_goes_to_pytorch_and_eval_comes_back():
    model, x = Tagger(), words()
    fast = accelerate(model)

    def train(each):
        optimiser = torch.optim.SGD(each.parameters(), lr=5.0)
        for _ in range(4):
            optimiser.zero_grad()
            each(x).square().mean().backward()
            optimiser.step()
        return each.eval()

    with pytest.warns(UserWarning, match="for training") as caught:
        train(fast)
    assert len(caught) == 1
    assert_close(run_fast(fast, x), train(model)(x))


def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.head(model.embed(x))


def dropout(model, x):
    torch.manual_seed(1)
    return model.train().lstm(model.embed(x))


def tangent(model, x):
    with forward_ad.dual_level():
        embedded = model.embed(x).detach()
        return forward_ad.unpack_dual(model.head(forward_ad.make_dual(embedded, embedded))).tangent


FALLBACKS = {
    "float64": lambda model, x: model.double()(x),
    "bfloat16": lambda model, x: model.bfloat16().head(model.embed(x)),
    "meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
    "autocast": autocast,
    "dropout": dropout,
    "tracing": lambda model, x: torch.jit.trace(model, x.flip(0), check_trace=False)(x),
    "export": lambda model, x: torch.export.export(model, (x.flip(0),)).module()(x),
    "torch.func": lambda model, x: torch.vmap(model.head)(model.embed(x)),
    "forward-mode": tangent,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:The tensor attr")
@pytest.mark.parametrize("obstacle", FALLBACKS)
def test_fallback_gives_pytorchs_answer_with_one_warning(obstacle):
    fast, x = accelerate(Tagger(dropout=0.5).eval(), INT8), words()
    expected = FALLBACKS[obstacle](restore(fast), x)
    with pytest.warns(UserWarning, match=f"leanlstm.*{obstacle}") as caught:
        actual = [FALLBACKS[obstacle](fast, x) for _ in range(2)]
    assert sum("leanlstm" in str(warning.message) for warning in caught) == 1
    assert_same(actual, [expected] * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_script_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.script.*restore"):
        torch.jit.script(accelerate(Tagger()))


def test_fx_keeps_the_engine():
    fast, x = accelerate(Tagger().eval(), INT8), words()
    assert_same(run_fast(torch.fx.symbolic_trace(fast), x), fast(x))


def test_double_and_back():
    fast, x = accelerate(Tagger().eval(), INT8), words()
    before = fast(x)
    assert "float64" in str(inspect(fast.double()))
    assert not inspect(fast).fast
    assert_same(run_fast(fast.float(), x), before)


def test_float64_model_keeps_its_digits():
    model, x = Tagger().double().eval(), words()
    model.lstm.weight_hh_l0.data /= 3
    with pytest.warns(UserWarning, match="float64"):
        assert_same(accelerate(model)(x), model(x))


def test_functional_call_borrows_weights_without_changing_them():
    fast, other, x = accelerate(Tagger().eval(), INT8), Tagger().eval(), words()
    before, untouched = fast(x), copy.deepcopy(other)
    assert_close(run_fast(torch.func.functional_call, fast, dict(other.named_parameters()), x), other(x), "int8")
    assert_same(other.state_dict(), untouched.state_dict())
    assert_same(run_fast(fast, x), before)


LAYERS = {
    "LSTM": lambda: nn.LSTM(8, 16),
    "cell": lambda: nn.LSTMCell(8, 16),
    "recomputing": lambda: leanlstm.nn.LSTM(8, 16, memory="recompute"),
}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_mode_in_which_backward_is_called_changes_no_gradient(layer, mode):
    stock, x = LAYERS[layer](), torch.randn(5, 8)
    tried = copy.deepcopy(stock) if layer == "recomputing" else accelerate(stock)
    stock(x)[0].sum().backward()
    loss = tried(x)[0].sum()
    with mode():
        loss.backward()
    assert_close([each.grad for each in tried.parameters()], [each.grad for each in stock.parameters()])


@pytest.mark.parametrize("negated", range(3), ids=["x", "h", "c"])
@pytest.mark.parametrize("layer", ["LSTM", "cell"])
def test_a_lazily_negated_argument_keeps_its_sign(layer, negated):
    stock, given = LAYERS[layer](), [torch.randn(1, 8), torch.randn(1, 16), torch.randn(1, 16)]
    given[negated] = torch._neg_view(given[negated])
    x, h, c = given
    assert_close(run_fast(accelerate(stock), x, (h, c)), stock(x, (h, c)))
