"""Work that a graph leaves out, since nothing reads it, changes no output."""

from dataclasses import replace

import numpy as np
import pytest

from leanlstm.compress.narrow import cut, cut_inputs, side_by_side
from leanlstm.core import Affine, LinearMap, Network
from leanlstm.graph import Port, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.machine.shapes import Shape
from leanlstm.runtime import PackedGraph

KEPT = np.array([1, 2, 7])
READOUTS = {
    "every": lambda g, y: y,
    "last": lambda g, y: g("gather", y, g.constant(-1), g.constant(1)),
    "largest": lambda g, y: g("squeeze", g("largest", y, [-2]), [1]),
    "mean of some": lambda g, y: g("mean", g("slice", y, [1], [9], [1], None), [1]),
    "features turned": lambda g, y: g("slice", y, [-1], [-99], [2], [-1]),
    "less its mean": lambda g, y: g("subtract", y, g("mean", y, [2])),
}


def graph_of(rng, readout, *, read=KEPT, other_table=False, returns=()):
    table = rng.standard_normal((11, 4), np.float32)
    (cell,) = Shape(4, 10, 1, 1, 1).random_network(rng).layers[0]
    cell = replace(cell, input=replace(cell.input, table=table[::-1].copy() if other_table else table))
    g = GraphBuilder([Port("ids", "int64", (None, None))])
    g.parts["lstm"] = cut(Network(((cell, replace(cell, reverse=True)),)), {"l0": KEPT, "l0_reverse": KEPT})
    head = Affine(LinearMap.of(rng.standard_normal((5, 20), np.float32)))
    g.parts["head"] = cut_inputs(head, side_by_side([read, read], 10))
    rows = g("gather", table, 0, g.constant(0))
    y, h, _ = g.add_layer("recurrent", "lstm", [g("transpose", rows, [1, 0, 2]), None, None, None, None], 3)
    results = [*g.add_layer("linear", "head", [readout(g, g("transpose", y, [1, 0, 2]))], 1), h]
    results += [{"rows": rows, "y": y}[name] for name in returns]
    return g.finish([Port(f"out{at}", "float32", None) for at in range(len(results))], results)


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"read": KEPT + 1}, {"other_table": True}, {"returns": ("rows", "y")}], ids=str
)
def test_the_outputs_are_the_references(readout, options, rng):
    graph = graph_of(rng, READOUTS[readout], **options)
    for shape in ((1, 40), (3, 6)):
        feeds = {"ids": rng.integers(-11, 11, shape)}
        for found, wanted in zip(PackedGraph.of(graph).run(feeds), reference.run(graph, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_an_id_outside_the_table_is_still_refused(rng):
    with pytest.raises(ValueError, match="the id 11 is outside the 11 rows"):
        PackedGraph.of(graph_of(rng, READOUTS["last"])).run({"ids": np.array([[3, 11]])})
