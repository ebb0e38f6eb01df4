"""A module's convolutions in its first search, and in all that is made of the result."""

import copy
import pickle

import numpy as np
import pytest
import torch
from search_cases import error_on, optimize
from torch import nn

import leanlstm
from leanlstm import Plan, Recipe


class Reader(nn.Module):
    def __init__(self, last=nn.Conv1d):
        super().__init__()
        self.front = nn.Sequential(nn.Conv2d(3, 24, (2, 5), (2, 1), (0, 2)), nn.BatchNorm2d(24), nn.ReLU())
        self.lstm, self.last = nn.LSTM(24, 32, batch_first=True), last(32, 40, 4, padding="same", dilation=3)
        self.eval()

    def forward(self, image):
        return self.last(self.lstm(self.front(image).mean(2).mT)[0].mT)


def images(count=24, width=40):
    return [torch.randn(2, 3, 6, width) for _ in range(count)]


PLAN = Plan({"front.0": Recipe("int8"), "last": Recipe("int8", rank=24), "lstm.l0.recurrent": Recipe("int8")})


@pytest.fixture(scope="module")
def planned():
    return optimize(Reader(), images(), plan=PLAN, max_error=0.9).model


def test_the_first_search_rounds_them():
    model = Reader()
    result = optimize(model, images(width=200), techniques=["precision"], max_error=0.05)
    assert result.plan.maps["last"].precision.startswith("int")
    assert 1e-5 < error_on(images(3, 17), result.model, model) < 0.05
    assert "last" not in optimize(model, images(), techniques=["precision"], exclude="last").plan.maps


def test_all_that_is_made_of_the_result_gives_its_numbers(planned, tmp_path):
    fast, (x,) = planned, images(1, 23)
    leanlstm.save(fast, tmp_path / "fast.safetensors")
    expected, whole = fast(x).detach(), leanlstm.Model(fast, images(1)[0])
    for again in (
        leanlstm.load(tmp_path / "fast.safetensors", like=Reader()),
        pickle.loads(pickle.dumps(fast)),
        copy.deepcopy(fast),
    ):
        assert again(x).equal(expected)
    assert [whole.graph.parts[name].map.factors[-1].precision for name in ("front.0", "last")] == ["int8"] * 2
    np.testing.assert_allclose(whole(x.numpy()), expected, atol=5e-3)
    plain = leanlstm.restore(fast)
    assert type(plain.last) is nn.Conv1d
    torch.testing.assert_close(plain(x), expected, rtol=0, atol=0.02)
    leanlstm.export_onnx(fast, tmp_path / "fast.onnx", x)


def test_a_converted_one_acts_as_the_stock_one(planned):
    fast, x = copy.deepcopy(planned), torch.randn(32, 19, requires_grad=True)
    plain = leanlstm.restore(fast)
    for each in (fast, plain):
        each.last.padding, each.last.stride = (1,), (2,)
    torch.testing.assert_close(fast.last(x), plain.last(x), rtol=0, atol=0.05)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.last(x).sum(), [x, each.last.weight]) for each in (fast, plain))
    )
    with pytest.raises(RuntimeError, match="32 channels"):
        fast.last(torch.ones(1, 5, 19))


def test_a_layer_that_a_convolution_reads_is_narrowed():
    model = Reader().requires_grad_(False)
    model.last.weight[:, 16:], model.lstm.weight_hh_l0[:, 16:] = 0, 0
    result = optimize(model, images(), techniques=["width"], max_error=1e-3)
    assert result.plan.widths == {"lstm.l0": 16}
    (x,) = images(1)
    np.testing.assert_allclose(leanlstm.Model(result, x)(x.numpy()), model(x), atol=1e-4)


def test_one_that_computes_otherwise_is_left_alone():
    class Doubled(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    assert "last" not in optimize(Reader(Doubled), images(), techniques=["precision"]).plan.maps
