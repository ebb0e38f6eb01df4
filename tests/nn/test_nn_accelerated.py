"""Factored layers in the rest of the library."""

import copy
import pickle

import numpy as np
import pytest
import torch
from factored_hosts import Regressor, Scaled, assert_state, copied_state, ranks
from host_outputs import outputs
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress import rewrite_part
from leanlstm.core import maps_of
from leanlstm.nn import LSTM, convert
from leanlstm.search.hosts.pytorch import TorchHost

X = torch.linspace(-20, 20, 90).sin().reshape(3, 5, 6)
INT8 = Recipe(precision="int8")


@pytest.fixture(params=[nn.LSTM, Scaled])
def build(request):
    return lambda: Regressor(request.param(6, 24, 2, batch_first=True)).eval()


@pytest.fixture
def model(build):
    return convert(build(), rank=8)


def engine_ranks(layer):
    return [each.rank for each in maps_of(Engine(layer).network).values()]


def test_the_engine_runs_the_factors_themselves(model, monkeypatch):
    fast, expected = leanlstm.accelerate(model), model(X)
    assert isinstance(fast.lstm, type(model.lstm))
    assert_state(fast, model.state_dict())
    assert engine_ranks(fast.lstm) == engine_ranks(model.lstm) == [None, 8, 8, 8]
    down = maps_of(Engine(model.lstm).network)["l0.recurrent"].factors[0]
    assert np.array_equal(down.values, model.lstm.weight_hh_l0_down.detach())
    assert leanlstm.inspect(fast).fast
    assert "weight_hh_l0 of rank 8" in repr(leanlstm.inspect(model))
    monkeypatch.delattr(nn.LSTM, "forward")
    assert_close(fast(X), expected)


@pytest.mark.parametrize("options", [{"bias": False}, {"proj_size": 12, "bidirectional": True}])
def test_outputs_and_gradients_of_every_kind_of_layer(options):
    layer = LSTM(6, 24, 2, rank=4, **options).eval()
    fast = leanlstm.accelerate(layer)
    for x in (X, X[0], pack_padded_sequence(X, [2, 3, 1, 3, 2], enforce_sorted=False)):
        states = fast(x)[1], layer(x)[1]
        assert_close(*states)
        sum(h.sum() + c.sum() for h, c in states).backward()
    assert_close([each.grad for each in fast.parameters()], [each.grad for each in layer.parameters()])


def test_what_the_engine_cannot_do_uses_the_factors(model):
    fast = leanlstm.accelerate(model).double()
    with pytest.warns(UserWarning, match="float64"):
        assert_close(fast(X.double()), model.double()(X.double()))


def test_int8_rounds_each_factor(model):
    fast = leanlstm.accelerate(model, INT8)
    chain = maps_of(Engine(fast.lstm).network)["l0.recurrent"]
    assert [factor.precision for factor in chain.factors] == ["int8", "int8"]
    assert ranks(fast) == ranks(model)
    assert_close(fast.lstm.weight_hh_l0, torch.tensor(chain.dense()))
    assert_close(fast(X), model(X), rtol=0, atol=0.01)


@pytest.mark.parametrize("decomposition", ["svd", "cp"])
def test_a_recipe_can_lower_the_rank(model, decomposition):
    fast = leanlstm.accelerate(model, Recipe(rank=3, decomposition=decomposition))
    assert ranks(fast) == dict.fromkeys(ranks(model), 3)
    assert engine_ranks(fast.lstm) == [3] * 4
    assert_close(fast(X), leanlstm.restore(fast)(X))


@pytest.mark.parametrize("recipe", [None, INT8])
def test_edits_to_the_factors_are_never_missed(model, build, recipe):
    fast, plain = leanlstm.accelerate(model, recipe), copy.deepcopy(model)
    other_values, other_ranks = convert(build(), rank=8).state_dict(), convert(build(), rank=4).state_dict()
    for edit in [
        lambda each: each.lstm.weight_ih_l1_up.data.mul_(3),
        lambda each: setattr(each.lstm, "weight_ih_l1_down", nn.Parameter(-each.lstm.weight_ih_l1_down.detach())),
        lambda each: each.load_state_dict(other_values),
        lambda each: each.load_state_dict(other_ranks),
    ]:
        before = fast(X)
        edit(fast)
        edit(plain)
        assert not torch.allclose(fast(X), before, atol=1e-3)
        assert_close(fast(X), leanlstm.accelerate(plain, recipe)(X), rtol=0, atol=1e-4)
    assert engine_ranks(fast.lstm) == [4] * 4


def test_dense_weights_cannot_replace_the_factors_of_an_accelerated_layer(model, build):
    fast = leanlstm.accelerate(model, INT8)
    before = fast(X)
    with pytest.raises(RuntimeError, match="chain of factors"):
        fast.load_state_dict(build().state_dict())
    assert_close(fast(X), before, rtol=0, atol=0)


def test_copies_stay_fast(model):
    fast = leanlstm.accelerate(model, INT8)
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert leanlstm.inspect(duplicate).fast
        assert_close(duplicate(X), fast(X), rtol=0, atol=0)


def test_restore_gives_stock_modules(model, build):
    for source in (model, leanlstm.accelerate(model)):
        plain = leanlstm.restore(source)
        assert type(plain.lstm) is type(build().lstm)
        assert list(plain.state_dict()) == list(build().state_dict())
        assert_close(plain(X), model(X))


def test_a_pruned_factor_runs_fast_and_cannot_be_restored(model):
    prune.l1_unstructured(model.lstm, "weight_hh_l1_down", 0.5)
    fast = leanlstm.accelerate(model)
    with pytest.raises(ValueError, match="weight_hh_l1_down is pruned"):
        leanlstm.restore(fast, inplace=True)
    assert leanlstm.inspect(fast).fast
    assert_close(fast(X), model(X))


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: leanlstm.accelerate(model, INT8)])
def test_files_keep_the_factors_whatever_like_holds(model, build, prepare, tmp_path):
    saved, path = prepare(model), tmp_path / "model.safetensors"
    leanlstm.save(saved, path)
    assert b"weight_hh_l0_up" not in path.read_bytes()  # stored once, as the network
    assert engine_ranks(leanlstm.load(path)) == [None, 8, 8, 8]
    for like in (build(), build().to("meta"), convert(build(), rank=2), leanlstm.accelerate(model)):
        loaded = leanlstm.load(path, like=like)
        assert_state(loaded, saved.state_dict())
        assert leanlstm.inspect(loaded).fast == leanlstm.inspect(saved).fast
        assert_close(loaded(X), saved(X), rtol=0, atol=0)


def test_a_failed_load_puts_the_layer_back(model, build, tmp_path):
    leanlstm.save(model, tmp_path / "model.safetensors")
    like = build()
    like.head = nn.Linear(24, 2)
    kind, state, output = type(like.lstm), copied_state(like), like(X)
    with pytest.raises(ValueError, match="does not match"):
        leanlstm.load(tmp_path / "model.safetensors", like=like, inplace=True)
    assert type(like.lstm) is kind
    assert_state(like, state)
    assert_close(like(X), output)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_search_can_exchange_the_parts(model, inplace):
    state, expected = copied_state(model), model(X).detach().numpy()
    with TorchHost(model, inplace=inplace) as host:
        part = host.parts["lstm"]
        assert [each.rank for each in maps_of(part).values()] == [None, 8, 8, 8]
        lower = rewrite_part(part, Recipe(precision="int8", rank=3))
        dense = Engine(leanlstm.restore(model).lstm).network
        for parts in ({"lstm": part}, {"lstm": lower}, {}, {"lstm": lower}, {"lstm": dense}, {}):
            host.use(parts)
            assert np.allclose(outputs(host, X)[0], expected, atol=1e-5) == (parts.get("lstm") is not lower)
            assert len(host.capture(X)["lstm"]) == 1
        assert_state(model, state)
        assert engine_ranks(host.finish({"lstm": lower}).lstm) == [3] * 4
