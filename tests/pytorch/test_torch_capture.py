"""What a capture keeps of a module's inputs, limits and state, and what it says when it refuses."""

import functools
import logging
import math
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import leanlstm
from leanlstm import Model


class Wrapped(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.lstm, self.hidden = body, nn.LSTM(4, 8, batch_first=True), None

    def forward(self, x):
        return self.body(self, x)


def plain(m, x):
    return m.lstm(x)[0]


def thinned(m, x):
    return plain(m, x[:, ::2] if x.shape[1] > 64 else x)


def remembering(m, x):
    y, m.hidden = m.lstm(x, m.hidden)
    return y


def noise(batch, steps):
    return torch.randn(batch, steps, 4)


def reloaded(model, folder):
    leanlstm.save(model, folder / "model.safetensors")
    return leanlstm.load(folder / "model.safetensors")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5, strict=True)


def test_what_was_assumed_about_a_size_is_saved_and_named(tmp_path):
    module = Wrapped(thinned)
    model = reloaded(Model(module, noise(1, 20)), tmp_path)
    assert_close(model(x := noise(3, 64)), module(x))
    with pytest.raises(ValueError, match=r"x.shape\[1\] <= 64, by test_torch_capture.py:\d+ .*x.shape\[1\] is 100"):
        model(noise(1, 100))


@pytest.mark.parametrize("batch", [1, 3])
def test_squeeze_follows_the_batch_whatever_the_sample_has(batch):
    head = nn.Linear(8, 2)
    model = Model(module := Wrapped(lambda m, x: head(m.lstm(x)[1][0].squeeze()).tanh()), noise(batch, 5))
    for x in noise(1, 7), noise(4, 2):
        assert_close(model(x), module(x))


def test_a_loop_over_chunks_drops_no_row():
    module = Wrapped(lambda m, x: torch.cat([plain(m, x[at : at + 32]) for at in range(0, len(x), 32)]))
    with pytest.raises(ValueError, match=r"'x' must have shape \(4, -1, 4\).*not \(100, 5, 4\)"):
        Model(module, noise(4, 20))(noise(100, 5))


@pytest.mark.parametrize("form", [lambda axes: {"x": axes}, lambda axes: (axes,)])
def test_dynamic_shapes_say_which_axes_are_open(form):
    model = Model(module := Wrapped(plain), noise(2, 5), dynamic_shapes=form({1: Dim("steps", max=30)}))
    assert model.inputs[0].shape == (2, None, 4)
    assert_close(model(x := noise(2, 30)), module(x))
    with pytest.raises(ValueError, match=r"x.shape\[1\] <= 30, by dynamic_shapes=, but x.shape\[1\] is 31"):
        model(noise(2, 31))


@pytest.mark.parametrize("steps", [Dim.DYNAMIC(min=3, max=8), 2 * Dim("pairs", min=2, max=4)])
def test_the_bounds_of_dynamic_shapes_hold(steps):
    model = Model(Wrapped(plain), noise(2, 6), dynamic_shapes=({1: steps},))
    assert model(noise(2, 8)).shape == (2, 8, 8)
    for wrong in 2, 9:
        with pytest.raises(ValueError, match=f"by dynamic_shapes=, but x.shape.1. is {wrong}"):
            model(noise(2, wrong))


def test_dynamic_shapes_that_cannot_hold_are_refused():
    looping = Wrapped(lambda m, x: plain(m, torch.stack(list(x))))
    with pytest.raises(ValueError, match=r"leaves x.shape\[0\] open, and the model's code fixes it at 2"):
        Model(looping, noise(2, 5), dynamic_shapes={"x": {0: Dim.DYNAMIC}})
    with pytest.raises(ValueError, match=r"has \{'y': None\} where the sample has \['x'\]"):
        Model(looping, noise(2, 5), dynamic_shapes={"y": None})
    with pytest.raises(ValueError, match="is for a PyTorch model"):
        Model(Model(Wrapped(plain), noise(2, 5)), dynamic_shapes={})


def test_a_result_keeps_its_dynamic_shapes():
    samples, options = [noise(2, 5) for _ in range(9)], {"plan": leanlstm.Plan({}), "minutes": 0.2}
    result = leanlstm.optimize(Wrapped(plain), samples, dynamic_shapes=({0: Dim.AUTO},), **options)
    assert Model(result, samples[0]).inputs[0].shape == (None, 5, 4)


def test_a_state_on_self_is_carried_by_a_stream(tmp_path):
    module = Wrapped(remembering)
    model = pickle.loads(pickle.dumps(reloaded(Model(module, torch.zeros(1, 64, 4)), tmp_path)))
    assert (module.hidden, model.state) == (None, {"hidden_0_out": "hidden_0", "hidden_1_out": "hidden_1"})
    stream = model.stream()
    for x in noise(3, 20).split(4, 1):
        assert_close(stream(x), module(x))
    with pytest.raises(ValueError, match="the state 'hidden_0' does not fit the sizes of this call"):
        stream(noise(2, 4))
    x = noise(3, 4)
    assert_close(Model(module, x).stream()(x), module(x))  # it goes on from where the module is


def test_a_state_outside_the_module_is_followed_and_left_as_it_was():
    class Counting(Wrapped):
        calls = 0

    def counting(m, x):
        type(m).calls += 1
        return plain(m, x) * (1 + (m.calls > 25))

    module, outputs = Counting(counting), []
    module.register_forward_hook(lambda _, __, y: outputs.append(y))
    stream, x = Model(module, noise(2, 5)).stream(), noise(1, 3)
    assert (outputs, Counting.calls) == ([], 0)
    for _ in range(30):
        assert_close(stream(x), module(x))


def test_a_cache_keeps_nothing_of_the_capture():
    window = functools.cache(lambda size: torch.hann_window(size))
    Model(Wrapped(lambda m, x: plain(m, x) * (window(8) if x.mean() > 3 else 1)), noise(2, 5))
    assert type(window(8)) is torch.Tensor


def test_threads_may_capture_at_once_and_logging_goes_on(caplog):
    def body(m, x):
        logging.getLogger("server").error("still here")
        return plain(m, x)

    streams = sys.stdout, sys.stderr
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda module: Model(module, noise(2, 5)), [Wrapped(body) for _ in range(4)]))
    assert ((sys.stdout, sys.stderr), logging.root.manager.disable) == (streams, 0)
    assert "still here" in caplog.text


@dataclass
class Batch:
    values: torch.Tensor
    extras: dict
    name: str = "first"


def test_dataclasses_and_dicts_go_in_and_out():
    module = Wrapped(lambda m, x: {"all": Batch(y := plain(m, x.values) * x.extras["scale"], {"last": y[:, -1]})})
    sample, other = (Batch(noise(2, steps), {"scale": torch.rand(8)}) for steps in (5, 9))
    model, expected = Model(module, sample), module(other)["all"]
    assert [port.name for port in model.inputs] == ["x_values", "x_extras_scale"]
    assert [port.name for port in model.outputs] == ["output_all_values", "output_all_extras_last"]
    found = model(other.values, other.extras["scale"])
    assert_close(found[0], expected.values), assert_close(found[1], expected.extras["last"])


def test_a_refusal_lists_every_obstacle_and_prints_nothing(capfd):
    def body(m, x):
        y = plain(m, x)
        return y.asin(), torch.special.i0(y), y.reshape(-1, 2, 2).det() * math.exp(y.sum())

    with pytest.raises(ValueError, match="cannot run wholly") as refusal:
        Model(Wrapped(body), noise(2, 5))
    for each in "asin at test_torch_capture.py:", "i0 at", "det at", "makes a Python number":
        assert each in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_either_order_of_nearly_equal_scores_is_right():
    head = nn.Linear(8, 200, bias=False)
    head.weight.data[100:] = head.weight.data[:100] + 1e-7 * torch.randn(100, 8)
    module, x = Wrapped(lambda m, x: head(plain(m, x)).topk(5).indices), noise(4, 30)
    scores = head(plain(module, x)).detach()
    assert_close(scores.gather(-1, torch.from_numpy(Model(module, x)(x))).numpy(), scores.topk(5).values)


@pytest.mark.parametrize("wrong", [-1, 50])
def test_an_id_outside_the_table_is_an_error(wrong):
    module = nn.Sequential(nn.Embedding(50, 4), nn.LSTM(4, 8, batch_first=True))
    with pytest.raises(ValueError, match=str(wrong)):
        Model(module, torch.randint(50, (2, 12)))(np.array([[3, wrong, 7]]))


def test_the_same_module_saves_the_same_bytes(tmp_path):
    for name in "ab":
        leanlstm.save(Model(Wrapped(thinned), noise(2, 5)), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_nothing_calls_the_torchscript_tracer_or_its_exporter():
    for path in Path(leanlstm.__file__).parent.rglob("*.py"):
        text = path.read_text("utf-8")
        assert not re.search(r"jit\.(trace|script)\w*\(|_get_trace_graph|dynamo=False", text), path
        assert text.count("torch.onnx.export(") <= text.count("dynamo=True"), path
