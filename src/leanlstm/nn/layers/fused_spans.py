"""Recomputation within our kernels, where a span costs next to nothing beside its steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanlstm.nn.backends.fused import INPUTS, FusedCall, as_rows, in_operators, kernel_weights, refuse_batched
from leanlstm.nn.layers.stacks import Mask, Stack
from leanlstm.pytorch.patching.replay import gradients_by_replay
from leanlstm.runtime import training_spans
from leanlstm.runtime.training import CellPasses, Weights, aligned

OF_A_LEVEL = INPUTS[1:]


class SpannedCall(NamedTuple):
    """The cells of a stack are alike in all that `cell` says."""

    cell: FusedCall
    masks: Sequence[Mask | None]
    span_steps: int


def in_fused_spans(stack: Stack, x: Tensor, state: Sequence[Tensor], span_steps: int) -> Sequence[Tensor]:
    """As `Stack.run`, for cells that our kernels take. It multiplies their factors out."""
    first, tensors = stack.levels[0].cell, list[Tensor | None]()
    for level, own in zip(stack.levels, _grouped(state, len(first.kind.state)), strict=True):
        tensors += own[0], own[-1], *kernel_weights(level.cell.multiplied_out(), own[-1])
    cell = FusedCall(first.kind, stack.steps, stack.reverse, None, first.projection is not None)
    return FusedSpans.apply(SpannedCall(cell, [level.on_input for level in stack.levels], span_steps), x, *tensors)


class FusedSpans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: SpannedCall, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        cell, levels = job.cell, _grouped(tensors, len(OF_A_LEVEL))
        starts, spans = np.array(cell.steps.starts, np.int64), -(-len(cell.steps) // job.span_steps)
        firsts = [x.new_empty(spans * len(each), each.shape[1]) for own in levels for each in own[:2]]
        ctx.job, threads = job, torch.get_num_threads()
        ctx.passes = [
            CellPasses(cell.kind, starts, c.shape[1], reverse=cell.reverse, threads=threads) for _, c, *_ in levels
        ]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *tensors, *firsts)
        states = [(as_rows(h), as_rows(c)) for h, c, *_ in levels]
        y, last = training_spans.forward(_levels(ctx, tensors, firsts), job.span_steps, as_rows(x), states)
        return tuple(map(torch.from_numpy, (y, *(each for own in last for each in own[1:][: len(cell.kind.state)]))))

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        job, (x, *saved), needed = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, firsts = saved[: len(needed) - 1], saved[len(needed) - 1 :]
        if torch.is_grad_enabled():  # a second derivative is to follow
            return None, *gradients_by_replay(_in_operators, job, (x, *tensors), needed, given)
        refuse_batched(job.cell.kind, given)
        d_x, needs = aligned(*x.shape) if needed[0] else None, _grouped(needed[1:], len(OF_A_LEVEL))
        last = [list(map(as_rows, own)) for own in _grouped(given[1:], len(job.cell.kind.state))]
        wanted = [[name for name, need in zip(OF_A_LEVEL, own, strict=True) if need] for own in needs]
        sequences = {"x": as_rows(x), "d_y": as_rows(given[0]), "d_x": d_x}
        found = training_spans.backward(_levels(ctx, tensors, firsts), job.span_steps, sequences, last, wanted)
        by_name = [weights | {"h": first.u, "c": first.c} for weights, first in found]
        arrays = [
            own[name] if name in names else None
            for own, names in zip(by_name, wanted, strict=True)
            for name in OF_A_LEVEL
        ]
        return None, *(None if each is None else torch.from_numpy(each) for each in (d_x, *arrays))


def _levels(ctx: Any, tensors: Sequence[Any], firsts: Sequence[Tensor]) -> list[training_spans.Level]:
    each = zip(ctx.passes, _grouped(tensors, len(OF_A_LEVEL)), _grouped(firsts, 2), ctx.job.masks, strict=True)
    return [
        training_spans.Level(
            passes,
            Weights(*map(as_rows, own[2:])),
            as_rows(u),
            as_rows(c),
            None if mask is None else mask.kept.numpy().view(np.uint8),
            1.0 if mask is None else mask.scale,
        )
        for passes, own, (u, c), mask in each
    ]


def _in_operators(job: SpannedCall, x: Tensor, *tensors: Any) -> Sequence[Tensor]:
    last: list[Tensor] = []
    for mask, own in zip(job.masks, _grouped(tensors, len(OF_A_LEVEL)), strict=True):
        x, *state = in_operators(job.cell, x if mask is None else mask.apply(x), *own)
        last += state
    return x, *last


def _grouped(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
