"""The job whose checkpoint is frozen in tests/data, stopped in its third epoch."""

from pathlib import Path

import torch
from torch import nn

import leanlstm

FILE = Path(__file__).resolve().parents[1] / "data" / "checkpoint-version-1.safetensors"
X = torch.linspace(-3, 3, 3 * 4 * 5 * 3).sin().view(3, 4, 5, 3)


class Stopped(Exception):
    pass


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1, :3]


def job(checkpoint, steps=100):
    left = iter(range(steps))

    def loss(output, target):
        if next(left, None) is None:
            raise Stopped
        return nn.functional.mse_loss(output, target)

    torch.manual_seed(0)
    data = [(x, x[:, -2] / 2) for x in X]
    return leanlstm.nn.fit(Tiny(), data, loss, epochs=4, score=lambda m: -m(X[0]).std(), checkpoint=checkpoint)
