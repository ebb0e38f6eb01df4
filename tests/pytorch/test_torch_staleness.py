"""However the weights change after conversion, the next call uses the new ones."""

import copy
import ctypes
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from fresh_process import run_python
from torch import nn
from torch_hosts import INT8, Tagger, assert_close, assert_same, run_fast, weights_of, words

from leanlstm import Engine, Recipe, accelerate, inspect, restore
from leanlstm.core import Dense, LinearMap, with_maps
from leanlstm.pytorch.patching import watch
from leanlstm.search.hosts.pytorch import TorchHost


def optimiser_step(lstm):
    lstm.weight_hh_l0.grad = torch.ones_like(lstm.weight_hh_l0)
    torch.optim.Adam([lstm.weight_hh_l0], lr=0.3, fused=True).step()


def reload(lstm, **options):
    lstm.load_state_dict({name: -tensor for name, tensor in lstm.state_dict().items()}, **options)


EDITS = {
    "in place": lambda lstm: lstm.weight_hh_l0.detach().mul_(-2),
    "through data": lambda lstm: lstm.weight_ih_l0.data.mul_(-2),
    "one element": lambda lstm: lstm.bias_hh_l0.data.__setitem__(17, 3.0),
    "data assigned": lambda lstm: setattr(lstm.weight_hh_l0, "data", lstm.weight_hh_l0.data.flip(0)),
    "data transposed": lambda lstm: setattr(lstm.weight_ih_l0, "data", lstm.weight_ih_l0.data.T),
    "data strided": lambda lstm: setattr(lstm.weight_hh_l0, "data", lstm.weight_hh_l0.data.view(8, 32).T),
    "data swapped": lambda lstm: setattr(lstm.bias_ih_l0, "data", lstm.bias_hh_l0.data),
    "parameter assigned": lambda lstm: setattr(lstm, "weight_hh_l0", nn.Parameter(-2 * lstm.weight_hh_l0)),
    "through numpy": lambda lstm: lstm.weight_hh_l0.detach().numpy().fill(0.2),
    "through state_dict": lambda lstm: lstm.state_dict()["weight_ih_l0"].zero_(),
    "optimiser": optimiser_step,
    "load_state_dict": reload,
    "load_state_dict, assigning": lambda lstm: reload(lstm, assign=True),
}


@pytest.fixture
def x():
    return torch.randn(4, 2, 32)


@pytest.mark.parametrize("can_arm", [True, False], ids=["armed", "older torch"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("edit", EDITS)
def test_edit_is_seen(edit, precision, can_arm, x, monkeypatch):
    monkeypatch.setattr(watch.compat, "HAS_COPY_ON_WRITE", can_arm)
    lstm = nn.LSTM(32, 8).eval()
    fast = accelerate(lstm, Recipe(precision=precision))
    for _ in range(4):
        before = fast(x)[0]
    for each in lstm, fast:
        EDITS[edit](each)
    assert_close(run_fast(fast, x)[0], lstm(x)[0], precision)
    assert (fast(x)[0] - before).abs().max() > 0.05
    assert inspect(fast).modules[0].form == precision


def test_untouched_weights_are_never_read(x, monkeypatch):
    fast = accelerate(nn.LSTM(32, 8).eval(), INT8)
    held = fast.state_dict()
    monkeypatch.setattr(watch.Watch, "confirm", None)
    assert_same(run_fast(fast, x), fast(x))
    assert held["weight_hh_l0"].sum() == fast.weight_hh_l0.sum()


def test_numpy_alias_that_is_held_across_calls(x):
    fast = accelerate(nn.LSTM(32, 8).eval())
    alias = fast.weight_hh_l0.detach().numpy()
    for _ in range(5):
        alias *= -1.1
        assert_close(run_fast(fast, x), restore(fast)(x))
        fast(x)
    assert "compared in full" in str(inspect(fast))
    del alias
    assert "compared in full" not in str(inspect(fast))


@pytest.mark.parametrize("lend", [torch.Tensor.share_memory_, lambda tensor: torch.from_numpy(tensor.numpy().copy())])
def test_memory_that_is_not_pytorchs_alone(lend, x):
    fast = accelerate(nn.LSTM(32, 8).eval())
    fast.weight_hh_l0.data = lend(fast.weight_hh_l0.data)
    alias = torch.from_dlpack(fast.weight_hh_l0.data)
    for _ in range(2):
        fast(x)
        alias.neg_()
        assert_close(run_fast(fast, x), restore(fast)(x))


@pytest.mark.parametrize("inplace", [False, True])
def test_inference_tensors(inplace, x):
    with torch.inference_mode():
        fast = accelerate(nn.LSTM(32, 8).eval(), INT8, inplace=inplace)
        fast(x)
        for parameter in fast.parameters():
            parameter.neg_()
        assert_close(run_fast(fast, x), restore(fast)(x), "int8")


def test_two_modules_share_a_weight(x):
    model = nn.ModuleList([nn.LSTM(32, 8), nn.LSTM(32, 8)]).eval()
    model[1].weight_ih_l0 = model[0].weight_ih_l0
    fast = accelerate(model)
    for _ in range(2):
        fast[0].weight_ih_l0.data.neg_()
        assert_close([run_fast(lstm, x) for lstm in fast], [restore(lstm)(x) for lstm in fast])


def test_head_cut_short_and_bias_removed():
    fast, x = accelerate(Tagger().eval()), words()
    fast(x)
    fast.head.bias = None
    assert_close(run_fast(fast, x), restore(fast)(x))
    fast.head.weight.data = fast.head.weight.data[:100]
    assert run_fast(fast, x).shape[-1] == 100
    fast.head.bias = nn.Parameter(torch.ones(100))
    assert_close(run_fast(fast, x), restore(fast)(x))


def test_loaded_weights_read_as_the_dense_equivalent():
    other, fast, x = Tagger().eval(), accelerate(Tagger().eval(), INT8), words()
    given, expected = other.state_dict(), accelerate(other, INT8)
    before = weights_of(other)
    fast.load_state_dict(given)
    assert_same(weights_of(fast), weights_of(expected))
    assert_same(run_fast(fast, x), expected(x))
    assert_same(dict(given), before)


def test_edit_of_a_copy_leaves_the_first_alone(x):
    fast = accelerate(nn.LSTM(32, 8).eval(), INT8)
    before, twin = fast(x), copy.deepcopy(fast)
    twin.weight_hh_l0.data.zero_()
    assert not torch.equal(twin(x)[0], before[0])
    assert_same(fast(x), before)


def test_nan_after_conversion_is_named(x):
    fast = accelerate(nn.ModuleDict({"rnn": nn.LSTM(32, 8)}).eval())
    fast.rnn.weight_hh_l0.data[0, 0] = torch.nan
    for _ in range(2):
        with pytest.raises(ValueError, match=r"rnn\.weight_hh_l0 holds NaN"):
            fast.rnn(x)
    assert not inspect(fast).fast


def optimised(lstm, linear_map):
    with TorchHost(lstm) as host:
        return host.finish({"": with_maps(host.parts[""], {"l0.input": linear_map})})


def test_a_chain_of_factors_is_never_lost(x):
    factors = Dense(torch.randn(3, 32).numpy() / 4), Dense(torch.randn(32, 3).numpy() / 4)
    fast = optimised(nn.LSTM(32, 8).eval(), LinearMap(factors))
    before, weights = run_fast(fast, x), weights_of(fast)
    assert_close(before, restore(fast)(x))

    with pytest.raises(RuntimeError, match=r"weight_ih_l0 runs as a chain.*restore"):
        reload(fast)
    assert_same(weights_of(fast), weights)
    fast.weight_ih_l0.data.neg_()
    with pytest.raises(RuntimeError, match="chain"):
        fast(x)

    fast.load_state_dict(weights)
    assert_same(run_fast(fast, x), before)
    fast.weight_hh_l0.data.neg_()
    assert_close(run_fast(fast, x), restore(fast)(x))
    assert len(Engine(fast).network.layers[0][0].input.factors) == 2


def test_fitted_rounding_is_lost_openly_and_comes_back(x):
    levels = torch.randint(-50, 50, (32, 32), dtype=torch.int8).numpy()
    fast = optimised(nn.LSTM(32, 8).eval(), LinearMap((Dense(levels, np.full(32, 0.004, np.float32)),)))
    before, weights = fast(x), weights_of(fast)
    with pytest.warns(UserWarning, match="changed after optimize"):
        reload(fast)
    fast.load_state_dict(weights)
    assert_same(run_fast(fast, x), before)


@pytest.fixture
def other_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.parametrize("counted", [True, False], ids=["counted", "through data"])
def test_a_write_that_is_under_way_during_a_call_is_seen_when_it_ends(counted, x, other_thread, monkeypatch):
    """As an operator in another thread does it: one writable pointer, a long write, and perhaps a new version."""
    now = [0.0]
    monkeypatch.setattr(watch, "monotonic", lambda: now[0])
    fast = accelerate(nn.LSTM(32, 8).eval())
    weight = fast.weight_hh_l0
    pointer = weight.data_ptr()
    for start in range(0, weight.nbytes, weight.nbytes // 4):
        for _ in range(2):
            fast(x)
            now[0] += 10 if counted else watch.SETTLING_SECONDS / 10
        ctypes.memset(pointer + start, 0, weight.nbytes // 4)
    if counted:
        torch.autograd.graph.increment_version(weight)
    assert not weight.any()
    assert_close(run_fast(fast, x), restore(fast)(x))

    now[0] += 2 * watch.SETTLING_SECONDS
    fast(x)
    assert fast._leanlstm.watch.quiet(fast) is not None


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_reloads_while_threads_serve(precision):
    models, x = [nn.LSTM(64, 128).eval() for _ in range(2)], torch.randn(2, 1, 64)
    fast, stop = accelerate(models[0], Recipe(precision=precision)), threading.Event()
    wanted = [accelerate(each, Recipe(precision=precision))(x)[0] for each in models]

    def serve():
        while not stop.is_set():
            fast(x)

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 20):
            fast.load_state_dict(models[turn % 2].state_dict())
            assert_same(fast(x)[0], wanted[turn % 2])
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_fork_while_another_thread_checks_the_weights(x):
    fast, holding = accelerate(nn.LSTM(32, 8).eval()).share_memory(), threading.Event()

    def check_slowly():
        with watch.LOCK:
            holding.set()
            threading.Event().wait(0.2)

    thread = threading.Thread(target=check_slowly)
    thread.start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=fast, args=(x,), daemon=True)
    child.start()
    child.join(20)
    thread.join()
    assert child.exitcode == 0


def test_weights_that_move_within_a_storage_are_seen_without_const_data_ptr():
    run_python("""
        import torch
        torch.Tensor.const_data_ptr = type("Absent", (), {"__get__": lambda *_: torch.absent})()
        import leanlstm
        fast, x = leanlstm.accelerate(torch.nn.LSTMCell(4, 8).eval()), torch.ones(4)
        for values in torch.randn(3, 32, 4):
            fast.weight_ih.data = values
            torch.testing.assert_close(fast(x), leanlstm.restore(fast)(x))
    """)
