"""Exported files are standard ONNX, keep what gains they can, and give the model's answers at any size."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from random_networks import (
    BOTH,
    FORWARD,
    REVERSE,
    deepened,
    flat,
    narrowed,
    normal,
    random_map,
    random_network,
    random_state,
    rounded,
    varied,
)

import leanlstm
from leanlstm import Engine, LinearMap, Network, Recipe
from leanlstm.compress.narrow import cut
from leanlstm.core import LSTM, Affine, Preview
from leanlstm.core.maps.linear_map import Units
from leanlstm.core.variant import Activation
from leanlstm.formats.onnx.nodes import OPERATORS

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
torch = pytest.importorskip("torch")
nn, helper = torch.nn, onnx.helper

ODD = Activation("hardsigmoid", 0.25, 0.4), Activation("scaledtanh", 0.9, 0.7), Activation("leakyrelu", 0.1)
OTHER = Activation("sigmoid"), Activation("softsign"), Activation("affine", 0.5, 0.1)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "fast.onnx"


def nodes_of(graph):
    for node in graph.node:
        yield node
        for each in node.attribute:
            yield from nodes_of(each.g)


def opened(path):
    """A session that knows nothing of leanlstm."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {each.domain for each in (*model.opset_import, *nodes_of(model.graph))} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def weight_shapes(path, operator, place):
    graph = onnx.load(path).graph
    shapes = {each.name: tuple(each.dims) for each in graph.initializer}
    return [shapes[node.input[place]] for node in graph.node if node.op_type == operator]


def assert_agree(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4, rtol=0, strict=True)


def assert_same_as_module(path, model, **inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model.eval()(**inputs))
    found = opened(path).run(None, {name: each.numpy() for name, each in inputs.items()})
    assert_agree(found, [each.numpy() for each in expected])


FORMS = {
    "plain": lambda rng, ways: random_network(rng, directions=ways),
    "float16": lambda rng, ways: random_network(rng, directions=ways, precision="float16"),
    "factors": lambda rng, ways: random_network(rng, directions=ways, ranks=(3,), cp=0.5),
    "sparse": lambda rng, ways: rounded(rng, random_network(rng, 16, 32, directions=ways), "float32", (0.5,)),
    "narrowed": lambda rng, ways: narrowed(rng, random_network(rng, directions=ways)),
    "projection": lambda rng, ways: random_network(rng, directions=ways, projection=7),
    "H-LSTM": lambda rng, ways: deepened(rng, random_network(rng, directions=ways), 8),
    "variant": lambda rng, ways: varied(rng, random_network(rng, directions=ways), ODD, clip=0.8, peepholes=True),
    "coupled": lambda rng, ways: varied(rng, random_network(rng, directions=ways), OTHER, coupled=True),
    "variant in a scan": lambda rng, ways: varied(rng, FORMS["projection"](rng, ways), ODD, clip=0.8, peepholes=True),
    "coupled in a scan": lambda rng, ways: varied(rng, FORMS["projection"](rng, ways), OTHER, coupled=True),
}


@pytest.mark.parametrize("ways", [FORWARD, REVERSE, BOTH])
@pytest.mark.parametrize("form", FORMS)
def test_a_network_runs_at_any_size_with_or_without_a_state(rng, path, form, ways):
    engine = Engine(network := FORMS[form](rng, ways))
    leanlstm.export_onnx(engine, path)
    session = opened(path)
    for steps, batch in ((1, 1), (23, 4)):
        x, (h, c) = normal(rng, steps, batch, network.inputs), random_state(rng, network, batch)
        assert_agree(session.run(["y", "h", "c"], {"x": x}), flat(engine.run(x)))
        assert_agree(session.run(None, {"x": x, "h0": h, "c0": c}), flat(engine.run(x, (h, c))))


def test_outputs_come_in_the_order_of_keras(rng, path):
    network = replace(random_network(rng, directions=REVERSE), processing_order=True, repeats_output=True)
    leanlstm.export_onnx(network, path)
    x = normal(rng, 6, 2, 5)
    y, h, c = flat(Engine(Network(network.layers)).run(x))
    assert_agree(opened(path).run(None, {"x": x}), [y[::-1], h, c])


def test_directions_with_different_clips_each_keep_theirs(rng, path):
    ((forward, _),) = varied(rng, random_network(rng, layers=1, directions=BOTH), clip=0.3).layers
    network, x = Network(((forward, replace(forward, reverse=True, variant=None)),)), normal(rng, 6, 2, 5)
    leanlstm.export_onnx(network, path, x)
    assert_agree(opened(path).run(None, {"x": x}), flat(Engine(network).run(x)))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounded_weights_differ_only_by_the_rounding_of_activations(rng, path, precision):
    engine, x = Engine(random_network(rng, 32, 64), Recipe(precision=precision)), normal(rng, 50, 4, 32)
    leanlstm.export_onnx(engine, path, x)
    for found, expected in zip(opened(path).run(None, {"x": x}), flat(engine.run(x)), strict=True):
        assert 0 < np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def test_an_engine_that_rounding_takes_far_from_its_weights_is_refused(rng, path):
    x = normal(rng, 9, 2, 5)
    x[..., 0] = 1e4  # beside it, the other inputs round to zero
    ((cell,),) = random_network(rng, layers=1).layers
    network = Network(((replace(cell, input=LinearMap.of(cell.input.dense() * np.float32([0, 1, 1, 1, 1]))),),))
    with pytest.raises(ValueError, match="over the 10% allowed"):
        leanlstm.export_onnx(Engine(network, Recipe(precision="int8")), path, x)
    assert not path.exists()


def test_a_wrong_graph_is_not_written(rng, path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "LSTM", OPERATORS["LSTM"]._replace(gates=LSTM.gates))
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"nothing was written.* y differs by"):
        leanlstm.export_onnx(random_network(rng, precision="int8"), path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def branching_file(rng, path, opset, ir_version):
    """A bidirectional LSTM with lengths in each branch of an If."""

    def value(name, shape, kind=onnx.TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    def branch(name):
        shapes = {f"{name}_w": (2, 64, 12), f"{name}_r": (2, 64, 16)}
        tensors = {key: onnx.numpy_helper.from_array(0.3 * normal(rng, *shape)) for key, shape in shapes.items()}
        nodes = [helper.make_node("Constant", [], [key], value=tensor) for key, tensor in tensors.items()]
        inputs = ["x", *shapes, "", "lengths", "h"]
        nodes.append(helper.make_node("LSTM", inputs, [name], name, hidden_size=16, direction="bidirectional"))
        return helper.make_graph(nodes, name, [], [value(name, ["steps", 2, "batch", 16])])

    inputs = [value("x", ["steps", "batch", 12]), value("h", [2, "batch", 16])]
    inputs += [value("lengths", ["batch"], onnx.TensorProto.INT32), value("flag", [], onnx.TensorProto.BOOL)]
    node = helper.make_node("If", ["flag"], ["y"], then_branch=branch("one"), else_branch=branch("other"))
    graph = helper.make_graph([node], "branching", inputs, [value("y", ["steps", 2, "batch", 16])])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version), path)
    return path


@pytest.mark.parametrize(("opset", "ir_version"), [(8, 3), (12, 7), (21, 10)])
@pytest.mark.parametrize("form", ["plain", "factors", "narrowed"])
def test_a_session_gets_standard_nodes_back_in_its_own_opset(rng, path, opset, ir_version, form):
    source = branching_file(rng, path.with_name("source.onnx"), opset, ir_version)
    session = leanlstm.accelerate(source, Recipe(rank=4) if form == "factors" else None, include="*")
    for port in session.slots.values() if form == "narrowed" else ():
        port.plug(session.pack(narrowed(rng, port.engine.network)))
    leanlstm.export_onnx(session, path)
    assert [each.version for each in onnx.load(path).opset_import] == [opset]
    plain = leanlstm.restore(session)
    assert not plain.slots
    for flag in (True, False):
        feeds = {"x": normal(rng, 6, 3, 12), "h": normal(rng, 2, 3, 16), "lengths": np.int32([6, 0, 2])}
        feeds["flag"] = np.array(flag)
        assert_agree(opened(path).run(None, feeds), session.run(None, feeds))
        assert_agree(plain.run(None, feeds), session.run(None, feeds))
    with pytest.raises(ValueError, match="the sample does not fit"):
        leanlstm.export_onnx(session, path, {"x": feeds["x"]})


def test_a_session_and_an_engine_need_no_torch(rng, path):
    source = branching_file(rng, path.with_name("source.onnx"), 17, 8)
    script = (
        "import sys; sys.modules['torch'] = None; import leanlstm; source, path = sys.argv[1:];"
        "session = leanlstm.accelerate(source, include='*'); leanlstm.export_onnx(session, source);"
        "leanlstm.export_onnx(session.parts['one'], path)"
    )
    subprocess.run([sys.executable, "-c", script, source, path], check=True)
    assert [each.name for each in opened(path).get_outputs()] == ["y", "h", "c"]


class Tagger(nn.Module):
    def __init__(self, lstm=None):
        super().__init__()
        self.embed, self.drop = nn.Embedding(20, 32), nn.Dropout(0.5)
        self.lstm = lstm or nn.LSTM(32, 64, 2, batch_first=True)
        self.head = nn.Linear((self.lstm.proj_size or 64) * (1 + self.lstm.bidirectional), 256)

    def forward(self, tokens):
        y, state = self.lstm(self.drop(self.embed(tokens)))
        return {"logits": self.head(y), "last": y[:, -1], "state": state}


class Packing(Tagger):
    def forward(self, tokens, lengths):
        rnn = nn.utils.rnn
        y, (h, _) = self.lstm(rnn.pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True)[0], h


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 8)

    def forward(self, x):
        state = None
        for step in range(x.shape[0]):
            state = self.cell(x[step], state)
        return state[0]


def tokens(batch, steps):
    return torch.randint(20, (batch, steps))


LAYERS = {
    "stock": lambda: nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "projection": lambda: nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True, proj_size=9),
    "factors": lambda: leanlstm.nn.LSTM(32, 64, 2, batch_first=True, rank=6),
    "H-LSTM": lambda: leanlstm.nn.LSTM(32, 64, batch_first=True, bidirectional=True, gate_hidden=8),
}


@pytest.mark.parametrize("accelerated", [True, False])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_module_runs_at_any_size_and_is_left_untouched(path, layer, accelerated):
    fast = Tagger(LAYERS[layer]())
    fast = leanlstm.accelerate(fast) if accelerated else fast
    before = repr(fast), type(fast.lstm)
    leanlstm.export_onnx(fast, path, tokens(1, 5))
    assert fast.training
    assert (repr(fast), type(fast.lstm)) == before
    assert [each.name for each in opened(path).get_outputs()][:2] == ["output_logits", "output_last"]
    for shape in ((1, 1), (4, 19)):
        assert_same_as_module(path, fast, tokens=tokens(*shape))


@pytest.mark.parametrize("layer", LAYERS)
def test_sequences_may_be_packed_inside_the_model(path, layer):
    fast = leanlstm.accelerate(Packing(LAYERS[layer]()))
    leanlstm.export_onnx(fast, path, {"tokens": tokens(2, 5), "lengths": torch.tensor([3, 5])})
    assert_same_as_module(path, fast, tokens=tokens(4, 11), lengths=torch.tensor([2, 9, 1, 7]))


def test_narrow_layers_and_low_ranks_stay_and_a_preview_becomes_exact(rng, path):
    from leanlstm.pytorch.patching.accelerator import Conversion
    from leanlstm.pytorch.patching.convert import install

    fast, places = Tagger().eval(), np.arange(0, 64, 4, dtype=np.int32)
    network = Engine(cut(Engine(fast.lstm).network, {"l0": places, "l1": places}), Recipe(rank=5)).network
    install(fast.lstm, network, "lstm", {}, Conversion(1))
    head = Affine(random_map(rng, 256, 16, rank=3), normal(rng, 256), units=Units(places, 64))
    install(fast.head, head, "head", {}, Conversion(1))
    leanlstm.export_onnx(fast, path, tokens(2, 5))
    assert weight_shapes(path, "LSTM", 1) == [(1, 64, 5)] * 2
    assert weight_shapes(path, "LSTM", 2) == [(1, 64, 16)] * 2
    assert weight_shapes(path, "MatMul", 1)[-2:] == [(16, 3), (3, 256)]
    assert_same_as_module(path, fast, tokens=tokens(3, 8))

    head = Affine(random_map(rng, 256, 64), normal(rng, 256), Preview(random_map(rng, 256, 64, "int8", 3), 4))
    install(fast.head, head, "head", {}, Conversion(1))
    leanlstm.export_onnx(fast, path, tokens(2, 5))
    assert_same_as_module(path, leanlstm.restore(fast), tokens=tokens(3, 8))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(4, 8, proj_size=3), lambda n: [(n + 4, n, 4), (1, n, 3), (1, n, 8)]),
        (lambda: nn.LSTM(4, 8), lambda n: [(n, 4), (1, 8), (1, 8)]),
        (lambda: nn.LSTMCell(4, 8), lambda n: [(n, 4), (n, 8), (n, 8)]),
        (lambda: nn.LSTMCell(4, 8), lambda n: [(4,), (8,), (8,)]),
    ],
)
def test_a_state_is_an_input_whose_batch_is_open(path, make, shapes):
    fast = leanlstm.accelerate(make())
    x, h, c = map(torch.randn, shapes(1))
    leanlstm.export_onnx(fast, path, (x, (h, c)))
    x, h, c = map(torch.randn, shapes(6))
    with torch.no_grad():
        expected = [each.numpy() for each in torch.utils._pytree.tree_leaves(fast(x, (h, c)))]
    assert_agree(opened(path).run(None, {"input": x.numpy(), "hx_0": h.numpy(), "hx_1": c.numpy()}), expected)


def test_a_python_loop_over_the_steps_takes_any_number(path):
    module, x = Looping(), torch.randn(5, 3, 4)
    leanlstm.export_onnx(module, path, x[:, :2])
    session = onnxruntime.InferenceSession(path)
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], module(x).detach(), atol=1e-5)
    np.testing.assert_allclose(session.run(None, {"x": x[:4].numpy()})[0], module(x[:4]).detach(), atol=1e-5)


def test_what_cannot_be_exported_is_refused_by_name(path):
    lstm, x = leanlstm.accelerate(nn.LSTM(4, 8)), torch.randn(5, 2, 4)
    with pytest.raises(ValueError, match="no packed sequences"):
        leanlstm.export_onnx(lstm, path, nn.utils.rnn.pack_padded_sequence(x, [5, 3]))
    with pytest.raises(ValueError, match="takes a sample"):
        leanlstm.export_onnx(lstm, path)
    with pytest.raises(ValueError, match="float64"):
        leanlstm.export_onnx(nn.LSTM(4, 8).double(), path, x.double())
    with pytest.raises(TypeError, match="a session that leanlstm made, not str"):
        leanlstm.export_onnx("model.onnx", path)
    assert not list(path.parent.iterdir())
