"""Models and checks that the tests of `leanlstm.nn` share. Pickle must be able to import the classes."""

import torch
from torch import nn


class Scaled(nn.LSTM):
    """A subclass with an argument and a forward of its own."""

    def __init__(self, *arguments, gain=2.0, **options):
        super().__init__(*arguments, **options)
        self.gain = gain

    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return self.gain * y, state


class Regressor(nn.Module):
    def __init__(self, lstm=None):
        super().__init__()
        self.lstm = nn.LSTM(6, 24, 2, batch_first=True) if lstm is None else lstm
        self.head = nn.Linear(self.lstm.hidden_size, 1)

    def forward(self, x, shift=0.0):
        return self.head(self.lstm(x)[0][:, -1]) + shift


def batches(count=8):
    """The target needs memory: it is the sum of one input's last three steps."""
    return [(x, x[:, -3:, :1].sum(1)) for x in torch.randn(count, 16, 5, 6)]


def ranks(model):
    return {key.removesuffix("_down"): len(value) for key, value in model.state_dict().items() if key.endswith("_down")}


def copied_state(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_state(model, state):
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
