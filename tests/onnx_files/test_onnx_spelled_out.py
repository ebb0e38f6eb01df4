"""Cells that are written as products and gates, and ONNX Runtime's quantised LSTM."""

import warnings

import numpy as np
import pytest
import torch
from graph_cases import Drawn, matrix, spelled_out, tagger, tagger_feeds
from onnx_cases import assert_same, noise, saved, stock, value
from onnxruntime.quantization import QuantType, quantize_dynamic

import leanlstm


def assert_is_read(path, feeds, kinds):
    assert [entry.kind for entry in leanlstm.inspect(path).modules] == kinds
    expected, found = stock(path).run(None, feeds), leanlstm.Model(path, feeds)(**feeds)
    assert_same(found if isinstance(found, tuple) else [found], expected)
    if kinds:
        assert_same(leanlstm.accelerate(path, include="*").run(None, feeds), expected)


class Unrolled(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, h):
        state = (h, h.cos()) if isinstance(self.cell, torch.nn.LSTMCell) else h
        for step in range(2):
            state = self.cell(x[step], state)
        return state


@pytest.mark.parametrize("inputs", [5, 9])
@pytest.mark.parametrize("family", ["LSTM", "GRU"])
def test_the_cells_of_pytorch(tmp_path, family, inputs):
    feeds, module = (
        {"x": noise(2, 3, inputs), "h": noise(3, 9)},
        Unrolled(getattr(torch.nn, f"{family}Cell")(inputs, 9)),
    )
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(module, arguments, tmp_path / "cell.onnx", input_names=list(feeds), dynamo=False)
    assert_is_read(tmp_path / "cell.onnx", feeds, [f"{family}({inputs}, 9)"] * 2)


@pytest.mark.parametrize(("one", "kinds"), [(1.0, ["GRU(4, 6)"]), (2.0, [])])
def test_a_gru_as_keras_writes_it_and_what_only_looks_like_one(tmp_path, one, kinds):
    g = Drawn()
    sums = [g("Add", g("MatMul", name, matrix(18, n).T), noise(18, seed=n)) for name, n in (("x", 4), ("h", 6))]
    z, r, n = ([g("Slice", each, [at], [at + 6], [-1]) for each in sums] for at in (0, 6, 12))
    update, reset = (g("Sigmoid", g("Add", *pair)) for pair in (z, r))
    candidate = g("Tanh", g("Add", n[0], g("Mul", reset, n[1])))
    g("Add", g("Mul", update, "h"), g("Mul", g("Sub", one, update), candidate), outputs=["hn"])
    path = saved(g.model([value("x", [None, 4]), value("h", [None, 6])], [value("hn", [None, 6])]), tmp_path)
    for rows in (3, 1):  # a state of one row is shared
        assert_is_read(path, {"x": noise(3, 4), "h": noise(rows, 6)}, kinds)


def test_such_a_cell_is_searched_against_the_graph_as_written(tmp_path):
    path, clips = saved(spelled_out(), tmp_path), [{"x": noise(20, 1, 20, seed=seed)} for seed in range(24)]
    result = leanlstm.optimize(path, clips, state={"hn": "h", "cn": "c"}, minutes=0.3)
    assert result.plan.maps.keys() == {"v10.l0.input", "v10.l0.recurrent", "v13"}
    assert result.model.parts["v10"].inputs == 20


@pytest.mark.parametrize(("levels", "per_channel"), [(QuantType.QInt8, True), (QuantType.QUInt8, False)])
def test_a_quantised_lstm(tmp_path, levels, per_channel):
    source, path, feeds = saved(tagger(), tmp_path), tmp_path / "int8.onnx", tagger_feeds()
    quantize_dynamic(source, path, ["LSTM"], per_channel=per_channel, weight_type=levels)
    with pytest.warns(UserWarning, match="was quantised by ONNX Runtime"):
        session = leanlstm.accelerate(path, include="*")
    assert [entry.form for entry in leanlstm.inspect(session).modules] == ["int8"]
    exact = stock(source).run(None, feeds)
    assert_same(session.run(None, feeds), exact, 0.05)
    assert 0 < np.abs(leanlstm.Model(path)(**feeds)[0] - exact[0]).max() < 0.02
