"""Twelve small trained models, each with another type of output, for `promise.py`.

One is the demo's character model. The others learn a made-up task in a few seconds.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.cli import character_model

STEPS, INPUTS, BATCH, UPDATES = 40, 8, 32, 300
KELVIN, LEGAL = 273.0, 10


@dataclass(frozen=True)
class Case:
    """`draw(n)` gives n inputs of one call each, and `judged(output)` the tensors that its user would care about."""

    model: nn.Module
    draw: Callable[[int], list[Tensor]]
    judged: Callable[[Any], list[Tensor]] = lambda output: [output]


class Recurrent(nn.Module):
    """`finish(y, state)` makes the output from the head's values at every step."""

    def __init__(self, hidden: int, outputs: int, layers: int = 1, *, bidirectional: bool = False) -> None:
        super().__init__()
        self.lstm = nn.LSTM(INPUTS, hidden, layers, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(hidden * (1 + bidirectional), outputs)
        self.finish: Callable[[Tensor, Any], Any] = lambda y, state: y

    def forward(self, x: Tensor) -> Any:
        y, state = self.lstm(x)
        return self.finish(self.head(y), state)


class Remembering(nn.Module):
    """Keeps its state on itself, as audio effects do."""

    def __init__(self, trained: Recurrent) -> None:
        super().__init__()
        self.lstm, self.head, self.state = trained.lstm, trained.head, None

    def forward(self, x: Tensor) -> Tensor:
        y, self.state = self.lstm(x, self.state)
        return self.head(y)


def signals(count: int, steps: int = STEPS) -> Tensor:
    """Noisy sines. Each sequence has a loudness of its own, so that samples differ as real ones do."""
    frequency, phase = 0.6 * torch.rand(count, 1, INPUTS), 6.3 * torch.rand(count, 1, INPUTS)
    waves = torch.sin(frequency * torch.arange(steps)[:, None] + phase) + 0.3 * torch.randn(count, steps, INPUTS)
    return waves * (0.3 * torch.randn(count, 1, 1)).exp()


def draw(count: int) -> list[Tensor]:
    return list(signals(count).split(1))


def leaky_sum(x: Tensor, keep: float = 0.8) -> Tensor:
    lags = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    return (1 - keep) * (keep ** lags.clamp(min=0) * (lags >= 0)) @ x


def trained(model: Recurrent, loss: Callable[[Tensor, Tensor], Tensor], finish: Any = None) -> Recurrent:
    """`loss(y, x)` sees the head's values."""
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(UPDATES):
        optimizer.zero_grad()
        loss(model(x := signals(BATCH)), x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.finish = finish or model.finish
    return model.eval()


def labelling(y: Tensor, x: Tensor) -> Tensor:
    """Which channel has lately been the largest."""
    return functional.cross_entropy(y.flatten(0, 1), leaky_sum(x).argmax(-1).flatten())


def regression() -> Case:
    return Case(trained(Recurrent(64, 1), lambda y, x: functional.mse_loss(y, 0.1 * x[..., :1].cumsum(1))), draw)


def forecast() -> Case:
    def loss(y: Tensor, x: Tensor) -> Tensor:
        return functional.mse_loss(y[:, :-2], x[:, 2:])

    model = trained(Recurrent(96, INPUTS), loss, lambda y, _: y[:, -1] + KELVIN)
    return Case(model, draw, lambda output: [output - KELVIN])


def classifier() -> Case:
    return Case(trained(Recurrent(96, INPUTS, 2), labelling, lambda y, _: y[:, -1]), draw)


def detector() -> Case:
    def loss(y: Tensor, x: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(y, (leaky_sum(x[..., :1]) > 0.8).float())

    return Case(trained(Recurrent(64, 1), loss, lambda y, _: y.sigmoid()), draw)


def embedding() -> Case:
    mixing = torch.randn(INPUTS, 32)

    def loss(y: Tensor, x: Tensor) -> Tensor:
        return -functional.cosine_similarity(y, leaky_sum(x, 0.9) @ mixing, dim=-1).mean()

    return Case(trained(Recurrent(128, 32), loss, lambda y, _: functional.normalize(y[:, -1], dim=-1)), draw)


def tagger() -> Case:
    return Case(trained(Recurrent(64, INPUTS, bidirectional=True), labelling, lambda y, _: y.log_softmax(-1)), draw)


def policy() -> Case:
    model = trained(Recurrent(96, 12), labelling, lambda y, _: y.masked_fill(torch.arange(12) >= LEGAL, -1e9))
    return Case(model, draw, lambda output: [output[..., :LEGAL]])


def greedy() -> Case:
    model = trained(Recurrent(96, INPUTS), labelling, lambda y, state: (y.argmax(-1), state))
    return Case(model, draw, lambda output: [output[0], *output[1]])


def labels() -> Case:
    return Case(trained(Recurrent(96, INPUTS), labelling, lambda y, _: y.argmax(-1)), draw)


def two_heads() -> Case:
    def loss(y: Tensor, x: Tensor) -> Tensor:
        return functional.mse_loss(y, torch.cat([leaky_sum(x[..., :2]), leaky_sum(x[..., 2:4].abs())], -1))

    model = trained(Recurrent(96, 4), loss, lambda y, _: {"level": 1000 * y[..., :2], "energy": y[..., 2:] / 1000})
    return Case(model, draw, lambda output: list(output.values()))


def amplifier() -> Case:
    model = trained(Recurrent(64, 1), lambda y, x: functional.mse_loss(y, (3 * leaky_sum(x[..., :1], 0.9)).tanh()))
    return Case(Remembering(model), lambda count: list(signals(1, 8 * count).split(8, dim=1)))


def characters() -> Case:
    text = torch.from_numpy(character_model.windows(character_model.encode(character_model.held_out_text()), STEPS))
    model = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_demo_model.py"))["CharacterModel"]()
    model.load_state_dict(safetensors.torch.load_file(character_model.DATA / character_model.WEIGHTS))
    half = len(text) // 2

    def excerpts(count: int) -> list[Tensor]:
        """Samples come from one half of the text, and the many fresh inputs from the other."""
        source = text[:half] if count < 100 else text[half:]
        return list(source[torch.randperm(len(source))[:count]].split(1))

    return Case(model.eval(), excerpts, lambda output: [output[0]])


CASES: dict[str, tuple[str, Callable[[], Case]]] = {
    "regression": ("a number each step", regression),
    "forecast": ("values with a large offset", forecast),
    "classifier": ("logits of the last step", classifier),
    "detector": ("probabilities, mostly near zero", detector),
    "embedding": ("a unit vector", embedding),
    "tagger": ("log-probabilities, bidirectional", tagger),
    "policy": ("logits, some masked with -1e9", policy),
    "greedy": ("ids beside a state", greedy),
    "labels": ("ids alone", labels),
    "two heads": ("a dict of a large and a small output", two_heads),
    "amplifier": ("audio, with the state kept on the model", amplifier),
    "characters": ("logits of real text", characters),
}
