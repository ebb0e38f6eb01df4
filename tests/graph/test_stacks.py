"""Recurrent layers become one network only where that changes nothing."""

import numpy as np
import pytest
from random_networks import FORWARD, REVERSE, normal, random_network

from leanlstm.graph import Port, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.stack_layers import stack_layers

N = 4  # steps, rows and units alike, so that a wrong axis would go unnoticed


@pytest.mark.parametrize("flaw", [None, "axes", "reader", "last state", "first state", "lengths", "direction"])
def test_layers_are_stacked_unless_something_tells_them_apart(flaw, rng):
    g, x, results = GraphBuilder([Port("x", "float32", (None, None, N))]), 0, []
    for name in "abc":
        own = flaw if name == "b" else None
        g.parts[name] = random_network(rng, N, N, 1, directions=REVERSE if own == "direction" else FORWARD)
        h = g.constant(np.full((1, N, N), float(own == "first state")))
        lengths = g.constant([1, 2, 3, 4]) if own == "lengths" else None
        y, h, _ = g.add_layer("recurrent", name, [x, lengths, h, None, None], 3)
        x = g("squeeze", g("transpose", g("reshape", y, [0, 0, 1, N], None), [0, 2, 1, 3]), [1])
        x = g("transpose", x, [1, 0, 2]) if own == "axes" else x
        results += {"reader": [x], "last state": [h]}.get(own, [])
    graph = g.finish([Port(f"y{at}", "float32", None) for at in range(len(results) + 1)], [*results, x])
    (stacked, pairs), feeds = stack_layers(graph), {"x": normal(rng, N, N, N)}
    assert pairs == {None: [("a", "b"), ("a", "c")], "axes": [("a", "b")], "reader": [("a", "b")]}.get(flaw, [])
    for found, expected in zip(reference.run(stacked, feeds), reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)
