"""What release 0.1.0 saved opens, and computes what it did then. make_files.py says how the files came about."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import leanlstm
import leanlstm.search

FILES = Path(__file__).with_name("files")
with np.load(FILES / "expected.npz") as arrays:
    EXPECTED = dict(arrays)
X = EXPECTED["x"]
SHORT = {"x": X[:4], "ids": EXPECTED["ids"]}

pytestmark = pytest.mark.filterwarnings("error:leanlstm")  # such as for a module that no longer runs in the engine


def names(kind):
    """From the expected outputs, so that a lost file is a failure."""
    return [key.removeprefix(f"{kind}-") for key in EXPECTED if key.startswith(f"{kind}-")]


def assert_as_released(found, key):
    # Where activations are rounded, a last bit that differs between CPUs can move one of them by a whole level.
    rounds = not key.startswith("weights") and any(word in key for word in ("int8", "int4", "dynamic"))
    tolerance = 5e-3 if rounds else 1e-3 if key.startswith("checkpoint") else 2e-5
    np.testing.assert_allclose(found, EXPECTED[key], rtol=0, atol=tolerance)


def assert_engine_as_released(engine, name):
    y, (_, c) = engine.run(X)
    assert_as_released(np.concatenate([y[0].ravel(), y[-1].ravel(), c.ravel()]), f"engine-{name}")
    maps = [each for layer in engine.network.layers for cell in layer for each in (cell.input, cell.recurrent)]
    assert_as_released(np.concatenate([m.dense() @ np.cos(np.arange(m.inputs)) for m in maps]), f"weights-{name}")


@pytest.fixture
def models():
    pytest.importorskip("torch")
    import released_models

    return released_models


@pytest.mark.parametrize("name", names("engine"))
def test_a_saved_engine(name, isa):
    assert_engine_as_released(leanlstm.load(FILES / f"engine-{name}.safetensors"), name)


def test_pickled_engines(isa):
    for name, engine in pickle.loads((FILES / "engines.pickle").read_bytes()).items():
        assert_engine_as_released(engine, name)


@pytest.mark.parametrize("name", names("model"))
def test_a_saved_pytorch_model(name, models, isa):
    like = models.Mixed() if name == "mixed" else models.Tagger()
    model = leanlstm.load(FILES / f"model-{name}.safetensors", like=like.eval())
    assert_as_released(models.output(model, SHORT), f"model-{name}")
    assert leanlstm.inspect(model).fast == (name != "tagger-stock")


@pytest.mark.parametrize("name", names("module"))
def test_a_pickled_module(name, models, isa):
    module = pickle.loads((FILES / f"module-{name}.pickle").read_bytes())
    assert_as_released(models.output(module, SHORT), f"module-{name}")
    assert leanlstm.inspect(module).fast == (name != "trainable")
    assert isinstance(module, models.Scaled) == name.endswith("subclass")


def test_modules_that_torch_saved(models):
    for name, module in models.torch.load(FILES / "modules.pt", weights_only=False).items():
        assert_as_released(models.output(module, SHORT), f"module-{name}")
        assert leanlstm.inspect(module).fast == (name != "trainable")


@pytest.mark.parametrize("name", names("module"))
def test_a_pickled_module_can_be_pickled_again_and_restored(name, models):
    module = pickle.loads(pickle.dumps(pickle.loads((FILES / f"module-{name}.pickle").read_bytes())))
    assert_as_released(models.output(module, SHORT), f"module-{name}")
    # A restored module neither rounds its activations nor previews its logits.
    if "int8" not in name and name != "optimized":
        assert_as_released(models.output(leanlstm.restore(module), SHORT), f"module-{name}")


def test_a_pickled_layer_trains(models):
    layer = pickle.loads((FILES / "module-trainable.pickle").read_bytes()).train()
    layer(models.torch.from_numpy(X))[0].sum().backward()
    assert all(each.grad.any() for each in layer.parameters())


def test_a_saved_and_a_pickled_session(isa):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    saved = leanlstm.load(FILES / "session.safetensors", like=FILES / "source.onnx")
    for session in saved, pickle.loads((FILES / "session.pickle").read_bytes()):
        assert_as_released(session.run(None, {"x": SHORT["x"]})[0], "session")
        assert leanlstm.inspect(session).fast


def test_a_plan_keeps_what_was_measured_and_gives_its_report(tmp_path):
    plan, written = leanlstm.Plan.load(FILES / "plan.json"), json.loads((FILES / "plan.json").read_bytes())
    assert plan.measured == written["measured"] == leanlstm.Plan.from_json(plan.to_json()).measured
    assert {name: each.precision for name, each in plan.maps.items()} == {
        name: each["precision"] for name, each in written["maps"].items()
    }
    result = leanlstm.search.Result(None, plan)
    result.report(tmp_path / "report.html")
    for text in str(result), (tmp_path / "report.html").read_text("utf-8"):
        assert "lstm.l0.recurrent" in text
    assert result.notes == written["measured"]["notes"]


@pytest.mark.parametrize(("name", "left"), [("warming-up", 21), ("pruning", 6), ("finished", 0)])
def test_a_checkpoint(name, left, models, tmp_path):
    steps = []
    model = models.job(name, shutil.copy(FILES / f"checkpoint-{name}.safetensors", tmp_path), lambda: steps.append(1))
    assert len(steps) == left
    assert_as_released(models.output(model, SHORT), f"checkpoint-{name}")
