"""Layers and cells whose state is a bare h go wherever an LSTM goes."""

import copy
import pickle
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import leanlstm
from leanlstm import Engine, Plan, Recipe, State

LAYERS = {"gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
CELLS = {"gru": nn.GRUCell, "tanh": nn.RNNCell, "relu": partial(nn.RNNCell, nonlinearity="relu")}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
every_cell = pytest.mark.parametrize("make", CELLS.values(), ids=CELLS)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


class Headed(nn.Module):
    def __init__(self, layer, width):
        super().__init__()
        self.rnn, self.head = layer, nn.Linear(width, 3)
        self.eval()

    def forward(self, x):
        if isinstance(self.rnn, nn.RNNBase):
            return self.head(self.rnn(x)[0])
        return self.head(self.rnn(x[-1], self.rnn(x[0])))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 24), nn.GRU(6, 24)

    def forward(self, x):
        return self.lstm(x)[0], self.gru(x)[0]


@every_layer
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}, {"bias": False}])
@pytest.mark.parametrize("form", ["batch", "unbatched", "packed", "strided"])
@pytest.mark.parametrize("given", [False, True])
def test_a_layer_gives_pytorchs_outputs_and_gradients(make, options, form, given):
    layer = make(5, 19, 2, **options)
    fast, x = leanlstm.accelerate(layer), torch.randn(4, 4, 10)[..., ::2]
    x = x if form == "strided" else x[0].clone() if form == "unbatched" else x.clone()
    h = torch.randn(2 * (1 + layer.bidirectional), *x.shape[1:-1], 19, requires_grad=True) if given else None
    results = []
    for module in layer, fast:
        input = pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False) if form == "packed" else x
        y, last = module(input, h)
        y = pad_packed_sequence(y)[0] if form == "packed" else y
        sources = [*module.parameters(), *([h] if given else [])]
        results.append((y, last, torch.autograd.grad(y.sum() + last.square().sum(), sources)))
    assert isinstance(fast, type(layer))
    assert leanlstm.inspect(fast).fast
    assert_close(*results[::-1])


@every_cell
@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_a_cell_gives_pytorchs_outputs_and_gradients(make, shape):
    cell, x = make(5, 19), torch.randn(shape)
    results = [
        (h := each(x, each(x)), torch.autograd.grad(h.sum(), list(each.parameters())))
        for each in (leanlstm.accelerate(cell), cell)
    ]
    assert_close(*results)


@every_layer
def test_a_state_with_a_c_is_refused(make):
    layer, h = make(5, 7), torch.zeros(1, 2, 7)
    with pytest.raises(ValueError, match="one tensor of shape"):
        leanlstm.accelerate(layer)(torch.zeros(3, 2, 5), (h, h))
    with pytest.raises(TypeError, match="has no c"):
        Engine(layer).run(np.zeros((3, 2, 5), "f"), (h.numpy(), h.numpy()))


@every_layer
def test_an_engine_and_its_streams_take_a_bare_h(make):
    layer, x, h = make(5, 19, 2), torch.randn(6, 3, 5), torch.randn(2, 3, 19)
    engine = Engine(layer)
    y, state = engine.run(x.numpy(), h.numpy())
    assert state.c is None
    assert_close((torch.from_numpy(y), torch.from_numpy(state.h)), layer(x, h))
    stream = engine.stream(h.numpy())
    np.testing.assert_array_equal(np.stack([stream.step(frame) for frame in x.numpy()]), y)
    joined = State.join([stream.state.take(0), state.h[:, 1:]]).reset([2])
    np.testing.assert_array_equal(joined.h, state.h * np.array([1, 1, 0], "f")[:, None])
    np.testing.assert_array_equal(engine.run(x.numpy(), joined)[0], engine.run(x.numpy(), joined.h)[0])


@pytest.mark.parametrize("make", [*LAYERS.values(), *CELLS.values()])
@pytest.mark.parametrize(
    "recipe",
    [None, Recipe("int8"), Recipe("int4", 6), Recipe("float16", 6, "cp"), Recipe("int8", density=0.5)],
    ids=str,
)
def test_a_result_is_saved_pickled_restored_and_exported(make, recipe, tmp_path):
    model, x = Headed(make(24, 40), 40), torch.randn(5, 2, 24)
    fast = leanlstm.accelerate(model, recipe)
    leanlstm.save(fast, tmp_path / "model")
    leanlstm.export_onnx(fast, tmp_path / "model.onnx", x)
    for again in leanlstm.load(tmp_path / "model", like=Headed(make(24, 40), 40)), pickle.loads(pickle.dumps(fast)):
        assert torch.equal(again(x), fast(x))
    stock = leanlstm.restore(fast)
    assert type(stock.rnn) is type(model.rnn)
    torch.testing.assert_close(stock(x), fast(x), atol=0.02, rtol=0)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(exported), stock(x))
    assert leanlstm.load(tmp_path / "model").network.inputs == 24


@every_layer
def test_changed_weights_are_followed(make):
    layer, x = make(5, 7).eval(), torch.randn(3, 2, 5)
    fast = leanlstm.accelerate(layer)
    for each in layer, fast:
        each.bias_hh_l0.data[-1] += 1
    assert_close(fast(x), layer(x))


@every_layer
def test_what_only_an_lstm_has_is_refused_by_name(make, tmp_path):
    layer, family = make(8, 16), type(make(1, 1)).__name__
    with pytest.raises(ValueError, match=f"is an? {family}, and dynamic precision"):
        leanlstm.accelerate(layer, Recipe("dynamic"))
    with pytest.raises(ValueError, match=f"which an? {family} lacks"):
        leanlstm.optimize(layer, torch.randn(12, 4, 1, 8), plan=Plan({"l0.recurrent": Recipe("dynamic")}))
    leanlstm.save(layer, tmp_path / "model")
    with pytest.raises(ValueError, match="has cells of the kind 'lstm'"):
        leanlstm.load(tmp_path / "model", like=nn.LSTM(8, 16))


@pytest.mark.parametrize("make", [*LAYERS.values(), *CELLS.values()])
def test_a_plan_narrows_factorises_and_fine_tunes(make, monkeypatch):
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 40)
    monkeypatch.setattr("leanlstm.search.stages.conclusion.is_a_gain", lambda _: True)
    model, samples = Headed(make(16, 48), 48), list(torch.randn(36, 6, 32, 16))  # too many to learn by heart
    next(each for name, each in model.named_parameters() if "weight_hh" in name).data[:, 32:] = 0
    model.head.weight.data[:, 32:] = 0
    plan = Plan({"rnn.l0.recurrent": Recipe("int8", 12)}, widths={"rnn.l0": 32})
    with pytest.warns(UserWarning, match="over budget"):
        tight = leanlstm.optimize(model, samples, plan=plan, max_error=1e-3, minutes=0.5).plan.measured["trials"]
    errors = [each["error"] for each in tight if "int8 svd 12" in each["forms"]]
    assert min(errors[1:]) < errors[0]  # the first is before any training
    result = leanlstm.optimize(model, samples, plan=plan, max_error=0.5, minutes=0.5)
    assert result.plan.widths == {"rnn.l0": 32}
    assert 0 < (result.model(samples[0]) - model(samples[0])).norm() < 0.5 * model(samples[0]).norm()


@pytest.mark.parametrize(("include", "changed"), [(None, True), ("*", True), ("lstm", False), ("g*", True)])
def test_a_recipe_changes_a_gru_beside_an_lstm(include, changed):
    model, x = Mixed(), torch.randn(5, 2, 6)
    fast = leanlstm.accelerate(model, Recipe("int4"), include=include)
    assert torch.allclose(fast(x)[1], model(x)[1], atol=1e-5) != changed
    assert torch.equal(fast.gru.weight_hh_l0, model.gru.weight_hh_l0) != changed


def test_convert_changes_both_kinds_and_fit_the_lstms_unless_asked():
    model, x = Mixed(), torch.randn(5, 2, 6)

    def fitted(**options):
        return leanlstm.nn.fit(copy.deepcopy(model), [(x, None)] * 4, lambda y, _: sum(y).sum(), epochs=2, **options)

    usual, both = fitted(), {"lstm.weight_hh_l0_up", "gru.weight_hh_l0_up"}
    assert type(usual.gru) is nn.GRU
    assert "lstm.weight_hh_l0_up" in usual.state_dict()
    for changed in fitted(include="*"), leanlstm.nn.convert(model, rank=2):
        assert both <= changed.state_dict().keys()


def test_a_file_with_two_recurrent_layers_needs_a_name(tmp_path):
    leanlstm.save(leanlstm.accelerate(Mixed()), tmp_path / "model")
    with pytest.raises(ValueError, match=r"\['lstm', 'gru'\]; pass name="):
        leanlstm.load(tmp_path / "model")
    assert leanlstm.load(tmp_path / "model", name="gru").network.kind.family == "GRU"
