"""ONNX's GRU and RNN nodes against ONNX Runtime. Every gate has random weights of its own."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import leanlstm
from leanlstm import Recipe

STEPS, BATCH, INPUTS, HIDDEN = 6, 3, 5, 19
GATES = {"GRU": 3, "RNN": 1}
OWN = [("GRU", {"linear_before_reset": 0}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]
CURVES = {
    "Relu": [],
    "Softsign": [],
    "Softplus": [],
    "Sigmoid": [],
    "LeakyRelu": [0.1],
    "Elu": [0.7],
    "ThresholdedRelu": [0.05],
    "Affine": [0.4, 0.1],
    "ScaledTanh": [0.9, 0.6],
    "HardSigmoid": [0.3, 0.4],
}


def saved(folder, rng, operator, *, ways=1, bias=True, **attributes):
    rows = GATES[operator] * HIDDEN
    shapes = {"W": (ways, rows, INPUTS), "R": (ways, rows, HIDDEN)} | ({"B": (ways, 2 * rows)} if bias else {})
    weights = [numpy_helper.from_array(rng.uniform(-0.3, 0.3, n).astype("f"), name) for name, n in shapes.items()]
    names = ["x", "W", "R", "B" if bias else "", "lengths", "h"]
    node = helper.make_node(operator, names, ["y", "last"], "node", hidden_size=HIDDEN, **attributes)
    typed = [("x", TensorProto.FLOAT, 3), ("lengths", TensorProto.INT32, 1), ("h", TensorProto.FLOAT, 3)]
    typed += [("y", TensorProto.FLOAT, 4), ("last", TensorProto.FLOAT, 3)]
    values = [helper.make_tensor_value_info(name, kind, [None] * rank) for name, kind, rank in typed]
    graph = helper.make_graph([node], "graph", values[:3], values[3:], weights)
    path = folder / f"{len(list(folder.iterdir()))}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def feeds_for(rng, ways=1, lengths=(STEPS, 2, 4)):
    x, h = rng.standard_normal((STEPS, BATCH, INPUTS), "f"), rng.standard_normal((ways, BATCH, HIDDEN), "f")
    return {"x": x, "h": 0.5 * h, "lengths": np.array(lengths, np.int32)}


def assert_same_answers(found, expected, tolerance=2e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=tolerance, strict=True)


def assert_matches_onnx_runtime(path, feeds):
    session, expected = leanlstm.accelerate(path, include="*"), onnxruntime.InferenceSession(path).run(None, feeds)
    assert leanlstm.inspect(session).fast
    assert_same_answers(session.run(None, feeds), expected)
    assert_same_answers(leanlstm.restore(session).run(None, feeds), expected)


@pytest.mark.parametrize(("operator", "own"), OWN, ids=str)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"clip": 0.4}], ids=str)
@pytest.mark.parametrize("lengths", [(STEPS,) * 3, (STEPS, 2, 4), (3, 0, 1)], ids=str)
def test_directions_lengths_biases_and_clipping(tmp_path, rng, operator, own, direction, options, lengths):
    ways = 1 + (direction == "bidirectional")
    path = saved(tmp_path, rng, operator, ways=ways, direction=direction, **own, **options)
    assert_matches_onnx_runtime(path, feeds_for(rng, ways, lengths))


@pytest.mark.parametrize(("operator", "own"), OWN, ids=str)
@pytest.mark.parametrize("name", CURVES)
def test_activations(tmp_path, rng, operator, own, name):
    first, alphas, betas = (["HardSigmoid"], [0.25], [0.45]) if operator == "GRU" else ([], [], [])
    lists = {"activation_alpha": alphas + CURVES[name][:1], "activation_beta": betas + CURVES[name][1:]}
    lists = {key: values for key, values in lists.items() if values}
    assert_matches_onnx_runtime(
        saved(tmp_path, rng, operator, activations=[*first, name], **own, **lists), feeds_for(rng)
    )


@pytest.mark.parametrize(("operator", "own"), OWN, ids=str)
def test_the_batch_may_come_first(tmp_path, operator, own):
    usual, turned = (saved(tmp_path, np.random.default_rng(0), operator, layout=each, **own) for each in (0, 1))
    feeds = feeds_for(np.random.default_rng(1))
    y, last = onnxruntime.InferenceSession(usual).run(None, feeds)
    found = leanlstm.accelerate(turned, include="*").run(None, feeds | {key: feeds[key].swapaxes(0, 1) for key in "xh"})
    assert_same_answers(found, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


@pytest.mark.parametrize(("operator", "own"), OWN, ids=str)
def test_a_lossy_session_is_saved_and_exported(tmp_path, rng, operator, own):
    path, feeds = saved(tmp_path, rng, operator, **own), feeds_for(rng)
    session = leanlstm.accelerate(path, Recipe("int8", 4), include="*")
    leanlstm.save(session, tmp_path / "saved")
    assert_same_answers(leanlstm.load(tmp_path / "saved", like=path).run(None, feeds), session.run(None, feeds), 0)
    leanlstm.export_onnx(session, tmp_path / "session.onnx", feeds)
    assert_same_answers(
        onnxruntime.InferenceSession(tmp_path / "session.onnx").run(None, feeds), session.run(None, feeds), 0.03
    )
    engine = leanlstm.load(tmp_path / "saved")
    leanlstm.export_onnx(engine, tmp_path / "engine.onnx", (feeds["x"], feeds["h"]))
    y, h = onnxruntime.InferenceSession(tmp_path / "engine.onnx").run(None, {"x": feeds["x"], "h0": feeds["h"]})
    expected, state = engine.run(feeds["x"], feeds["h"])
    assert_same_answers([y, h], [expected, state.h], 0.03)


@pytest.mark.parametrize(("operator", "own"), OWN, ids=str)
def test_a_search_checks_int8_on_a_node(tmp_path, rng, operator, own):
    samples = [feeds_for(rng) for _ in range(24)]
    result = leanlstm.optimize(saved(tmp_path, rng, operator, **own), samples, techniques=["precision"], minutes=0.1)
    assert 0 < result.plan.measured["trials"][0]["error"] < 0.02


@pytest.mark.parametrize(
    "attributes",
    [
        {"activations": ["Tanh", "Tanh"]},
        {"activations": ["Relu", "Tanh"], "direction": "reverse"},
        {"activations": ["LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.6]},
        {"clip": -1.0},
        {"__note": 1},
    ],
    ids=str,
)
def test_what_only_onnx_runtime_allows_an_rnn(tmp_path, rng, attributes):
    path, feeds = saved(tmp_path, rng, "RNN", **attributes), feeds_for(rng)
    assert_matches_onnx_runtime(path, feeds)
    assert_same_answers(leanlstm.Model(path, feeds)(**feeds), onnxruntime.InferenceSession(path).run(None, feeds))
