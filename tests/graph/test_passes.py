"""Each pass keeps a graph's outputs, and what is known of a value is true."""

import numpy as np
import pytest
from random_graphs import SHAPE, add_linear, random_graph

from leanlstm.graph import Port, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import PASSES, simplified
from leanlstm.graph.passes.drop_zero_states import drop_zero_states
from leanlstm.graph.passes.fuse_cells import fuse_cells
from leanlstm.graph.values import values_of
from leanlstm.runtime import PackedGraph


@pytest.mark.parametrize("each", [*(each for each in PASSES if each not in (fuse_cells, drop_zero_states)), simplified])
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
