"""Graphs of which the engine can run only some regions."""

import pickle

import numpy as np
import pytest
from graph_cases import Drawn, described, matrix
from onnx import TensorProto
from onnx_cases import assert_same, noise, saved, stock, value, weights

import leanlstm
from leanlstm import Recipe
from leanlstm.formats.onnx import placement
from leanlstm.formats.onnx.regions import Cutter
from leanlstm.formats.onnx.session import Placement
from leanlstm.formats.onnx.survey import survey


def recogniser():
    """3-D convolutions, an LSTM, and two linear layers with an operator between them. The engine lacks both."""
    g = Drawn()
    planes = g("Conv", g("Relu", g("Conv", "image", matrix(12, 1, 1, 3, 3))), matrix(16, 12, 1, 3, 3))
    steps = g("Transpose", g("ReduceMean", planes, axes=[2, 3], keepdims=0), perm=[2, 0, 1])
    y = g("Squeeze", g("LSTM", steps, *weights(hidden=32, inputs=16).values(), hidden_size=32), [1])
    hidden = g("Add", g("Asinh", g("MatMul", y, matrix(32, 32))), y)
    g("ArgMax", g("MatMul", hidden, matrix(900, 32).T, outputs=["scores"]), axis=-1, outputs=["best"])
    outputs = [value("scores", [None, 1, 900]), value("best", [None, 1, 1], TensorProto.INT64)]
    return g.model([value("image", [1, 1, 1, 6, None])], outputs)


def images(count, width=30):
    return [{"image": noise(1, 1, 1, 6, width, seed=seed)} for seed in range(count)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(recogniser(), tmp_path_factory.mktemp("recogniser"))


def test_the_layers_of_regions_join_the_search_and_survive(path, tmp_path, monkeypatch):
    monkeypatch.setattr("leanlstm.search.stages.conclusion.is_a_gain", lambda _: True)
    plan = leanlstm.Plan(dict.fromkeys(["v5.l0.recurrent", "v7", "v10"], Recipe("int8")))
    result = leanlstm.optimize(path, images(24), plan=plan, max_error=0.3)
    assert any("2 region(s)" in note and "Conv node 'v0'" in note for note in result.notes)
    (feeds,), session = images(1, 41), result.model
    expected = session.run(None, feeds)
    assert 1e-4 < abs(expected[0] - stock(path).run(None, feeds)[0]).max() < 0.1
    leanlstm.save(session, tmp_path / "fast.safetensors")
    for again in (leanlstm.load(tmp_path / "fast.safetensors", like=path), pickle.loads(pickle.dumps(session))):
        assert_same(again.run(None, feeds), expected, 0)


def test_a_region_that_is_no_faster_stays(path, monkeypatch):
    verdicts = iter([False, True])
    monkeypatch.setattr(placement, "_is_faster", lambda *_, **__: next(verdicts))
    monkeypatch.setattr(placement, "_keeps_up", lambda *_: True)
    monkeypatch.setattr(leanlstm.formats.onnx.node_timing, "speed_up", lambda *_: 2.0)
    monkeypatch.setattr(leanlstm.formats.onnx.export, "SMALL_SIZES", ((9, 9),))
    session, (feeds,) = leanlstm.accelerate(path), images(1)
    assert list(session.parts) == ["v5", "v10"]
    assert_same(session.run(None, feeds), stock(path).run(None, feeds))


@pytest.mark.parametrize("seed", range(12))
def test_regions_of_random_graphs(tmp_path, seed):
    rng, g, feeds = np.random.default_rng(seed), Drawn(), {"x": noise(3, 8), "offset": noise(8, seed=9)}
    names = ["x"]
    for _ in range(14):
        a, b = rng.choice(names[-4:], 2).tolist()
        arguments = [("Asinh", a), ("MatMul", a, matrix(8, 8, seed=len(names))), ("Mul", a, b), ("Add", a, "offset")]
        names.append(g(*arguments[rng.integers(4) if names[1:] else 1]))
    g.constants["offset"] = noise(8)  # an input with a default
    model = g.model([described(*each) for each in feeds.items()], [value(name, [None, 8]) for name in names[1::4]])
    found = survey(saved(model, tmp_path))
    session = found.session({}, 1, Placement(regions=tuple(Cutter(found.model, {}).regions())))
    assert session.region_slots
    for each in (feeds, {"x": feeds["x"]}):
        assert_same(session.run(None, each), stock(model).run(None, each))


def test_the_verdict_names_what_is_left(path):
    found = leanlstm.inspect(path, images(1, 200)[0])
    verdict = found.verdict
    assert sum(verdict.shares.values()) == pytest.approx(1)
    assert verdict.engine_shares["convolutions"] == 0 < verdict.shares["convolutions"]
    assert verdict.engine_shares["recurrent layers"] == verdict.shares["recurrent layers"] > 0
    assert 1 < verdict.bound >= verdict.int8_speedup
    assert "cannot run the whole model: the Conv node 'v0'" in str(found)
    with pytest.raises(ValueError, match="the sample does not fit the model: image must have shape"):
        leanlstm.inspect(path, noise(3))
