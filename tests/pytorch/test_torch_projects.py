"""Models as projects hold them: with a trainer attached, with weak references, or with a state that omits them."""

import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch_hosts import assert_close, run_fast

import leanlstm


class Child(nn.Module):
    """It calls its parent's layer."""

    def __init__(self, parent, weaken):
        super().__init__()
        self.parent, self.others = weaken(parent), {"all": [weaken(parent)]}

    def forward(self, x):
        parents = [each() if type(each) is weakref.ref else each for each in (self.parent, self.others["all"][0])]
        return sum(each.lstm(x)[0] for each in parents)


class Parent(nn.Module):
    def __init__(self, weaken):
        super().__init__()
        self.lstm = nn.LSTM(4, 8)
        self.child = Child(self, weaken)
        self.notes = SimpleNamespace(gone=weaken(nn.ReLU()))

    def forward(self, x):
        return self.child(x)


@pytest.mark.parametrize("weaken", [weakref.proxy, weakref.ref])
def test_weak_references_lead_into_the_copy(weaken):
    model, x = Parent(weaken), torch.randn(3, 2, 4)
    assert [entry.name for entry in leanlstm.inspect(model).modules] == ["lstm"]
    assert_close(run_fast(leanlstm.accelerate(model), x), model(x))
    assert type(model.lstm) is nn.LSTM


class Wrapper:
    def __init__(self):
        self.horizon, self.networks = 24, {"main": nn.LSTM(4, 8).eval()}

    def __call__(self, x):
        return self.networks["main"](x)[0]

    def __getstate__(self):
        return {"horizon": self.horizon}


class Blanking(Wrapper):
    def __getstate__(self):
        return vars(self) | {"networks": None}


@pytest.mark.parametrize("kind", [Wrapper, Blanking])
def test_a_network_that_the_state_leaves_out_is_copied_all_the_same(kind, tmp_path):
    model, x = kind(), torch.randn(3, 2, 4)
    leanlstm.save(fast := leanlstm.accelerate(model), tmp_path / "fast.safetensors")
    for each in fast, leanlstm.load(tmp_path / "fast.safetensors", like=kind()):
        assert_close(run_fast(each, x), model(x))
    assert not vars(pickle.loads(pickle.dumps(fast))).get("networks")


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_lightning_has_trained_takes_every_call(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Forecaster(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(3, 16, batch_first=True), nn.Linear(16, 2)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.mse_loss(self(batch[0]), batch[1]), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    x, model = torch.randn(24, 6, 3), Forecaster()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, -1, :2]), 2)
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01)  # which holds a second copy of the model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=averaging, **quiet).fit(model, loader)

    assert [entry.name for entry in leanlstm.inspect(model).modules] == ["lstm"]
    leanlstm.save(model, tmp_path / "plain.safetensors")
    copies = [leanlstm.accelerate(model), leanlstm.nn.convert(model), leanlstm.restore(model)]
    for each in (*copies, leanlstm.load(tmp_path / "plain.safetensors", like=Forecaster())):
        assert_close(each(x), model(x))
    result = leanlstm.optimize(model, loader, minutes=0.1)
    np.testing.assert_allclose(leanlstm.Model(result, x[:1])(x.numpy()), model(x).detach(), atol=0.02)
    assert leanlstm.accelerate(model, inplace=True).trainer.lightning_module is model


@pytest.mark.parametrize("convert", [leanlstm.accelerate, leanlstm.nn.convert])
@pytest.mark.parametrize("training", [False, True])
def test_the_callers_tensors_can_still_be_resized(convert, training):
    layer, x, h = convert(nn.GRU(4, 8)), torch.randn(5, 2, 4), torch.zeros(1, 2, 8)
    packed, pulled = pack_sequence([torch.randn(5, 4), torch.randn(3, 4)]), torch.ones(5, 2, 8)
    with torch.set_grad_enabled(training):
        layer(packed, h)
        y = layer(x, h)[0]
    if training:
        y.backward(pulled)
    assert all(each.untyped_storage().resizable() for each in (x, h, pulled, *packed[:2], *layer.parameters()))


@pytest.mark.parametrize("memory", ["full", "recompute"])
@pytest.mark.parametrize("make", [lambda: nn.GRU(4, 8, 2), lambda: nn.LSTM(4, 8, proj_size=3)])
def test_an_output_may_be_changed_in_place_wherever_pytorchs_may(make, memory):
    stock, x = make(), torch.randn(5, 2, 4)
    ours = leanlstm.nn.convert(stock, memory=memory)
    for layer in stock, ours:
        layer(x)[0].relu_().sum().backward()
    assert_close(ours.weight_hh_l0.grad, stock.weight_hh_l0.grad)


def test_names_do_not_steer_a_terminal(capsys):
    name = "a\x1b[2J\nb\u202e"

    class Named(nn.ModuleDict):
        def forward(self, x):
            return self[name](x)[0]

    model, samples = Named({name: nn.LSTM(16, 32)}), [torch.randn(4, 1, 16) for _ in range(24)]
    print(leanlstm.inspect(model), result := leanlstm.optimize(model, samples, minutes=0.1))
    leanlstm.nn.fit(model, [(x, torch.zeros(4, 1, 32)) for x in samples[:8]], nn.MSELoss(), epochs=1)
    for text in capsys.readouterr():
        assert r"a\x1b[2J\nb\u202e" in text
        assert text.replace("\n", "").isprintable()
    assert str(result).startswith("Named on ")
