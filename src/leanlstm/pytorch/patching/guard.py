"""A submodule that has a reduced layer but not its readers, or the reverse, is right only as a part of its model."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from leanlstm.pytorch import compat


class Guard(NamedTuple):
    """A forward pre-hook. Pickles name this class, so it must stay here.

    Attributes:
        name: the submodule's.
        callers: the qualified names of the model's methods that were checked.
    """

    name: str
    callers: frozenset[str]

    def __call__(self, module: nn.Module, _: object, /) -> None:
        if is_dynamo_compiling() or compat.compile_hook() is not None:  # Dynamo's frames have other names
            return
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_qualname not in self.callers:
            frame = frame.f_back
        if frame is None or compat.forward_hooks(module):
            raise ValueError(
                f"optimize narrowed or thinned the units between {self.name} and the rest of the model, so they are "
                f"right only inside {' or '.join(sorted(self.callers))}, and not for another caller or a forward hook. "
                "Optimize with a call= that returns them too, or with techniques=['precision']"
            )


def guard(module: nn.Module, name: str, callers: Iterable[str]) -> None:
    unguard(module)
    hook: Any = Guard(name, frozenset(callers))
    module.register_forward_pre_hook(hook)


def guard_of(module: nn.Module) -> Guard | None:
    return next((hook for hook in compat.forward_pre_hooks(module).values() if isinstance(hook, Guard)), None)


def unguard(module: nn.Module) -> None:
    hooks = compat.forward_pre_hooks(module)
    for key in [key for key, hook in hooks.items() if isinstance(hook, Guard)]:
        del hooks[key]
