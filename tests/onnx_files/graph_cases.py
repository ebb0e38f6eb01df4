"""Small ONNX graphs with more in them than a recurrent node."""

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx_cases import assert_same, model_of, noise, stock, value, weights

from leanlstm.graph import reference
from leanlstm.runtime import PackedGraph


class Drawn:
    """A graph that is put together call by call. An input that is not a name becomes a constant."""

    def __init__(self, prefix="v"):
        self.nodes, self.constants, self._prefix = [], {}, prefix

    def __call__(self, operator, *inputs, outputs=1, **attributes):
        names = []
        for each in inputs:
            if not isinstance(each, str):
                array = np.asarray(each)
                name = f"{self._prefix}_constant{len(self.constants)}"
                self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
            names.append(each if isinstance(each, str) else name)
        made = [f"{self._prefix}{len(self.nodes)}_{at}" for at in range(outputs)] if type(outputs) is int else outputs
        self.nodes.append(helper.make_node(operator, names, made, f"{self._prefix}{len(self.nodes)}", **attributes))
        return made[0] if len(made) == 1 else made

    def model(self, inputs, outputs, opset=17):
        return model_of(self.nodes, inputs, outputs, self.constants, opset)


def described(name, array):
    return value(name, [None] * np.ndim(array), helper.np_dtype_to_tensor_dtype(array.dtype))


def finished(drawn, feeds, names, opset=17):
    """With the outputs' types as ONNX Runtime finds them."""
    inputs = [described(*each) for each in feeds.items()]
    expected = stock(drawn.model(inputs, [onnx.ValueInfoProto(name=name) for name in names], opset)).run(None, feeds)
    return drawn.model(inputs, list(map(described, names, expected)), opset), expected


def assert_as_expected(graph, feeds, expected, tolerance=2e-5):
    for found in (PackedGraph.of(graph).run(feeds), reference.run(graph, feeds)):
        assert [each.dtype for each in found] == [each.dtype for each in expected]
        assert_same(found, expected, tolerance)


def matrix(*shape, seed=0):
    return noise(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def tagger(hidden=32):
    """ids (batch, steps) and a state to scores and that state: an embedding, a convolution, an LSTM and a head."""
    g = Drawn()
    rows = g("Transpose", g("Gather", noise(50, 12), "ids"), perm=[0, 2, 1])
    features = g("Relu", g("Conv", rows, matrix(24, 12, 3), noise(24), pads=[2, 0]))
    given = weights(hidden=hidden, inputs=24).values()
    x = g("Transpose", features, perm=[2, 0, 1])
    y, *_ = g("LSTM", x, *given, "", "h", "c", outputs=["y", "hn", "cn"], hidden_size=hidden)
    g("Add", g("MatMul", g("Squeeze", y, [1]), matrix(40, hidden).T), noise(40) / 9, outputs=["scores"])
    state = [[1, "batch", hidden]] * 2
    inputs = [value("ids", ["batch", "steps"], TensorProto.INT64), *map(value, "hc", state)]
    return g.model(inputs, [value("scores", ["steps", "batch", 40]), *map(value, ["hn", "cn"], state)])


def tagger_feeds(batch=2, steps=7, seed=0, hidden=32):
    state = {name: noise(1, batch, hidden, seed=seed + ord(name)) / 2 for name in "hc"}
    return {"ids": np.random.default_rng(seed).integers(0, 50, (batch, steps)), **state}


def spelled_out(inputs=20, hidden=64):
    """One step of an LSTM as products and gates, and a head."""
    g = Drawn()
    own = g("Gemm", "h", matrix(4 * hidden, hidden), transB=1)
    sums = g("Add", g("Gemm", "x", matrix(4 * hidden, inputs), noise(4 * hidden), transB=1), own)
    i, f, candidate, o = g("Split", sums, outputs=4, axis=1)
    kept, new = g("Mul", g("Sigmoid", f), "c"), g("Mul", g("Sigmoid", i), g("Tanh", candidate))
    g("Mul", g("Sigmoid", o), g("Tanh", g("Add", kept, new, outputs=["cn"])), outputs=["hn"])
    g("Gemm", "hn", matrix(8, hidden), transB=1, outputs=["y"])
    state = [[1, hidden]] * 2
    return g.model(
        [value("x", [1, inputs]), *map(value, "hc", state)], [value("y", [1, 8]), *map(value, ["hn", "cn"], state)]
    )
