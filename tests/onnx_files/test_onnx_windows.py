"""Convolutions and pooling of random geometry, against ONNX Runtime and the reference."""

import tracemalloc

import numpy as np
import pytest
from graph_cases import Drawn, assert_as_expected, finished, matrix
from onnx_cases import assert_same, noise

from leanlstm import Recipe, _native
from leanlstm.compress import rewrite_part
from leanlstm.formats.onnx.importer import Importer, import_graph
from leanlstm.formats.onnx.reading import read_model
from leanlstm.graph import reference
from leanlstm.graph.passes import simplified
from leanlstm.runtime import PackedGraph


def random_layer(g, rng, x, channels, axes):
    def drawn(least, most, count=axes):
        return rng.integers(least, most + 1, count).tolist()

    kind, sizes = rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"]), drawn(1, 4)
    options = {"strides": drawn(1, rng.choice([1, 3])), "pads": [int(rng.integers(size)) for size in sizes * 2]}
    if "Pool" in kind:
        return g(kind, x, kernel_shape=sizes, ceil_mode=int(rng.integers(2)), **options), channels
    groups = int(rng.choice([each for each in (1, 1, 2, 3, channels) if not channels % each]))
    each = int(rng.choice([1, 2, 5, 8, 17]))
    shape = (groups * each, channels // groups) if kind == "Conv" else (channels, each)
    if kind == "ConvTranspose":
        options["output_padding"] = [int(rng.integers(stride)) for stride in options["strides"]]
    weights = matrix(*shape, *sizes), noise(groups * each)
    return g(kind, x, *weights, group=groups, dilations=drawn(1, 2), **options), groups * each


@pytest.fixture(scope="module")
def random_stacks():
    found = []
    for seed in range(120):
        rng, g = np.random.default_rng(seed), Drawn()
        axes, channels = int(rng.integers(1, 3)), int(rng.choice([1, 2, 6, 16, 18]))
        feeds = {"x": noise(rng.integers(1, 3), channels, *rng.integers(27, 36, axes), seed=seed)}
        y, channels = random_layer(g, rng, "x", channels, axes)
        y = g("PRelu", y, noise(channels, *[1] * axes))
        y, _ = random_layer(g, rng, g("Add", y, g("Tanh", y)), channels, axes)
        model, expected = finished(g, feeds, [y], 19)
        found.append((simplified(import_graph(read_model(model), {})), feeds, expected))
    return found


def test_random_stacks(random_stacks):
    for case in random_stacks:
        assert_as_expected(*case, tolerance=1e-4)


def test_each_instruction_set_and_two_threads(random_stacks, isa):
    for graph, feeds, expected in random_stacks[::3]:
        assert_same(found := PackedGraph.of(graph).run(feeds), expected, 1e-4)
        assert_same(PackedGraph.of(graph, threads=2).run(feeds), found, 0)


def one_convolution(channels, outputs, shape, size=3, **options):
    g, feeds = Drawn(), {"x": noise(shape[0], channels, *shape[1:])}
    weights = matrix(outputs, channels // options.get("group", 1), size, size), noise(outputs)
    model, expected = finished(g, feeds, [g("Relu", g("Conv", "x", *weights, **options))])
    return import_graph(read_model(model), {}), feeds, expected


@pytest.mark.parametrize(
    ("channels", "outputs", "shape", "pads"),
    [(32, 64, (1, 40, 52), [1] * 4), (19, 35, (3, 17, 30), [2, 0, 0, 1]), (64, 24, (2, 12, 130), [0] * 4)],
)
@pytest.mark.parametrize("dilations", [[1, 1], [2, 3]])
def test_winograd(channels, outputs, shape, pads, dilations, isa):
    graph, feeds, expected = one_convolution(channels, outputs, shape, pads=pads, dilations=dilations)
    assert _native.winograd_share(expected[0].shape[2:], dilations, channels, outputs) < 1
    assert_same(found := PackedGraph.of(graph).run(feeds), expected, 1e-4)
    assert_same(PackedGraph.of(graph, threads=2).run(feeds), found, 0)
    assert_same(PackedGraph.of(graph).run({"x": feeds["x"][:1]}), [found[0][:1]], 0)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("recipe", [Recipe("float16"), Recipe("int8"), Recipe("int4"), Recipe("int8", rank=8)], ids=str)
def test_a_convolution_takes_each_form_of_a_map(recipe, groups):
    graph, feeds, expected = one_convolution(24, 40, (2, 9, 11), pads=[1] * 4, group=groups)
    graph = graph.with_parts({name: rewrite_part(part, recipe) for name, part in graph.parts.items()})
    assert_same(found := PackedGraph.of(graph).run(feeds), reference.run(graph, feeds), 0.02 if recipe.rank else 1e-5)
    assert abs(found[0] - expected[0]).max() > 1e-5


def test_a_large_output_is_reused_only_once_nothing_refers_to_it():
    graph, feeds, expected = one_convolution(2, 32, (1, 40, 52))
    engine, other = PackedGraph.of(graph), {"x": -feeds["x"]}
    kept = engine.run(feeds)[0][0, 3]
    engine.run(other)
    tracemalloc.start()
    for _ in range(3):
        engine.run(other)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < expected[0].nbytes / 4
    assert_same([kept], [expected[0][0, 3]])


@pytest.mark.parametrize("strides", [[1, 2], [2, 1], [3, 2], [2, 4]])
@pytest.mark.parametrize(("size", "group", "pads"), [(1, 1, [0] * 4), (3, 6, [1] * 4), (4, 2, [3, 0, 1, 2])])
def test_planes_take_strides(strides, size, group, pads):
    options = {"strides": strides, "group": group, "pads": pads, "dilations": [1, size // 2 + 1]}
    graph, feeds, expected = one_convolution(6, 6, (2, 71, 163), size, **options)
    assert_same(PackedGraph.of(graph).run(feeds), expected, 1e-5)


@pytest.mark.parametrize(("outputs", "groups"), [(1, 1), (2, 1), (4, 2), (7, 1)])
def test_few_outputs_of_an_image_with_its_channels_last(outputs, groups, isa):
    g, feeds = Drawn(), {"x": noise(2, 21, 45, 6)}
    weights = matrix(outputs, 6 // groups, 3, 5), noise(outputs)
    y = g("Conv", g("Transpose", "x", perm=[0, 3, 1, 2]), *weights, pads=[1, 2, 0, 3], group=groups)
    model, expected = finished(g, feeds, [y])
    assert_as_expected(import_graph(read_model(model), {}), feeds, expected)


@pytest.mark.parametrize("shape", [(2, 3, 50), (1, 31, 9), (9, 1, 1), (1, 32, 40)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_of_short_and_long_rows(shape, axis, isa):
    g, feeds = Drawn(), {"x": 30 * noise(*shape)}
    model, expected = finished(g, feeds, [g("Softmax", "x", axis=axis)])
    assert_as_expected(import_graph(read_model(model), {}), feeds, expected)


def upsampled_convolution(rng, scales, sizes, pads, **resizing):
    g, feeds = Drawn(), {"x": noise(2, 3, *rng.integers(7, 12, len(sizes)))}
    y = g("Resize", "x", "", np.float32(scales), **resizing)
    y = g("Conv", y, matrix(5, 3 * int(scales[1]), *sizes), noise(5), pads=pads)
    model, expected = finished(g, feeds, [y])
    importer = Importer(read_model(model), {})
    assert_as_expected(graph := importer.graph(), feeds, expected)
    is_folded = "gather" not in [node.op for node in graph.body.walk()]
    assert (importer.rearranged, not importer.linear_nodes) == ({*graph.parts} if is_folded else set(), is_folded)
    return is_folded


def test_an_upsampling_is_folded_into_the_convolution_after_it(rng):
    spellings = [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}]
    for at in range(60):
        scales = [[2], [3], [8], [1, 2], [2, 2], [3, 1]][at % 6]
        sizes = rng.choice([1, 2, 4, 5, 7], len(scales)).tolist()
        pads = [int(rng.integers(size)) for size in sizes * 2]
        assert upsampled_convolution(rng, [1, 1, *scales], sizes, pads, **spellings[at // 6 % 2])


@pytest.mark.parametrize(
    ("scales", "sizes", "pads", "resizing"),
    [
        ([1, 1, 1.5], [3], [1, 1], {}),
        ([1, 1, 2], [3], [1, 1], {"nearest_mode": "floor"}),
        ([1, 1, 2], [3], [1, 1], {"mode": "linear"}),
        ([1, 1, 2], [3], [3, 0], {}),
        ([1, 2, 2], [3], [1, 1], {}),
        ([1, 1, 9], [3], [1, 1], {}),
        ([1, 1, 2, 2], [3, 3], [1] * 4, {}),
    ],
)
def test_other_upsamplings_stay(scales, sizes, pads, resizing, rng):
    assert not upsampled_convolution(rng, scales, sizes, pads, **resizing)
