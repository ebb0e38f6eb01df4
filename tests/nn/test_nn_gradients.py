"""The training kernels against PyTorch's own operators in float64."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence

import leanlstm
from leanlstm.runtime import instruction_sets

MEMORIES = ("full", "compact", "recompute")
ISAS = [name for name, found in instruction_sets().items() if found.supported]
FORMS = {
    "plain": {},
    "one layer, no bias": {"num_layers": 1, "bias": False},
    "both ways": {"bidirectional": True, "batch_first": True},
    "projection": {"proj_size": 9, "bidirectional": True},
    "factors": {"rank": 5, "bidirectional": True},
    "factors and projection": {"rank": 3, "proj_size": 17},
}


def make(hidden=21, **options):
    torch.manual_seed(0)
    layer = leanlstm.nn.LSTM(11, hidden, **{"num_layers": 2, **options})
    with torch.no_grad():
        for weight in layer.parameters():
            weight.mul_(1.5)
    return layer


def results(layer, lengths=None, steps=37, batch=7, used=(0, 1, 2), learn_inputs=True):
    """Outputs, and gradients for a random loss on the `used` ones of y, h and c."""
    like, random = next(layer.parameters()), torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=random).to(like.dtype)

    cells = layer.num_layers * (1 + layer.bidirectional)
    x = noise(batch, steps, layer.input_size) if layer.batch_first else noise(steps, batch, layer.input_size)
    state = noise(cells, batch, layer.proj_size or layer.hidden_size), noise(cells, batch, layer.hidden_size)
    leaves = [each.requires_grad_() for each in (x, *state) if learn_inputs]
    given = x if lengths is None else pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    torch.manual_seed(2)
    y, last = layer(given, state)
    outputs = [y if lengths is None else y.data, *last]
    loss = sum((outputs[index] * noise(*outputs[index].shape)).sum() for index in used)
    leaves += [each for each in layer.parameters() if each.requires_grad]
    return outputs, torch.autograd.grad(loss, leaves)


def exact(layer, **options):
    return results(leanlstm.nn.convert(copy.deepcopy(layer).double()), **options)


def error(found, expected):
    return float((found - expected).norm().detach() / expected.norm().detach().clamp(min=1e-30))


def assert_match(found, expected, memory="full"):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) < 1e-5
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) < (0.04 if memory == "compact" else 2e-5)  # 0.04 is a cosine of 0.9992


@pytest.mark.parametrize("lengths", [None, [5, 37, 1, 20, 37, 8, 36]], ids=["padded", "packed"])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("form", FORMS)
def test_gradients_equal_pytorchs(form, memory, lengths):
    layer = make(memory=memory, **FORMS[form])
    assert_match(results(layer, lengths), exact(layer, lengths=lengths), memory)


@pytest.mark.parametrize("hidden", [1, 15, 16, 33, 65, 200])
@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set_at_the_edges_of_its_tiles(isa, hidden, monkeypatch):
    monkeypatch.setenv("LEANLSTM_ISA", isa)
    sizes = {"steps": 19, "batch": 29 if hidden < 99 else 3}
    for memory, options in [("full", {}), ("compact", {"rank": 4, "bidirectional": True} if hidden > 1 else {})]:
        layer = make(hidden, memory=memory, **options)
        assert_match(results(layer, **sizes), exact(layer, **sizes), memory)


@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_loss_on_one_output_alone(memory, used):
    layer = make(memory=memory, rank=5)
    assert_match(results(layer, used=used), exact(layer, used=used), memory)


@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (2,)])
@pytest.mark.parametrize("lengths", [None, [5, 37, 1, 20, 37, 8, 36]], ids=["padded", "packed"])
@pytest.mark.parametrize("form", [*FORMS, "dropout"])
def test_an_h_lstms_gradients_equal_autograds(form, lengths, used):
    layer = make(gate_hidden=6, **FORMS.get(form, {"dropout": 0.4}))
    found = results(layer, lengths, used=used)
    assert_match(found, exact(layer, lengths=lengths, used=used))


def test_an_h_lstm_takes_its_own_backward_pass_and_still_has_higher_derivatives():
    layer, x = make(gate_hidden=6), torch.randn(4, 2, 11)
    with torch.profiler.profile() as profile:
        results(layer)
    assert "DeepCellBackward" in {event.name for event in profile.events()}

    def derivatives(model, x):
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x)[0], x, vectorize=True)
        return jacobian, torch.autograd.functional.hvp(lambda x: model(x)[0].square().sum(), x, x)[1]

    for ours, theirs in zip(derivatives(layer, x), derivatives(copy.deepcopy(layer).double(), x.double()), strict=True):
        assert error(ours, theirs) < 2e-5


def test_the_fused_path_is_taken():
    for options in FORMS.values():
        with torch.profiler.profile() as profile:
            results(make(**options))
        names = {event.name for event in profile.events()}
        assert "FusedCellBackward" in names
        assert "aten::lstm" not in names


@pytest.mark.parametrize("learn_inputs", [True, False])
@pytest.mark.parametrize("lengths", [None, [5, 37, 1, 20, 37, 8, 36]], ids=["padded", "packed"])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}, {"gate_hidden": 6}], ids=str)
def test_recomputation_repeats_the_dropout(options, lengths, learn_inputs):
    full, again = (make(num_layers=3, dropout=0.4, memory=memory, **options) for memory in ("full", "recompute"))
    expected = results(full, lengths, learn_inputs=learn_inputs)
    assert_match(results(again, lengths, learn_inputs=learn_inputs), expected)
    if "gate_hidden" not in options:
        assert_match(results(leanlstm.restore(full), lengths, learn_inputs=learn_inputs), expected)


@pytest.mark.parametrize(
    ("hidden", "options", "sizes"),
    [(21, {"rank": 5}, {"steps": 48, "batch": 64}), (300, {"num_layers": 3}, {"steps": 40, "batch": 32})],
    ids=["factors in long spans", "wide layers that take turns in one buffer"],
)
def test_recomputation_on_its_other_paths(hidden, options, sizes):
    again, full = (make(hidden, memory=memory, **options) for memory in ("recompute", "full"))
    assert_match(results(again, **sizes), results(full, **sizes))


@pytest.mark.parametrize("memory", MEMORIES)
def test_threads_change_no_bit(memory):
    layer, found, before = make(128, memory=memory, rank=40, bidirectional=True), [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(results(make(128, memory=memory), batch=20))
            assert_match(results(layer, batch=20), exact(layer, batch=20), memory)
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, found[0][1], found[1][1]))


@pytest.mark.parametrize("memory", MEMORIES)
def test_masked_and_frozen_weights(memory):
    layer, twin = make(memory=memory), leanlstm.restore(make()).double()
    for each in (layer, twin):
        prune.l1_unstructured(each, "weight_hh_l0", 0.5)
        each.weight_ih_l1.requires_grad_(False)
        each.bias_ih_l0.requires_grad_(False)
    assert_match(results(layer), results(twin), memory)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("form", ["both ways", "projection", "factors"])
def test_a_second_derivative(form, memory):
    def penalty_gradients(layer):
        x = torch.linspace(-1, 1, 9 * 9 * 11).view(9, 9, 11).to(next(layer.parameters())).requires_grad_()
        (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    layer = make(memory=memory, **FORMS[form])
    expected = penalty_gradients(leanlstm.nn.convert(copy.deepcopy(layer).double()))
    assert max(map(error, penalty_gradients(layer), expected)) < (0.04 if memory == "compact" else 1e-4)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_graph_can_be_kept_and_an_edited_weight_is_noticed(memory):
    layer = make(memory=memory)
    loss = layer(torch.randn(30, 2, 11))[0].sum()
    first, second = (torch.autograd.grad(loss, layer.weight_hh_l0, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with torch.no_grad():
        layer.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_nan_reaches_the_gradients(memory):
    layer, x = make(memory=memory), torch.randn(9, 2, 11)
    x[4, 1, 0] = torch.nan
    layer(x.requires_grad_())[0].sum().backward()
    assert layer.weight_hh_l0.grad.isnan().any()
    assert x.grad[:, 1].isnan().all()
    assert x.grad[:, 0].isfinite().all()


def test_compact_follows_a_forget_gate_near_one_for_thousands_of_steps():
    layer = make(num_layers=1, memory="compact")
    with torch.no_grad():
        layer.bias_ih_l0[:18] -= 7  # three units keep their short memory, and set the scale of each row
        layer.bias_ih_l0[21:39] += 7
    options = {"steps": 4000, "batch": 2, "used": (2,)}
    assert max(map(error, results(layer, **options)[1], exact(layer, **options)[1])) < 0.04


@pytest.mark.parametrize("lengths", [None, [5, 37, 1, 20, 37, 8, 36]], ids=["padded", "packed"])
@pytest.mark.parametrize("form", FORMS)
def test_recomputation_in_pytorchs_operators(form, lengths):
    layer = make(memory="recompute", **FORMS[form]).double()
    assert_match(results(layer, lengths), exact(layer, lengths=lengths))


def test_recomputation_under_autocast(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it lacks bfloat16 on most CPUs
    found = []
    for memory in ("full", "recompute"):
        layer = make(memory=memory)
        with torch.autocast("cpu", torch.bfloat16):
            y, _ = layer(torch.linspace(-1, 1, 30 * 2 * 11).view(30, 2, 11))
        found.append(torch.autograd.grad(y.float().square().sum(), layer.weight_hh_l0)[0])
    assert error(*found) < 0.05


def test_compact_says_when_it_cannot_apply():
    layer = make(memory="compact").double()
    with pytest.warns(UserWarning, match="float64"):
        assert_match(results(layer), exact(layer))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results(layer)


def test_transforms_go_through_pytorch_and_batched_gradients_are_refused(monkeypatch):
    layer, x = make(), torch.randn(3, 11)
    stock = torch.autograd.functional.jacobian(lambda x: leanlstm.restore(layer)(x)[0], x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it has no rule for torch.func
    assert error(torch.func.jacrev(lambda x: layer(x)[0])(x), stock) < 1e-5
    with pytest.raises(RuntimeError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)


@pytest.mark.parametrize("memory", MEMORIES)
def test_odd_inputs(memory):
    layer = make(memory=memory)
    stock = leanlstm.restore(layer)
    for x in torch.randn(5, 11), torch.randn(11).expand(4, 3, 11), torch.randn(11, 2, 6).permute(2, 1, 0):
        assert error(layer(x)[0], stock(x)[0]) < 1e-5
        layer(x)[0].sum().backward()
    assert layer(torch.randn(4, 0, 11))[0].shape == (4, 0, 21)
    for x, state in [
        (torch.randn(0, 2, 11), None),
        (torch.randn(4, 2, 12), None),
        (torch.randn(4, 2, 11), [torch.zeros(2, 3, 21)] * 2),
        (torch.randn(4, 11), [torch.zeros(2, 1, 21)] * 2),
        (torch.randn(4, 2, 11).double(), None),
    ]:
        with pytest.raises((RuntimeError, ValueError)):
            layer(x, state)
    assert isinstance(stock, nn.LSTM)


@pytest.mark.parametrize("kind", [leanlstm.nn.LSTM, leanlstm.nn.GRU])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("packed", [False, True])
def test_autocast_stays_in_our_kernels_and_in_float32(kind, memory, packed):
    torch.manual_seed(0)
    layer, x = kind(11, 21, 2, rank=5, memory=memory), torch.randn(30, 2, 11).bfloat16()

    def run(x, *, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y, _ = layer(pack_padded_sequence(x, [30, 9]) if packed else x)
        y = y.data if packed else y
        return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    torch.testing.assert_close(run(x, autocast=True), run(x.float(), autocast=False), rtol=0, atol=0)
