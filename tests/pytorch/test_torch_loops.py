"""A Python loop over time becomes one loop of any length, or else keeps its length and says so."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from loop_idioms import KEPT, ROLLED, Layers, by_range

import leanlstm
from leanlstm import Model


def assert_agrees(run, module, batch, steps):
    x = torch.randn(batch, steps, 6)
    with torch.no_grad():
        expected = module(x)
    found = run(x.numpy())
    pairs = zip(*(each if isinstance(each, tuple | list) else [each] for each in (found, expected)), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs.numpy(), atol=2e-5 * max(1, theirs.abs().max()), strict=True)


@pytest.mark.parametrize("name", ROLLED)
def test_a_loop_takes_any_length(name):
    function, layers = ROLLED[name]
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = Model(module := Layers(function).eval(), torch.randn(2, 5, 6))
    assert [node.op for node in model.graph.body.nodes if node.op in ("recurrent", "scan", "while")] == layers
    for batch, steps in (1, 1), (3, 40):
        assert_agrees(model, module, batch, steps)


@pytest.mark.parametrize("name", KEPT)
def test_steps_that_differ_keep_their_length(name):
    with pytest.warns(UserWarning, match=r"the loop at loop_idioms.py:\d+ .* keeps its 5 steps, as"):
        model = Model(module := Layers(KEPT[name]).eval(), torch.randn(2, 5, 6))
    assert_agrees(model, module, 3, 5)
    with pytest.raises(ValueError, match="shape"):
        model(np.zeros((2, 6, 6), np.float32))


def test_a_long_sample_is_never_run_in_python():
    lengths, module = [], Layers(lambda m, x: (found := by_range(m, x), lengths.append(x.shape[1]))[0]).eval()  # noqa: F841
    model = Model(module, torch.randn(1, 10_000, 6))
    assert max(each for each in [0, *lengths] if isinstance(each, int)) < 200
    assert_agrees(model, module, 1, 700)


def test_a_long_sample_that_takes_another_way_is_captured_as_it_is():
    module = Layers(lambda m, x: by_range(m, x if x.shape[1] > 300 else -x)).eval()
    assert_agrees(Model(module, torch.randn(1, 320, 6)), module, 1, 400)


@pytest.mark.parametrize("name", ["layer_norm", "by_range", "torchs_while_loop"])
def test_an_export_takes_any_length(name, tmp_path):
    leanlstm.export_onnx(module := Layers(ROLLED[name][0]).eval(), tmp_path / "loop.onnx", torch.randn(2, 5, 6))
    session = onnxruntime.InferenceSession(tmp_path / "loop.onnx")
    assert_agrees(lambda x: session.run(None, {"x": x}), module, 3, 11)
    assert_agrees(Model(tmp_path / "loop.onnx"), module, 3, 11)


class OwnCell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm = torch.nn.Linear(6 + 96, 192), torch.nn.LayerNorm(192)

    def forward(self, x):
        h = x.new_zeros(len(x), 96)
        for row in x.unbind(1):
            update, new = self.norm(self.gates(torch.cat([row, h], 1))).chunk(2, 1)
            h = torch.lerp(h, new.tanh(), update.sigmoid())
        return {"h": h}


@pytest.mark.parametrize("call", [None, lambda model, x: model(x=x)["h"]])
def test_the_gain_of_a_search_is_in_the_model(call):
    module, fresh = OwnCell().eval(), torch.randn(3, 300, 6)
    result = leanlstm.optimize(module, list(torch.randn(24, 1, 12, 6)), call=call, max_error=0.05, minutes=0.3)
    assert result.model is module
    assert {"gates.input", "gates.recurrent"} == result.plan.maps.keys()
    assert any("The gain is in leanlstm.Model(result), where a request takes" in note for note in result.notes)
    expected = module(fresh)["h"].detach().numpy()
    assert np.linalg.norm(Model(result)(fresh) - expected) < 0.05 * np.linalg.norm(expected)


def test_inspect_says_so_too():
    assert "the gain is in leanlstm.Model(result)" in str(leanlstm.inspect(OwnCell(), torch.randn(1, 12, 6)))


def test_a_model_without_any_recurrence_is_still_refused():
    with pytest.raises(ValueError, match=r"found no nn\.LSTM"):
        leanlstm.optimize(torch.nn.Linear(4, 4), [torch.randn(1, 4)])
