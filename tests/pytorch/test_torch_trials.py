"""TorchHost: trials that can be compared with each other, and that leave the user's model alone."""

import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from host_outputs import outputs
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch_hosts import INT8, Pipeline, Scaled, Tagger, assert_same, engine_only, run_fast, weights_of, words

from leanlstm import accelerate, inspect
from leanlstm.compress import rewrite_part
from leanlstm.pytorch.patching import accelerator
from leanlstm.search.hosts.pytorch import TorchHost

legacy_random = vars(np.random)["random"]  # the global generator, on purpose


def rounded(host):
    return {name: rewrite_part(part, INT8) for name, part in host.parts.items()}


class Unruly(nn.Module):
    """Remembers in every way it can, draws from every generator, and changes its input."""

    def __init__(self):
        super().__init__()
        self.lstm, self.state, self.history, self.total = nn.LSTM(4, 4), None, [], np.zeros(1)
        self.own = torch.Generator(), np.random.default_rng(1), random.Random(1)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        self.total += 1
        self.history.append(0)
        self.calls = getattr(self, "calls", 0) + 1
        noise = torch.rand(()) + legacy_random() + random.random()
        noise += torch.rand((), generator=self.own[0]) + self.own[1].random() + self.own[2].random()
        y, self.state = self.lstm(x.mul_(2), self.state)
        return y + noise + self.count + self.total[0] + len(self.history) + self.calls


def test_use_runs_exactly_the_parts_given(monkeypatch):
    model, x = Tagger(tied=True, dropout=0.5), words()
    host, before = TorchHost(model), weights_of(model)
    (reference,), parts = outputs(host, x), rounded(host)
    assert list(parts) == ["lstm", "head"]

    host.use(parts)
    with engine_only():
        (fast,) = outputs(host, x)
    np.testing.assert_array_equal(fast, accelerate(model, INT8).eval()(x).detach())

    monkeypatch.setattr(accelerator, "pack", None)
    host.use({"lstm": parts["lstm"]})
    assert host.model.head.weight is host.model.embed.weight
    host.use({})
    np.testing.assert_array_equal(outputs(host, x)[0], reference)
    host.use(parts)
    np.testing.assert_array_equal(outputs(host, x)[0], fast)
    assert model.training
    assert_same(weights_of(model), before)


def test_every_trial_starts_alike():
    host, x = TorchHost(Unruly()), torch.ones(3, 1, 4)  # a timed call would exchange values that differ
    given, (first,) = x.clone(), outputs(host, x)
    timed = host.timed(x)
    for trial in timed, timed, lambda: outputs(host, x)[0], lambda: host.evaluate(lambda model: model(x.clone()).data):
        np.testing.assert_allclose(trial(), first, rtol=1e-6)
        torch.rand(1), legacy_random(), random.random()
    assert_same(x, given)


def test_the_callers_draws_are_not_disturbed():
    host, x = TorchHost(Unruly()), torch.randn(3, 1, 4)

    def draws(work):
        torch.manual_seed(5), vars(np.random)["seed"](5), random.seed(5)
        work()
        return torch.rand(()).item(), legacy_random(), random.random()

    assert draws(lambda: (outputs(host, x), host.capture(x), host.timed(x)())) == draws(lambda: None)


def test_timed_follows_the_parts_in_use_without_gradients():
    host, x = TorchHost(Tagger()), words()
    timed = host.timed(x)
    host.use(rounded(host))
    assert not run_fast(timed).requires_grad
    assert torch.is_grad_enabled()


def test_nested_outputs_and_kinds_of_sample():
    @dataclass
    class Result:
        packed: object
        rest: dict

    class Nested(nn.LSTM):
        def forward(self, x, lengths=(3, 2)):
            y, (h, _) = super().forward(pack_padded_sequence(x, lengths))
            return Result(y, {"h": [h.double()], "best": h.argmax(), "array": np.ones(2), "loss": 0.5, "text": "a"})

    host, x = TorchHost(Nested(4, 6)), torch.randn(3, 2, 4)
    for sample in x, (x, [3, 2]), {"x": x}:
        assert [array.shape for array in outputs(host, sample)] == [(5, 6), (3,), (1, 2, 6), (2,), (), (1,), (1,)]
    assert host.size({"x": x, "lengths": [3, 2]}) == 26


def test_capture_sees_what_reaches_the_stock_forward():
    modules = {"own": Scaled(4, 3.0), "rows": nn.LSTM(4, 5, batch_first=True), "cell": nn.LSTMCell(4, 2)}
    model = nn.ModuleDict(modules | {"wide": nn.Linear(4, 4096), "idle": nn.LSTM(2, 2)})
    x, h = torch.randn(3, 2, 4), torch.randn(1, 2, 5)

    def call(model, x):
        model.own(x, shift=1.0)
        model.rows(x.transpose(0, 1))
        model.rows(pack_padded_sequence(x, [2, 3], enforce_sorted=False), (h, -h))
        return model.cell(x[0, 0], model.cell(x[0, 0])), model.wide(x)

    host = TorchHost(model, call=call)
    for parts in {}, rounded(host):
        host.use(parts)
        calls = host.capture(x)
        padded, ragged = calls["rows"]
        np.testing.assert_array_equal(calls["own"][0].x, x * 3 + 1)
        np.testing.assert_array_equal(padded.x, x)
        np.testing.assert_array_equal(ragged.x[:2], x[:2])
        np.testing.assert_array_equal(ragged.state, [h, -h])
        assert (padded.state, padded.lengths, list(ragged.lengths)) == (None, None, [2, 3])
        assert (calls["cell"][1].x.shape, calls["cell"][1].state[0].shape) == ((1, 1, 4), (1, 1, 2))
        assert (calls["wide"][0].x.shape, calls["idle"]) == ((6, 4), [])
    host.use({})
    assert type(host.model.own) is Scaled


def test_finish():
    model, x = Tagger(tied=True).eval(), words()
    host = TorchHost(model, exclude="head")
    host.use(rounded(host))
    assert "exclude" in host.skipped["head"]
    assert_same(host.finish(rounded(host))(x), accelerate(model, INT8, exclude="head")(x))
    stock = host.finish({})
    assert stock is not model
    assert type(stock.lstm) is nn.LSTM
    assert_same(stock(x), model(x))


@pytest.mark.parametrize("finish", [False, True])
def test_in_place_trials_are_undone(finish):
    pipeline = Pipeline(threading.Lock())
    pipeline.model = model = Unruly()
    before = weights_of(model)
    with TorchHost(pipeline, call=lambda each, x: each.model(x), inplace=True) as host:
        host.use(rounded(host))
        host.timed(torch.randn(3, 1, 4))()
        host.model.model.lstm.bias_hh_l0.data.zero_()
        if finish:
            assert host.finish(host.parts) is pipeline
    assert_same(weights_of(model), before)
    assert (model.training, model.state, model.history, hasattr(model, "calls")) == (True, None, [], False)
    assert inspect(pipeline).fast == finish


def test_bad_models_and_parts():
    with pytest.raises(ValueError, match="float64"):
        TorchHost(Tagger().double())
    with pytest.raises(TypeError, match="call="):
        TorchHost(Pipeline())
    host = TorchHost(Tagger())
    with pytest.raises(ValueError, match="no part 'rnn'"):
        host.use({"rnn": host.parts["lstm"]})


def test_threads_are_put_back():
    earlier = torch.get_num_threads()
    with TorchHost(Tagger(), threads=earlier + 1).threads():
        assert torch.get_num_threads() == earlier + 1
    assert torch.get_num_threads() == earlier


@pytest.mark.parametrize(("option", "pattern"), [("include", "lstm"), ("exclude", "head")])
def test_patterns_may_come_from_an_iterator(option, pattern):
    host = TorchHost(Tagger(), **{option: iter([pattern])})
    assert (list(host.parts), host.small_parts) == (["lstm"], {})
