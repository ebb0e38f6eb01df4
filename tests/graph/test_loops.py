"""Loops in the engine and in the reference, and the passes on them."""

from functools import partial

import numpy as np
import pytest
from random_graphs import AXIS, PORTS, N, feeds_of, finished, linear, random_loop

import leanlstm
from leanlstm.graph import Port, layers, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import FOR_LOOPS, simplified, with_settled_parts
from leanlstm.graph.passes.fuse_cells import fuse_cells
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel


def assert_alike(graphs, feeds):
    expected = reference.run(graphs[0], feeds)
    for found in (each for graph in graphs for each in (PackedGraph.of(graph).run(feeds), reference.run(graph, feeds))):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 2e-3, 2e-4, strict=True)


@pytest.mark.parametrize("simplify", [*FOR_LOOPS, with_settled_parts])
def test_random_loops_keep_their_outputs(simplify, rng):
    for _ in range(40):
        graph = random_loop(rng)
        for steps in 0, 1, N:
            assert_alike([graph, simplify(graph)], feeds_of(rng, steps))


def cell(g, rng, kind, x, h, c):
    def sums(state=h):
        if rng.random() < 0.5:
            return g("add", linear(g, rng, state), linear(g, rng, x))
        return g("subtract", linear(g, rng, x), g("multiply", linear(g, rng, state), 0.5))

    def blend(gate, new):
        if rng.random() < 0.5:
            return g("add", new, g("multiply", gate, g("subtract", h, new)))
        return g("add", g("multiply", g("subtract", 1.0, gate), h), g("multiply", new, gate))

    gates = [g("sigmoid", sums()) for _ in range(3)]
    if kind in ("lstm", "coupled"):
        admitted = gates[1] if kind == "lstm" else g("subtract", 1.0, gates[0])
        c = g("add", g("multiply", admitted, g("tanh", sums())), g("multiply", c, gates[0]))
        return [g("multiply", g("tanh", c), gates[2]), c]
    if kind == "gru":
        return [blend(gates[0], g("tanh", g("add", g("multiply", gates[1], linear(g, rng, h)), linear(g, rng, x))))]
    if kind == "gru_reset_first":
        return [blend(gates[0], g("tanh", sums(g("multiply", h, gates[1]))))]
    return [g("tanh", sums()) if kind == "rnn_tanh" else g("maximum", sums(), 0.0)]


@pytest.mark.parametrize("masking", ["none", "zeros", "held", "inverted", "forgetting"])
@pytest.mark.parametrize("kind", ["lstm", "coupled", "gru", "gru_reset_first", "rnn_tanh", "rnn_relu"])
def test_a_cell_becomes_its_layer_only_if_it_does_the_same(kind, masking, rng):
    g = GraphBuilder(PORTS)

    def body(*given):
        *state, x, mask = given
        new = cell(g, rng, kind, x, state[0], state[-1])
        weight = g("to_float", g("equal", mask, np.array(0)) if masking == "inverted" else mask)
        kept = [
            g("add", g("multiply", a, weight), g("multiply", g("subtract", 1.0, weight), b))
            for a, b in zip(new, state, strict=True)
        ]
        if masking in ("none", "forgetting"):
            kept = new if masking == "none" else [g("multiply", each, weight) for each in new]
        return [*kept, g("where", mask, new[0], 0.0) if masking == "zeros" else kept[0]]

    firsts = [2, g("tanh", 2)][: 1 + (kind in ("lstm", "coupled"))]
    graph = finished(g, g.scan(layers.sizes(g, 0, 0, 1), firsts, [0, 1], body))
    fast = with_settled_parts(graph)
    found = [fast.parts[node.part].kind.name for node in fast.body.walk() if node.op == "recurrent"]
    assert found == ([] if masking == "forgetting" else [kind.replace("coupled", "lstm")])
    for steps in 1, 9:
        assert_alike([graph, fast], feeds_of(rng, steps))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_single_step_is_fused(kind, rng):
    g = GraphBuilder(PORTS)
    graph = finished(g, cell(g, rng, kind, g("gather", 0, np.array(0), AXIS["first"]), 2, g("tanh", 2)))
    assert [part.kind.name for part in simplified(graph, [fuse_cells]).parts.values()] == [kind]
    assert_alike([graph, fuse_cells(graph)], feeds_of(rng, 1))


def doubling_until(limit, most=layers.LAST):
    g = GraphBuilder([Port("x", "float32", (1,))])

    def body(_, count, x):
        return [g("less", x := g("add", x, x), limit), g("add", count, np.array(1)), x]

    _, count, x = g.repeat_while(g.constant(most), [g("less", 0, limit), g.constant(0), 0], body)
    return PackedModel(PackedGraph.of(finished(g, [g("count_to", count), x])))


def test_a_loop_may_end_on_a_value_and_decide_a_shape(tmp_path):
    leanlstm.save(doubling_until(100.0, 5), tmp_path / "loop.safetensors")
    model = leanlstm.load(tmp_path / "loop.safetensors")
    for first, steps in (200, 0), (30, 2), (1, 5):
        counted, x = model([first])
        assert (len(counted), x) == (steps, first * 2**steps)


def test_a_loop_that_never_ends_is_refused():
    with pytest.raises(ValueError, match="has not ended after 100000 steps"):
        doubling_until(100.0)([0])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda g, h, t: g("concatenate", AXIS["first"], h, h), r"changes its shape from \(4, 4\) to \(8, 4\)"),
        (
            lambda g, h, t: g("add", h, g("to_float", g("size", g("count_to", t)))),
            "values that change from step to step",
        ),
    ],
)
def test_what_cannot_be_planned_once_is_refused(step, reason, rng):
    g = GraphBuilder(PORTS)
    made = g.scan(g.constant(3), [2], [g.constant([0, 1, 2])], lambda *given: [partial(step, g)(*given)])
    with pytest.raises(ValueError, match=reason):
        PackedGraph.of(finished(g, made)).run(feeds_of(rng, 1))
