"""The user's side of the files in second_files/. Pickles name this module and its classes, so they must stay."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import leanlstm

IDS = torch.arange(2 * 9).view(2, 9) * 5 % 11
X = (torch.arange(9 * 2 * 5) * 7 % 17 / 8 - 1).view(9, 2, 5)
STATE = {"hn": "h"}


class Reader(nn.Module):
    """With `bent`, it has an operator that the release lacked, so a session of it has regions."""

    def __init__(self, bent=False):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(11, 4), nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6)
        self.gru, self.head = nn.GRU(6, 8, batch_first=True), nn.Sequential(nn.Linear(8, 7), nn.ReLU(), nn.Linear(7, 3))
        self.bent = bent

    def forward(self, ids):
        x = self.norm(self.conv(self.embed(ids).transpose(1, 2))).transpose(1, 2)
        return self.head(self.gru(x.atan() if self.bent else x)[0])


class Stepper(nn.Module):
    """A cell, which an export spells out as products and gates."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(5, 6), nn.Linear(6, 2)

    def forward(self, x, h):
        hn = self.cell(x, h)
        return self.head(hn), hn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 6), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.gru(x)[0])


def samples():
    return [(IDS + shift).roll(shift, 1) % 11 for shift in range(11)]


def job(checkpoint, before_step=lambda: None):
    """Eight steps in two epochs."""

    def loss(output, target):
        before_step()
        return nn.functional.mse_loss(output, target)

    torch.manual_seed(0)
    x = X[:8].transpose(0, 1).reshape(8, 2, 5)
    loader = DataLoader(TensorDataset(x, x[..., :1] / 2), 2, shuffle=True)
    return leanlstm.nn.fit(Forecaster(), loader, loss, epochs=2, checkpoint=checkpoint)
