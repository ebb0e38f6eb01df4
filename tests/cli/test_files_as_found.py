"""Model files as people have them: in a cache, saved by another program, of another format, or misnamed."""

import json
import os
import queue
import sys

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from fresh_process import run_python
from small_graphs import write_model

import leanlstm
from leanlstm.cli import main, measures
from leanlstm.formats.onnx.session import WHOLE, Session

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 20, 3)).astype("f")}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx", hidden=32)
    return tmp_path


def assert_is_the_model(session):
    expected = onnxruntime.InferenceSession("model.onnx").run(None, FEEDS)
    np.testing.assert_allclose(session.run(None, FEEDS), expected, atol=1e-5)


def test_links_into_a_cache_are_followed_and_no_others(folder):
    for each in "blobs", "snapshot/onnx", "private":
        os.makedirs(each)
    onnx.save(onnx.load("model.onnx"), "blobs/graph", save_as_external_data=True, location="data", size_threshold=0)
    os.symlink("../../blobs/graph", "snapshot/onnx/model.onnx")
    os.symlink("../../blobs/data", "snapshot/onnx/data")
    assert_is_the_model(leanlstm.accelerate("snapshot/onnx/model.onnx", include="*"))
    os.rename("blobs/data", "private/data")
    os.symlink("../private/data", "blobs/data")
    with pytest.raises(leanlstm.FormatError, match="lies outside the model's folder"):
        leanlstm.accelerate("snapshot/onnx/model.onnx")


def test_a_file_that_lists_our_domain_without_using_it_is_an_original():
    model = onnx.load("model.onnx")
    model.opset_import.append(onnx.helper.make_opsetid("ai.leanlstm", 1000))
    assert_is_the_model(leanlstm.accelerate(model, include="*"))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\x1c\0\0\0TFL3" + bytes(64), "TensorFlow Lite"),
        (b"\x14\0\0\0ORTM" + bytes(64), r"\.ort format"),
        (json.dumps({"weights": [0.5] * 40_000, "architecture": "LSTM"}).encode(), "Neural Amp Modeler"),
        (b"\xef\xbb\xbf\r\n" + json.dumps({"in_shape": [None, None, 1], "layers": []}).encode(), "RTNeural"),
        (json.dumps({"model_data": {}, "state_dict": {}}).encode(), "RTNeural"),
    ],
    ids=range(5),
)
def test_other_formats_are_named(folder, capsys, content, named):
    (path := folder / "model.bin").write_bytes(content)
    for call in leanlstm.accelerate, leanlstm.inspect, leanlstm.Model, leanlstm.load, leanlstm.read_keras:
        with pytest.raises(leanlstm.FormatError, match=named):
            call(path)
    with pytest.raises(leanlstm.FormatError, match=named):
        leanlstm.accelerate(content)
    assert main(["inspect", "model.bin"]) == 1
    assert "damaged" not in capsys.readouterr().err


def test_inspect_reads_each_kind_of_saved_file_as_the_command_does(capsys):
    session = leanlstm.accelerate("model.onnx", include="*")
    for saved in session, leanlstm.Model(session), leanlstm.Engine(session.parts["lstm"]):
        with pytest.warns(UserWarning, match="is not an ONNX file.*export_onnx"):
            leanlstm.save(saved, "fast.ONNX")
        assert main(["inspect", "fast.ONNX"]) == 0
        assert capsys.readouterr().out.strip() == str(leanlstm.inspect("fast.ONNX"))


def whole_session():
    leanlstm.save(leanlstm.accelerate("model.onnx", include="*"), "nodes.safetensors")
    nodes = leanlstm.load("nodes.safetensors", like="model.onnx")
    return Session(nodes.read_graph(), nodes.parts, placement=WHOLE)


@pytest.mark.parametrize("make", [whole_session, lambda: leanlstm.accelerate("model.onnx", include="*")])
def test_the_other_ways_to_run_a_session(make):
    session, answers = make(), queue.Queue()
    session.set_providers(["CPUExecutionProvider"])
    (expected,) = session.run(None, FEEDS)
    np.testing.assert_array_equal(session.run(None, FEEDS, onnxruntime.RunOptions())[0], expected)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], expected)
    session.run_async(None, FEEDS, lambda *given: answers.put(given), "mine")
    (found,), mine, problem = answers.get(timeout=10)
    assert (found.tolist(), mine, problem) == (expected.tolist(), "mine", "")
    session.run_async(None, {}, lambda *given: answers.put(given), None)
    assert "missing" in answers.get(timeout=10)[2].lower()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_a_loaded_model_or_whole_session_holds_its_weights_once():
    model, head = onnx.load("model.onnx"), np.ones((32, 200_000), np.float32)
    model.graph.node[-1].CopyFrom(onnx.helper.make_node("MatMul", ["out", "head"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(head, "head"))
    model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = head.shape[1]
    onnx.save(model, "model.onnx")
    leanlstm.save(session := whole_session(), "session.safetensors")
    leanlstm.save(leanlstm.Model(session), "model.safetensors")
    code = f"""
        import ctypes, gc, os, numpy, leanlstm
        os.chdir({os.getcwd()!r})
        def resident():
            gc.collect(), getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("RssAnon"))
        leanlstm.load("nodes.safetensors", like="model.onnx")
        sizes, kept = [resident()], []
        for name, like in ("model", None), ("session", "model.onnx"):
            kept.append(leanlstm.load(name + ".safetensors", like=like))
            sizes.append(resident())
        print(*numpy.diff(sizes))
    """
    as_model, as_session = map(int, run_python(code).split())
    assert head.nbytes / 2 < as_model < 1.2 * head.nbytes + 1e6
    assert as_session < 1.5 * head.nbytes


def test_the_command_takes_another_measure_of_error(capsys):
    np.save("x.npy", np.random.default_rng(0).standard_normal((24, 20, 3)).astype("f"))
    plan = leanlstm.Plan({"lstm.l0.recurrent": leanlstm.Recipe("int8")})
    plan.save("plan.json")
    errors = {}
    for name in "rms", "max":
        options = ["--samples", "x.npy", "--plan", "plan.json", "--error", name, "--minutes", "0.1", "--json"]
        main(["optimize", "model.onnx", *options, "--standalone", "-o", "fast.safetensors"])
        errors[name] = json.loads(capsys.readouterr().out)["plan"]["measured"]["trials"][-1]["error"]
    assert 0 < errors["rms"] < errors["max"] / 2 < 0.01


def test_the_absolute_measures():
    expected = {"p": np.array([0, 0, 0, -np.inf]), "ids": np.array([1, 2])}
    found = expected | {"p": np.array([0.2, 0, 0, -np.inf])}
    rms, largest = (measures.measure_of(name, dict) for name in ("rms", "max"))
    assert (rms(expected, found), largest(expected, found)) == pytest.approx((0.1, 0.2))
    assert largest(expected, expected | {"ids": np.array([1, 7])}) == 1
    assert largest(expected, expected | {"p": np.zeros(4)}) == rms(expected, expected | {"p": np.zeros(3)}) == np.inf
