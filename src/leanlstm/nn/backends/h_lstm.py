"""One H-LSTM cell over packed rows, with a backward pass of our own.

Autograd would add to each weight's gradient at every step. Here that is one product over all steps.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core import LSTM
from leanlstm.nn.backends.operators import CellTensors, Steps, resumed
from leanlstm.pytorch import compat
from leanlstm.pytorch.patching.replay import gradients_by_replay
from leanlstm.pytorch.stock import States

GATES = LSTM.gate_count


class DeepCall(NamedTuple):
    steps: Steps
    reverse: bool
    kept: Tensor | None

    def turns(self) -> list[tuple[slice, int]]:
        """The rows of each step and their number, in the order that the cell meets them."""
        turns = [(slice(first, end), end - first) for first, end in pairwise(self.steps.starts)]
        return turns[::-1] if self.reverse else turns

    def in_operators(self, sums: Tensor, h: Tensor, c: Tensor, *weights: Any) -> Sequence[Tensor]:
        return deep_steps(sums, self.steps, h, c, self.reverse, self.kept, *weights)


def deep_cell(
    cell: CellTensors, x: Tensor, steps: Steps, states: States, reverse: bool, kept: Tensor | None, by_hand: bool
) -> Sequence[Tensor]:
    """The outputs, and the last h and c. `kept` multiplies the hidden layer, for dropout."""
    cell, job = cell.multiplied_out(), DeepCall(steps, reverse, kept)
    sums = functional.linear(x, cell.input, torch.add(*cell.biases) if cell.biases else None)
    inputs: Any = sums, *states, cell.recurrent, cell.gate, cell.gate_bias, cell.projection
    return DeepCell.apply(job, *inputs) if by_hand else job.in_operators(*inputs)


def deep_steps(
    sums: Tensor,
    steps: Steps,
    h: Tensor,
    c: Tensor,
    reverse: bool,
    kept: Tensor | None,
    recurrent: Tensor,
    gate: Tensor,
    gate_bias: Tensor | None,
    projection: Tensor | None,
) -> Sequence[Tensor]:
    """The same in PyTorch's operators alone, from the `sums` of its input map."""
    masks = [None] * len(steps) if kept is None else kept.split(steps.sizes)
    turns = list(zip(sums.split(steps.sizes), masks, strict=True))
    recurrent, gate = recurrent.T, gate.unflatten(0, (GATES, -1)).mT
    bias = gate.new_zeros(()) if gate_bias is None else gate_bias.view(GATES, 1, -1)
    outputs = []
    for from_input, scales in turns[::-1] if reverse else turns:
        count = len(from_input)
        live_h, live_c = (h, c) if count == len(h) else (h[:count], c[:count])
        hidden = torch.addmm(from_input, live_h, recurrent).relu()
        hidden = hidden if scales is None else hidden * scales
        i, f, g, o = torch.baddbmm(bias, hidden.unflatten(1, (GATES, -1)).transpose(0, 1), gate)
        new_c = torch.addcmul(f.sigmoid() * live_c, i.sigmoid(), g.tanh())
        new_h = o.sigmoid() * new_c.tanh()
        outputs.append(new_h if projection is None else functional.linear(new_h, projection))
        h, c = resumed(outputs[-1], h), resumed(new_c, c)
    return torch.cat(outputs[::-1] if reverse else outputs), h, c


class DeepCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: DeepCall, sums: Tensor, h: Tensor, c: Tensor, *weights: Any) -> tuple[Tensor, ...]:
        recurrent, gate, gate_bias, projection = weights
        recurrent, gate = recurrent.T.contiguous(), _by_gate(gate, 0).mT.contiguous()
        bias = gate.new_zeros(()) if gate_bias is None else gate_bias.view(GATES, 1, -1)
        hidden, gates = sums.clone(), sums.new_empty(GATES, len(sums), c.shape[1])
        y, old_h, old_c, tanh_c = (each.new_empty(len(sums), each.shape[1]) for each in (h, h, c, c))
        last_h, last_c = h.clone(), c.clone()
        for rows, count in job.turns():
            live_h, live_c = last_h[:count], last_c[:count]
            old_h[rows], old_c[rows] = live_h, live_c
            layer = hidden[rows].addmm_(live_h, recurrent).relu_()
            if job.kept is not None:
                layer *= job.kept[rows]
            i, f, g, o = opened = torch.baddbmm(bias, _by_gate(layer, 1), gate)
            opened[:2].sigmoid_()
            live_c.mul_(f).addcmul_(i, g.tanh_())
            units = o.sigmoid_() * torch.tanh(live_c, out=tanh_c[rows])
            y[rows] = live_h.copy_(units) if projection is None else torch.mm(units, projection.T, out=live_h)
            gates[:, rows] = opened
        ctx.job = job
        ctx.save_for_backward(sums, h, c, *weights, hidden, gates, old_h, old_c, tanh_c)
        return y, last_h, last_c

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        job, needed = ctx.job, ctx.needs_input_grad[1:]
        *inputs, hidden, gates, old_h, old_c, tanh_c = ctx.saved_tensors
        # Neither a second derivative nor batched gradients can be written in place.
        if torch.is_grad_enabled() or any(map(compat.is_batched, given)):
            return None, *gradients_by_replay(DeepCall.in_operators, job, inputs, needed, given)
        recurrent, gate, projection, (i, f, g, o) = inputs[3], _by_gate(inputs[4], 0), inputs[6], gates
        # These two start as each step's slopes, and the loop multiplies them by the gradients that arrive.
        d_gates = torch.stack([g * i * (1 - i), old_c * f * (1 - f), i * (1 - g * g), tanh_c * o * (1 - o)])
        d_sums = hidden.sign() if job.kept is None else hidden.sign().mul_(job.kept)
        h_by_c = o * (1 - tanh_c * tanh_c)
        d_y, d_h, d_c = (each.clone(memory_format=torch.contiguous_format) for each in given)
        for rows, count in reversed(job.turns()):
            live_h, own, layer = d_h[:count], d_gates[:, rows], d_sums[rows]
            d_out = d_y[rows].add_(live_h)
            d_units = d_out if projection is None else d_out @ projection
            live_c = d_c[:count].addcmul_(d_units, h_by_c[rows])
            own[:3].mul_(live_c)
            own[3].mul_(d_units)
            live_c *= f[rows]
            _by_gate(layer, 1).mul_(torch.bmm(own, gate))
            torch.mm(layer, recurrent, out=live_h)
        d_recurrent = d_sums.T @ old_h if needed[3] else None
        d_gate = (d_gates.mT @ _by_gate(hidden, 1)).flatten(0, 1) if needed[4] else None
        d_bias = d_gates.sum(1).flatten() if needed[5] else None
        return None, d_sums, d_h, d_c, d_recurrent, d_gate, d_bias, d_y.T @ (o * tanh_c) if needed[6] else None


def _by_gate(matrix: Tensor, axis: int) -> Tensor:
    """A view with the gates, which lie one after another along `axis`, in front."""
    return matrix.unflatten(axis, (GATES, -1)).transpose(0, axis)
