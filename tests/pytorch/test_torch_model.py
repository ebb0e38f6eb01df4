"""A PyTorch model as a whole `Model`."""

import numpy as np
import pytest
import torch
from torch import nn

import leanlstm
from leanlstm import Model, Recipe

pytest.importorskip("onnx")


class Reader(nn.Module):
    """An embedding, a convolution, a recurrent layer, and attention or pooling over its steps."""

    def __init__(self, layer, pools=False):
        super().__init__()
        self.embed, self.conv, self.rnn, self.pools = nn.Embedding(30, 8), nn.Conv1d(8, 12, 3, padding=1), layer, pools
        width = (layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional)
        self.norm, self.score, self.head = nn.LayerNorm(width), nn.Linear(width, 1), nn.Linear(width, 5)

    def forward(self, ids):
        y = self.norm(self.rnn(self.conv(self.embed(ids).transpose(1, 2)).relu().transpose(1, 2))[0])
        return self.head(y.amax(1) if self.pools else (self.score(y).softmax(1) * y).sum(1))


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 9)

    def forward(self, x, unused, h):
        h = self.cell(x, h)
        return {"y": h.tanh(), "h": h}


def ids(batch, steps):
    return torch.randint(30, (batch, steps), generator=torch.Generator().manual_seed(steps))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("kind", "options", "pools"),
    [
        (nn.LSTM, {"bidirectional": True}, False),
        (nn.LSTM, {"proj_size": 6}, True),
        (nn.GRU, {}, True),
        (nn.RNN, {}, False),
    ],
)
def test_it_matches_at_other_lengths_and_batches(kind, options, pools):
    module = Reader(kind(12, 20, 2, batch_first=True, **options), pools).eval()
    model = Model(module, ids(2, 6))
    assert [(port.name, port.shape) for port in model.inputs] == [("ids", (None, None))]
    for each in (ids(1, 1), ids(5, 33)):
        np.testing.assert_allclose(model(each.numpy()), module(each), atol=1e-5)


@pytest.mark.parametrize("ordered", [False, True])
def test_packed_sequences(ordered):
    class Packing(Reader):
        def forward(self, ids, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.embed(ids), lengths, True, ordered)
            y, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True)
            return self.head(y.sum(1) / lengths[:, None])

    module = Packing(nn.LSTM(8, 10, bidirectional=True)).eval()
    model = Model(module, (ids(2, 6), torch.tensor([6, 4])))
    other = ids(3, 9), torch.tensor([8, 3, 1] if ordered else [3, 9, 1])
    np.testing.assert_allclose(model(*other), module(*other), atol=1e-5)


def test_the_forms_of_an_accelerated_model_are_kept():
    module = Reader(nn.LSTM(12, 48, batch_first=True)).eval()
    fast, sample = leanlstm.accelerate(module, Recipe("int8", rank=8)), ids(2, 6)
    found = Model(fast, ids(1, 4))(sample)
    np.testing.assert_allclose(found, fast(sample), atol=1e-3)
    assert abs(found - module(sample).numpy()).max() > 0.01


def test_a_narrowed_result_is_kept():
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(3, 64, batch_first=True), nn.Linear(64, 4)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    samples = list(torch.randn(12, 2, 80, 3))
    result = leanlstm.optimize(Last().eval(), samples, plan=leanlstm.Plan({}, widths={"lstm.l0": 16}), max_error=9)
    model = Model(result, samples[0])
    assert model.graph.parts["lstm"].layers[0][0].hidden == 16
    np.testing.assert_allclose(model(samples[1]), result.model(samples[1]), atol=1e-5)


def test_a_cell_streams():
    module, clip, h = Step(), torch.randn(5, 1, 4), torch.zeros(1, 9)
    stream = Model(module, (clip[0], clip[0], h), state={"output_h": "h"}).stream()
    for x in clip:
        y, h = module(x, x, h).values()
        np.testing.assert_allclose(stream(x, x), y, atol=1e-5)


def test_an_operator_that_the_engine_lacks_is_named():
    module = Reader(nn.GRU(12, 20, batch_first=True)).eval()
    module.norm.register_forward_hook(lambda _, __, y: y.erfinv())
    with pytest.raises(ValueError, match=r"erfinv at test_torch_model.py:\d+ .* what the engine lacks to PyTorch"):
        Model(module, ids(2, 6))
    with pytest.raises(ValueError, match="takes a sample"):
        Model(module)


class Joined(Reader):
    """Its head reads the embedding, and the layer twice: pooled, and through attention."""

    def forward(self, ids):
        rows = self.embed(ids)
        y = self.rnn(rows)[0]
        return self.head(torch.cat([y.mean(1), rows[:, 0], (self.score(y).softmax(1) * y).sum(1)], -1))


def test_narrowing_follows_pooling_attention_and_concatenation():
    module, samples = Joined(nn.GRU(8, 96, batch_first=True)).eval(), [ids(2, steps) for steps in range(60, 84)]
    module.head = nn.Linear(200, 5)
    result = leanlstm.optimize(module, samples, plan=leanlstm.Plan({}, widths={"rnn.l0": 48}), max_error=0.3)
    model = Model(result, samples[0])
    assert (model.graph.parts["score"].map.inputs, model.graph.parts["head"].map.inputs) == (48, 104)
    assert np.linalg.norm(model(ids(9, 7)) - module(ids(9, 7)).numpy()) < 0.1 * module(ids(9, 7)).norm()


def test_the_verdict():
    module = Reader(nn.LSTM(12, 20, batch_first=True)).eval()
    for subject in (module, Model(module, ids(2, 6))):
        verdict = leanlstm.inspect(subject, ids(2, 60)).verdict
        assert (verdict.obstacle, verdict.bound, verdict.engine_shares) == (None, None, pytest.approx(verdict.shares))
        assert min(verdict.shares["recurrent layers"], verdict.shares["linear layers"], verdict.int8_speedup) > 0
    module.norm.register_forward_hook(lambda _, __, y: y.erfinv())
    verdict = leanlstm.inspect(module, ids(2, 60)).verdict
    assert "erfinv" in verdict.obstacle
    assert verdict.bound > 1
    assert not module.rnn._forward_hooks
