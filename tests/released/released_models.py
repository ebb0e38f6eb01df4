"""The user's side of the frozen files. Pickles name this module and its classes, so they must stay as they are."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import leanlstm


class Scaled(nn.LSTM):
    def __init__(self, *arguments, gain=2.0, **options):
        super().__init__(*arguments, **options)
        self.gain = gain

    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return self.gain * y, state


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 8, 2)
        self.drop, self.same, self.head = nn.Dropout(0.2), nn.Identity(), nn.Linear(8, 20)
        self.register_buffer("offset", torch.ones(20))

    def forward(self, ids):
        return self.head(self.same(self.drop(self.lstm(self.embed(ids))[0]))) + self.offset


class Mixed(nn.Module):
    """A cell, factors from training, a module under two names, and tensors of other types."""

    def __init__(self):
        super().__init__()
        self.first, self.cell = leanlstm.nn.LSTM(5, 6, rank=2), nn.LSTMCell(6, 4)
        self.again, self.norm = self.cell, nn.BatchNorm1d(4)
        self.register_buffer("gain", torch.randn(4).bfloat16())

    def forward(self, x):
        y = self.first(x)[0]
        return self.norm(self.again(y[-1], self.cell(y[0]))[0]) * self.gain


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 6), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def output(model, inputs):
    """Every tensor that `model` returns for the one of `inputs` that it takes, end to end."""
    x = torch.from_numpy(inputs["ids" if isinstance(model, Tagger) else "x"])
    if isinstance(model, nn.Linear):
        x = x.repeat(1, 1, 2)[..., : model.in_features]
    with torch.no_grad():
        return torch.cat(list(_flat(model(x[0] if isinstance(model, nn.LSTMCell) else x)))).numpy()


def _flat(value):
    if isinstance(value, torch.Tensor):
        yield value.flatten()
    else:
        for each in value:
            yield from _flat(each)


JOBS = {"warming-up": {}, "pruning": {"grow_prune": 0.5}, "finished": {"score": lambda model: 0}}


def job(name, checkpoint, before_step=lambda: None):
    """24 steps in three epochs. Its data is the same on any CPU, to the bit."""

    def loss(output, target):
        before_step()
        return nn.functional.mse_loss(output, target)

    torch.manual_seed(0)
    x = (torch.arange(16 * 3 * 5) * 7 % 17 / 8 - 1).view(16, 3, 5)
    loader = DataLoader(TensorDataset(x, x[..., :1] / 2), 2, shuffle=True)
    return leanlstm.nn.fit(Forecaster(), loader, loss, epochs=3, checkpoint=checkpoint, **JOBS[name])
