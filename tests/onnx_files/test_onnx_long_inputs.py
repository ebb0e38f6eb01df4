"""`accelerate` knows no real input, so what it takes into the engine must keep up on long ones too."""

import pytest
from graph_cases import Drawn, matrix
from onnx_cases import assert_same, noise, one_node, stock, value, weights

import leanlstm
from leanlstm.formats.onnx import long_inputs, node_timing, placement
from leanlstm.formats.onnx.export import made_up_trials


@pytest.fixture(autouse=True)
def no_call_is_slow(monkeypatch):
    monkeypatch.setattr(long_inputs, "LONG_CALL", float("inf"))


def attention(last):
    g = Drawn()
    states = g("LSTM", "x", *weights(hidden=8, inputs=4).values(), hidden_size=8)
    values = g("Reshape", states, [1, -1, 8])
    scores = g("MatMul", g("MatMul", values, matrix(8, 8)), g("Transpose", values, perm=[0, 2, 1]))
    g(last, g("MatMul", g("Softmax", scores), values), outputs=["y"])
    return g.model([value("x", ["steps", 1, 4])], [value("y", [1, "steps", 8])])


@pytest.mark.parametrize("last", ["Tanh", "Atan"], ids=["whole", "region"])
@pytest.mark.parametrize(("times_as_slow", "is_taken"), [(1.1, True), (3, False)])
def test_what_wins_on_a_short_input_must_keep_up_on_a_long_one(last, times_as_slow, is_taken, monkeypatch):
    def race(calls, **_):
        is_long = len(next(iter(calls.values())).args[0]["x"]) > 1000
        return {each: times_as_slow if is_long and (each.engine or each.region_slots) else 1 for each in calls}

    monkeypatch.setattr(placement, "race", race)
    monkeypatch.setattr(placement, "_is_faster", lambda *_, **__: True)
    monkeypatch.setattr(node_timing, "speed_up", lambda *_: 2.0)
    session, feeds = leanlstm.accelerate(model := attention(last)), {"x": noise(40, 1, 4)}
    assert bool(session.engine or session.region_slots) == is_taken
    assert session.slots
    assert_same(session.run(None, feeds), stock(model).run(None, feeds))


def test_each_open_size_is_made_long_by_itself():
    session = leanlstm.accelerate(one_node(given=("lengths",)), include="*")
    found = long_inputs.long_inputs(session, made_up_trials(session)[0].feeds)
    assert {(each["x"].shape[0] > 1000, each["x"].shape[1] > 1000) for each in found} == {(True, False), (False, True)}
