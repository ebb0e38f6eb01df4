"""Gradients for outputs that the engine computed: the backward pass repeats the call in PyTorch's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.adapters.pytorch.factored import is_deep, layers_of, operands
from leanlstm.adapters.pytorch.operators import run_layers, zero_state

Replay = Callable[..., Sequence[Tensor]]
"""Called as replay(settings, *inputs), it gives the outputs again, this time with a graph."""

_operators: Any = torch._VF


class Replayed(torch.autograd.Function):
    """Hands on finished outputs as if it had computed them from the inputs."""

    @staticmethod
    def forward(ctx: Any, job: tuple[tuple[Tensor, ...], Replay, Any], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, ctx.replay, ctx.settings = job
        ctx.save_for_backward(*inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Views end the inner pass here. It would otherwise go on into whatever made an input, and count twice.
            inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            outputs = ctx.replay(ctx.settings, *inputs)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need and tensor is not None]
        found = iter(
            torch.autograd.grad(
                outputs, wanted, output_gradients, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        )
        return None, *(next(found) if need else None for need in needed)


# Function.apply spends several microseconds on torch.func transforms, and none is active when the engine runs.
_apply = super(torch.autograd.Function, Replayed).apply


def attach(outputs: tuple[Tensor, ...], replay: Replay, settings: Any, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """`outputs`, joined to the graph if any input needs a gradient. Call it only while gradients are enabled."""
    for tensor in reversed(inputs):
        if tensor is not None and tensor.requires_grad:
            return _apply((outputs, replay, settings), *inputs)
    return outputs


def replay_lstm(
    settings: tuple[nn.LSTM, bool, Tensor | None], x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor
) -> Sequence[Tensor]:
    module, batch_first, batch_sizes = settings
    if batch_sizes is None and x.ndim == 2:
        state = (None, None) if h is None or c is None else (h[:, None], c[:, None])
        return [output[:, 0] for output in replay_lstm((module, False, None), x[:, None], *state, *weights)]
    if h is None or c is None:
        h, c = zero_state(module, x, x.shape[0 if batch_first else 1] if batch_sizes is None else int(batch_sizes[0]))
    if is_deep(module):
        turned = batch_first and batch_sizes is None
        y, h, c = run_layers(layers_of(module, weights), x.transpose(0, 1) if turned else x, batch_sizes, h, c)
        return y.transpose(0, 1) if turned else y, h, c
    shared = ((h, c), operands(module, weights), module.bias, module.num_layers, 0.0, False, module.bidirectional)
    if batch_sizes is None:
        return _operators.lstm(x, *shared, batch_first)
    return _operators.lstm(x, batch_sizes, *shared)


def replay_cell(hidden: int, x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor) -> Sequence[Tensor]:
    if h is None or c is None:
        h = c = x.new_zeros(*x.shape[:-1], hidden)
    if x.ndim == 1:
        return [output[0] for output in _operators.lstm_cell(x[None], (h[None], c[None]), *weights)]
    return _operators.lstm_cell(x, (h, c), *weights)


def replay_linear(_: None, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [functional.linear(x, *weights)]
