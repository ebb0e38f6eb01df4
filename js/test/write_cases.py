"""Writes the models that the tests run, with what the native engine answers, into the folder that it is given."""

import base64
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path[:0] = [str(TESTS / each) for each in ("", "onnx_files", "c_library", "runtime")]
os.environ["LEANLSTM_ISA"] = "portable"  # which rounds as WebAssembly does

import numpy as np
import test_dynamic
import test_onnx_operators as operators
import voice_detector
from engine_cases import BATCHES, networks
from hypothesis import Phase, given, settings
from nam_files import nam_file
from random_networks import random_network

import leanlstm
from leanlstm.core.files import read_archive
from leanlstm.formats.onnx.importer import import_graph
from leanlstm.formats.onnx.reading import read_model
from leanlstm.graph import Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.runtime import PackedGraph

FOLDER, RNG, calls = Path(sys.argv[1]), np.random.default_rng(0), {}


def stored(array):
    return {"type": array.dtype.name, "dims": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def add(name, model, feeds):
    if not isinstance(model, leanlstm.Model):
        model = leanlstm.Model._from_engine(PackedGraph.of(model), {}, 1)
    leanlstm.save(model, FOLDER / f"{name}.safetensors")
    outputs = dict(zip((port.name for port in model.outputs), model._outputs(feeds), strict=True))
    calls[name] = {"feeds": {key: np.asarray(x) for key, x in feeds.items()}, "outputs": outputs}


def around(part):
    """A graph of a network or an affine map alone."""
    g = GraphBuilder([Port("x", "float32", (None, None, part.inputs))])
    g.parts["part"], recurs = part, hasattr(part, "layers")
    found = g.add_layer("recurrent", "part", [0, *[None] * 4], 3) if recurs else g.add_layer("linear", "part", [0], 1)
    return g.finish([Port(name, "float32", None) for name in "yh"[: len(found)]], found[:2])


@settings(max_examples=150, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(networks(), BATCHES)
def add_networks(network, batch):
    add(f"network {len(calls)}", around(network), {"x": RNG.standard_normal((3, batch, network.inputs), np.float32)})


def add_released_parts():
    for path in [*TESTS.glob("data/version-1*"), *TESTS.glob("released/files/[em]*.safetensors")]:
        for at, part in enumerate(read_archive(path).parts.values() if "keras" not in path.name else ()):
            add(f"{path.stem} {at}", around(part), {"x": RNG.standard_normal((9, 2, part.inputs), np.float32)})


def add_dynamic():
    for choice in test_dynamic.CHOICES:
        network = test_dynamic.dynamic(random_network(RNG, 5, 37, 2), replace(test_dynamic.RESTLESS, **choice))
        add(f"dynamic {len(calls)}", around(network), {"x": RNG.standard_normal((9, 3, 5), np.float32)})


def add_operators():
    for at, case in enumerate(operators.CASES):
        feeds, model, _ = operators.one_operator(*case)
        add(f"{case[0]} {at}", import_graph(read_model(model), {}), feeds)
    for at, (graph, feeds, _) in enumerate(operators.drawn_graphs()):
        add(f"graph {at}", graph, feeds)


def add_detector():
    model, samples = voice_detector.detector(), voice_detector.noise(16_000)
    leanlstm.save(model, FOLDER / "detector.safetensors")
    voice_detector.write_wav(FOLDER / "noise.wav", samples)
    frames, stream = voice_detector.windows(samples), model.stream()
    stream(frames[0], voice_detector.RATE)
    found = {"frames": frames, "chances": voice_detector.chances(model, samples), "stateAfterOne": stream.state}
    (FOLDER / "detector.json").write_text(json.dumps(found, default=stored))


def add_greedy():
    """Its one input says how much memory it needs."""
    g = GraphBuilder([Port("größe", "int64", (1,))])
    y = g("sum", g("exp", g("expand", g.constant(np.zeros(1, np.float32)), 0)), None)
    add("greedy", g.finish([Port("y", "float32", None)], [y]), {"größe": np.array([5])})


FOLDER.mkdir(parents=True, exist_ok=True)
add_networks(), add_dynamic(), add_released_parts(), add_operators(), add_detector(), add_greedy()
leanlstm.save(leanlstm.Model(nam_file(FOLDER / "amplifier.nam")), FOLDER / "amplifier.safetensors")
leanlstm.save(leanlstm.Engine(voice_detector.detector().graph.parts["lstm"]), FOLDER / "engine.safetensors")
(FOLDER / "calls.json").write_text(json.dumps(calls, default=stored))
