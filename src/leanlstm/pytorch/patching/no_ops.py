"""Skips the layers that do nothing in eval mode. Beside a small LSTM, calling them takes a fifth of a request."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from leanlstm.pytorch import compat
from leanlstm.pytorch.patching.classes import Slipped, slip_in
from leanlstm.pytorch.patching.embedding import FastEmbedding


class Idle(Slipped, nn.Module):
    """Returns its input itself, as the stock module does, unless something could tell the difference."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if (
            len(inputs) == 1
            and type(inputs[0]) is Tensor
            and not (options or self.training or "forward" in self.__dict__)
            and not compat.has_hooks(self)
        ):
            return inputs[0]
        return super().__call__(*inputs, **options)


class IdleDropout(Idle, nn.Dropout):
    pass


class IdleIdentity(Idle, nn.Identity):
    pass


SHORTCUTS: dict[type, type] = {nn.Dropout: IdleDropout, nn.Identity: IdleIdentity, nn.Embedding: FastEmbedding}


def take_shortcuts(modules: Iterable[nn.Module]) -> None:
    """Subclasses are left alone, since they may do anything."""
    for module in modules:
        if type(module) in SHORTCUTS:
            slip_in(module, SHORTCUTS[type(module)])
