"""Other values for a graph's initializers, from a session's options or from a call's feeds."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_cases import HIDDEN, INPUTS, assert_same, model_of, noise, saved, stock, value, weights

import leanlstm
from leanlstm.formats.onnx import node_timing, placement

FEEDS = {"x": noise(6, 1, INPUTS)}
KEPT = []  # options do not keep their values alive


def tagger(last="Tanh", inputs=()):
    """With Atan, which the engine lacks, it has a region. The head's matrix is also read outside that."""
    nodes = [
        helper.make_node("LSTM", ["x", "W", "R", "B"], ["y"], hidden_size=HIDDEN),
        helper.make_node("MatMul", ["y", "head"], ["sums"]),
        helper.make_node(last, ["sums"], ["squashed"]),
        helper.make_node("Add", ["squashed", "head"], ["out"]),
    ]
    constants = weights() | {"head": noise(HIDDEN, HIDDEN) / 4}
    fed = [value(name, constants[name].shape) for name in inputs]
    return model_of(nodes, [value("x", [6, 1, INPUTS]), *fed], [value("out", [6, 1, HIDDEN, HIDDEN])], constants)


def other(model, name):
    return noise(*next(each.dims for each in model.graph.initializer if each.name == name), seed=7) / 4


def options_with(name, values):
    options, held = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(values)
    options.add_initializer(name, held)
    KEPT.append(held)
    return options


@pytest.fixture(autouse=True)
def the_engine_always_wins(monkeypatch):
    monkeypatch.setattr(placement, "_is_faster", lambda *_, **__: True)
    monkeypatch.setattr(placement, "_keeps_up", lambda *_: True)
    monkeypatch.setattr(node_timing, "speed_up", lambda *_: 2.0)


@pytest.mark.parametrize("last", ["Tanh", "Atan"], ids=["whole", "region"])
@pytest.mark.parametrize("name", ["W", "B", "head"])
def test_add_initializer_is_honoured_and_lasts(name, last, tmp_path):
    model = tagger(last)
    options = options_with(name, other(model, name))
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, FEEDS)
    assert abs(expected[0] - stock(model).run(None, FEEDS)[0]).max() > 0.01
    session = leanlstm.accelerate(model, session_options=options)
    assert session.engine or session.region_slots
    leanlstm.save(session, path := tmp_path / "fast.safetensors")
    loaded = [leanlstm.load(path, like=model, session_options=each) for each in (None, options)]
    for each in (session, pickle.loads(pickle.dumps(session)), leanlstm.restore(session), *loaded):
        assert_same(each.run(None, FEEDS), expected)

    leanlstm.save(leanlstm.accelerate(model), path)
    with pytest.raises(ValueError, match=f"add_initializer gives '{name}' other values than the file"):
        leanlstm.load(path, session_options=options)


def test_optimize_starts_from_the_given_values():
    model = tagger()
    options = options_with("R", other(model, "R"))
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, FEEDS)
    samples = [{"x": noise(6, 1, INPUTS, seed=seed)} for seed in range(12)]
    plan = leanlstm.Plan({"LSTM_0.l0.recurrent": leanlstm.Recipe("float16")})
    assert_same(
        leanlstm.optimize(model, samples, plan=plan, session_options=options).model.run(None, FEEDS), expected, 5e-3
    )


def test_whole_numbers_are_taken_and_another_shape_is_refused():
    model = tagger()
    model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "step"))
    model.graph.node.append(helper.make_node("Gather", ["out", "step"], ["one"]))
    model.graph.output.append(value("one", [1, 1, HIDDEN, HIDDEN]))
    every, one = leanlstm.accelerate(model, session_options=options_with("step", np.array([4]))).run(None, FEEDS)
    np.testing.assert_array_equal(one, every[4:5])
    with pytest.raises(ValueError, match="add_initializer gives 'W' another type or shape"):
        leanlstm.accelerate(model, session_options=options_with("W", noise(3)))


def test_external_initializers_are_refused_by_name(tmp_path):
    model, options = tagger(), onnxruntime.SessionOptions()
    leanlstm.save(leanlstm.accelerate(model), file := tmp_path / "fast.safetensors")
    KEPT.append(onnxruntime.OrtValue.ortvalue_from_numpy(other(model, "W")))
    options.add_external_initializers(["W"], KEPT[-1:])
    path = saved(model, tmp_path, save_as_external_data=True, size_threshold=0)
    for source in (path, onnx.load(path, load_external_data=False)):
        with pytest.raises(ValueError, match="add_external_initializers"):
            leanlstm.accelerate(source, session_options=options)
    with pytest.raises(ValueError, match="add_external_initializers"):
        leanlstm.load(file, session_options=options)


@pytest.mark.parametrize("last", ["Tanh", "Atan"], ids=["whole", "region"])
def test_a_linear_layers_weight_that_is_also_an_input_can_be_fed(last):
    model = tagger(last, inputs=["head"])
    session = leanlstm.accelerate(model)
    assert session.engine or session.region_slots
    for feeds in (FEEDS, FEEDS | {"head": other(model, "head")}):
        assert_same(session.run(None, feeds), stock(model).run(None, feeds))
