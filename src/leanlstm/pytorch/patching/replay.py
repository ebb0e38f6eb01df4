"""Gradients for outputs that were computed without a graph: the backward pass repeats the call with one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Replay = Callable[..., Sequence[Tensor]]
"""Called as replay(settings, *inputs), it gives the outputs again, this time with a graph."""


def gradients_by_replay(
    replay: Replay, settings: Any, saved: Sequence[Tensor | None], needed: Sequence[bool], given: Sequence[Any]
) -> list[Tensor | None]:
    """Those of the `saved` inputs that are `needed`, from those of the outputs, of which any may be None."""
    again = torch.is_grad_enabled()
    # The modes in which backward was called are not those of the forward pass.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views end the inner pass here. It would otherwise go on into whatever made an input, and count twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
        outputs = replay(settings, *inputs)
        pairs = [pair for pair in zip(outputs, given, strict=True) if pair[0].requires_grad and pair[1] is not None]
        if not pairs:
            return [None] * len(saved)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need and tensor is not None]
        outputs, given = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]


class Replayed(torch.autograd.Function):
    """Hands on finished outputs as if it had computed them from the inputs."""

    @staticmethod
    def forward(ctx: Any, job: tuple[tuple[Tensor, ...], Replay, Any], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, ctx.replay, ctx.settings = job
        ctx.save_for_backward(*inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients_by_replay(ctx.replay, ctx.settings, ctx.saved_tensors, ctx.needs_input_grad[1:], given)


# Function.apply spends several microseconds on torch.func transforms, and none is active when the engine runs.
_apply = super(torch.autograd.Function, Replayed).apply


def attach(outputs: tuple[Tensor, ...], replay: Replay, settings: Any, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """`outputs`, joined to the graph if any input needs a gradient. Call it only while gradients are enabled."""
    for tensor in reversed(inputs):
        if tensor is not None and tensor.requires_grad:
            return _apply((outputs, replay, settings), *inputs)
    return outputs
