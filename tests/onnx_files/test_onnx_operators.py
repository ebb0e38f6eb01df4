"""Each operator of a whole graph, in the engine and in the reference, against ONNX Runtime."""

import numpy as np
import pytest
from graph_cases import Drawn, assert_as_expected, finished, matrix
from onnx import TensorProto, helper, numpy_helper
from onnx_cases import assert_same, noise, saved, value

import leanlstm
from leanlstm.formats.onnx.importer import import_graph
from leanlstm.formats.onnx.reading import read_model
from leanlstm.runtime import PackedGraph

X, ROW = noise(2, 5, 37), noise(37)
IDS = np.array([[3, -1, 0], [4, 4, -5]])
FLAGS = X > 0
EDGES = np.array([-np.inf, -200, -88, -20, -1e-3, -0.0, 0, 1e-3, 20, 88, 200, np.inf, np.nan], np.float32)
BIG = 2**62

# The operator, the inputs that are fed, those that are constant, and its attributes.
CASES = [
    *((name, [X], [], {}) for name in "Sigmoid Tanh Exp Neg Abs Relu Identity Dropout Shape Size Flatten".split()),  # noqa: SIM905
    *((name, [EDGES], [], {}) for name in ("Sigmoid", "Tanh", "Exp", "Sqrt", "Log", "Abs", "Reciprocal")),
    *((name, [X, ROW], [], {}) for name in "Add Sub Mul Div Max Min Sum PRelu Less Greater Equal".split()),  # noqa: SIM905
    *((name, [IDS, IDS[:, :1]], [], {}) for name in "Add Sub Mul Div Max Min LessOrEqual GreaterOrEqual".split()),  # noqa: SIM905
    *((name, [FLAGS, FLAGS[0, 0]], [], {}) for name in ("And", "Or", "Equal")),
    *(("Cast", [x], [], {"to": to}) for x in (3 * X, IDS, FLAGS) for to in (1, 6, 7, 9)),
    ("Cast", [IDS + 2**32], [], {"to": TensorProto.INT32}),
    *((name, [3 * X], [], {}) for name in "Erf Sin Cos Floor Ceil Elu Softplus HardSwish".split()),  # noqa: SIM905
    ("Gelu", [X], [], {"opset": 20}),
    *(("Mod", [IDS], [[2, -3, 4]], {"fmod": fmod}) for fmod in (0, 1)),
    *(("Range", list(map(np.array, each)), [], {}) for each in [(2, 9, 3), (9, 2, -2), (3, 3, 1), (4, 3, 2)]),
    ("Range", [], [0.5, 3.0, 0.75], {}),
    ("Tile", [IDS, np.array([2, 3])], [], {}),
    ("GatherElements", [X[0], IDS], [], {}),
    ("GatherElements", [X[0], IDS], [], {"axis": -1}),
    ("ScatterElements", [X[0], IDS, X[1, :2, :3]], [], {}),
    *((name, [IDS], [], {"axes": [1]}) for name in ("ReduceMax", "ReduceMin", "ReduceProd")),
    ("ReduceSum", [IDS], [[0]], {}),
    ("InstanceNormalization", [X], [ROW[:5], ROW[5:10]], {}),
    ("LayerNormalization", [X], [X[0]], {"axis": 1}),
    *((name, [x], [], {}) for name in ("GlobalMaxPool", "GlobalAveragePool") for x in (X, X[None])),
    *(
        (name, [x], [], {"kernel_shape": [3] * (x.ndim - 2), "strides": [2] * (x.ndim - 2)} | options)
        for name in ("MaxPool", "AveragePool")
        for x in (X, X[None])
        for options in ({}, {"pads": [1, 2] * (x.ndim - 2)}, {"auto_pad": "SAME_LOWER"})
    ),
    ("AveragePool", [X], [], {"kernel_shape": [4], "pads": [1, 2], "count_include_pad": 1}),
    ("Conv", [X], [matrix(5, 1, 3), ROW[:5]], {"group": 5, "dilations": [2]}),
    ("Conv", [X], [matrix(10, 1, 3)], {"group": 5}),
    *(("Conv", [X], [matrix(3, 5, 4)], {"auto_pad": way, "strides": [3]}) for way in ("SAME_UPPER", "SAME_LOWER")),
    ("Conv", [X[:, :, None]], [matrix(70, 5, 1, 3), noise(70)], {"pads": [0, 1, 0, 2], "strides": [2, 2]}),
    ("Conv", [X[None]], [matrix(4, 1, 3, 2)], {"group": 2, "pads": [1, 0, 0, 1]}),
    ("ReduceLogSumExp", [30 * X], [], {"axes": [1]}),
    *(
        ("Einsum", [X], [noise(*shape)], {"equation": equation})
        for equation, shape in [("btf,fo->obt", (37, 9)), ("bgi,gio->bgo", (5, 37, 9))]
    ),
    *(("Einsum", [X, X], [], {"equation": equation}) for equation in ("bif,bjf->bij", "...f,...f", "btf,btf->f")),
    ("Einsum", [X, noise(37, 37), X], [], {"equation": "bxi,ij,byj->bxy"}),
    ("Not", [FLAGS], [], {}),
    ("Where", [FLAGS[:, :1], X, ROW], [], {}),
    ("Pow", [X], [2.0], {}),
    ("Pow", [abs(X), ROW], [], {}),
    ("Clip", [X], [-0.5, 0.25], {}),
    ("Clip", [X], [], {"opset": 10, "min": -0.5}),
    ("LeakyRelu", [X], [], {"alpha": 0.3}),
    ("HardSigmoid", [3 * X], [], {"alpha": 1 / 6}),
    ("Shape", [X], [], {"start": -2}),
    ("Constant", [], [], {"value_ints": [3, 4]}),
    ("ConstantOfShape", [np.array([2, 3])], [], {"value": numpy_helper.from_array(np.array([7], np.int32))}),
    ("Reshape", [X], [[0, -1]], {}),
    ("Reshape", [X, np.array([37, 2, 5])], [], {}),
    ("Reshape", [X[:, :0]], [[0, 9]], {"allowzero": 1}),
    ("Flatten", [X], [], {"axis": 3}),
    ("Squeeze", [X[:1, :, :1]], [], {}),
    ("Squeeze", [X[:1, :, :1]], [], {"opset": 11, "axes": [-1]}),
    ("Unsqueeze", [X], [[-1, 1]], {}),
    ("Transpose", [X], [], {}),
    ("Transpose", [IDS], [], {"perm": [1, 0]}),
    ("Expand", [ROW], [[3, 1, 1]], {}),
    ("Slice", [X], [[1, -30], [BIG, -2], [1, -1], [1, 3]], {}),
    ("Slice", [X], [[BIG, -1], [-BIG, 1], [2, 1], [-2, -1]], {}),
    ("Slice", [X], [[-BIG], [-BIG], [2], [-1]], {}),
    ("Slice", [X], [[4], [2], [1]], {}),
    ("Slice", [X], [], {"opset": 9, "starts": [1], "ends": [9]}),
    ("Split", [X], [[30, 0, 7]], {"axis": -1, "outputs": 3}),
    ("Split", [X], [], {"axis": 2, "outputs": 3, "num_outputs": 3, "opset": 18}),
    ("Concat", [X, X[:, :0], X[:, :2]], [], {"axis": 1}),
    *(("Pad", [X], [[0, 2, 5, 1, 3, 0]], {"mode": mode}) for mode in ("constant", "reflect", "edge")),
    ("Pad", [X], [[0, -2, 5, 1, 3, -4], 1.5], {}),
    ("Pad", [X], [], {"opset": 10, "pads": [0, 0, 1, 0, 0, 1], "value": 2.0}),
    *(("Gather", [X, ids], [], {"axis": 1}) for ids in (IDS, IDS.astype(np.int32), np.array(-2))),
    ("Gather", [X], [3], {"axis": -1}),
    *(
        (f"Reduce{name}", [X], [], more)
        for name in ("Mean", "Max", "Min", "L2")
        for more in ({}, {"axes": [0, -1], "keepdims": 0})
    ),
    ("ReduceSum", [noise(3, 9001)], [[1]], {}),
    ("ReduceSum", [X], [], {"noop_with_empty_axes": 1}),
    *((name, [30 * X], [], more) for name in ("Softmax", "LogSoftmax") for more in ({}, {"axis": 1}, {"opset": 11})),
    ("Softmax", [np.where(FLAGS, X, -np.inf).astype(np.float32)], [], {}),
    ("TopK", [X.round()], [[4]], {"outputs": 2}),
    ("TopK", [IDS], [[1]], {"outputs": 2, "axis": 0, "largest": 0}),
    *((name, [X.round()], [], {"axis": 1, "keepdims": 0}) for name in ("ArgMax", "ArgMin")),
    ("LayerNormalization", [X], [ROW, -ROW], {}),
    ("BatchNormalization", [X], [noise(5), noise(5, seed=1), noise(5, seed=2), abs(noise(5, seed=3))], {}),
    ("MatMul", [X], [matrix(37, 70)], {}),
    ("MatMul", [noise(2, 107, 530) / 23, noise(530, 75)], [], {}),  # in blocks, with some of each axis left over
    *(("MatMul", list(pair), [], {}) for pair in [(X, noise(3, 1, 37, 21)), (X, ROW), (noise(5), X), (ROW, ROW)]),
    ("Gemm", [X[0]], [matrix(9, 37), noise(9)], {"transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", [X[0]], [matrix(5, 9), noise(37, 1)], {"transA": 1}),
    ("Gemm", [X[0], X[1]], [], {"transB": 1}),
    ("Conv", [X], [matrix(7, 5, 3), noise(7)], {"strides": [2], "pads": [1, 3]}),
    ("Conv", [X], [matrix(7, 5, 4)], {"dilations": [3]}),
    *(("Conv", [X], [matrix(7, 5, 4)], {"auto_pad": way}) for way in ("SAME_UPPER", "SAME_LOWER", "VALID")),
]


def one_operator(operator, fed, constant, attributes):
    drawn, attributes = Drawn(), dict(attributes)
    feeds, opset = {f"x{at}": np.array(each) for at, each in enumerate(fed)}, attributes.pop("opset", 17)
    drawn(operator, *feeds, *constant, **attributes)
    return feeds, *finished(drawn, feeds, list(drawn.nodes[0].output), opset)


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_an_operator(case):
    feeds, model, expected = one_operator(*case)
    assert_as_expected(import_graph(read_model(model), {}), feeds, expected)


def random_step(g, rng, x, shape):
    """Most make a view, so that every operator meets inputs with all kinds of strides."""
    rank, axis = len(shape), int(rng.integers(len(shape)))
    size, order = shape[axis], rng.permutation(rank).tolist()
    steps = [
        lambda: g("Transpose", x, perm=order),
        lambda: g("Transpose", x, perm=order),
        lambda: g("Slice", x, [-1], [-BIG], [axis], [-int(rng.integers(1, 3))]),
        lambda: g("Slice", x, [size // 3], [BIG], [axis]),
        lambda: g("Reshape", x, [*shape[:axis], -1] if rank > 2 else [shape[0], 1, -1]),
        lambda: g("Reshape", x, [shape[each] for each in order]),
        lambda: g("Expand", g("ReduceMean", x, axes=[axis]), shape),
        lambda: g("Concat", x, g("Tanh", x), axis=axis),
        lambda: g(
            "Pad", x, np.eye(rank, dtype=np.int64)[[axis, order[0]]].ravel(), mode=rng.choice(["edge", "constant"])
        ),
        lambda: g("Pad", x, np.tile(np.minimum(np.array(shape) - 1, 2), 2), mode="reflect"),
        lambda: g("Gather", x, rng.integers(-size, size, 3), axis=axis),
        lambda: g(rng.choice(["Add", "Mul", "Max"]), noise(*shape[axis:]), x),
        lambda: g("Sub", x, g("ReduceMax", x, axes=[axis])),
        lambda: g("Softmax", x, axis=axis),
        lambda: g("CumSum", x, axis, reverse=int(rng.integers(2))),
        lambda: g("Add", g("ScatterND", x, [[0]], g("Tanh", g("GatherND", x, [[shape[0] - 1]]))), x),
        lambda: g("ScatterND", g("Neg", x), [[0]], g("Tanh", g("GatherND", x, [[shape[0] - 1]]))),
        lambda: g("Einsum", x, matrix(shape[-1], 4), equation="...i,io->...o"),
        lambda: g("PRelu", g("Mul", g("Sigmoid", x), x), noise(shape[-1])),
        lambda: g("MaxPool", x, kernel_shape=[2] * (rank - 2), pads=[1] * 2 * (rank - 2)) if 2 < rank < 5 else x,
        lambda: g("Add", g("MatMul", x, matrix(19, shape[-1]).T), noise(19)),
        lambda: (
            g("Sigmoid", g("MatMul", x, g("Transpose", x, perm=[*range(rank)][:-2] + [*range(rank)][:-3:-1])))
            if rank > 1
            else x
        ),
        lambda: g("Conv", x, matrix(6, shape[1], 2), pads=[1, 1], strides=[2]) if rank == 3 else x,
    ]
    return steps[rng.integers(len(steps))]()


def drawn_graphs():
    found = []
    for seed in range(100):
        rng, g = np.random.default_rng(seed), Drawn()
        feeds = {"x": noise(*rng.choice([1, 2, 3, 5, 17], rng.integers(2, 5)).tolist(), seed=seed)}
        names, shape = [g("Identity", "x")], feeds["x"].shape
        while len(names) < 9 and np.prod(shape) < 30_000:
            names.append(g("Identity", random_step(g, rng, names[-1], list(shape))))
            shape = finished(g, feeds, names[-1:])[1][0].shape
        model, expected = finished(g, feeds, [names[-1], names[len(names) // 2 - 1]])
        found.append((import_graph(read_model(model), {}), feeds, expected))
    return found


@pytest.fixture(scope="module")
def random_graphs():
    return drawn_graphs()


def test_random_graphs(random_graphs, isa):
    for case in random_graphs:
        assert_as_expected(*case, tolerance=1e-4)


def test_the_kernels_of_each_instruction_set(isa):
    for case in [each for each in CASES if each[0] in ("Exp", "Sqrt", "Sigmoid", "Tanh", "ReduceSum", "MatMul")]:
        feeds, model, expected = one_operator(*case)
        assert_as_expected(import_graph(read_model(model), {}), feeds, expected)


def test_a_branch_follows_the_values_of_an_input(tmp_path):
    g, branches = Drawn(), {}
    for key, operator in (("then_branch", "Tanh"), ("else_branch", "Exp")):
        inner = Drawn(key)
        result = inner(operator, "x")
        branches[key] = helper.make_graph(inner.nodes, key, [], [value(result, None)])
    y = g("If", g("Equal", "rate", 16000), **branches)
    model = leanlstm.Model(saved(g.model([value("x", [None]), value("rate", [], 7)], [value(y, None)]), tmp_path))
    for rate, function in [(16000, np.tanh), (8000, np.exp), (16000, np.tanh)]:
        assert_same([model(ROW, rate)], [function(ROW)])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (("Conv", [X[None, None]], [matrix(2, 1, 1, 1, 1)], {}), "along one or two axes"),
        (("Asinh", [X], [], {}), "Asinh node 'v0' cannot run in the engine: the engine lacks this operator"),
        (("Add", [X.astype(np.float64)] * 2, [], {}), "'x0' has the type double"),
        (("ArgMax", [X], [], {"select_last_index": 1}), "first of equal values"),
        (("Pad", [X], [[0, 0, 1, 0, 0, 1]], {"mode": "wrap", "opset": 19}), "modes constant, reflect and edge"),
    ],
)
def test_what_the_engine_lacks_is_refused_by_name(tmp_path, case, reason):
    with pytest.raises(ValueError, match=reason):
        leanlstm.Model(saved(one_operator(*case)[1], tmp_path))


def test_an_unknown_attribute_is_refused():
    _, model, _ = one_operator("Tanh", [X], [], {})
    model.graph.node[0].attribute.append(helper.make_attribute("slope", 2.0))
    with pytest.raises(ValueError, match="does not know its attribute slope"):
        import_graph(read_model(model), {})


def test_a_shape_may_depend_on_floats(tmp_path):
    g = Drawn()
    y = g("ConstantOfShape", g("Cast", "x", to=TensorProto.INT64))
    model = leanlstm.Model(saved(g.model([value("x", [2])], [value(y, None)]), tmp_path))
    assert [model(np.float32(x)).shape for x in ([2.5, 3], [1, 4], [2, 3.9])] == [(2, 3), (1, 4), (2, 3)]


def test_a_huge_shape_is_refused_before_any_memory_is_taken():
    _, model, _ = one_operator("Expand", [ROW, np.array([1, 1])], [], {})
    with pytest.raises(ValueError, match=r"more than 2\^31 values"):
        PackedGraph.of(import_graph(read_model(model), {})).run({"x0": ROW, "x1": np.array([2**30, 1])})
