"""Every way of calling an LSTM, a cell or a linear layer gives PyTorch's answer, from the engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_hosts import INT8, TOLERANCE, WIDTH, Tagger, assert_close, assert_same, run_fast

from leanlstm import Engine, Recipe, accelerate
from leanlstm.runtime import PackedAffine, PackedNetwork

LAYOUTS = {
    "plain": {},
    "projection": {"proj_size": 5},
    "no bias": {"bias": False},
    "stacked bidirectional": {"num_layers": 2, "bidirectional": True},
    "everything": {"num_layers": 3, "bidirectional": True, "proj_size": 4, "bias": False, "batch_first": True},
}


@pytest.fixture(params=["exchange", "numpy"])
def entry(request, monkeypatch):
    """Also as on a PyTorch without the DLPack exchange interface."""
    if request.param == "numpy":
        for owner, name in (
            (PackedNetwork, "run_tensors"),
            (PackedNetwork, "step_tensors"),
            (PackedAffine, "run_tensor"),
        ):
            monkeypatch.setattr(owner, name, lambda *_: None)


def random_state(lstm, *rows):
    cells = lstm.num_layers * (1 + lstm.bidirectional)
    return torch.randn(cells, *rows, lstm.proj_size or lstm.hidden_size), torch.randn(cells, *rows, lstm.hidden_size)


@pytest.mark.usefixtures("entry")
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_precision(layout, precision):
    lstm = nn.LSTM(7, 9, **LAYOUTS[layout]).eval()
    fast = accelerate(lstm, Recipe(precision=precision))
    batch, single = torch.randn(3, 3, 7), torch.randn(4, 7)
    for arguments in (batch,), (batch, random_state(lstm, 3)), (single,), (single, random_state(lstm)):
        actual, expected = run_fast(fast, *arguments), lstm(*arguments)
        assert_close(actual, expected, precision)
        assert actual[0].is_contiguous() == expected[0].is_contiguous()
        assert type(actual[1]) is tuple


@pytest.mark.usefixtures("entry")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(), (1,), (3,)])
def test_cell(rows, bias):
    cell = nn.LSTMCell(7, 9, bias).eval()
    fast, x, state = accelerate(cell), torch.randn(*rows, 7), (torch.randn(*rows, 9), torch.randn(*rows, 9))
    assert_close(run_fast(fast, x), cell(x))
    assert_close(run_fast(fast, x, state), cell(x, state))
    assert_close(run_fast(fast, input=x, hx=list(state)), cell(x, state))


@pytest.mark.usefixtures("entry")
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3)])
def test_linear(shape):
    model = Tagger().eval()
    x = torch.randn(*shape, 2 * WIDTH)
    for view in x[..., :WIDTH], x[..., ::2]:
        assert_close(run_fast(accelerate(model).head, view), model.head(view))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unsorted_packed_batch_keeps_the_callers_order(layout):
    lstm = nn.LSTM(7, 9, **LAYOUTS[layout]).eval()
    packed = pack_padded_sequence(torch.randn(4, 3, 7), [2, 4, 3], enforce_sorted=False)
    for state in None, random_state(lstm, 3):
        assert_close(run_fast(accelerate(lstm), packed, state), lstm(packed, state))


@pytest.mark.parametrize("precision", TOLERANCE)
def test_both_directions_ignore_junk_in_the_padding(precision):
    fast = accelerate(nn.LSTM(7, 9, 2, bidirectional=True).eval(), Recipe(precision=precision))
    x, lengths = torch.randn(4, 3, 7), [2, 4, 3]
    x[2:, 0] = x[3:, 2] = torch.nan
    y, (h, c) = run_fast(fast, pack_padded_sequence(x, lengths, enforce_sorted=False))
    y, _ = pad_packed_sequence(y)
    for row, length in enumerate(lengths):
        assert_close((y[:length, row], (h[:, row], c[:, row])), fast(x[:length, row]))


@pytest.mark.parametrize(
    "view",
    [
        lambda: torch.randn(7, 3, 4).permute(2, 1, 0),
        lambda: torch.randn(8, 6, 14)[::2, 1::2, ::2],
        lambda: torch.randn(1, 1, 7).expand(4, 3, 7),
        lambda: torch.randn(4, 3, 1).expand(4, 3, 7),
    ],
)
def test_strided_arguments_are_read_and_not_written(view):
    fast, x = accelerate(nn.LSTM(7, 9).eval(), INT8), view()
    state = torch.randn(1, 1, 9).expand(1, 3, 9), torch.randn(9, 3, 1).permute(2, 1, 0)
    dense = x.contiguous(), tuple(half.contiguous() for half in state)
    assert_same(run_fast(fast, x, state), fast(*dense))
    assert_same((x, state), dense)


def test_learned_initial_state():
    lstm = nn.LSTM(7, 9).eval()
    x, state = torch.randn(4, 3, 7), tuple(map(nn.Parameter, random_state(lstm, 3)))
    assert_close(run_fast(accelerate(lstm), x, state), lstm(x, state))


def test_no_rows_is_as_in_pytorch():
    model = Tagger().eval()
    empty = torch.zeros(0, 5, dtype=torch.long)
    assert accelerate(model)(empty).shape == model(empty).shape


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ((torch.zeros(1, 2, 9), torch.zeros(1, 3, 9)), r"h as float32 of shape \(1, 3, 9\).*\(1, 2, 9\)"),
        ((torch.zeros(1, 3, 9), torch.zeros(3, 9)), r"c as float32 of shape \(1, 3, 9\).*\(3, 9\)"),
        ((torch.zeros(1, 3, 9), torch.zeros(1, 3, 9).double()), r"\(1, 3, 9\), got float64 of shape \(1, 3, 9\)"),
        (torch.zeros(1, 3, 9), r"two tensors of shapes \(1, 3, 9\).*got float32 of shape \(1, 3, 9\)"),
        ((np.zeros((1, 3, 9)), np.zeros((1, 3, 9))), r"two tensors.*ndarray of shape \(1, 3, 9\)"),
        ((None, None), "two tensors.*NoneType"),
    ],
)
def test_wrong_state_names_both_shapes(state, message):
    fast, x = accelerate(nn.LSTM(7, 9).eval()), torch.randn(4, 3, 7)
    for input in x, pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False):
        with pytest.raises(RuntimeError, match=message):
            fast(input, state)


def test_wrong_input():
    with pytest.raises(ValueError, match=r"input_size=7, got shape \(4, 3, 6\)"):
        accelerate(nn.LSTM(7, 9))(torch.randn(4, 3, 6))
    with pytest.raises(ValueError, match=r"\(3, 9\).*\(2, 9\)"):
        accelerate(nn.LSTMCell(7, 9))(torch.randn(3, 7), (torch.zeros(2, 9), torch.zeros(2, 9)))
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)float64|double"):
        accelerate(nn.LSTM(7, 9))(torch.randn(4, 3, 7).double())
    with pytest.raises(RuntimeError, match="3x5"):
        accelerate(Tagger()).head(torch.randn(3, 5))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_state_zeroed_in_place(mode):
    fast, x = accelerate(nn.LSTM(7, 9, batch_first=True).eval()), torch.randn(3, 1, 7)
    with mode():
        first, (h, c) = run_fast(fast, x)
        earlier = first.clone()
        h.zero_()
        c.zero_()
        assert_same(run_fast(fast, x, (h, c))[0], earlier)
        assert_same(first, earlier)
        assert not h.any()
        assert_same(first.mul_(2), 2 * earlier)


def test_threads_share_one_module():
    fast, inputs = accelerate(nn.LSTM(7, 9).eval(), INT8), torch.randn(40, 6, 2, 7)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(fast, inputs)))


@pytest.mark.parametrize("make", [lambda: nn.LSTM(7, 9, 2, batch_first=True), lambda: nn.LSTMCell(7, 9)])
def test_engine_from_a_module_keeps_its_maps(make):
    module, x = make(), torch.randn(1, 3, 7)
    expected = module(x[0])[0] if isinstance(module, nn.LSTMCell) else module(x.transpose(0, 1))[0][:, 0]
    assert_close(torch.from_numpy(Engine(module).run(x.numpy())[0][0]), expected)
    direct = Engine(module, INT8)
    for source in accelerate(module, INT8), direct, direct.network:
        np.testing.assert_array_equal(Engine(source).run(x.numpy())[0], direct.run(x.numpy())[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Conv1d(3, 4, 1), "not Conv1d"), (Tagger(), "leanlstm.accelerate"), (nn.LSTM(3, 4).double(), "float64")],
)
def test_engine_refuses_by_name(model, message):
    with pytest.raises(TypeError, match=message):
        Engine(model)
