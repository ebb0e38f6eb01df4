"""One cell over packed rows, on our training kernels."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core import GRU, LSTM, Kind
from leanlstm.nn.backends.operators import CellTensors, Steps, operator_cell
from leanlstm.nn.backends.products import linear
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import product
from leanlstm.pytorch.patching.replay import gradients_by_replay
from leanlstm.pytorch.samples import lent
from leanlstm.pytorch.stock import States
from leanlstm.runtime.training import CellPasses, Record, Weights, view_rows

FUSED_KINDS = (LSTM, GRU)
INPUTS = ("x", "h", "c", *Weights._fields)


class FusedCall(NamedTuple):
    kind: Kind
    steps: Steps
    reverse: bool
    tape: str | None
    projects: bool  # the feedback matrix is a projection, and not the first factor of the recurrent map


def fused_cell(
    cell: CellTensors, x: Tensor, steps: Steps, states: States, reverse: bool, tape: str
) -> Sequence[Tensor]:
    """The outputs, and the last states. `tape` is "full" or "compact"."""
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *states, *cell.weights()))
    job = FusedCall(cell.kind, steps, reverse, tape if learns else None, cell.projection is not None)
    x = x if cell.input_down is None else linear(x, cell.input_down)
    return FusedCell.apply(job, x, states[0], states[-1], *kernel_weights(cell, states[-1]))


def kernel_weights(cell: CellTensors, c: Tensor) -> tuple[Tensor | None, ...]:
    """The fields of `Weights`."""
    recurrent, feedback = cell.recurrent, cell.recurrent_down
    if cell.projection is not None:
        recurrent, feedback = product(recurrent, feedback), cell.projection
    # A gate whose two sums stay apart has its input's before all others, and its recurrent one after them.
    if not (apart := _rows_apart(cell.kind, c)):
        return cell.input, recurrent, torch.add(*cell.biases) if cell.biases else None, feedback
    bias = None
    if cell.biases:
        bias = functional.pad(cell.biases[0].roll(apart), (0, apart)) + functional.pad(cell.biases[1], (apart, 0))
    return cell.input.roll(apart, 0), recurrent, bias, feedback


def refuse_batched(kind: Kind, given: Sequence[Tensor | None]) -> None:
    if any(compat.is_batched(each) for each in given if each is not None):
        raise RuntimeError(f"leanlstm.nn.{kind.family} cannot take batched gradients; use torch.func.jacrev or vmap")


def _rows_apart(kind: Kind, c: Tensor) -> int:
    return c.shape[1] * kind.has_recurrent_bias


class FusedCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: FusedCall, x: Tensor, h: Tensor, c: Tensor, *weights: Any) -> tuple[Tensor, ...]:
        feedback = weights[-1]
        u = h if feedback is None or job.projects else h @ feedback.T
        starts = np.array(job.steps.starts, np.int64)
        passes = CellPasses(job.kind, starts, c.shape[1], reverse=job.reverse, threads=torch.get_num_threads())
        record, last = passes.forward(Weights(*map(as_rows, weights)), as_rows(x), as_rows(u), as_rows(c), job.tape)
        hs, *tapes = [None if each is None else torch.from_numpy(each) for each in (record.h, *record[4:])]
        us = hs if feedback is None else torch.from_numpy(record.u)
        ctx.job, ctx.passes = job, passes
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, h, c, *weights, hs, us, u, *tapes)
        y: Any = us if job.projects else hs
        return y, *map(torch.from_numpy, (last.u if job.projects else last.h, last.c)[: len(job.kind.state)])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        job, saved, needed = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, kept = saved[: len(INPUTS)], saved[len(INPUTS) :]
        if torch.is_grad_enabled():  # a second derivative is to follow
            return None, *gradients_by_replay(in_operators, job, inputs, needed, given)
        refuse_batched(job.kind, given)
        x, h, _, *weights = inputs
        names = ("u", "last_u", "last_c") if job.projects else ("h", "last_h", "last_c")
        wanted = list(compress(INPUTS, needed))
        arrays, first = ctx.passes.backward(
            Weights(*map(as_rows, weights)),
            Record(*map(as_rows, (x, *kept))),
            dict(zip(names, map(as_rows, given), strict=False)),
            wanted,
        )
        arrays["h"], arrays["c"] = first.u, first.c
        found = {name: torch.from_numpy(arrays[name]) for name in wanted}
        if (feedback := weights[-1]) is not None and not job.projects:
            first_u = torch.from_numpy(first.u)
            if "feedback" in found:
                found["feedback"].addmm_(first_u.T, h)
            if "h" in found:
                found["h"] = first_u @ feedback
        return None, *map(found.get, INPUTS)


def in_operators(job: FusedCall, x: Tensor, h: Tensor, c: Tensor, *weights: Any) -> Sequence[Tensor]:
    input, recurrent, bias, feedback = weights
    apart, rows = _rows_apart(job.kind, c), len(input)
    biases = () if bias is None else (bias[:rows].roll(-apart), functional.pad(bias[rows:], (rows - apart, 0)))
    cell = CellTensors(input.roll(-apart, 0), recurrent, biases, kind=job.kind)
    cell = cell._replace(projection=feedback) if job.projects else cell._replace(recurrent_down=feedback)
    return operator_cell(cell, x, job.steps, (h, c)[: len(job.kind.state)], job.reverse)


def as_rows(tensor: Tensor | None) -> Any:
    """Its rows may lie apart, but not its features."""
    if tensor is None:
        return None
    if (values := view_rows(tensor)) is not None:  # far quicker than `lent`, which a short sequence feels
        return values
    values = lent(tensor)
    if values.strides[-1] == values.itemsize and values.flags.aligned:
        return values
    if values.ndim == 2 and not values.strides[0]:  # such as the gradient of a sum
        return np.lib.stride_tricks.as_strided(values[0].copy(), values.shape, (0, values.itemsize))
    return values.copy()
