"""A model means the same whether it comes as a module, a Model or an ONNX file."""

import numpy as np
import pytest

import leanlstm
from leanlstm import Model, Recipe

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
onnxruntime, nn = pytest.importorskip("onnxruntime"), torch.nn


class SideBySide(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.conv = nn.LSTM(128, 16), nn.GRU(128, 16), nn.Conv1d(128, 64, 3, padding=1)
        self.head = nn.ModuleDict({"wide": nn.Linear(128, 128), "narrow": nn.Linear(128, 4)})
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        planes = self.norm(self.conv(x.permute(1, 2, 0)))
        return self.lstm(x)[0], self.gru(x)[0], planes, self.head.wide(x), self.head.narrow(x)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    module, x, path = SideBySide().eval(), torch.randn(6, 2, 128), tmp_path_factory.mktemp("routes") / "model.onnx"
    module.norm.running_mean.normal_()
    with pytest.warns(DeprecationWarning):  # noqa: PT030
        torch.onnx.export(module, (x,), path, dynamo=False, input_names=["x"], do_constant_folding=True)
    return module.requires_grad_(False), x, path


def test_one_recipe_reaches_the_same_layers_on_every_route(exported):
    module, x, path = exported
    recipe, session = Recipe("int8"), leanlstm.accelerate(path, Recipe("int8"))
    routes = leanlstm.accelerate(module, recipe)(x), Model(module, x, recipe=recipe)(x), Model(path, recipe=recipe)(x)
    for outputs in (*routes, session.run(None, {"x": x.numpy()})):
        changed = [not np.allclose(*pair, atol=1e-4) for pair in zip(outputs, module(x), strict=True)]
        assert changed == [True, True, False, True, False]


def test_a_model_has_the_modules_names_and_no_batch_norm(exported):
    graph = Model(*exported[:2]).graph
    assert sorted(graph.parts) == ["conv", "gru", "head.narrow", "head.wide", "lstm"]
    assert not {"multiply", "add"} & {node.op for node in graph.body.walk()}


def test_a_saved_session_holds_no_unchanged_layer_twice(exported, tmp_path):
    _, x, path = exported
    leanlstm.save(session := leanlstm.accelerate(path, Recipe("int8")), saved := tmp_path / "small.safetensors")
    assert saved.stat().st_size < path.stat().st_size
    feeds = {"x": x.numpy()}
    np.testing.assert_equal(leanlstm.load(saved, like=path).run(None, feeds), session.run(None, feeds))


@pytest.mark.parametrize(
    "nodes", ["D = Cast <to = 1> (half)", "D = DequantizeLinear(bytes, scale)", "E = Cast <to = 1> (half)  D = Atan(E)"]
)
def test_weights_may_be_computed_from_constants_by_any_operator(nodes, rng):
    constants = {"W": rng.normal(size=(1, 16, 8)).astype("f"), "R": rng.normal(size=(1, 16, 4)).astype("f")}
    constants |= {"half": rng.normal(size=(4, 3)).astype("e"), "bytes": rng.integers(-99, 99, (4, 3), np.int8)}
    body = f"states = LSTM <hidden_size = 4> (x, W, R)  {nodes}  y = MatMul(states, D)"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[5,1,8] x) => (float[] y) {{{body}}}'
    )
    constants["scale"], feeds = np.array(0.01, "f"), {"x": rng.normal(size=(5, 1, 8)).astype("f")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, key) for key, v in constants.items() if key in body)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    np.testing.assert_allclose((whole := Model(model))(**feeds), expected, atol=1e-5)
    assert len(whole.graph.parts) == 2
