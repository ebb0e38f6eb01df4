"""Small ONNX graphs, with other random weights for every gate, and ONNX Runtime as their oracle."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import leanlstm

INPUTS, HIDDEN = 5, 19


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def weights(ways=1, hidden=HIDDEN, inputs=INPUTS, roles="WRB"):
    shapes = {"W": (4 * hidden, inputs), "R": (4 * hidden, hidden), "B": (8 * hidden,), "P": (3 * hidden,)}
    return {role: noise(ways, *shapes[role], seed=ord(role)) * np.float32(1.3 / hidden**0.5) for role in roles}


def model_of(nodes, inputs, outputs, constants, opset=17, **options):
    tensors = [numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    imports = [
        helper.make_opsetid(domain, version) for domain, version in [("", opset), ("com.microsoft", 1), ("own", 1)]
    ]
    return helper.make_model(graph, opset_imports=imports, ir_version=9, **options)


def one_node(roles="WRB", given=("lengths", "h", "c"), hidden=HIDDEN, **attributes):
    """With the inputs x and `given`, and the outputs y, hn and cn."""
    ways = 1 + (attributes.get("direction") == "bidirectional")
    names = [each if each in (*roles, *given) else "" for each in ("W", "R", "B", "lengths", "h", "c", "P")]
    node = helper.make_node("LSTM", ["x", *names], ["y", "hn", "cn"], "lstm", hidden_size=hidden, **attributes)
    inputs = [value("x", ["a", "b", INPUTS])]
    inputs += [value(n, ["b"], TensorProto.INT32) if n == "lengths" else value(n, [None, None, hidden]) for n in given]
    outputs = [value("y", [None] * 4), value("hn", [None] * 3), value("cn", [None] * 3)]
    return model_of([node], inputs, outputs, weights(ways, hidden, roles=roles))


def feeds_for(model, lengths=(7, 2, 0, 5), steps=7, seed=0):
    ways, _, hidden = next(each.dims for each in model.graph.initializer if each.name == "R")
    state = {name: noise(ways, len(lengths), hidden, seed=ord(name) + seed) for name in "hc"}
    known = {"x": noise(steps, len(lengths), INPUTS, seed=seed), "lengths": np.array(lengths, np.int32), **state}
    return {each.name: known[each.name] for each in model.graph.input if each.name in known}


def saved(model, folder, name="model.onnx", **options):
    onnx.save(model, folder / name, **options)
    return folder / name


def stock(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def forced(path, recipe=None, **options):
    return leanlstm.accelerate(path, recipe, include="*", **options)


def assert_same(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
