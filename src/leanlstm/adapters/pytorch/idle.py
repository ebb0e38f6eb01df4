"""Skips the layers that do nothing in eval mode. Beside a small LSTM, calling them takes a fifth of a request."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry

from leanlstm.adapters.pytorch.classes import Slipped, slip_in
from leanlstm.adapters.pytorch.lookup import FastEmbedding


class Idle(Slipped, nn.Module):
    """Returns its input itself, as the stock module does, unless something could tell the difference."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if (
            len(inputs) == 1
            and type(inputs[0]) is Tensor
            and not (options or self.training or "forward" in self.__dict__)
            and not (self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks)
            and not (registry._global_forward_hooks or registry._global_forward_pre_hooks)
            and not (registry._global_backward_hooks or registry._global_backward_pre_hooks)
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
