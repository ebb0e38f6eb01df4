"""Files with our operator inside, and sessions that take the caller's own options."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from fresh_process import run_python
from onnx_cases import assert_same, noise, one_node, saved, stock
from test_onnx_regions import images, recogniser

import leanlstm
from leanlstm import Recipe
from leanlstm.cli import main
from leanlstm.formats.onnx import placement
from leanlstm.runtime.libraries import OPERATOR_LIBRARY

ELSEWHERE = """
    import sys, numpy, onnxruntime
    library, path, feeds, outputs = sys.argv[1:]
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    numpy.savez(outputs, *onnxruntime.InferenceSession(path, options).run(None, dict(numpy.load(feeds))))
    print("leanlstm" in sys.modules)
"""


class Tagger(torch.nn.Module):
    def __init__(self, last=torch.tanh):
        super().__init__()
        self.embedding, self.last = torch.nn.Embedding(20, 24), last
        self.gru, self.head = torch.nn.GRU(24, 64, batch_first=True), torch.nn.Linear(64, 300)

    def forward(self, ids):
        y, h = self.gru(self.embedding(ids))
        return self.last(self.head(y)), h


def opened(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(OPERATOR_LIBRARY))
    return onnxruntime.InferenceSession(model, options)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def ids(*shape):
    return torch.randint(20, shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    torch.manual_seed(0)
    leanlstm.export_onnx(Tagger().eval(), path := tmp_path_factory.mktemp("plain") / "plain.onnx", ids(2, 5))
    return path


def test_a_whole_model_is_one_node_that_runs_where_leanlstm_is_not(plain, tmp_path):
    model, feeds = leanlstm.Model(plain, recipe=Recipe("int8")), {"ids": ids(3, 9).numpy()}
    leanlstm.export_onnx(model, path := tmp_path / "fast.onnx", operator=True)
    np.savez(tmp_path / "feeds", **feeds)
    assert run_python(ELSEWHERE, OPERATOR_LIBRARY, path, tmp_path / "feeds.npz", tmp_path / "out").strip() == "False"
    np.testing.assert_equal(list(np.load(tmp_path / "out.npz").values()), list(model(**feeds)))
    assert operators(path) == ["Model"]
    assert path.stat().st_size < plain.stat().st_size / 2
    with pytest.raises(TypeError, match="pass operator=True"):
        leanlstm.export_onnx(model, path)
    with pytest.raises(leanlstm.FormatError, match="start from the original"):
        leanlstm.accelerate(path)


@pytest.mark.parametrize(("last", "nodes"), [(torch.tanh, 1), (lambda y: y.tanh().acos(), 2)])
def test_a_pytorch_model_keeps_its_forms(last, nodes, tmp_path):
    fast = leanlstm.accelerate(Tagger(last).eval(), Recipe("int8"), include=["gru", "head"])
    leanlstm.export_onnx(fast, path := tmp_path / "fast.onnx", ids(2, 5), operator=True)
    assert operators(path).count("Model") == nodes
    assert_same(opened(path).run(None, {"ids": ids(3, 7).numpy()}), [each.detach().numpy() for each in fast(ids(3, 7))])


@pytest.mark.parametrize("layer", [torch.nn.LSTM(5, 9, 2, bidirectional=True), torch.nn.GRU(5, 9)])
def test_an_engine_keeps_its_optional_state(layer, tmp_path):
    engine, x = leanlstm.Engine(layer, Recipe("int8")), noise(4, 3, 5)
    y, state = engine.run(x)
    leanlstm.export_onnx(engine, tmp_path / "fast.onnx", (x, state), operator=True)
    session, later = opened(tmp_path / "fast.onnx"), engine.run(x, state)
    np.testing.assert_equal(session.run(None, {"x": x}), [y, *state.arrays])
    feeds = {"x": x} | dict(zip(("h0", "c0"), state.arrays, strict=False))
    np.testing.assert_equal(session.run(None, feeds), [later[0], *later[1].arrays])


@pytest.mark.parametrize(("include", "nodes"), [(None, 2), ("*", 1)])
def test_regions_and_lone_nodes_become_a_node_each(include, nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_is_faster", lambda *_, **__: True)
    monkeypatch.setattr(placement, "_keeps_up", lambda *_: True)
    monkeypatch.setattr(leanlstm.formats.onnx.node_timing, "speed_up", lambda *_: 2.0)
    monkeypatch.setattr(leanlstm.formats.onnx.export, "SMALL_SIZES", ((9, 9),))
    session, (feeds,) = leanlstm.accelerate(recogniser(), Recipe("int8"), include=include), images(1)
    leanlstm.export_onnx(session, path := tmp_path / "fast.onnx", feeds, operator=True)
    assert operators(path).count("Model") == nodes
    np.testing.assert_equal(opened(path).run(None, feeds), session.run(None, feeds))


def test_a_node_is_checked_as_a_file_is(plain, tmp_path):
    leanlstm.export_onnx(leanlstm.Model(plain), path := tmp_path / "fast.onnx", operator=True)
    with pytest.raises(Exception, match="id 20 is outside"):
        opened(path).run(None, {"ids": np.array([[20]])})
    content = onnx.load(path).graph.node[0].attribute[0].s
    for damaged, message in {content[:-1]: "cut short", content[:-1] + b"!": "checksum", b"": "is empty"}.items():
        model = onnx.load(path)
        model.graph.node[0].attribute[0].s = damaged
        with pytest.raises(Exception, match=message):
            opened(model.SerializeToString())
    model = onnx.load(path)
    model.graph.node[0].input.append("ids")
    with pytest.raises(Exception, match="must have 1 inputs"):
        opened(model.SerializeToString()).run(None, {"ids": np.array([[2]])})


def test_the_command_reports_the_file_that_it_writes(plain, tmp_path, capsys):
    np.save(tmp_path / "samples", ids(30, 1, 200).numpy())
    command = ["optimize", str(plain), "--samples", str(tmp_path / "samples.npy"), "--operator", "--minutes", "0.1"]
    path = tmp_path / "fast.onnx"
    assert main([*command, "-o", str(path), "--json"]) == 0
    report, feeds = json.loads(capsys.readouterr().out), {"ids": ids(1, 200).numpy()}
    assert "--operator-library" in report["notes"][-1]
    found, expected = (each.run(None, feeds)[0] for each in (opened(path), stock(plain)))
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) <= 1.5 * report["error"] + 1e-6
    with pytest.raises(SystemExit):
        main([*command, "-o", str(tmp_path / "fast.safetensors")])


@pytest.mark.parametrize("form", ["path", "bytes", "proto"])
def test_a_session_takes_the_callers_options_and_a_model_in_memory(form, plain, tmp_path):
    source = {"path": plain, "bytes": plain.read_bytes(), "proto": onnx.load(plain)}[form]
    options, feeds = onnxruntime.SessionOptions(), {"ids": ids(1, 50).numpy()}
    options.add_session_config_entry("mine", "yes")
    first = leanlstm.accelerate(source, include="*", session_options=options)
    leanlstm.save(first, file := tmp_path / "fast.safetensors")
    searched = leanlstm.optimize(source, [feeds], max_error=1e-4, minutes=0.1, techniques=[], session_options=options)
    for session in (
        first,
        searched.model,
        *(leanlstm.load(file, like=each, session_options=options) for each in (source, None)),
    ):
        assert session.get_session_options().get_session_config_entry("mine") == "yes"
        assert_same(session.run(None, feeds), stock(plain).run(None, feeds))
    assert_same(leanlstm.Model(source)(**feeds), stock(plain).run(None, feeds))
    assert form != "proto" or source == onnx.load(plain)


def test_wrong_options_and_bytes_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"must be an onnxruntime\.SessionOptions"):
        leanlstm.accelerate(saved(one_node(), tmp_path), session_options={})
    with pytest.raises(ValueError, match="is for an ONNX model"):
        leanlstm.accelerate(Tagger(), session_options=onnxruntime.SessionOptions())
    with pytest.raises(leanlstm.FormatError, match="cannot read the ONNX model: it is not an ONNX file"):
        leanlstm.accelerate(b"not a model")
    onnx.save(model := one_node(), tmp_path / "apart.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(leanlstm.FormatError, match="lies in another file"):
        leanlstm.accelerate(model)


def test_a_node_has_the_threads_of_what_was_exported(plain, tmp_path):
    feeds, found = {onnx.load(plain).graph.input[0].name: ids(64, 40).numpy()}, []
    for threads in 1, 2:
        leanlstm.export_onnx(leanlstm.accelerate(plain, threads=threads), path := tmp_path / "fast.onnx", operator=True)
        own = [node for node in onnx.load(path).graph.node if node.domain == "ai.leanlstm"]
        assert {each.i for node in own for each in node.attribute if each.name == "threads"} == {threads} - {1}
        found.append(opened(path).run(None, feeds))
    assert_same(*found, 1e-5)
