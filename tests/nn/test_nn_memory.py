"""What a layer keeps for its backward pass, and what it leaves out of it."""

import copy
import pickle

import pytest
import torch
from fresh_process import run_python
from torch.nn.utils.rnn import pack_padded_sequence

import leanlstm
from leanlstm.nn import LSTM


def kept_bytes(layer, x):
    """Of the distinct tensors that autograd saves, other than the input and the weights."""
    own, found = {each.untyped_storage().data_ptr() for each in (x, *layer.parameters())}, {}

    def note(tensor):
        found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(x)
    del output
    return sum(size for address, size in found.items() if address not in own)


def gradient(layer, x, read=lambda y, state: state[0]):
    loss = read(*layer(x)).square().sum()
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(layer.parameters()))])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_each_setting_keeps_fewer_floats_a_unit_and_step():
    x = torch.randn(600, 8, 16)
    floats = {
        m: kept_bytes(LSTM(16, 64, 2, memory=m), x) / (4 * 600 * 8 * 128) for m in ("full", "compact", "recompute")
    }
    assert floats["full"] < 5.3
    assert floats["compact"] < 3
    assert floats["recompute"] < 0.2


def test_a_short_sequence_is_recomputed_in_one_node_and_keeps_as_little():
    layer, x = LSTM(64, 128, memory="recompute"), torch.randn(100, 8, 64)
    with torch.profiler.profile() as profile:
        gradient(layer, x)
    assert [each.count for each in profile.key_averages() if each.key == "FusedSpansBackward"] == [1]
    assert kept_bytes(layer, x) < kept_bytes(LSTM(64, 128), x) / 15


def test_recomputation_saves_memory_in_a_type_that_the_kernels_lack():
    x = torch.randn(600, 8, 16).double()
    full, again = (kept_bytes(LSTM(16, 64, 2, memory=memory).double(), x) for memory in ("full", "recompute"))
    assert again < full / 10


@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"rank": 8, "dropout": 0.3}], ids=str)
def test_auto_takes_the_fastest_that_fits(options):
    x = torch.randn(600, 8, 16)
    sizes = [kept_bytes(LSTM(16, 64, 2, memory=memory, **options), x) for memory in ("full", "compact", "recompute")]
    for budget, expected in zip((2 * sizes[0], sizes[0] - 1, sizes[1] - 1), sizes, strict=True):
        assert kept_bytes(LSTM(16, 64, 2, memory="auto", budget=budget, **options), x) == expected
    with pytest.raises(ValueError, match="budget of 1,000 bytes is too small for 600 steps of 8 rows"):
        LSTM(16, 64, 2, memory="auto", budget=1000, **options)(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "small"}, "memory must be one of"),
        ({"memory": "auto"}, "need the other"),
        ({"budget": 10}, "need the other"),
        ({"memory": "auto", "budget": -1}, "positive whole number"),
        ({"memory": "auto", "budget": "1GB"}, "positive whole number"),
        ({"skip": 1.5}, "skip must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        LSTM(4, 8, **options)
    with pytest.raises(ValueError, match=message):
        leanlstm.nn.convert(torch.nn.LSTM(4, 8), **options)


def test_the_settings_survive_a_copy_and_stay_out_of_the_state_dict():
    layer, x = LSTM(4, 8, memory="recompute", skip=0.1), torch.randn(50, 2, 4)
    gradient(layer, x)
    assert layer.state_dict().keys() == torch.nn.LSTM(4, 8).state_dict().keys()
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert repr(twin) == "LSTM(4, 8, memory='recompute', skip=0.1)"
        assert error(gradient(twin, x), gradient(layer, x)) < 0.01


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"memory": "compact"}, {"memory": "recompute", "bidirectional": True}], ids=str
)
def test_a_faded_gradient_is_skipped(options, packed):
    layer = LSTM(6, 24, 1 if options.get("bidirectional") else 2, skip=0.02, **options)
    exact, x = leanlstm.nn.convert(layer), torch.randn(120, 3, 6)
    x = pack_padded_sequence(x, [120, 118, 119], enforce_sorted=False) if packed else x
    expected = gradient(exact, x)
    assert max(error(gradient(layer, x), expected) for _ in range(90)) < 0.04
    skipper = layer._keeping.skipper
    assert skipper.skipped > skipper.cells / 2


def test_a_wrong_prediction_is_made_good():
    layer, x = LSTM(6, 24, skip=True), torch.randn(120, 3, 6)
    for _ in range(60):
        gradient(layer, x)
    skipped = layer._keeping.skipper.skipped
    for read in (lambda y, state: y), (lambda y, state: y[3]):
        assert error(gradient(layer, x, read), gradient(leanlstm.nn.convert(layer), x, read)) < 1e-5
    assert layer._keeping.skipper.skipped == skipped > 0


def test_a_skipped_step_has_a_gradient_of_zero_and_a_frozen_layer_runs():
    layer, x, h = LSTM(6, 24, skip=True), torch.randn(120, 3, 6, requires_grad=True), torch.zeros(1, 3, 24)
    layer(x, (h.requires_grad_(), h))[1][0].sum().backward()
    assert not x.grad[0].any()
    assert x.grad[-1].all()
    assert not h.grad.any()
    assert not layer.requires_grad_(False)(x.detach())[0].requires_grad


def test_very_long_sequences_and_endless_streams_keep_memory_flat():
    run_python(
        """
        import resource, torch, leanlstm

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        layer, x, state = leanlstm.nn.LSTM(4, 64, 2, memory="recompute"), torch.randn(100_000, 1, 4), None
        for index, piece in enumerate(x.split(100)):
            y, state = layer(piece, state)
            y.sum().backward()
            state = tuple(half.detach() for half in state)
            if index == 100:
                before = peak()
        assert peak() - before < 3e6, peak() - before

        layer.zero_grad()
        y, (h, _) = layer(x)
        h.sum().backward()
        assert torch.allclose(h, state[0], atol=1e-5)
        assert all(each.grad.isfinite().all() and each.grad.any() for each in layer.parameters())
        assert peak() - before < 4 * y.nbytes, peak() - before  # PyTorch keeps about twenty times the output
        """
    )
