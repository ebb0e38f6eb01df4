"""Scores a model after each epoch, and remembers its best state."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.train.optimizer import trainable
from leanlstm.pytorch.traversal import find_modules, find_slots


class Best:
    """An epoch has two candidates: its last weights, and their mean over its steps.

    While the learning rate is high, the mean lacks the noise of the last steps. That matters for a model
    that begins to overfit before the rate has fallen. Of equal scores the later wins, having had more training.
    """

    def __init__(self, model: nn.Module, score: Callable[[Any], float], team: Team) -> None:
        self._model, self._score, self._team = model, score, team
        self._kept: dict[str, Tensor] = {}
        self._means: list[tuple[nn.Parameter, Tensor]] = []
        self._steps = 0
        self.value = -math.inf
        self.source: str | None = None

    @torch.no_grad()
    def note_step(self) -> None:
        """Call it after each step whose weights have their final form."""
        if not self._steps:
            self._means = [(each, each.clone()) for each in trainable(self._model)]
        self._steps += 1
        for parameter, mean in self._means:
            mean.lerp_(parameter, 1 / self._steps)

    def check(self, epoch: int, *, eligible: bool) -> str:
        """Ends an epoch, and says how it scored."""
        averaged = ""
        if self._steps > 1:
            with self._averaged():
                averaged = f" (averaged {self._consider(epoch, f'the average over epoch {epoch}'):.4g})"
        self._steps = 0
        return f"score {self._consider(epoch, f'epoch {epoch}' if eligible else None):.4g}{averaged}"

    def state(self) -> dict[str, Any]:
        means = [mean for _, mean in self._means if self._steps]
        return {"value": self.value, "source": self.source, "kept": self._kept, "means": means, "steps": self._steps}

    def resume(self, saved: dict[str, Any]) -> None:
        self.value, self.source, self._kept, self._steps = (saved[key] for key in ("value", "source", "kept", "steps"))
        pairs = zip(trainable(self._model), saved["means"], strict=bool(self._steps))
        self._means = [(parameter, mean.to(parameter.device).view_as(parameter)) for parameter, mean in pairs]

    def put_back(self) -> None:
        # Not through a state dict: a buffer that carries a state may have another shape by now.
        for name, slot in find_slots(find_modules(self._model)).items():
            if name in self._kept and slot.tensor is not None:
                if slot.is_parameter:
                    slot.tensor.data = self._kept[name].to(slot.tensor.device)
                else:
                    slot.registry[slot.key] = self._kept[name].to(slot.tensor.device)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        trained = [parameter.detach().clone() for parameter, _ in self._means]
        for parameter, mean in self._means:
            parameter.data.copy_(mean)
        yield
        for (parameter, _), values in zip(self._means, trained, strict=True):
            parameter.data.copy_(values)

    def measure(self, when: str) -> float:
        """The score now, as the mean of the workers'. The model is left in eval mode."""
        self._model.eval()
        try:
            with torch.no_grad():
                result = self._score(self._model)
        except Exception as error:
            raise RuntimeError(f"score raised {type(error).__name__} {when}: {error}") from error
        try:
            value = float(result)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"score must return one number, not {type(result).__name__}") from None
        value = self._team.sums(value)[0] / self._team.size
        if math.isnan(value):
            raise ValueError(f"score returned NaN {when}; it must return a number, higher being better")
        return value

    def _consider(self, epoch: int, source: str | None) -> float:
        value = self.measure(f"after epoch {epoch}")
        if source is not None and value >= self.value:
            self.value, self.source = value, source
            slots = find_slots(find_modules(self._model)).items()
            self._kept = {name: slot.tensor.detach().clone() for name, slot in slots if slot.tensor is not None}
        return value
