"""The trainable GRU, against PyTorch's."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import leanlstm


def gradients(layer, x, h, lengths=None):
    y, last = layer(x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False), h)
    y = y if lengths is None else y.data
    weights = torch.linspace(-1, 1, y.numel()).view_as(y)
    return [y, last, *torch.autograd.grad((y * weights).sum() + last.square().sum(), [x, h, *layer.parameters()])]


def arguments(layer, steps=40, batch=7):
    shapes = (steps, batch, layer.input_size), (layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def worst_error(found, expected):
    return max(float((one - other).norm() / other.norm()) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize(("memory", "tolerance"), [("full", 1e-5), ("recompute", 1e-5), ("compact", 0.03)])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"bias": False}])
@pytest.mark.parametrize("lengths", [None, [3, 40, 1, 17, 17, 39, 8]])
def test_gradients_are_pytorchs(isa, memory, tolerance, options, lengths):
    stock, ours = nn.GRU(5, 19, 2, **options), leanlstm.nn.GRU(5, 19, 2, memory=memory, **options)
    ours.load_state_dict(stock.state_dict())
    given = arguments(stock)
    with torch.no_grad():
        assert worst_error(ours(*given), stock(*given)) < 1e-5
    assert worst_error(gradients(ours, *given, lengths), gradients(stock, *given, lengths)) < tolerance


def test_factors_get_the_gradients_of_pytorchs_operators():
    layer = leanlstm.nn.GRU(12, 32, 2, rank=4)
    given = arguments(layer)
    found = gradients(layer, *given)
    expected = gradients(layer.double(), *(each.detach().double().requires_grad_() for each in given))
    assert worst_error(found, expected) < 1e-5


def test_second_derivatives_are_pytorchs():
    stock, ours = nn.GRU(3, 5), leanlstm.nn.GRU(3, 5)
    ours.load_state_dict(stock.state_dict())
    x, h = arguments(stock, 4, 2)
    results = []
    for layer in ours, stock:
        first = torch.autograd.grad(layer(x, h)[0].square().sum(), [x, h], create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), list(layer.parameters())))
    assert worst_error(*results) < 1e-4


def test_the_memory_modes_keep_less_and_less():
    def kept(**options):
        sizes = {}
        layer, x = leanlstm.nn.GRU(8, 64, **options), torch.randn(400, 16, 8)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.setdefault(t.data_ptr(), t), lambda t: t):
            layer(x)
        return sum(each.nbytes for each in sizes.values())

    full, compact, recompute = (kept(memory=memory) for memory in ("full", "compact", "recompute"))
    assert full > 1.5 * compact > 4 * recompute
    assert kept(memory="auto", budget=(full + compact) // 2) == compact


def test_it_has_no_hidden_layer_in_its_gates():
    with pytest.raises(ValueError, match="a GRU has no such form"):
        leanlstm.nn.GRU(4, 8, gate_hidden=3)


class Recaller(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 64, 2), nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.gru(x)[0][1:])


@pytest.mark.parametrize(("options", "form"), [({}, "of rank"), ({"grow_prune": 0.2}, "of 64 units")])
def test_fit_learns_and_the_engine_runs_what_it_made(options, form, tmp_path, monkeypatch):
    monkeypatch.setattr("leanlstm.nn.train.grow_prune.next_good_width", lambda narrow, _: narrow + 2)
    train = [(x, x[:-1]) for x in torch.randn(40, 6, 16, 4)]
    model = leanlstm.nn.fit(Recaller(), train, nn.functional.mse_loss, epochs=8, **options)
    x, target = train[0]
    assert nn.functional.mse_loss(model(x), target) < 0.2
    fast = leanlstm.accelerate(model)
    assert form in leanlstm.inspect(fast).modules[0].form
    torch.testing.assert_close(fast(x), model(x), atol=1e-5, rtol=1e-4)
    leanlstm.save(fast, tmp_path / "model")
    assert torch.equal(leanlstm.load(tmp_path / "model", like=Recaller())(x), fast(x))
