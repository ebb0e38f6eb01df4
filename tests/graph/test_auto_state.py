"""`state="auto"`: a model of whole sequences gives the same numbers in chunks, or is refused by name."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import leanlstm
from leanlstm.cli import main


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(4, 4, 2, batch_first=True), nn.GRU(4, 4, batch_first=True)
        self.both = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.conv, self.dilated = nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3, padding=4, dilation=2)
        self.centred, self.strided = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 4, stride=2)
        self.plane, self.first, self.cell = nn.Conv2d(1, 1, (2, 3)), nn.Parameter(torch.randn(1, 1, 4)), nn.Linear(8, 4)
        self.computed = forward

    def forward(self, x):
        return self.computed(self, x)


def own_cell(m, x):
    h, found = x.new_ones(x.shape[0], 4), []
    for frame in x.unbind(1):
        found.append(h := torch.sin(m.cell(torch.cat([frame, h], 1))))
    return torch.stack(found, 1)


STREAMING = {
    "layers in a row": (1, lambda m, x: m.gru(m.lstm(x)[0].softmax(-1))[0] * x),
    "a causal convolution": (1, lambda m, x: m.gru(m.conv(pad(x.mT, (2, 0))).mT)[0]),
    "padding that is cut off": (1, lambda m, x: m.gru(m.dilated(x.mT)[..., :-4].mT + x)[0]),
    "a stride": (2, lambda m, x: m.gru(m.strided(pad(x.mT, (2, 0))).mT)[0]),
    "a plane": (1, lambda m, x: m.gru(m.plane(pad(x[:, None], (1, 1, 1, 0)))[:, 0])[0]),
    "a learned first state": (1, lambda m, x: m.gru(x, m.first.expand(1, x.shape[0], 4))[0]),
    "a cell of one's own": (1, own_cell),
}
REFUSED = {
    "both directions": ("both", lambda m, x: m.both(x)[0]),
    "a centred convolution": ("centred", lambda m, x: m.gru(m.centred(x.mT).mT)[0]),
    "a mean": ("mean", lambda m, x: m.gru(x - x.mean(1, keepdim=True))[0]),
    "a softmax": ("softmax", lambda m, x: m.gru(x)[0].softmax(1)),
    "a flip": ("cannot stream", lambda m, x: m.gru(x.flip(1))[0]),
}


def in_chunks(model, x, edges):
    stream = model.stream()
    return np.concatenate([stream(x[:, start:end]) for start, end in pairwise(edges)], 1)


@pytest.mark.parametrize("name", STREAMING)
def test_chunks_of_any_size_give_the_numbers_of_the_whole(name, rng, tmp_path):
    granule, forward = STREAMING[name]
    module, x = Net(forward).eval(), rng.standard_normal((1, 60, 4), np.float32)
    leanlstm.save(leanlstm.Model(module, torch.randn(1, 12, 4), state="auto"), tmp_path / "model")
    model, wanted = leanlstm.load(tmp_path / "model"), module(torch.from_numpy(x)).detach()
    for edges in range(0, 61, granule), [0, 2, 8, 10, 44, 60]:
        np.testing.assert_allclose(in_chunks(model, x, edges), wanted, atol=1e-5)
    streams, rows = [model.stream(), model.stream()], np.stack([x, -x])
    together = np.concatenate([model.step(streams, rows[:, :, at : at + 4]) for at in range(0, 60, 4)], 2)
    np.testing.assert_array_equal(together, [in_chunks(model, each, range(0, 61, 4)) for each in rows])


@pytest.mark.parametrize("name", REFUSED)
def test_what_looks_ahead_or_spans_all_of_time_is_refused_by_name(name):
    message, forward = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        leanlstm.Model(Net(forward).eval(), torch.randn(1, 12, 4), state="auto")


def test_the_command_line_makes_a_file_stream(rng, tmp_path):
    pytest.importorskip("onnxruntime")
    module, x = Net(STREAMING["a causal convolution"][1]).eval(), rng.standard_normal((24, 16, 4), np.float32)
    leanlstm.export_onnx(module, tmp_path / "whole.onnx", torch.from_numpy(x[:1]))
    np.save(tmp_path / "x.npy", x)
    options = ["--samples", tmp_path / "x.npy", "--state", "auto", "--minutes", 0.02, "--standalone"]
    assert main(list(map(str, ["optimize", tmp_path / "whole.onnx", *options, "-o", tmp_path / "fast"]))) == 0
    found = in_chunks(leanlstm.load(tmp_path / "fast"), x[:1], range(17))
    np.testing.assert_allclose(found, module(torch.from_numpy(x[:1])).detach(), atol=0.03)
