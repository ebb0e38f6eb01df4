"""Random graphs, with and without loops."""

import numpy as np

from leanlstm.core import Affine, LinearMap
from leanlstm.graph import Port, layers, windows
from leanlstm.graph.builder import GraphBuilder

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


N = 4  # rows, features and units alike, so that a wrong axis would go unnoticed
PORTS = [Port("x", "float32", (None, None, N)), Port("mask", "bool", (None, None, 1)), Port("h", "float32", (None, N))]
AXIS = {name: np.array(axis) for name, axis in (("first", 0), ("last", -1))}


def linear(g, rng, x, inputs=N, outputs=N):
    weights, bias = rng.normal(size=(outputs, inputs)) / inputs, rng.normal(size=outputs)
    return g.add_affine("cell.layer", Affine(LinearMap.of(weights.astype("f")), bias.astype("f")), x)


def finished(g, results):
    return g.finish(
        [Port(f"y{at}", "float32" if g.is_real(y) else "int64", None) for at, y in enumerate(results)], results
    )


def feeds_of(rng, steps):
    x, h = (rng.normal(size=shape).astype("f") for shape in ((steps, N, N), (N, N)))
    return {"x": x, "mask": rng.random((steps, N, 1)) < 0.6, "h": h}


def random_body(g, rng, count, made, depth=0):
    """`made` has the carried values first. All values are (N, N)."""

    def pick():
        return made[-1 - int(rng.integers(len(made)) * rng.random())] if rng.random() < 0.6 else int(rng.choice(made))

    def inner():
        rows = g("unsqueeze", pick(), [1])
        return g.scan(
            g.constant(N), [pick()], [rows], lambda h, row: random_body(g, rng, 1, [h, g("add", row, pick())], 1)[:1]
        )[0]

    ways = [
        lambda: linear(g, rng, pick()),
        lambda: linear(g, rng, g("concatenate", AXIS["last"], pick(), pick()), 2 * N),
        lambda: g("tanh", g(str(rng.choice(["add", "subtract", "multiply", "maximum"])), pick(), pick())),
        lambda: g("where", g("less", pick(), 0.25), g("floor", g("sigmoid", pick())), pick()),
        lambda: g("transpose", pick(), None),
        lambda: g("softmax", pick(), np.array(rng.integers(-2, 2))),
        lambda: g("subtract", pick(), g("mean", pick(), [None, [0], [-1]][rng.integers(3)])),
        lambda: g("add", pick(), g("gather", pick(), np.array(1), np.array(rng.integers(2)))),
        lambda: g("reshape", g("flatten", pick(), AXIS["first"]), g("shape", pick()), None),
        lambda: g("expand", g("slice", pick(), [1], [2], None, None), g("shape", pick())),
        lambda: g("concatenate", np.array(1), *g.add_several("split", [pick(), g.constant(1), None], 2)[::-1]),
        lambda: g("tanh", g("matmul", pick(), pick())),
        lambda: g("put_along", pick(), np.zeros((1, N), int), AXIS["first"], g("slice", pick(), [2], [3], None, None)),
        *[inner] * (not depth),
    ]
    for _ in range(rng.integers(9)):
        made.append(rng.choice(ways)())
    return [pick() for _ in range(count + 2)]


def random_loop(rng):
    g, count = GraphBuilder(PORTS), int(rng.integers(4))
    outer = g("tanh", 2)

    def body(*given):
        number, *carried, row = given
        scaled = g("divide", row, g("add", g("to_float", number), 2.0))
        return [g("add", number, np.array(1)), *random_body(g, rng, count, [*carried, outer, scaled])]

    made = g.scan(layers.sizes(g, 0, 0, 1), [g.constant(0), *[2, outer, 2][:count]], [0], body)
    return finished(g, [each for each in made if rng.random() < 0.7] or made)
