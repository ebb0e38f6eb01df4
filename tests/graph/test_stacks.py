"""Recurrent layers become one network, and lose what an exporter put around them, only where that changes nothing."""

import numpy as np
import pytest
from random_networks import FORWARD, REVERSE, normal, random_network

from leanlstm.graph import Port, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import simplified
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


@pytest.mark.parametrize(
    ("state", "stays"), [("zeros", False), ("ones", True), ("one row", True), ("a row a step", True)]
)
def test_only_a_first_state_of_zeros_that_always_fits_is_left_out(state, stays, rng):
    g = GraphBuilder([Port("x", "float32", (None, None, N))])
    g.parts["a"], h = random_network(rng, N, N, 1, directions=FORWARD), np.full((1, 1, N), float(state == "ones"))
    axis = int(state != "a row a step")
    rows = g("concatenate", g.constant(0), [1], g("slice", g("shape", 0), [axis], [axis + 1], None, None), [N])
    h = g.constant(h) if state == "one row" else g("expand", h, rows)
    y = g.add_layer("recurrent", "a", [0, None, h, h, None], 3)[0]
    y = g("squeeze", g("transpose", g("reshape", y, [0, 0, 1, N], None), [0, 2, 1, 3]), [1])
    graph, feeds = g.finish([Port("y", "float32", None)], [y]), {"x": normal(rng, 1, 1, N)}
    *before, last = (simpler := simplified(graph)).body.nodes
    assert (last.op, last.inputs[2] is not None) == ("recurrent", stays)
    assert stays or not before
    np.testing.assert_array_equal(reference.run(simpler, feeds)[0], reference.run(graph, feeds)[0])


def test_a_declared_size_costs_no_memory(rng):
    g = GraphBuilder([Port("x", "float32", (10**6, 10**6, N))])
    g.parts["a"] = random_network(rng, N, N, 1, directions=FORWARD)
    y = g.add_layer("recurrent", "a", [0, None, None, None, None], 3)[0]
    assert len(simplified(g.finish([Port("y", "float32", None)], [y])).body.nodes) == 1
