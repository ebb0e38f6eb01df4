"""What a plan keeps: shapes, and the few numbers that decide shapes or branches. Never a call's data."""

import numpy as np
import pytest
from random_networks import normal, random_network

from leanlstm.graph import Port, layers, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.runtime import PackedGraph

IDS, X = Port("ids", "int64", (None, None)), Port("x", "float32", None)


def finished(g, result):
    return g.finish([Port("y", "float32" if g.is_real(result) else "int64", None)], [result])


def tagger(rng, inputs=5, hidden=11):
    """Its output is as long as the longest row of ids, which are padded with 0."""
    g = GraphBuilder([IDS])
    g.parts["network"] = random_network(rng, inputs, hidden, layers=1)
    lengths = g("reshape", g("sum", layers.is_unequal(g, 0, g.constant(0)), [0]), [-1], None)
    rows = layers.embedding(g, g.constant(normal(rng, 50, inputs)), 0)
    y, _, _ = g.add_layer("recurrent", "network", [rows, lengths, None, None, None], 3)
    return finished(g, g("slice", y, [0], g("largest", lengths, None), None, None))


def padded_ids(rng, lengths, steps):
    return rng.integers(1, 50, (steps, len(lengths))) * (np.arange(steps)[:, None] < lengths)


def test_lengths_that_are_counted_from_the_ids_decide_the_shape(rng):
    graph = tagger(rng)
    engine = PackedGraph.of(graph)
    for lengths in [[9, 2], [9, 2], [3, 9], [4, 1], [9, 9], *rng.integers(1, 10, (80, 3))]:
        feeds = {"ids": padded_ids(rng, lengths, 9)}
        (found,), (expected,) = engine.run(feeds), reference.run(graph, feeds)
        assert len(found) == max(lengths)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_such_a_model_takes_a_large_batch(rng):
    graph, ids = tagger(rng, 1024, 4), padded_ids(rng, [300] * 64, 300)
    (found,) = PackedGraph.of(graph).run({"ids": ids})
    np.testing.assert_allclose(found[:, :1], reference.run(graph, {"ids": ids[:, :1]})[0], atol=1e-4)


def test_one_decision_may_rest_on_another_and_on_floats():
    g = GraphBuilder([X])
    first = g("slice", 0, [0], g("to_int64", g("slice", 0, [0], [1], None, None)), None, None)
    is_large = g("less", 10.0, g("sum", first, None))
    engine = PackedGraph.of(finished(g, g.branch(is_large, lambda: [first], lambda: [g("multiply", 0, -1.0)])[0]))
    for x, expected in [([2, 9, 7], [2, 9]), ([2, 8, 7], [-2, -8, -7]), ([3, 8, 7], [3, 8, 7]), ([2, 9, 0], [2, 9])]:
        assert engine.run({"x": np.float32(x)})[0].tolist() == expected


def test_a_large_value_that_follows_from_the_shapes_is_computed_by_the_call():
    g = GraphBuilder([X])
    places = g("count_to", g("size", 0))
    causal = g("less", g("unsqueeze", places, [1]), places)
    engine = PackedGraph.of(finished(g, g("sum", causal, [0])))
    for size in (3, 3100, 3100):
        assert engine.run({"x": np.zeros(size, np.float32)})[0].tolist() == [list(range(size))]


def test_a_requirement_gives_its_reason(rng):
    with pytest.raises(ValueError, match=r"^the ids of .* cannot be negative, and one is -3$"):
        PackedGraph.of(tagger(rng)).run({"ids": np.array([[4], [-3]])})
    g = GraphBuilder([X])
    short = g.require(0, g("subtract", [2], g("size", 0)), "x must be short, and its shape is", g("shape", 0))
    engine = PackedGraph.of(finished(g, short))
    assert engine.run({"x": np.float32([1, 2])})[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"^x must be short, and its shape is \(3, 2\)$"):
        engine.run({"x": np.zeros((3, 2), np.float32)})


TAILS = {
    "softplus": (layers.softplus, lambda x: np.logaddexp(x, 0)),
    "elu": (lambda g, x: layers.elu(g, x, 1), lambda x: np.where(x > 0, x, np.expm1(x))),
    "expm1": (layers.expm1, np.expm1),
    "log1p": (lambda g, x: layers.log1p(g, g("multiply", x, x)), lambda x: np.log1p(x * x)),
    "sigmoid": (lambda g, x: g("sigmoid", x), lambda x: 1 / (1 + np.exp(-x))),
    "tanh": (lambda g, x: g("tanh", x), np.tanh),
}


@pytest.mark.parametrize("name", TAILS)
def test_a_small_result_keeps_its_digits(name, isa):
    build, exact = TAILS[name]
    g, sizes = GraphBuilder([X]), np.geomspace(1e-12, 80, 300)
    x = np.float32([*sizes, *-sizes])
    (found,) = PackedGraph.of(finished(g, build(g, 0))).run({"x": x})
    np.testing.assert_allclose(found, exact(x.astype(np.float64)), rtol=1e-5)
