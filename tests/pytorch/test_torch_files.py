"""Copies, pickles and files give identical outputs."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from fresh_process import run_python
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch_hosts import (
    INT8,
    TOLERANCE,
    Pipeline,
    Scaled,
    Tagger,
    assert_close,
    assert_same,
    run_fast,
    weights_of,
    words,
)

from leanlstm import Engine, FormatError, Recipe, accelerate, inspect, load, save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
def test_copies(duplicate):
    for model, x in (Tagger(tied=True), words()), (Scaled(6, 2.0), torch.randn(3, 2, 6)):
        fast = accelerate(model.eval(), INT8)
        twin = duplicate(fast)
        assert isinstance(twin, type(model))
        assert_same(run_fast(twin, x), fast(x))
        assert "compared in full" not in str(inspect(twin))


class Rebuilding(Tagger):
    def __getstate__(self):
        return self.state_dict()

    def __setstate__(self, weights):
        self.__init__()
        self.load_state_dict(weights)


class RebuildingLSTM(nn.LSTM):
    def __reduce__(self):
        return type(self), (self.input_size, self.hidden_size), self.state_dict()

    def __setstate__(self, weights):
        self.load_state_dict(weights)


def test_host_that_rebuilds_itself():
    for model, x in (Rebuilding(), words()), (RebuildingLSTM(6, 8), torch.randn(3, 2, 6)):
        fast = accelerate(model)
        rebuilt = pickle.loads(pickle.dumps(fast))
        assert_close(rebuilt(x), fast(x))
        assert inspect(fast).fast
        assert not inspect(rebuilt).fast
        assert "would be replaced" in str(inspect(rebuilt))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_like_gives_structure_only(precision, tied, device, path):
    fast, x = accelerate(Tagger(tied, dropout=0.5).eval(), Recipe(precision=precision)), words()
    save(fast, path)
    with torch.device(device):
        like = Tagger(tied, dropout=0.5)
    like.lstm.weight_hh_l0.data.fill_(torch.nan)
    loaded = load(path, like=like)
    assert_same(run_fast(loaded, x), fast(x))
    assert_same(weights_of(loaded), weights_of(fast))
    assert str(inspect(loaded)) == str(inspect(fast))
    assert type(like.lstm) is nn.LSTM


def test_new_process(tmp_path, path):
    fast, x = accelerate(nn.Sequential(nn.Linear(6, 4000), nn.LSTM(4000, 4)).eval(), INT8), torch.randn(3, 2, 6)
    save(fast, path)
    torch.save((fast, x, fast(x)[0]), tmp_path / "pickled.pt")
    script = """
        import sys
        import leanlstm
        engine = leanlstm.Engine(leanlstm.load(sys.argv[1]).network)
        assert engine.network.inputs == 4000 and "torch" not in sys.modules

        import torch
        pickled, x, y = torch.load(sys.argv[2], weights_only=False)
        like = torch.nn.Sequential(torch.nn.Linear(6, 4000), torch.nn.LSTM(4000, 4))
        print([torch.equal(model(x)[0], y) for model in (pickled, leanlstm.load(sys.argv[1], like=like))])
    """
    assert run_python(script, path, tmp_path / "pickled.pt").strip() == "[True, True]"


def test_weights_are_stored_once_and_small(path):
    lstm = nn.LSTM(128, 128)
    save(accelerate(lstm, INT8), path)
    assert path.stat().st_size < 0.3 * sum(parameter.nbytes for parameter in lstm.parameters())


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.version = nn.LSTMCell(4, 4, bias=False), nn.BatchNorm1d(4), 0
        self.gain = nn.Parameter(torch.randn(2, 3).bfloat16().T, requires_grad=False)
        self.register_buffer("window", torch.randn(4, dtype=torch.complex64), persistent=False)
        self.register_buffer("flags", torch.rand(3) > 0.5)
        self.register_buffer("scalar", torch.randn(()).bfloat16())
        self.register_buffer("nothing", torch.zeros(0, 2))

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


def test_every_kind_of_tensor(path):
    model = Assorted()
    model.norm(torch.randn(5, 4))
    model.version = 3
    save(accelerate(model), path)
    loaded = load(path, like=Assorted())
    assert_same(dict(loaded.named_buffers()), dict(model.named_buffers()))
    assert_same(dict(loaded.named_parameters()), dict(model.named_parameters()))
    assert (loaded.version, loaded.gain.requires_grad) == (3, False)


@pytest.mark.parametrize(
    "reparametrise",
    [
        lambda lstm: prune.random_unstructured(lstm, "weight_hh_l0", 0.5),
        lambda lstm: parametrizations.weight_norm(lstm, "weight_hh_l0"),
    ],
)
def test_reparametrised(reparametrise, path):
    fast, x = accelerate(reparametrise(nn.LSTM(6, 8)).eval(), INT8), torch.randn(3, 2, 6)
    save(fast, path)
    assert_same(run_fast(load(path, like=reparametrise(nn.LSTM(6, 8))), x), fast(x))


def test_edited_weights_are_saved(path):
    fast, x = accelerate(Tagger().eval(), INT8), words()
    fast.lstm.weight_hh_l1.data.normal_()
    save(fast, path)
    assert_same(load(path, like=Tagger())(x), fast(x))


def test_engine_both_ways(path):
    lstm, x = nn.LSTM(6, 8, 2).eval(), torch.randn(3, 2, 6)
    engine = Engine(lstm, INT8)
    expected = engine.run(x.numpy())[0]
    for source in engine, accelerate(lstm, INT8):
        save(source, path)
        np.testing.assert_array_equal(load(path).run(x.numpy())[0], expected)
        np.testing.assert_array_equal(load(path, like=nn.LSTM(6, 8, 2))(x)[0].detach(), expected)


def test_name_picks_one_of_several(path):
    save(accelerate(nn.ModuleDict({"a": nn.LSTM(3, 4), "b": nn.LSTMCell(5, 4)})), path)
    assert load(path, name="b", threads=2).network.inputs == 5
    with pytest.raises(ValueError, match=r"\['a', 'b'\]; pass name="):
        load(path)
    with pytest.raises(ValueError, match="none is called 'c'"):
        load(path, name="c")
    with pytest.raises(ValueError, match="only one"):
        load(path, name="a", like=nn.LSTM(3, 4))
    with pytest.raises(ValueError, match="like="):
        load(path, name="a", inplace=True)


def test_model_that_was_left_stock(path):
    model, x = Tagger(tied=True).eval(), words()
    save(model, path)
    loaded = load(path, like=Tagger(tied=True))
    assert type(loaded.lstm) is nn.LSTM
    assert_same(loaded(x), model(x))
    assert len(load(path).network.layers) == 2


def test_holder_in_place(path):
    fast, x, like = accelerate(Pipeline(), INT8), torch.randn(3, 2, 6), Pipeline(threading.Lock())
    save(fast, path)
    assert load(path, like=like, inplace=True) is like
    assert_same(run_fast(like.encode, x), fast.encode(x))


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("head", nn.Linear(32, 521), r"\(521, 32\), and \(520, 32\).*head\.weight"),
        ("lstm", nn.LSTM(32, 32), "layers of 'lstm' differ"),
        ("lstm", nn.GRU(32, 32, 2), "has cells of the kind 'gru'"),
        ("lstm", nn.Identity(), "lacks the file's LSTM 'lstm'"),
        ("embed", nn.Identity(), r"lacks the file's 'embed\.weight'"),
        ("more", nn.Linear(2, 2), r"no values for 'more\.weight'"),
    ],
)
def test_wrong_like_is_named_and_left_as_it_was(name, module, message, path):
    save(accelerate(Tagger(), INT8), path)
    like = Tagger()
    setattr(like, name, module)
    before = weights_of(like)
    with pytest.raises(ValueError, match=message):
        load(path, like=like, inplace=True)
    assert_same(weights_of(like), before)


def test_damaged_file_and_failed_save(path):
    save(accelerate(Tagger()), path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=r"no nn\.LSTM"):
        save(nn.Linear(2, 2), path)
    assert path.read_bytes() == content
    path.write_bytes(content[:-1])
    with pytest.raises(FormatError):
        load(path, like=Tagger())
