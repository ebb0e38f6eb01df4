"""Small models, and checks that the PyTorch tests share."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from leanlstm import Recipe

INT8 = Recipe(precision="int8")
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "int8": 4e-2}
WORDS, WIDTH = 520, 32  # a head of this size is just wide enough to be converted


class Tagger(nn.Module):
    def __init__(self, tied=False, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(WIDTH, WORDS)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


class Scaled(nn.LSTM):
    """A subclass with arguments of its own, which changes the input before it calls its parent."""

    def __init__(self, width, gain):
        super().__init__(width, width)
        self.gain = gain

    def forward(self, x, shift=0.0, state=None):
        return super().forward(x * self.gain + shift, state)[0]


class Pipeline:
    """Holds a model without being one."""

    def __init__(self, lock=None):
        self.lock, self.stages = lock, {"encoder": nn.LSTM(6, 8).eval()}

    def encode(self, x):
        return self.stages["encoder"](x)[0]


def words():
    return torch.randint(WORDS, (2, 5))


@contextmanager
def engine_only():
    """Fails if PyTorch's own LSTM, LSTM cell or linear layer runs."""
    refusal = AssertionError("the stock forward ran")
    with (
        mock.patch.object(nn.LSTM, "forward", side_effect=refusal),
        mock.patch.object(nn.LSTMCell, "forward", side_effect=refusal),
        mock.patch.object(nn.Linear, "forward", side_effect=refusal),
    ):
        yield


def run_fast(model, *arguments, **keywords):
    with engine_only():
        return model(*arguments, **keywords)


def assert_close(actual, expected, precision="float32"):
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[precision])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
