"""What the second release saved opens, and computes what it did then. See make_second_files.py."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import leanlstm
from leanlstm.runtime.libraries import OPERATOR_LIBRARY

torch, onnxruntime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
from second_models import IDS, STATE, Reader, X, job, samples  # noqa: E402

FILES = Path(__file__).with_name("second_files")
FEEDS = {"ids": IDS.numpy()}
with np.load(FILES / "expected.npz") as arrays:
    EXPECTED = dict(arrays)

pytestmark = pytest.mark.filterwarnings("error:leanlstm")


def assert_as_released(found, key, tolerance=2e-5):
    np.testing.assert_allclose(torch.as_tensor(found).detach(), EXPECTED[key], rtol=0, atol=tolerance)


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def opened(name, **options):
    return leanlstm.load(FILES / f"{name}.safetensors", **options), unpickled(name)


def reader():
    module = Reader().eval()
    module.load_state_dict(torch.load(FILES / "weights.pt")["reader"])
    return module


def test_a_model(isa):
    for model in opened("model"):
        assert_as_released(model(**FEEDS), "model")
        assert_as_released(leanlstm.Model(model)(**FEEDS), "model")


def test_a_stream(isa):
    for stream in (model.stream() for model in opened("stream")):
        assert_as_released(np.stack([stream(x.numpy()) for x in X]), "stream")
    assert_as_released(unpickled("running-stream")(X[0].numpy()), "running-stream")


@pytest.mark.parametrize("name", ["whole", "regions", "cell"])
def test_a_session(name, tmp_path):
    feeds = {"x": X[0].numpy(), "h": np.ones((2, 6), np.float32)} if name == "cell" else FEEDS
    for session in opened(f"session-{name}", like=FILES / f"{name}.onnx"):
        assert_as_released(session.run(None, feeds)[0], f"session-{name}")
        leanlstm.save(session, tmp_path / "again")
        again = leanlstm.load(tmp_path / "again", like=FILES / f"{name}.onnx")
        assert_as_released(again.run(None, feeds)[0], f"session-{name}")
    if name != "regions":
        model = leanlstm.Model(FILES / f"session-{name}.safetensors")
        assert_as_released(model._outputs(feeds)[0], f"session-{name}")


def test_an_operator_file():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(OPERATOR_LIBRARY))
    assert_as_released(onnxruntime.InferenceSession(FILES / "operator.onnx", options).run(None, FEEDS)[0], "model")


@pytest.mark.parametrize("name", ["model", "onnx", "cell", "module"])
def test_a_plan_still_applies(name):
    plan, given, options = leanlstm.Plan.load(FILES / f"plan-{name}.json"), [each.numpy() for each in samples()], {}
    if name == "cell":
        given, options = [[{"x": x.numpy()} for x in X.roll(shift, 0)] for shift in range(9)], {"state": STATE}
    source = {"onnx": FILES / "whole.onnx", "cell": FILES / "cell.onnx", "module": reader()}.get(name)
    source = source or leanlstm.Model(reader(), IDS)
    result = leanlstm.optimize(source, samples() if name == "module" else given, plan=plan, max_error=10, **options)
    applied = result.plan.measured["trials"][-1]
    assert {str(each) for each in plan.maps.values()} <= {*applied["forms"], "float32"}
    assert list(applied["widths"].values()) == list(plan.widths.values())


def test_a_module_and_its_result():
    result = unpickled("result")
    for module in (*opened("module", like=Reader().eval()), result.model):
        assert_as_released(module(IDS), "module")
        assert leanlstm.inspect(module).fast
    assert_as_released(leanlstm.Model(result, IDS)(**FEEDS), "module")
    assert "gru.l0.recurrent" in str(result)


def test_layers(isa):
    for engine in opened("engine"):
        assert_as_released(engine.run(X.numpy())[0], "engine")
    assert_as_released(unpickled("trainable")(X)[0], "trainable")


def test_a_checkpoint(tmp_path):
    steps = []
    model = job(shutil.copy(FILES / "checkpoint.safetensors", tmp_path), lambda: steps.append(1))
    assert len(steps) == 3
    assert_as_released(model(X), "checkpoint", 1e-3)
