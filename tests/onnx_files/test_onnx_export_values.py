"""An exported file is right for lengths, masks and flags that its sample did not have, or it is not written."""

import os

import numpy as np
import pytest

import leanlstm

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
torch = pytest.importorskip("torch")
nn, rnn = torch.nn, torch.nn.utils.rnn


class Model(nn.Module):
    """`body` is the forward pass, of features and one further input."""

    def __init__(self, body, kind=nn.LSTM):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.rnn, self.embed = body, kind(4, 8, batch_first=True, bidirectional=True), nn.Embedding(30, 4)

    def forward(self, x, extra):
        return self.body(self, x, extra)

    def packed(self, x, lengths, ordered=False, **padding):
        y, _ = self.rnn(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=ordered))
        return rnn.pad_packed_sequence(y, **padding)

    def plain(self, x):
        return self.rnn(x)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fast.onnx"


def features(batch, steps):
    return torch.randn(batch, steps, 4, generator=torch.Generator().manual_seed(steps))


def mask_of(lengths, steps):
    return torch.arange(steps) < torch.as_tensor(lengths)[:, None]


def assert_right(path, model, x, extra):
    session = onnxruntime.InferenceSession(path)
    feeds = {"x": x.numpy(), "extra": extra.numpy()}
    found = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model.eval()(x, extra))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other.numpy(), atol=1e-5, strict=True)


PADDED = {
    "a value": lambda m, x, n: m.packed(x, n, batch_first=True, padding_value=-1e4)[0].amax(1),
    "minus infinity, time first": lambda m, x, n: m.packed(x, n, padding_value=-torch.inf),
    "sorted": lambda m, x, n: m.packed(x, n, True, padding_value=2.5),
    "the input's length": lambda m, x, n: m.packed(x, n, batch_first=True, total_length=x.size(1))[0],
    "a fixed length": lambda m, x, n: m.packed(x, n, batch_first=True, padding_value=1, total_length=12)[0],
    "no layer between": lambda m, x, n: rnn.pad_packed_sequence(rnn.pack_padded_sequence(m.plain(x), n, True), True, 3),
    "the last step": lambda m, x, n: m.plain(x)[torch.arange(x.shape[0]), n - 1],
}


@pytest.mark.parametrize(
    ("case", "kind"), [*((case, nn.LSTM) for case in PADDED), ("a value", nn.GRU), ("a fixed length", nn.GRU)]
)
def test_padding_is_kept_though_the_sample_has_none(path, case, kind):
    model = Model(PADDED[case], kind)
    leanlstm.export_onnx(model, path, (features(1, 6), torch.tensor([6])))
    assert_right(path, model, features(3, 9), torch.tensor([9, 4, 1]))
    assert_right(path, model, features(2, 9), torch.tensor([7, 2]))


def attended(model, x, mask):
    y = model.plain(x)
    return nn.functional.scaled_dot_product_attention(y, y, y, mask[:, None].bool())


MASKED = {
    "attention": attended,
    "added to scores": lambda m, x, mask: (m.plain(x).sum(2) - 1e4 * (1 - mask.float())).softmax(1),
    "lengths": lambda m, x, mask: m.packed(x, mask.sum(1).long(), padding_value=-1)[0],
    "the last step": lambda m, x, mask: m.plain(x)[torch.arange(x.shape[0]), mask.sum(1).long() - 1],
}


@pytest.mark.parametrize(
    ("case", "kind"), list(zip(MASKED, (torch.bool, torch.float32, torch.int64, torch.bool), strict=True))
)
@pytest.mark.parametrize("lengths", [[5], [5, 1, 1]])
def test_a_mask_is_exported(path, case, kind, lengths):
    model = Model(MASKED[case])
    leanlstm.export_onnx(model, path, (features(len(lengths), 5), mask_of(lengths, 5).to(kind)))
    assert_right(path, model, features(3, 8), mask_of([3, 8, 1], 8).to(kind))


def test_values_at_which_rounding_decides_are_not_held_against_a_file(path):
    waves = torch.cos(torch.arange(64.0)[:, None] * torch.arange(1, 5) * (2 * torch.pi / 32))

    def body(model, x, audio):  # a step has no energy at these frequencies, so its logarithm is that of an error
        return model.plain(x + ((audio @ waves).abs() + 1e-12).log()[:, None] / 10)

    model = Model(body)
    leanlstm.export_onnx(model, path, (features(1, 5), torch.zeros(1, 64)))
    assert_right(path, model, features(1, 7), features(1, 16).reshape(1, 64))


def unless_full(model, x, full):
    return model.plain(x if full.all() else x * full.reshape(*x.shape[:2], 1))


def flipped(model, x, flag):
    return model.plain(x.flip(1) if flag else x)


GAPPY = mask_of([4], 6)
DECIDING = {  # with the sample's value, and one that leads elsewhere
    "a flag": (flipped, False, True),
    "a whole flag": (flipped, [1], [0]),
    "a position": (lambda m, x, at: m.plain(x)[:, at.item()], 0, 3),
    "the longest": (lambda m, x, n: m.plain(x)[:, : n.max().item()], [4], [2]),
    "equal lengths": (lambda m, x, n: m.plain(x) * (1 if n.min() == n.max() else n.sum()), [4], [4, 2]),
    "a full mask": (unless_full, [[True] * 6], GAPPY),
    "a mask of floats": (unless_full, [[1.0] * 6], GAPPY.float()),
    "an empty mask": (lambda m, x, mask: unless_full(m, x, ~mask), [[False] * 6], GAPPY),
    "padding tokens": (lambda m, x, ids: unless_full(m, x + m.embed(ids), ids != 0), [range(5, 11)], 7 * GAPPY),
    "a scale": (lambda m, x, scale: m.plain(x * scale.item()), 0.3, 2.0),
    "a peak": (lambda m, x, other: m.plain(x + other / other.abs().max().item()), [0.3, -2, 1, 4], [9.0, 1, 1, 1]),
}


@pytest.mark.parametrize("case", DECIDING)
def test_a_value_that_python_reads_stays_open(path, case):
    body, *values = DECIDING[case]
    leanlstm.export_onnx(model := Model(body), path, (features(1, 6), torch.as_tensor(values[0])))
    for extra in values:
        assert_right(path, model, features(1, 6), torch.as_tensor(extra))


@pytest.mark.parametrize("number", [int, float])
def test_a_value_that_becomes_a_python_number_is_refused_with_its_line(path, number):
    with pytest.raises(ValueError, match=r"test_onnx_export_values.py:\d+ .* makes a Python number"):
        leanlstm.export_onnx(Model(lambda m, x, n: m.plain(x) * number(n)), path, (features(1, 6), torch.tensor(3)))
    assert not path.exists()


def test_a_session_is_checked_with_ragged_lengths(path, monkeypatch):
    from leanlstm.formats.onnx import export, layers

    def without_lengths(graph, network, x, lengths, h, c):
        return write(graph, network, x, None, h, c)

    source, write = path.with_name("source.onnx"), layers.write_network
    model = Model(lambda m, x, n: m.packed(x, n)[0])
    leanlstm.export_onnx(model, source, sample := (features(3, 6), torch.tensor([6, 6, 6])))
    session = leanlstm.accelerate(source, include="*")
    leanlstm.export_onnx(session, path)
    assert_right(path, model, features(3, 9), torch.tensor([2, 9, 4]))
    monkeypatch.setattr(layers, "write_network", without_lengths)
    monkeypatch.setattr(export, "made_up_trials", lambda _: [])  # whose lengths of 1 would show it too
    with pytest.raises(ValueError, match="the sample with other values of extra"):
        leanlstm.export_onnx(session, path, tuple(each.numpy() for each in sample))
