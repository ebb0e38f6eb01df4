"""Each pass keeps a graph's outputs, and what is known of a value is true."""

import numpy as np
import pytest

from leanlstm.core import Affine, LinearMap
from leanlstm.graph import Port, layers, reference, windows
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import PASSES, simplified
from leanlstm.graph.passes.fuse_cells import fuse_cells
from leanlstm.graph.values import values_of
from leanlstm.runtime import PackedGraph

SHAPE = (3, 4, 3)


def add_linear(g, rng, x, inputs, outputs):
    name = f"linear_{len(g.parts)}"
    g.parts[name] = Affine(
        LinearMap.of(rng.normal(size=(outputs, inputs)).astype("f")), rng.normal(size=outputs).astype("f")
    )
    return g.add_layer("linear", name, [x], 1)[0]


def random_graph(rng):
    """Linear layers, transpositions and constants on axes of like sizes, so that a wrong axis would go unnoticed."""
    g = GraphBuilder([Port("x", "float32", (None, *SHAPE[1:]) if rng.random() < 0.8 else None)])
    made, x, shape = [], 0, list(SHAPE)

    def step(x, shape):
        kind = rng.choice(["linear", "transpose", "constant", "constant", "constant", "other"])
        if kind == "linear":
            return add_linear(g, rng, x, shape[-1], 3), [*shape[:-1], 3]
        if kind == "transpose":
            order = rng.permutation(len(shape)) if rng.random() < 0.6 else np.arange(len(shape))[::-1]
            return g("transpose", x, None if (np.diff(order) < 0).all() else order), [shape[at] for at in order]
        if kind == "constant":
            sizes = [size if rng.random() < 0.4 else 1 for size in [1] * (rng.random() < 0.1) + shape]
            constant = rng.uniform(0.5, 2, sizes[rng.integers(len(sizes) + 1) :])
            op, pair = rng.choice(["add", "subtract", "multiply", "divide"]), [x, constant][:: rng.choice([1, 1, -1])]
            return g(str(op), *pair), list(np.broadcast_shapes(tuple(shape), constant.shape))
        if rng.random() < 0.2 and len(shape) == 3:
            padded, window = g("pad", x, [0, 1, 0, 0, 1, 0], None), [windows.Window(3, 1, 1, (0, 0))]
            weights = rng.normal(size=(shape[-1], 3, shape[-1])).astype("f")
            return windows.convolution(g, f"conv_{len(g.parts)}", padded, window, weights, None, 1), shape
        axis = int(rng.integers(len(shape)))
        others = [
            lambda: g("softmax", x, np.array(axis)),
            lambda: g("add", x, g("mean", x, [axis])),
            lambda: g("squeeze", g("unsqueeze", x, [axis]), [axis]),
            lambda: g("reshape", g("flatten", x, np.array(axis)), g("shape", x), None),
            lambda: g("gather", g("concatenate", np.array(axis), x, x), np.arange(shape[axis]), np.array(axis)),
            lambda: layers.tile(g, x, g.constant([1] * len(shape))),
            lambda: g.branch(g("less", g("size", x), np.array(30)), lambda: [g("tanh", x)], lambda: [x])[0],
        ]
        return rng.choice(others)(), shape

    for _ in range(12):
        x, shape = step(x, shape)
        made.append(x)
    results = [x, *rng.choice(made, rng.integers(2)).tolist()]
    return g.finish([Port(f"y{at}", "float32", None) for at in range(len(results))], results)


@pytest.mark.parametrize("each", [*(each for each in PASSES if each is not fuse_cells), simplified])
def test_a_pass_keeps_the_outputs_of_random_graphs(each, rng):
    saved = 0
    for _ in range(150):
        graph, feeds = random_graph(rng), {"x": rng.normal(size=SHAPE).astype("f")}
        saved += len([*graph.body.walk()]) - len([*(simpler := each(graph)).body.walk()])
        for found, expected in zip(reference.run(simpler, feeds), reference.run(graph, feeds), strict=True):
            np.testing.assert_allclose(found, expected, 2e-2, 1e-4 * abs(expected).max(), strict=True)
        assert len(PackedGraph.of(simpler).run(feeds)) == len(graph.outputs)
    assert saved > 20


def test_what_is_known_of_each_value_is_true(rng):
    known = 0
    for _ in range(100):
        graph = random_graph(rng)
        values, made = values_of(graph), [value for node in graph.body.nodes for value in node.outputs]
        ports = tuple(Port("", "float32" if values[each].is_real else "int64", None) for each in made)
        probe = type(graph)(graph.inputs, ports, graph.constants, graph.body._replace(results=tuple(made)), graph.parts)
        for value, array in zip(map(values.get, made), reference.run(probe, {"x": np.ones(SHAPE, "f")}), strict=True):
            assert all(user is None or {*user.inputs} & {*value.producer.outputs} for user in value.users)
            for size, found in zip(value.shape or (), array.shape, strict=value.shape is not None):
                known += size is not None
                assert size in (None, found) or (size, found) == ("x.0", SHAPE[0])
    assert known > 1000


def test_a_norm_between_transpositions_leaves_only_its_layer(rng):
    g = GraphBuilder([Port("x", "float32", (None, None, 5))])
    y = g("transpose", add_linear(g, rng, 0, 5, 4), [0, 2, 1])
    y = g("add", g("multiply", g("transpose", y, None), np.arange(4.0)[:, None]), np.ones((4, 1)))
    graph = g.finish([Port("y", "float32", None)], [g("transpose", g("transpose", y, None), [0, 2, 1])])
    assert [node.op for node in simplified(graph).body.nodes] == ["linear"]


def test_a_mask_and_a_shared_layer_are_not_folded(rng):
    g = GraphBuilder([Port("x", "float32", (None, 2))])
    masked, once = g("add", add_linear(g, rng, 0, 2, 2), [0, -np.inf]), add_linear(g, rng, 0, 2, 2)
    twice = g("multiply", g.add_layer("linear", "linear_1", [once], 1)[0], 2.0)
    graph = g.finish([Port(name, "float32", None) for name in "ab"], [masked, twice])
    assert simplified(graph).parts == graph.parts
