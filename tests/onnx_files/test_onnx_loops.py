"""ONNX's Scan and Loop, as converters write them."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx_cases import assert_same, noise, saved, stock

import leanlstm
from leanlstm import Model, Recipe

CELL = """a = MatMul(frame, W)  b = MatMul(h, R)  ab = Add(a, b)  sums = Add(ab, B)
    si, sf, sg, so = Split <axis = 1> (sums)  i = Sigmoid(si)  f = Sigmoid(sf)  g = Tanh(sg)  o = Sigmoid(so)
    kept = Mul(f, c)  added = Mul(i, g)  c1 = Add(kept, added)  squashed = Tanh(c1)  h1 = Mul(o, squashed)"""
# As tf2onnx has it: a counter of its own, the weights carried, a comparison in floats, and masking by products.
MASKED = f"""g (float[steps,2,16] x, bool[steps,2,1] mask) => (float[steps,2,64] y, float[2,64] last)
        <int32 zero = {{0}}, int32 one = {{1}}, int64[2] size = {{2, 64}}, float none = {{0}}> {{
    shape = Shape(x)  long = Gather(shape, zero)  count = Cast <to = 6> (long)  first = ConstantOfShape(size)
    real = Cast <to = 1> (count)  starts = Less(none, real)
    tn, last, hn, cn, countn, rn, y = Loop ("", starts, zero, first, first, first, count, weights) <body = step
            (int64 n, bool go, int32 t, float[2,64] shown, float[2,64] h, float[2,64] c, int32 end, float[64,256] R)
            => (bool again, int32 t1, float[2,64] shown1, float[2,64] h2, float[2,64] c2, int32 end1, float[64,256] R1,
            float[2,64] out) {{
        frame = Gather(x, t)  live = Gather(mask, t)  dead = Not(live)  on = Cast <to = 1> (live)
        off = Cast <to = 1> (dead)  {CELL}
        h_on = Mul(on, h1)  h_off = Mul(h, off)  h2 = Add(h_on, h_off)  c2 = Where(live, c1, c)
        shown_off = Mul(shown, off)  shown1 = Add(h_on, shown_off)  out = Identity(shown1)
        t1 = Add(t, one)  end1 = Identity(end)  R1 = Identity(R)
        reached = Cast <to = 1> (t1)  bound = Cast <to = 1> (end)  again = Less(reached, bound) }}> }}"""
BACKWARDS = f"""g (float[2,steps,16] x) => (float[2,steps,64] y, float[2,64] cn) <int64[2] size = {{2, 64}}> {{
    first = ConstantOfShape(size)  R = Identity(weights)
    hn, cn, y = Scan (first, first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-2], scan_output_directions = [1], body = step (h, c, frame) => (h1, c1, out) {{
        {CELL}  out = Identity(h1) }}> }}"""
GREEDY = f"""g (float[1,64] start) => (int64[n,1] tokens)
        <int64 most = {{30}}, bool yes = {{1}}, int64[1] go = {{1}}> {{
    R = Identity(weights)
    hn, cn, token_n, tokens = Loop (most, yes, start, start, go) <body = step
            (int64 n, bool on, float[1,64] h, float[1,64] c, int64[1] token)
            => (bool again, float[1,64] h1, float[1,64] c1, int64[1] next, int64[1] out) {{
        frame = Gather(table, token)  {CELL}
        next = ArgMax <axis = 1, keepdims = 0> (h1)  out = Identity(next)
        ends = Equal(next, token)  goes = Not(ends)  again = Squeeze(goes) }}> }}"""


def parsed(text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for seed, (name, shape) in enumerate(
        {"W": (16, 256), "weights": (64, 256), "B": (256,), "table": (64, 16)}.items()
    ):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(noise(*shape, seed=seed) / (1 + 5 * (seed == 1)), name)
        )
    return model


def masked_feeds(steps, seed=0):
    return {"x": noise(steps, 2, 16, seed=seed), "mask": noise(steps, 2, 1, seed=seed + 1) > -0.5}


def loops_in(model):
    return [node.op for node in model.graph.body.walk() if node.op in ("recurrent", "scan", "while")]


def test_a_masked_keras_layer_becomes_one_layer_on_every_route(tmp_path):
    path = saved(parsed(MASKED), tmp_path)
    model, session = Model(path), leanlstm.accelerate(path, Recipe("float16"))
    assert loops_in(model) == ["recurrent"]
    leanlstm.save(session, tmp_path / "session.safetensors")
    loaded = leanlstm.load(tmp_path / "session.safetensors", like=path)
    assert [entry.form for entry in leanlstm.inspect(loaded).modules] == ["float16"]
    for feeds in map(masked_feeds, (1, 20)):
        expected = stock(path).run(None, feeds)
        assert_same(model(**feeds), expected)
        assert_same(leanlstm.restore(loaded).run(None, feeds), expected)
        assert_same(Model(loaded)(**feeds), session.run(None, feeds))
        assert_same(loaded.run(None, feeds), expected, 5e-3)


def test_its_matrices_are_searched(tmp_path):
    path = saved(parsed(MASKED), tmp_path)
    result = leanlstm.optimize(path, [masked_feeds(30, seed) for seed in range(24)], max_error=0.05, minutes=0.2)
    assert result.plan.maps.keys() == {"tn.l0.input", "tn.l0.recurrent"}
    found, expected = (each.run(None, masked_feeds(200, 99))[0] for each in (result.model, stock(path)))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_a_scan_along_another_axis_and_backwards():
    model, feeds = Model(source := parsed(BACKWARDS)), {"x": noise(2, 7, 16)}
    assert loops_in(model) == ["recurrent"]
    assert_same(model(**feeds), stock(source).run(None, feeds))


def test_a_greedy_decoder_stops_where_it_does():
    model, lengths = Model(source := parsed(GREEDY)), set()
    for feeds in ({"start": noise(1, 64, seed=seed)} for seed in range(8)):
        np.testing.assert_array_equal(found := model(**feeds), stock(source).run(None, feeds)[0], strict=True)
        lengths.add(len(found))
    assert len(lengths) > 1


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.recurrent = torch.nn.Linear(4, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        h, outputs, rows = torch.zeros(x.size(0), 8), [], x.unbind(1)
        for t in range(len(rows)):
            h = torch.tanh(self.input(rows[t]) + self.recurrent(h))
            outputs.append(h)
        return torch.stack(outputs, 1), torch.cat(outputs, 1)


def test_a_list_that_pytorch_fills_in_a_loop(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "dynamo": False}
        torch.onnx.export(torch.jit.script(Scripted()), torch.randn(2, 3, 4), path := tmp_path / "loop.onnx", **options)
    model, feeds = Model(path), {"x": noise(3, 9, 4)}
    assert loops_in(model) == ["recurrent"]
    assert_same(model(**feeds), stock(path).run(None, feeds))


def test_a_loop_that_the_engine_lacks_is_named():
    source = parsed(BACKWARDS.replace("out = Identity(h1)", "out = Acos(h1)"))
    with pytest.raises(ValueError, match="Acos node"):
        Model(source)
    with pytest.raises(ValueError, match=r"(?s)found no LSTM node.*is a loop over steps"):
        leanlstm.accelerate(source)
