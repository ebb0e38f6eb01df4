"""Whole graphs in the engine: as a `Model`, and as the session that a search returns."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fresh_process import run_python
from graph_cases import Drawn, matrix, spelled_out, tagger, tagger_feeds
from onnx_cases import assert_same, feeds_for, noise, one_node, saved, stock, value, weights
from onnxruntime import RunOptions

import leanlstm
from leanlstm import Model, Recipe
from leanlstm.core.files import MODEL
from leanlstm.formats.onnx.session import NODES

STATE = {"hn": "h", "cn": "c"}
FROZEN = Path(__file__).parents[1] / "data/graph-version-1.safetensors"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tagger(), tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="module")
def model(path):
    return Model(path, state=STATE)


@pytest.fixture(scope="module")
def result(path):
    plan = leanlstm.Plan(dict.fromkeys(["v2", "v5.l0.recurrent", "v7"], Recipe("int8")))
    return leanlstm.optimize(path, [tagger_feeds(seed=seed) for seed in range(24)], plan=plan, max_error=0.1)


def assert_equal(found, expected):
    assert_same(found, expected, tolerance=0)


def test_any_length_and_batch(path, isa):
    model, original = Model(path), stock(path)
    for batch, steps in [(1, 1), (3, 40), (2, 7), (3, 40), *((1, steps) for steps in range(2, 40))]:
        feeds = tagger_feeds(batch, steps)
        assert_same(model(**feeds), original.run(None, feeds))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lengths_and_directions(tmp_path, direction):
    source = one_node(direction=direction)
    model = Model(saved(source, tmp_path), feeds_for(source))
    for lengths in [(7, 2, 0, 5), (7, 7, 7, 7)]:
        feeds = feeds_for(source, lengths)
        assert_same(model(**feeds), stock(source).run(None, feeds))
    with pytest.raises(ValueError, match="a length is 8, of 7 steps"):
        model(**feeds_for(source, (8, 1)))


def test_inputs_as_people_pass_them(model):
    feeds = tagger_feeds()
    ids, h, c = feeds.values()
    expected = model(**feeds)
    assert [(port.name, port.dtype, port.shape) for port in model.inputs][:2] == [
        ("ids", "int64", (None, None)),
        ("h", "float32", (1, None, 32)),
    ]
    assert_equal(model(ids.tolist(), h.astype(np.float64), c=c.astype(">f4")), expected)
    assert_equal(model(np.asfortranarray(ids.astype(np.uint8)), h, c), expected)


@pytest.mark.parametrize(
    ("change", "kind", "reason"),
    [
        ({"ids": np.array([[3, 50], [0, 0]])}, ValueError, "the id 50 is outside the 50 rows"),
        ({"ids": np.ones((2, 7), np.float32)}, TypeError, "'ids' must be int64, not float32"),
        ({"ids": np.full((2, 7), 2**63, np.uint64)}, ValueError, "do not fit int64"),
        ({"ids": np.ones(7, np.int64)}, ValueError, "'ids' must have shape"),
        ({"h": noise(1, 3, 32)}, ValueError, r"its state must have shape \(1, 2, 32\), not \(1, 3, 32\)"),
        ({"h": np.full((1, 2, 32), 1e300)}, ValueError, "do not fit float32"),
        ({"mask": 1}, TypeError, "no input 'mask'"),
    ],
)
def test_a_wrong_input_is_named(model, change, kind, reason):
    with pytest.raises(kind, match=reason):
        model(**tagger_feeds() | change)


def test_a_wrong_call_is_named(model):
    ids, h, c = tagger_feeds().values()
    for arrays, named, reason in [
        ((ids,), {}, "lacks"),
        ((ids, h, c, c), {}, "4 arrays"),
        ((ids, h), {"h": h}, "twice"),
    ]:
        with pytest.raises(TypeError, match=reason):
            model(*arrays, **named)


def test_a_stream_carries_copies_and_resets_its_state(tmp_path):
    source = spelled_out()
    stream, original = Model(saved(source, tmp_path), state=STATE).stream(), stock(source)
    clip, state, expected = noise(6, 1, 20), dict.fromkeys("hc", np.zeros((1, 64), np.float32)), []
    for x in clip:
        y, state["h"], state["c"] = original.run(None, {"x": x, **state})
        expected.append(y)
    assert_same([stream(x) for x in clip[:3]], expected[:3])
    other = stream.copy()
    with pytest.raises(ValueError, match="must have shape"):
        stream(noise(1, 21))
    for each in (stream, other):
        assert_same([each(x=x) for x in clip[3:]], expected[3:])
    stream.reset()
    assert_same([stream(clip[0])], expected[:1])


def test_a_stream_starts_from_a_given_state(model, path):
    ids, h, c = tagger_feeds().values()
    assert_equal([model.stream(h=h, c=c)(ids)], model(ids, h, c)[:1])
    with pytest.raises(TypeError, match="carries 'h' itself"):
        model.stream()(ids, h=h)
    with pytest.raises(ValueError, match="no state to carry"):
        Model(path).stream()
    with pytest.raises(ValueError, match="'hn' with 'ids' does not"):
        Model(path, state={"hn": "ids"})


def test_threads_share_a_model(model):
    calls = [tagger_feeds(1 + seed % 3, 1 + seed % 41, seed) for seed in range(300)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, found in zip(calls, list(pool.map(lambda feeds: model(**feeds), calls)), strict=True):
            assert_equal(found, model(**feeds))


def test_it_is_saved_and_loads_without_a_framework(path, tmp_path):
    model, feeds = Model(path, recipe=Recipe("int8"), state=STATE), tagger_feeds()
    leanlstm.save(model, file := tmp_path / "fast.safetensors")
    for again in (leanlstm.load(file), Model(file), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert type(again) is Model
        assert again.state == STATE
        assert_equal(again(**feeds), model(**feeds))
    assert 1e-4 < abs(model(**feeds)[0] - stock(path).run(None, feeds)[0]).max() < 0.1
    run_python(
        f"import sys, leanlstm; assert leanlstm.load({str(file)!r}).stream()([[1, 2]]).shape == (2, 1, 40);"
        "assert not {'onnx', 'onnxruntime', 'torch'} & set(sys.modules)"
    )


def test_a_file_with_convolutions_spectra_and_int16_keeps_its_numbers(isa):
    model = leanlstm.load(FROZEN.with_name("graph-version-1-convolutions.safetensors"))
    found = model(np.sin(np.arange(96, dtype=np.float32)).reshape(1, 6, 16))
    np.testing.assert_allclose(found, [[-2.851095, -2.2029464]], rtol=1e-3)


def test_a_file_of_version_1_opens_for_ever():
    feeds = tagger_feeds(hidden=8)
    assert_same(leanlstm.load(FROZEN)(**feeds), stock(tagger(hidden=8)).run(None, feeds))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"op": "attention"}, "the operator 'attention', which this release lacks"),
        ({"inputs": [9999, 0, 0]}, "reads the value 9999 where nothing has made it"),
        ({"inputs": []}, "cannot have 0 inputs"),
        ({"outputs": [0]}, "makes the value 0 twice"),
        ({"part": 0}, "has a part or branches"),
    ],
)
def test_a_damaged_graph_is_refused(tmp_path, change, reason):
    with open(FROZEN, "rb") as file:
        manifest, arrays = MODEL.unseal(file)
    manifest["notes"]["graph"]["body"]["nodes"][0] |= change
    (damaged := tmp_path / "damaged.safetensors").write_bytes(MODEL.seal(json.dumps(manifest), arrays))
    with pytest.raises(leanlstm.FormatError, match=reason):
        leanlstm.load(damaged)


def test_a_graph_that_gives_other_answers_is_refused(path, monkeypatch):
    monkeypatch.setitem(leanlstm.formats.onnx.translations.TRANSLATIONS, "Relu", lambda t: t[0])
    with pytest.raises(ValueError, match="gives other answers there"):
        Model(path)
    result = leanlstm.optimize(path, [tagger_feeds(seed=seed) for seed in range(24)], techniques=[], minutes=0.2)
    assert any("gave other answers" in note for note in result.notes)
    assert result.model.placement == NODES


def test_linear_layers_and_convolutions_join_the_search(result):
    forms = {name: choice.precision for name, choice in result.plan.maps.items()}
    assert forms == {"v2": "int8", "v5.l0.input": "float32", "v5.l0.recurrent": "int8", "v7": "int8"}
    kinds = [entry.kind for entry in leanlstm.inspect(result.model).modules]
    assert kinds == ["LSTM(24, 32)", "Linear(36, 24)", "Linear(32, 40)"]


def test_a_result_keeps_its_plan_in_every_form(result, path, tmp_path):
    feeds = tagger_feeds(3, 11)
    expected = result.model.run(None, feeds)
    leanlstm.save(result.model, file := tmp_path / "session.safetensors")
    for source in (result, result.model, file):
        assert_equal(Model(source)(**feeds), expected)
    for session in (leanlstm.load(file, like=path), pickle.loads(pickle.dumps(result.model))):
        assert_equal(session.run(None, feeds), expected)
    leanlstm.export_onnx(result.model, tmp_path / "standard.onnx", feeds)
    assert_same(stock(tmp_path / "standard.onnx").run(None, feeds), expected, 0.1)


def test_a_whole_session_is_still_a_session(result):
    session, feeds = result.model, tagger_feeds()
    scores, _, c = session.run(None, feeds)
    assert_equal(session.run(["cn", "scores"], feeds), [c, scores])
    assert_equal(session.run(["scores"], feeds | {"ids": np.asfortranarray(feeds["ids"])}), [scores])
    assert_same(session.run(["scores"], feeds | {"ids": feeds["ids"].tolist()}), [scores], 0.1)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, feeds | {"ids": feeds["ids"] + 50})


def test_accelerate_runs_the_whole_graph_and_rounds_only_recurrent_nodes(path):
    session, feeds = leanlstm.accelerate(path, Recipe("int8")), tagger_feeds()
    assert "The whole graph runs in the engine, with 2 more linear layer(s)" in str(leanlstm.inspect(session))
    assert_same(session.run(None, feeds), leanlstm.accelerate(path, Recipe("int8"), include="*").run(None, feeds), 1e-3)


def test_a_model_is_searched_again(model):
    clips = [[{"ids": tagger_feeds(1, seed=seed + at)["ids"]} for at in range(3)] for seed in range(24)]
    result = leanlstm.optimize(model, clips, plan=leanlstm.Plan({"v7": Recipe("int8", rank=16)}), max_error=0.5)
    assert (type(result.model), result.model.state) == (Model, STATE)
    assert (result.model.graph.parts["v7"].map.rank == 16) == bool(result.plan.maps)
    assert result.plan.measured["held_back"]["error"] < 0.5


@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Conv"])
def test_a_narrowed_reader_is_the_same_on_every_way_out(tmp_path, reader):
    g = Drawn()
    y = g("Squeeze", g("LSTM", "x", *weights(hidden=96, inputs=4).values(), hidden_size=96), [1])
    pooled = g("Concat", g("ReduceMax", y, axes=[0], keepdims=0), g("Gather", "x", 0), g("Gather", y, -1), axis=1)
    if reader == "Conv":
        g(reader, g("Transpose", y, perm=[1, 2, 0]), matrix(5, 96, 2), outputs=["y"])
    else:
        g(reader, pooled, matrix(5, 196).T, outputs=["y"], **({"alpha": 2.0} if reader == "Gemm" else {}))
    path = saved(g.model([value("x", [None, None, 4])], [value("y", [None] * (2 + (reader == "Conv")))]), tmp_path)
    samples = [{"x": noise(60, 2, 4, seed=seed)} for seed in range(24)]
    session = leanlstm.optimize(path, samples, plan=leanlstm.Plan({}, widths={"v0.l0": 24}), max_error=0.9).model
    assert session.parts["v0"].layers[0][0].hidden == 24
    leanlstm.export_onnx(session, tmp_path / "standard.onnx")
    for found in (session.run(None, samples[0], RunOptions()), stock(tmp_path / "standard.onnx").run(None, samples[0])):
        assert_same(found, session.run(None, samples[0]))
