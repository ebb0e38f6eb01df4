"""A graph as a module: it gives what the reference gives, and its students get gradients."""

import numpy as np
import pytest
import torch
from random_graphs import SHAPE, feeds_of, random_graph, random_loop
from random_networks import BOTH, FORWARD, REVERSE, narrowed, normal, random_network, varied

from leanlstm.compress.narrow import is_narrowed
from leanlstm.core import Affine, LinearMap
from leanlstm.core.cells import KINDS
from leanlstm.core.variant import _DEFINITIONS, Activation
from leanlstm.graph import Port, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.nn.backends.variants import ACTIVATIONS
from leanlstm.nn.train.graph_model import GraphModel
from leanlstm.pytorch.copying import CPU
from leanlstm.pytorch.graphs import operators


def assert_like_the_reference(graph, feeds):
    found = GraphModel(graph, None, None)._module(feeds)
    for ours, theirs in zip(found, reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, 2e-3, 1e-4 * abs(theirs).max(initial=1), strict=True)


def real(*shape):
    return np.random.default_rng(shape).uniform(0.1, 2, shape).astype("f")


X, IMAGE, WINDOW, PADS = real(3, 4, 5), real(2, 6, 7, 3), [[2, 1, 2], [3, 2, 1]], [1, -1, 2, 1]
UNARY = (
    "sigmoid",
    "tanh",
    "exp",
    "sqrt",
    "log",
    "erf",
    "elu",
    "sin",
    "cos",
    "floor",
    "to_float",
    "to_int64",
    "to_int32",
)
BINARY = "add subtract multiply divide maximum minimum leaky_relu atan2 power equal less"
CALLS = [
    *((op, X) for op in (*UNARY, "shape", "size")),
    *((op, X - (op != "power"), real(4, 1)) for op in BINARY.split()),
    *((op, X, axes) for op in ("sum", "mean", "largest", "product") for axes in (None, [-1, 0], np.zeros(0, int))),
    *((op, X, -2) for op in ("running_sum", "softmax", "flatten")),
    *((op, IMAGE, WINDOW, PADS) for op in ("pool_sum", "pool_largest")),
    *((op, X, [0, 2, -1, 1, -1, 2]) for op in ("pad_reflect", "pad_edge")),
    *(("pad", X, [0, 2, -1, 1, -1, 2], value) for value in (None, real())),
    *(("slice", X, [a, 1], [b, 99], [-1, 0], [step, 1]) for a, b, step in [(1, -1, 2), (-1, -99, -2), (-99, -99, -1)]),
    ("slice", X, [3], [1], None, None),
    ("depthwise", IMAGE, WINDOW, PADS, real(6, 2, 3), real(6)),
    ("reshape", X, [0, -1, 2], None),
    ("squeeze", real(1, 3, 1), None),
    ("unsqueeze", X, [-1, 0]),
    *(("transpose", X, order) for order in (None, [-1, 0, 1])),
    ("expand", real(4, 1), [2, 1, 3]),
    ("concatenate", -1, X, X),
    *(("split", X, -1, sizes) for sizes in (None, [1, 4])),
    ("windows", IMAGE[0], [2, 2, 3]),
    ("hold", X, [[0, 1, 1, 0], [1, 0, 1, 0], [0, 0, 1, 0]]),
    *(("gather", X, ids, -2) for ids in (-1, [[0, -1], [0, 2]])),
    ("take_along", X, [[[1, -1]]], 2),
    ("put_along", X, [[[1, -1]]], 2, real(1, 1, 2)),
    ("take_at", X, [[0, 1], [-1, 2]]),
    ("put_at", X, [[0, 1], [-1, 2]], real(2, 5)),
    ("count_to", 3),
    ("where", [0, 1, 1, 0, 1], X, real(1)),
    *(("fourier", real(2, 6, parts)) for parts in (1, 2)),
    ("top_k", X, 2, 1, 1),
    ("matmul", X, real(5, 2)),
    ("require", X, [0], None),
]


def test_every_operator_gives_the_reference_and_a_gradient():
    assert {op for op, *_ in CALLS} == {*reference.OPERATORS, "split"}
    for op, *given in CALLS:
        arrays, count = [x if x is None else reference.held(x) for x in given], 1 + (op in ("split", "top_k"))
        inputs = [x if x is None else operators.held(x, CPU) for x in arrays]
        tensors = [x.requires_grad_() for x in inputs if torch.is_tensor(x)]
        found = operators.apply(op, inputs, count, CPU)
        for ours, theirs in zip(found, reference.apply(op, arrays, count), strict=True):
            assert torch.is_tensor(ours) == (theirs.dtype.kind == "f"), op
            plain = ours.detach().numpy() if torch.is_tensor(ours) else ours
            np.testing.assert_allclose(plain, theirs, 1e-4, 1e-5, strict=True, err_msg=op)
        if torch.is_tensor(found[0]):
            assert torch.autograd.grad(found[0].sum(), tensors[0])[0].isfinite().all(), op


def test_the_magnitude_of_silence_has_a_gradient():
    x = torch.zeros(3, requires_grad=True)
    assert not torch.autograd.grad(operators.apply("sqrt", [x * x], 1, CPU)[0].sum(), x)[0].any()


def test_every_activation_gives_its_definition():
    x = np.linspace(-4, 4, 17)
    for name, (count, _) in _DEFINITIONS.items():
        own = Activation(name, *(0.4, 0.7)[:count])
        np.testing.assert_allclose(ACTIVATIONS[name](own.alpha, own.beta, torch.tensor(x)), own(x), atol=1e-7)


def test_random_graphs_and_loops(rng):
    for _ in range(40):
        assert_like_the_reference(random_graph(rng), {"x": rng.normal(size=SHAPE).astype("f")})
        assert_like_the_reference(random_loop(rng), feeds_of(rng, 3))


def test_a_convolution_with_groups(rng):
    g, part = (
        GraphBuilder([Port("x", "float32", None)]),
        Affine(LinearMap.of(normal(rng, 9, 6)), normal(rng, 9), groups=3),
    )
    y = g.add_affine("conv", part, 0, g.constant(WINDOW), g.constant(PADS))
    assert_like_the_reference(g.finish([Port("y", "float32", None)], [y]), {"x": IMAGE})


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("steps", ["all", "lengths", "mask", "none"])
def test_networks_of_every_kind_with_lengths_and_masks(kind, steps, rng):
    plain, both, reverse = (random_network(rng, 3, 6, kind=kind, directions=each) for each in (FORWARD, BOTH, REVERSE))
    is_lstm = len(kind.state) > 1
    for network in plain, narrowed(rng, both), reverse, varied(rng, both, clip=0.5, peepholes=is_lstm, coupled=is_lstm):
        g = GraphBuilder([Port("x", "float32", (None, None, 3))])
        g.parts["network"], mask = network, (rng.random((5, 4)) < 0.6) * [1, 0, 1, 1] * (steps == "mask")
        h, c = [*(g.constant(normal(rng, *shape)) for shape in network.state_shapes(4)), None][:2]
        h, c = (None, None) if is_narrowed(network) else (h, c)  # only a layer that starts from zeros is narrowed
        lengths = g.constant([2, 5, 0, 2]) if steps == "lengths" else None
        ys = g.add_layer(
            "recurrent", "network", [0, lengths, h, c, g.constant(mask) if steps in ("mask", "none") else None], 3
        )
        graph = g.finish([Port(name, "float32", None) for name in "yhc"], ys)
        assert_like_the_reference(graph, {"x": normal(rng, 5, 4, 3)})
