"""Small ONNX models, one for each way in which a graph takes its inputs."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FEATURES = 3


def write_model(path, shape=("n", "t", FEATURES), *, steps_first=False, state=False, rate=False, hidden=8, name="lstm"):
    """`x` goes through an LSTM. With `state`, there are also h and c, in and out; with `rate`, an integer scalar."""
    rng, features = np.random.default_rng(0), shape[-1]
    weights = {
        "W": rng.normal(0, features**-0.5, (1, 4 * hidden, features)),
        "R": rng.normal(0, hidden**-0.5, (1, 4 * hidden, hidden)),
    }
    inputs, outputs = [_value("x", shape)], [_value("y", (None, 1, None, hidden))]
    nodes = [helper.make_node("Transpose", ["x"], ["steps"], perm=[0, 1, 2] if steps_first else [1, 0, 2])]
    given, made = ["steps", "W", "R"], ["out"]
    if state:
        given, made = [*given, "", "", "h", "c"], [*made, "hn", "cn"]
        inputs += [_value(each, (1, 1, hidden)) for each in ("h", "c")]
        outputs += [_value(each, (1, 1, hidden)) for each in ("hn", "cn")]
    nodes.append(helper.make_node("LSTM", given, made, name=name, hidden_size=hidden))
    if rate:
        inputs.append(helper.make_tensor_value_info("sr", TensorProto.INT64, []))
        nodes.append(helper.make_node("Cast", ["sr"], ["scale"], to=TensorProto.FLOAT))
    nodes.append(helper.make_node("Mul", ["out", "scale"], ["y"]) if rate else helper.make_node("Neg", ["out"], ["y"]))
    return _write(path, nodes, inputs, outputs, weights)


def write_without_lstm(path):
    return _write(path, [helper.make_node("Relu", ["x"], ["y"])], [_value("x", (1, 3))], [_value("y", (1, 3))], {})


def _value(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _write(path, nodes, inputs, outputs, weights):
    tensors = [numpy_helper.from_array(values.astype("f"), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "small", inputs, outputs, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
