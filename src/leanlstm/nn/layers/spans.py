"""Runs a stack in spans of steps, of which some keep only their inputs and are run again in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.backends.operators import resumed
from leanlstm.nn.layers.stacks import Stack
from leanlstm.pytorch.patching.replay import gradients_by_replay

Runner = Callable[[Stack, Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""As `Stack.run`."""

Veto = Callable[[Sequence[Tensor | None]], bool]
"""Given the gradients of a span's results, whether its backward pass is to be left out."""


def run_spans(
    stack: Stack, x: Tensor, state: Sequence[Tensor], edges: Sequence[int], runners: Sequence[Runner]
) -> tuple[Tensor, ...]:
    """`edges` are steps, from 0 to their number. The spans take the `runners` in the order that the cells meet them."""
    starts = stack.steps.starts
    pieces = x.split([starts[end] - starts[first] for first, end in pairwise(edges)])
    turns = list(zip(pairwise(edges), pieces, strict=True))
    outputs = []
    for ((first, end), piece), run in zip(turns[::-1] if stack.reverse else turns, runners, strict=True):
        span = stack.span(first, end)
        y, *fresh = run(span, piece, [half[: span.steps.batch] for half in state])
        state = list(map(resumed, fresh, state))
        outputs.append(y)
    return torch.cat(outputs[::-1] if stack.reverse else outputs), *state


def recomputed(
    stack: Stack, x: Tensor, state: Sequence[Tensor], again: Runner = Stack.run, veto: Veto | None = None
) -> Sequence[Tensor]:
    """`Stack.run`, keeping only its inputs. The backward pass repeats it with `again`."""
    return Recomputed.apply(Span(stack, again, veto, _autocast_as_now(x.device.type)), x, *state, *stack.weights())


class Span(NamedTuple):
    stack: Stack
    again: Runner
    veto: Veto | None
    autocast: Callable[[], AbstractContextManager[object]]

    def replay(self, x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        halves = self.stack.state_count
        with self.autocast():
            return self.again(self.stack.holding(rest[halves:]), x, rest[:halves])


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Span, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *rest)
        return tuple(each.detach() for each in job.stack.run(x, rest[: job.stack.state_count]))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        job, saved, needed = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if job.veto is None or torch.is_grad_enabled() or not job.veto(given):
            return None, *gradients_by_replay(Span.replay, job, saved, needed, given)
        # The weights get gradients from the other spans, but the first state has only this one.
        halves = job.stack.state_count
        return None, None, *map(torch.zeros_like, saved[1 : 1 + halves]), *[None] * (len(saved) - 1 - halves)


def _autocast_as_now(device: str) -> Callable[[], AbstractContextManager[object]]:
    if not torch.amp.is_autocast_available(device):
        return nullcontext
    return partial(torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
